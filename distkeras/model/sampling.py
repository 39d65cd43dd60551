"""Checks a table against a model: first by its schema, then by its first rows, which decide how it is read."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from distkeras import checks
from distkeras.data import numbers, packed
from distkeras.data.binding import Binding, Columns
from distkeras.data.columns import Format, Kind
from distkeras.data.reader import Reader
from distkeras.data.shapes import Shape, fit_shape, is_binary, is_list, is_text, row_shape
from distkeras.errors import DataError
from distkeras.model.signature import Port, Signature

_SAMPLE_ROWS = 32
_SEARCH_ROWS = 10_000  # how far to look for a usable row


class NoUsableRow(DataError):
    """None of the first rows can be read."""


class Table(Protocol):
    """The columns that a model is fed, in the order of `Signature.columns`."""

    def head(self, rows: int) -> list[pa.Array]: ...


class CountedTable(Table, Protocol):
    @property
    def rows(self) -> int: ...


@dataclass(frozen=True)
class Tables:
    """The data of a run."""

    signature: Signature
    training: CountedTable
    validation: CountedTable | float | None  # or the fraction of `training` to hold out


def fraction(validation: Any) -> float | None:
    checks.number("validation", validation, "(0, 1)", optional=True)
    return None if validation is None else float(validation)


def check_schema(signature: Signature, schema: T.StructType, table: str) -> None:
    """Refuse what no row of the projected columns could fit."""
    if signature.preprocess:
        return
    kinds = dict(zip(signature.columns, (field.dataType for field in schema), strict=True))
    for port in signature.ports():
        own = [kinds[name] for name in port.columns]
        found = f"Column {', '.join(map(repr, port.columns))} of the {table} data"
        described = ", ".join("vector" if isinstance(kind, T.StructType) else kind.simpleString() for kind in own)
        takes_text = port.dtype == "string"
        if takes_text and not all(isinstance(kind, T.StringType | T.BinaryType) for kind in own):
            raise DataError(f"{found} has type {described}, but {port.role} takes text. Cast it to a string.")
        if port.dtype and not takes_text and any(isinstance(kind, T.BinaryType) for kind in own):
            raise DataError(f"{found} is binary, but {port.role} takes numbers. Decode it with `preprocess`.")
        scalars = not any(isinstance(kind, T.ArrayType | T.StructType) for kind in own)
        if port.is_input and port.shape is not None and scalars and fit_shape((len(own),), port.shape) is None:
            raise DataError(
                f"{found} gives {len(own)} value{'s' * (len(own) > 1)} a row ({described}), but {port.role} expects "
                f"shape {port.shape}. Name an array or a vector, or as many scalar columns as that takes."
            )


def sample(signature: Signature, table: Table, name: str, skip_invalid: bool) -> tuple[Reader, Columns]:
    """How to read a table, and a few of its good rows."""
    try:
        return _sample(signature, table.head(_SAMPLE_ROWS), name, skip_invalid)
    except NoUsableRow:
        return _sample(signature, table.head(_SEARCH_ROWS), name, skip_invalid)


def checking_labels(reader: Reader, binding: Binding) -> Reader:
    """The reader that also finds labels out of range, unless `preprocess` stands between."""
    ranges = {name: slot.labels for slot in binding.slots if slot.labels for name in slot.columns}
    formats = {name: replace(form, labels=ranges.get(name)) for name, form in reader.formats.items()}
    return reader if binding.preprocess else replace(reader, formats=formats)


def _good_rows(reader: Reader, arrays: list[pa.Array]) -> Columns:
    columns, good = reader.read(arrays)
    if not good.any():
        raise NoUsableRow(
            f"Each of the first {len(good)} rows of the {reader.table} data is invalid. Clean the data first."
        )
    first = np.arange(min(_SAMPLE_ROWS, good.sum()))
    return {name: packed.expanded(values[first]) for name, values in columns.items()}


def _sample(signature: Signature, arrays: list[pa.Array], table: str, skip_invalid: bool) -> tuple[Reader, Columns]:
    if not len(arrays[0]):
        raise DataError(f"The {table} data is empty. Check the filters and joins that made it.")
    ports = {name: port for port in reversed(signature.ports()) for name in port.columns}
    formats = {
        name: _format(name, column, ports[name], table, raw=signature.preprocess is not None)
        for name, column in zip(signature.columns, arrays, strict=True)
    }
    reader = Reader(formats, skip_invalid, table)
    return reader, _good_rows(reader, arrays)


def _format(name: str, column: pa.Array, port: Port, table: str, *, raw: bool) -> Format:
    """`raw`: the column goes to `preprocess` first, so the model's shapes and types say little about it."""
    if is_binary(column.type):
        return Format(kind=Kind.BINARY)
    if is_text(column.type) and (raw or port.dtype == "string" or _is_free_text(column, port)):
        return Format(kind=Kind.TEXT)
    seen = Counter(row_shape(column, row) for row in range(len(column)))
    found = [shape for shape, _ in seen.most_common() if shape is not None and 0 not in shape]
    whole = "int" in (port.dtype or "")
    if not found and is_list(column.type) and port.shape == (None,) and not is_list(column.type.value_type):
        found = [(1,)]  # empty sequences are all padding
    if not found:
        raise NoUsableRow(
            f"Column {name!r} of the {table} data is null or empty in each of its first {len(column)} rows. "
            "Expected numbers. Filter such rows out, or name another column."
        )
    if is_list(column.type) and _is_sequence(found[0], port, raw):
        return Format(found[0][1:], Kind.SEQUENCE, whole)
    shape = found[0]
    if port.is_input and port.shape is not None and len(port.columns) == 1 and not raw:
        fitting = [each for each in found if fit_shape(each, port.shape) is not None]
        if not fitting:
            raise NoUsableRow(
                f"Column {name!r} has rows of shape {shape}, but {port.role} expects {port.shape}. "
                "Change the column or the model, or pass `preprocess`."
            )
        shape = fitting[0]
    if pa.types.is_struct(column.type) and pc.mean(pc.list_value_length(column.flatten()[3])).as_py() < shape[0] / 3:
        return Format(shape, Kind.SPARSE)  # an entry takes as much room as three floats
    return Format(shape, Kind.DENSE, whole)


def _is_free_text(column: pa.Array, port: Port) -> bool:
    """An input that declares no type gets text as text, unless most of it reads as numbers."""
    if not port.is_input or port.dtype is not None:
        return False
    return len(port.columns) == 1 and bool(numbers.parse(column.drop_null(), whole=False)[1].sum() > len(column) / 2)


def _is_sequence(found: Shape, port: Port, raw: bool) -> bool:
    """Whether rows may differ in length: the model leaves that axis open, and a step of theirs is a step of its."""
    if not port.shape or port.shape[0] is not None or len(port.columns) > 1:
        return False
    step = port.shape[1:]
    return raw or not port.is_input or None in step or math.prod(found[1:]) == math.prod(n or 1 for n in step)
