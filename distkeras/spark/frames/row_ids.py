"""Gives each row of a DataFrame its position as an id, which must be the same in every job that reads it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import TYPE_CHECKING

from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.spark.frames.projection import Projection, project
from distkeras.spark.frames.schema import row_bytes
from distkeras.spark.session.internals import physical_plan
from distkeras.spark.session.settings import at_most, batches_for, check_width, setting

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

_PARTITION_SHIFT = 33  # `monotonically_increasing_id` keeps the partition above this bit
_CACHE_ROWS, _PARALLELISM = "spark.sql.inMemoryColumnarStorage.batchSize", "spark.sql.leafNodeDefaultParallelism"
# Spark holds the last hundred batches that it has written to its cache in the heap.
_CACHE_BATCH_BYTES, _WIDEST_CACHED = 2**18, 2**21
_REPEATABLE = re.compile(r"[ :+-]*(\*\(\d+\) )?(Project|Filter|ColumnarToRow|Union|Range|FileScan (parquet|orc))\b")
_UNREPEATABLE = re.compile(r"udf|rand|uuid|shuffle|reflect|java_method|subquery|more fields", re.IGNORECASE)
_kept: ContextVar[tuple[ExitStack, dict] | None] = ContextVar("kept", default=None)


class NumberedFrame(Projection):
    """A projection whose rows are counted. `numbered` has each row's position as `id`, and then the columns."""

    def __init__(self, sample: Projection, numbered: DataFrame, rows: int) -> None:
        super().__init__(sample.frame, sample.row_bytes)
        self.numbered, self.rows = numbered, rows


@contextmanager
def keeping() -> Iterator[None]:
    """All the runs that start inside compute and count a DataFrame only once."""
    with ExitStack() as stack:
        stack.callback(_kept.reset, _kept.set((stack, {})))
        yield


def numbered(
    source: DataFrame, signature: Signature, table: str, run: ExitStack, parallelism: Callable[[], int]
) -> NumberedFrame:
    """Number the rows, with the columns that the model is fed. The ids hold until `run` closes, or `keeping` ends."""
    stack, known = _kept.get() or (run, {})
    if (key := (id(source), table, signature.is_raw, *signature.columns)) not in known:
        known[key] = _counted(source, signature, table, stack, parallelism), source  # no other object may get its id
    return known[key][0]


def _counted(
    source: DataFrame, signature: Signature, table: str, stack: ExitStack, parallelism: Callable[[], int]
) -> NumberedFrame:
    """Count the rows of each partition, which turns a row's place in its partition into its id.

    A plan whose partitions may differ from job to job, as with any `orderBy`, is persisted meanwhile.
    """
    spark, projected = source.sparkSession, project(source, signature.columns, table, raw=signature.is_raw)
    width, aliases = row_bytes(signature, projected.schema), projected.columns
    check_width(spark, width or 0, table)
    is_steady = _is_cached(source) or _pinned(projected, stack, parallelism) or (width or 0) > _WIDEST_CACHED
    with ExitStack() as counting:
        sample = Projection(projected, width)
        if is_steady or width:
            counting.enter_context(batches_for(spark, sample.row_bytes))
        if not is_steady:
            projected = counting.enter_context(_persisted(projected, stack, width))
            sample = Projection(projected.select(*aliases), width)
        counted = projected.select(F.spark_partition_id().alias("partition")).groupBy("partition").count()
        sizes: dict[int, int] = {row[0]: row[1] for row in counted.collect()}
    check_width(spark, sample.row_bytes, table)
    stack.enter_context(batches_for(spark, sample.row_bytes))
    starts = list(accumulate((sizes.get(p, 0) for p in range(max(sizes, default=0) + 1)), initial=0))
    position, frame = F.col("position"), projected.withColumn("position", F.monotonically_increasing_id())
    partition = F.shiftright(position, _PARTITION_SHIFT).cast("int")
    start = F.get(F.from_json(F.lit(json.dumps(starts)), "array<long>"), partition)
    ids = (start + position.bitwiseAND(2**_PARTITION_SHIFT - 1)).alias("id")
    return NumberedFrame(sample, frame.select(ids, *aliases), starts[-1])


def _is_cached(frame: DataFrame) -> bool:
    """Ask Spark: `frame.is_cached` stays true when the cache is cleared in any other way than through that object."""
    return frame.storageLevel.useMemory or frame.storageLevel.useDisk


def _pinned(frame: DataFrame, stack: ExitStack, parallelism: Callable[[], int]) -> bool:
    """Whether a frame only scans columnar files. Reading those twice is faster than a copy, and takes no disk.

    Spark cuts files by the number of cores, so that is fixed meanwhile: executors may come and go.
    """
    spark, plan = frame.sparkSession, physical_plan(frame.select("*")).strip().splitlines()[1:]
    if not all(_REPEATABLE.match(line) and not _UNREPEATABLE.search(line.partition(" Batched: ")[0]) for line in plan):
        return False
    stack.enter_context(at_most(spark, _PARALLELISM, int(setting(spark, _PARALLELISM) or parallelism())))
    return bool(setting(spark, _PARALLELISM))


@contextmanager
def _persisted(frame: DataFrame, stack: ExitStack, width: int | None) -> Iterator[DataFrame]:
    """Cache rows of `width` bytes on disk until `stack` is closed. The job that fills the cache must run inside."""
    is_narrow = all(isinstance(field.dataType, T.NumericType) for field in frame.schema)
    rows = min(max(_CACHE_BATCH_BYTES // width, 1), 4096) if width else 1024 if is_narrow else 64
    # Spark shares one cache entry among equal plans; the literal makes this one ours to drop.
    own = frame.withColumn("owner", F.lit(secrets.randbits(31)))
    with at_most(frame.sparkSession, _CACHE_ROWS, rows):
        stack.callback(own.persist(StorageLevel.DISK_ONLY).unpersist)
        yield own
