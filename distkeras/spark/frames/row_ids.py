"""Gives each row of a DataFrame its position as an id, which must be the same in every job that reads it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.data.columns.shapes import OpenShape
from distkeras.spark.frames.projection import Projection
from distkeras.spark.session.internals import physical_plan
from distkeras.spark.session.settings import at_most, batches_for, check_width, setting

_PARTITION_SHIFT = 33  # `monotonically_increasing_id` keeps the partition above this bit
_CACHE_ROWS, _PARALLELISM = "spark.sql.inMemoryColumnarStorage.batchSize", "spark.sql.leafNodeDefaultParallelism"
# Spark holds the last hundred batches that it has written to its cache in the heap.
_CACHE_BATCH_BYTES, _WIDEST_CACHED = 2**18, 2**21
_REPEATABLE = re.compile(r"[ :+-]*(\*\(\d+\) )?(Project|Filter|ColumnarToRow|Union|Range|FileScan (parquet|orc))\b")
_UNREPEATABLE = re.compile(r"udf|rand|uuid|shuffle|reflect|java_method|subquery|more fields", re.IGNORECASE)
_kept: ContextVar[tuple[ExitStack, dict] | None] = ContextVar("kept", default=None)


@dataclass(frozen=True)
class NumberedFrame:
    """The columns that a run uses, under safe aliases, and each row's position as `id`."""

    frame: DataFrame
    aliases: list[str]
    rows: int
    sample: Projection

    def head(self, rows: int) -> list[pa.Array]:
        return self.sample.head(rows)

    def extents(self, columns: Sequence[int]) -> list[OpenShape]:
        return self.sample.extents(columns)


@dataclass(frozen=True)
class Source:
    """`row_bytes`: of the `projected` rows, as far as the model tells."""

    frame: DataFrame
    projected: DataFrame
    columns: tuple[str | bool, ...]  # what tells one projection of the frame from another
    table: str  # as errors name it
    row_bytes: int | None


@contextmanager
def keeping() -> Iterator[None]:
    """Runs inside compute and count a DataFrame once."""
    with ExitStack() as stack:
        stack.callback(_kept.reset, _kept.set((stack, {})))
        yield


def numbered(source: Source, run: ExitStack, parallelism: Callable[[], int]) -> NumberedFrame:
    """It holds until the `run` is closed, or `keeping` ends."""
    stack, known = _kept.get() or (run, {})
    if (key := (id(source.frame), source.table, source.columns)) not in known:
        known[key] = _counted(source, stack, parallelism), source.frame  # whose id must stay its own
    return known[key][0]


def _counted(source: Source, stack: ExitStack, parallelism: Callable[[], int]) -> NumberedFrame:
    """The rows of each partition are counted, which turns a row's place in its partition into its id.

    A plan whose partitions may differ from job to job, as with any `orderBy`, is persisted meanwhile.
    """
    projected, spark, row_bytes = source.projected, source.projected.sparkSession, source.row_bytes
    check_width(spark, row_bytes or 0, source.table)
    is_steady = _is_cached(source.frame) or _pinned(projected, stack, parallelism) or (row_bytes or 0) > _WIDEST_CACHED
    with ExitStack() as counting:
        sample = Projection(projected, row_bytes)
        if is_steady or row_bytes:
            counting.enter_context(batches_for(spark, sample.row_bytes))
        if not is_steady:
            projected = counting.enter_context(_persisted(projected, stack, row_bytes))
            sample = Projection(projected.select(*source.projected.columns), row_bytes)
        counted = projected.select(F.spark_partition_id().alias("partition")).groupBy("partition").count()
        sizes: dict[int, int] = {row[0]: row[1] for row in counted.collect()}
    check_width(spark, sample.row_bytes, source.table)
    stack.enter_context(batches_for(spark, sample.row_bytes))
    starts = list(accumulate((sizes.get(p, 0) for p in range(max(sizes, default=0) + 1)), initial=0))
    position, aliases = F.col("position"), source.projected.columns
    start = F.get(
        F.from_json(F.lit(json.dumps(starts)), "array<long>"), F.shiftright(position, _PARTITION_SHIFT).cast("int")
    )
    frame = projected.withColumn("position", F.monotonically_increasing_id()).select(
        (start + position.bitwiseAND(2**_PARTITION_SHIFT - 1)).alias("id"), *aliases
    )
    return NumberedFrame(frame, aliases, starts[-1], sample)


def _is_cached(frame: DataFrame) -> bool:
    """Asks Spark. `frame.is_cached` stays true when the cache is cleared in any other way than through that object."""
    return frame.storageLevel.useMemory or frame.storageLevel.useDisk


def _pinned(frame: DataFrame, stack: ExitStack, parallelism: Callable[[], int]) -> bool:
    """Whether it only scans columnar files, which are as quick to read again as a copy, and are counted unread.

    Spark cuts files by the number of cores, so that is fixed meanwhile: executors may come and go.
    """
    spark, plan = frame.sparkSession, physical_plan(frame.select("*")).strip().splitlines()[1:]
    if not all(_REPEATABLE.match(line) and not _UNREPEATABLE.search(line.partition(" Batched: ")[0]) for line in plan):
        return False
    stack.enter_context(at_most(spark, _PARALLELISM, int(setting(spark, _PARALLELISM) or parallelism())))
    return bool(setting(spark, _PARALLELISM))


@contextmanager
def _persisted(frame: DataFrame, stack: ExitStack, row_bytes: int | None) -> Iterator[DataFrame]:
    """On disk, until `stack` is closed. The job that fills the cache must run inside."""
    is_narrow = all(isinstance(field.dataType, T.NumericType) for field in frame.schema)
    rows = min(max(_CACHE_BATCH_BYTES // row_bytes, 1), 4096) if row_bytes else 1024 if is_narrow else 64
    # Spark shares one cache entry among equal plans; the literal makes this one ours to drop.
    own = frame.withColumn("owner", F.lit(secrets.randbits(31)))
    with at_most(frame.sparkSession, _CACHE_ROWS, rows):
        stack.callback(own.persist(StorageLevel.DISK_ONLY).unpersist)
        yield own
