"""The Spark side of the data path: number the rows of a DataFrame, and route them to the workers."""

from __future__ import annotations

import json
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.data.assignment import RowAssignment
from distkeras.data.internals import to_arrow
from distkeras.data.schema import as_it_is, readable, unnested
from distkeras.data.settings import overriding, setting
from distkeras.data.shapes import OpenShape, extent
from distkeras.data.shares import ShareBuilder
from distkeras.errors import DataError

_COLLECT_BYTES = 8 * 2**20
_PARTITION_SHIFT = 33  # `monotonically_increasing_id` keeps the partition above this bit
_BATCH_SETTING = "spark.sql.inMemoryColumnarStorage.batchSize"
_setting_lock = threading.Lock()


class SparkArithmetic:
    """`assignment.Arithmetic` on Spark columns."""

    def widen(self, value: Any) -> Column:
        return value.cast("decimal(38,0)")

    def divide(self, value: Any, by: int) -> Column:
        return F.call_function("div", value, F.lit(by))

    def draw(self, below: Any, *keys: Any) -> Column:
        return F.pmod(F.xxhash64(*(F.lit(key).cast("long") for key in keys)), F.lit(below))

    def where(self, condition: Any, then: Any, otherwise: Any) -> Column:
        return F.when(condition, then).otherwise(otherwise)


@dataclass(frozen=True)
class Projection:
    frame: DataFrame

    def head(self, rows: int) -> list[pa.Array]:
        return [column.combine_chunks() for column in to_arrow(self.frame.limit(rows)).columns]

    def extents(self, columns: Sequence[int]) -> list[OpenShape]:
        """One job finds the shortest and the longest array at each depth."""
        bounds: list[list[Column]] = []
        for field in (self.frame.schema[index] for index in columns):
            lists, depths = F.array(field.name), []
            for _ in range(unnested(field.dataType)[1]):
                sizes = F.transform(lists, F.array_size)
                least, most = F.min(F.array_min(sizes)), F.max(F.array_max(sizes))
                depths.append(F.when(least == most, least))
                lists = F.flatten(F.array_compact(lists))
            bounds.append(depths)
        return [tuple(found) for found in self.frame.select(*(F.array(*each) for each in bounds)).collect()[0]]


class FirstRows(Projection):
    """As if there were no others."""

    def extents(self, columns: Sequence[int]) -> list[OpenShape]:
        arrays = self.head(32)
        return [extent(arrays[index]) for index in columns]


@dataclass(frozen=True)
class NumberedFrame:
    """The columns that a run uses, under safe aliases, and each row's position as `id`."""

    frame: DataFrame
    aliases: list[str]
    rows: int

    def head(self, rows: int) -> list[pa.Array]:
        return Projection(self.frame.select(*self.aliases)).head(rows)

    def extents(self, columns: Sequence[int]) -> list[OpenShape]:
        return Projection(self.frame.select(*self.aliases)).extents(columns)


def project(frame: DataFrame, names: Sequence[str], table: str, *, raw: bool = False) -> DataFrame:
    """The named columns alone. Runs no job."""
    if frame.isStreaming:
        raise DataError(f"The {table} data is a stream, which can only be predicted on. Write it to a table first.")
    return frame.select(*aliased(frame, names, table, raw=raw))


def aliased(frame: DataFrame, names: Sequence[str], table: str, *, raw: bool) -> list[Column]:
    """`raw`: of any type, for `preprocess_cols`."""
    return [(as_it_is if raw else readable)(frame, name, table).alias(f"{table}{i}") for i, name in enumerate(names)]


