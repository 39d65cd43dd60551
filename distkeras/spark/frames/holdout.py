"""Orders a DataFrame's rows so that those to hold out come last. See `data.holdout`."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.data.holdout import HeldOut, Holdout, Roles
from distkeras.errors import DataError
from distkeras.spark.frames.projection import aliased, project
from distkeras.spark.frames.schema import unnested
from distkeras.spark.session import versions

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

Order = Column | Literal["content"] | None  # by a condition, by their scores, or as the rows come
MARK, ORIGIN = "held_out", "origin"  # the second rises with a row's position before it was moved
HASHES = ("features_hash", "labels_hash", "exact_hash")
_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def is_column(thing: Any) -> TypeGuard[Column]:
    """Before Spark 4, Spark Connect's `Column` does not derive from the classic one."""
    connect = sys.modules.get("pyspark.sql.connect.column")
    return isinstance(thing, (Column, connect.Column) if connect else Column)


def order_for(validation: Any, way: Holdout) -> Order:
    if is_column(validation):
        return validation
    return "content" if isinstance(validation, float) and way == "content" else None


def key_of(order: Order, signature: Signature) -> Hashable:
    """Tells orders apart, for as long as `order` is kept alive."""
    return id(order) if is_column(order) else order and Roles.of(signature)


def held_out(validation: Any, way: Holdout, rows: int, marked: int) -> HeldOut | None:
    """What a fraction, a condition or None holds out of a table that has been put in order and counted."""
    if validation is None:
        return None
    return HeldOut.marked(marked, rows) if is_column(validation) else HeldOut.fraction(validation, rows, way)


def mark(source: DataFrame, condition: Column) -> Column:
    """Whether a row is held out. As in `where`, a null counts as false. This runs no job."""
    try:
        kind = source.select(F.spark_partition_id(), "*", condition.alias(MARK)).schema[-1].dataType
    except AnalysisException as error:
        cause = str(error).splitlines()[0]
        raise DataError(
            f"`validation` must be a condition on a row of the training data. Spark says: {cause}"
        ) from None
    if kind != T.BooleanType():
        raise DataError(
            f"`validation` is a Column of type {kind.simpleString()}. Give a boolean one, which is true for the rows "
            'to hold out, such as `F.col("year") >= 2024`.'
        )
    return F.coalesce(condition, F.lit(False)).alias(MARK)


def marked(source: DataFrame, signature: Signature, condition: Column) -> DataFrame:
    """The projected columns, and `MARK`."""
    return source.select(*aliased(source, signature.columns, "training", raw=signature.is_raw), mark(source, condition))


def marked_last(frame: DataFrame) -> DataFrame:
    """Move the marked rows to the end of their partition. One pass over the rows puts each on exactly one side."""
    return frame.withColumn(ORIGIN, F.monotonically_increasing_id()).sortWithinPartitions(MARK, ORIGIN)


def hashed(source: DataFrame, signature: Signature) -> DataFrame:
    """The projected columns, and the `HASHES` that `data.holdout.content_order` takes."""
    frame = project(source, signature.columns, "training", raw=signature.is_raw)
    columns = [(F.col(field.name), field.dataType) for field in frame.schema]

    def rounded(indices: Iterable[int]) -> Column:
        parts = [part for index in indices for part in rounded_parts(*columns[index])]
        return F.xxhash64(*parts) if parts else F.lit(0).cast("long")

    exact = F.xxhash64(*(F.xxhash64(_hashable(*each)) for each in columns))
    return frame.withColumns(dict(zip(HASHES, [*map(rounded, Roles.of(signature)), exact], strict=True)))


def by_content(source: DataFrame, signature: Signature, partitions: int) -> DataFrame:
    """The projected columns and `ORIGIN`, in the order of `data.holdout.content_order`.

    Scores are spread evenly, so they are cut into ranges without the sample that `orderBy` draws anew in each job.
    """
    frame, (features, *ties) = hashed(source, signature).withColumn(ORIGIN, F.monotonically_increasing_id()), HASHES
    copy = F.row_number().over(Window.partitionBy(features).orderBy(*ties)).cast("long")
    scored = frame.repartition(partitions, features).withColumn("score", F.xxhash64(features, copy)).drop(*HASHES)
    partition = F.shiftright((F.shiftright("score", 32) + 2**31) * partitions, 32).cast("int")
    return versions.partitioned(scored, partitions, partition).sortWithinPartitions("score").drop("score")


def rounded_parts(column: Column, kind: T.DataType) -> list[Column]:
    """What to hash of a column. Numbers are rounded: the last digits of a sum depend on the order of its terms."""
    element, depth = unnested(kind)
    if isinstance(element, T.NumericType | T.BooleanType):
        for name in ("float", "double"):
            column = column.cast("array<" * depth + name + ">" * depth)
        return [column]
    if isinstance(kind, T.StringType | T.BinaryType):
        return [F.crc32(column.cast("binary"))]
    if isinstance(kind, T.StructType) and kind.names == _VECTOR_FIELDS:
        return [part for field in kind.fields[2:] for part in rounded_parts(column[field.name], field.dataType)]
    return [_hashable(column, kind)]


def _hashable(column: Column, kind: T.DataType) -> Column:
    """Spark does not hash maps and variants, wherever they are nested."""
    if any(name in kind.simpleString() for name in ("map<", "variant")):
        return F.to_json(F.struct(column), {"timeZone": "UTC"})
    return column
