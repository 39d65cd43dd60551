"""Finds the user's columns in a DataFrame, and refuses those of a type that cannot be read."""

from __future__ import annotations

import difflib
import math
import re
from typing import TYPE_CHECKING, Any, TypeGuard

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras import checks
from distkeras.data.columns.shapes import fit_shape
from distkeras.errors import DataError
from distkeras.spark.session.internals import spark_types
from distkeras.spark.session.settings import setting

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

_BYTES = {T.BooleanType: 1, T.ByteType: 1, T.ShortType: 2, T.IntegerType: 4, T.FloatType: 4, T.DecimalType: 16}
_DOUBLE_DIGITS, _LONG_DIGITS = 15, 18  # that these types always hold
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}


def is_frame(thing: Any) -> TypeGuard[DataFrame]:
    return isinstance(thing, spark_types("DataFrame"))


def check_frame(dataframe: Any) -> None:
    wanted = "a Spark DataFrame (`spark.createDataFrame` makes one)"
    checks.instance("dataframe", dataframe, spark_types("DataFrame"), wanted)


def resolve(frame: DataFrame, name: str, table: str) -> tuple[Column, T.DataType]:
    """A column of exactly that name or, failing that, the field of a struct that the name leads to.

    The field of structs in arrays comes as arrays of the same shape.
    """
    exact = setting(frame.sparkSession, "spark.sql.caseSensitive").lower() == "true"
    parts = [part.strip("`").replace("``", "`") for part in re.findall(r"`(?:[^`]|``)*`|[^.]+", name)]
    for path in ([name], parts):
        column, depth = None, 0
        kind: T.DataType = frame.schema
        for part in path:
            fields = kind.fields if isinstance(kind, T.StructType) else []
            fields = [f for f in fields if f.name == part or (not exact and f.name.lower() == part.lower())]
            if len(fields) > 1:
                raise DataError(f"The {table} data has {len(fields)} columns named {name!r}. Drop or rename one.")
            if not fields:
                break
            column = F.col("`" + part.replace("`", "``") + "`") if column is None else _field(column, part, depth)
            kind, more = unnested(fields[0].dataType)
            found, around, depth = fields[0].dataType, depth, depth + more
        else:
            if column is not None:
                for _ in range(around):
                    found = T.ArrayType(found)
                return column, found
    nearest = difflib.get_close_matches(name, _paths(frame.schema), n=5, cutoff=0)
    raise DataError(
        f"The {table} data has no column {name!r}. The nearest are {nearest}. {_remedy(name, frame.schema)}"
    )


def _field(column: Column, name: str, depth: int) -> Column:
    """Take a field of structs that are `depth` arrays deep. Spark itself looks through only one array."""
    return F.transform(column, lambda inner: _field(inner, name, depth - 1)) if depth > 1 else column.getField(name)


def has_column(frame: DataFrame, name: str) -> bool:
    try:
        resolve(frame, name, "")
    except DataError:
        return False
    return True


def is_vector(kind: T.DataType) -> bool:
    return isinstance(kind, T.UserDefinedType) and kind.simpleString() == "vector"


def unnested(kind: T.DataType) -> tuple[T.DataType, int]:
    """The type of an array's innermost elements, and how deep they are."""
    depth = 0
    while isinstance(kind, T.ArrayType):
        kind, depth = kind.elementType, depth + 1
    return kind, depth


def as_it_is(frame: DataFrame, name: str, table: str) -> Column:
    """Column `name`, whatever its type. A Spark ML vector becomes an array."""
    from pyspark.ml.functions import vector_to_array

    column, kind = resolve(frame, name, table)
    return F.when(column.isNotNull(), vector_to_array(column)) if is_vector(kind) else column