def collect(projected: DataFrame) -> pa.Table:
    """All the rows, in order. They come in small partitions: the JVM holds several copies of each on its way."""
    sample = to_arrow(projected.limit(32))
    size = projected.count() * sample.nbytes // max(len(sample), 1)
    if size <= _COLLECT_BYTES:
        return to_arrow(projected)
    pieces = projected.withColumn("position", F.monotonically_increasing_id())
    table = to_arrow(pieces.repartition(size // _COLLECT_BYTES + 1, "position"))
    return table.sort_by("position").drop_columns("position")


def is_cached(frame: DataFrame) -> bool:
    """Asks Spark. `frame.is_cached` stays true when the cache is cleared in any other way than through that object."""
    return frame.storageLevel.useMemory or frame.storageLevel.useDisk


@contextmanager
def numbered(projected: DataFrame, *, cached: bool) -> Iterator[NumberedFrame]:
    """Count the rows of each partition, which turns a row's place in its partition into its id.

    Unless the user has cached the source, it is persisted meanwhile. It is then computed once, and a plan
    whose partitions differ from job to job (any `orderBy`) is read as it was counted.
    """
    aliases = projected.columns
    if not cached:
        # Spark shares one cache entry among equal plans; the literal makes this one ours to drop.
        projected = projected.withColumn("owner", F.lit(secrets.randbits(31)))
    try:
        with nullcontext() if cached else _persisting(projected):
            counted = projected.select(F.spark_partition_id().alias("partition")).groupBy("partition").count()
            sizes: dict[int, int] = {row[0]: row[1] for row in counted.collect()}
        starts = list(accumulate((sizes.get(p, 0) for p in range(max(sizes, default=0) + 1)), initial=0))
        position = F.col("position")
        start = F.get(
            F.from_json(F.lit(json.dumps(starts)), "array<long>"), F.shiftright(position, _PARTITION_SHIFT).cast("int")
        )
        frame = projected.withColumn("position", F.monotonically_increasing_id()).select(
            (start + position.bitwiseAND(2**_PARTITION_SHIFT - 1)).alias("id"), *aliases
        )
        yield NumberedFrame(frame, aliases, starts[-1])
    finally:
        if not cached:
            projected.unpersist()


@contextmanager
def _persisting(frame: DataFrame) -> Iterator[None]:
    """On disk, and in small batches: Spark holds the last hundred that it has written in the heap."""
    spark, narrow = frame.sparkSession, all(isinstance(f.dataType, T.NumericType) for f in frame.schema)
    with _setting_lock:
        rows = min(int(setting(spark, _BATCH_SETTING) or 1024), 1024 if narrow else 64)
        with overriding(spark, _BATCH_SETTING, rows):
            frame.persist(StorageLevel.DISK_ONLY)
            yield


def route(
    training: NumberedFrame, validation: NumberedFrame | None, assignment: RowAssignment
) -> tuple[DataFrame, Column]:
    """The rows as `receive` reads them, and the worker that each goes to."""
    ops, ids = SparkArithmetic(), F.col("id")
    held_out, place = (
        assignment.split(ids, ops) if assignment.validation_rows and not validation else (F.lit(False), ids)
    )
    frame = training.frame.select(held_out.alias("held_out"), place.alias("place"), *training.aliases)
    if validation:
        more = validation.frame.select(F.lit(True).alias("held_out"), ids.alias("place"), *validation.aliases)
        frame = frame.unionByName(more, allowMissingColumns=True)
    place = F.col("place")
    worker = ops.where(
        F.col("held_out"), assignment.validation_worker(place, ops), assignment.training_worker(place, ops)
    )
    return frame, worker.cast("int")


def receive(batches: Iterable[pa.RecordBatch], training: ShareBuilder, validation: ShareBuilder) -> None:
    """Fill a worker's shares from its partition of `route`."""
    for batch in batches:
        own = [name for name in batch.schema.names if name.startswith("training")]
        other = [name for name in batch.schema.names if name.startswith("validation")] or own
        held_out = batch["held_out"].to_numpy(zero_copy_only=False)
        for builder, wanted, aliases in ((training, ~held_out, own), (validation, held_out, other)):
            part = batch.select(["place", *aliases])
            part = part if wanted.all() else part.filter(wanted)
            builder.add(part["place"].to_numpy(), part.columns[1:])