def readable(frame: DataFrame, name: str, table: str) -> Column:
    """Column `name`, in a form that `columns.decode` reads."""
    column, kind = resolve(frame, name, table)
    if is_vector(kind):
        return F.unwrap_udt(column)  # a sparse vector crosses the network sparse
    element, depth = unnested(kind)
    # Longer decimals stay as they are: a cast could round an id, or overflow.
    if isinstance(element, T.DecimalType) and element.precision <= (_DOUBLE_DIGITS if element.scale else _LONG_DIGITS):
        return column.cast("array<" * depth + ("double" if element.scale else "long") + ">" * depth)
    if isinstance(element, T.NumericType | T.BooleanType | T.StringType | T.BinaryType):
        return column
    remedy = "Cast or encode the column first, or give it to `preprocess` through `preprocess_cols`."
    if isinstance(element, T.StructType):
        remedy = f"Name its fields instead: {[f'{name}.{field}' for field in element.names]}."
    raise DataError(
        f"Column {name!r} of the {table} data has type {kind.simpleString()}. Expected numbers, arrays of them, "
        f"Spark ML vectors, text or binary. {remedy}"
    )


def _paths(struct: T.StructType) -> list[str]:
    elements = {field.name: unnested(field.dataType)[0] for field in struct}
    inner = [f"{name}.{p}" for name, kind in elements.items() if isinstance(kind, T.StructType) for p in _paths(kind)]
    return struct.names + inner


def _remedy(name: str, schema: T.StructType) -> str:
    """The names themselves often show that a CSV file was read with the wrong options."""
    columns = schema.names
    unnamed = [column for column in columns if re.fullmatch(r"_c\d+", column)]
    if len(columns) == 1 and not unnamed:
        for separator, called in _SEPARATORS.items():
            if separator in columns[0] and (separator != "," or ", " not in columns[0]):
                return f"If this is a CSV file, its separator seems to be {called}: read it with `sep={separator!r}`."
    if unnamed == columns:
        return "If this is a CSV file, its header was not read: pass `header=True`."
    if name.lower() in (column.strip().lower() for column in columns):
        return "The names have spaces around them: `df.toDF(*(name.strip() for name in df.columns))` trims them."
    if unnamed or (len(columns) <= 3 and all(field.dataType == T.StringType() for field in schema)):
        return "If this is a CSV file, a title row above the header may have been taken for it: remove that row."
    return "Name the columns to use with `features_col` and `label_col`."


def check_schema(signature: Signature, schema: T.StructType, table: str) -> None:
    """Refuse what no row of the projected columns could fit."""
    if signature.is_indirect:
        return
    kinds = dict(zip(signature.columns, (field.dataType for field in schema), strict=True))
    for port in signature.ports():
        own = [kinds[name] for name in port.columns]
        found = f"Column {', '.join(map(repr, port.columns))} of the {table} data"
        described = ", ".join("vector" if isinstance(kind, T.StructType) else kind.simpleString() for kind in own)
        takes_text, elements = port.dtype == "string", [unnested(kind)[0] for kind in own]
        if takes_text and not all(isinstance(kind, T.StringType | T.BinaryType) for kind in elements):
            raise DataError(f"{found} has type {described}, but {port.role} takes text. Cast it to a string.")
        if port.dtype and not takes_text and any(isinstance(kind, T.BinaryType) for kind in elements):
            raise DataError(f"{found} is binary, but {port.role} takes numbers. Decode it with `preprocess`.")
        scalars = not any(isinstance(kind, T.ArrayType | T.StructType) for kind in own)
        if port.is_input and port.shape is not None and scalars and fit_shape((len(own),), port.shape) is None:
            raise DataError(
                f"{found} gives {len(own)} {'values' if len(own) > 1 else 'value'} a row ({described}), but "
                f"{port.role} expects shape {port.shape}. Name an array or a vector, or as many scalar columns as "
                "that takes."
            )


def row_bytes(signature: Signature, schema: T.StructType) -> int | None:
    """The size of a row of the projected columns, if their types and the model's inputs tell."""
    ports = [] if signature.is_indirect else [port for port in signature.ports() if port.is_input]
    shapes, size = {port.columns[0]: port.shape for port in ports}, 0
    for name, field in zip(signature.columns, schema, strict=True):
        element, depth = unnested(field.dataType)
        shape = shapes.get(name) if depth else ()
        if not isinstance(element, T.NumericType | T.BooleanType) or shape is None or None in shape:
            return None
        size += math.prod(filter(None, shape)) * _BYTES.get(type(element), 8)
    return size
