"""Gives each row of a DataFrame its position as an id, which must be the same in every job that reads it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.spark.frames import holdout
from distkeras.spark.frames.caching import cache_for_training, is_cached
from distkeras.spark.frames.holdout import Order
from distkeras.spark.frames.projection import Projection, frame_total, project
from distkeras.spark.frames.schema import row_bytes
from distkeras.spark.session.internals import physical_plan
from distkeras.spark.session.settings import at_most, batches_for, check_width, setting

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

_PARTITION_SHIFT = 33  # `monotonically_increasing_id` keeps the partition above this bit
_CACHE_ROWS, _PARALLELISM = "spark.sql.inMemoryColumnarStorage.batchSize", "spark.sql.leafNodeDefaultParallelism"
_WINDOW_ROWS = "spark.sql.windowExec.buffer.in.memory.threshold"
# Spark holds the last hundred batches that it has written to its cache in the heap.
_CACHE_BATCH_BYTES, _WIDEST_CACHED = 2**18, 2**21
_REPEATABLE = re.compile(r"[ :+-]*(\*\(\d+\) )?(Project|Filter|ColumnarToRow|Union|Range|FileScan (parquet|orc))\b")
_UNREPEATABLE = re.compile(r"udf|rand|uuid|shuffle|reflect|java_method|subquery|more fields", re.IGNORECASE)
_kept: ContextVar[tuple[ExitStack, dict] | None] = ContextVar("kept", default=None)


class NumberedFrame(Projection):
    """A projection whose rows are counted. `numbered` has each row's position as `id`, and then the columns.

    If the rows were ordered by a condition, the last `marked` ids are of those for which it is true.
    """

    def __init__(self, sample: Projection, numbered: DataFrame, rows: int, marked: int = 0) -> None:
        super().__init__(sample.frame, sample.row_bytes)
        self.numbered, self.rows, self.marked = numbered, rows, marked

    @cached_property
    def content(self) -> str:
        """A digest of all the rows in any order. That takes a job."""
        parts = [part for each in self.frame.schema for part in holdout.rounded_parts(F.col(each.name), each.dataType)]
        return frame_total(self.numbered, parts)

    def position_of(self, id_: int) -> int:
        """Where a row was before the rows were put in another order. That takes two jobs."""
        if holdout.ORIGIN not in self.numbered.columns:
            return id_
        ((origin,),) = self.numbered.where(F.col("id") == id_).select(holdout.ORIGIN).collect()
        return self.numbered.where(F.col(holdout.ORIGIN) < origin).count()


@contextmanager
def keeping() -> Iterator[None]:
    """All the runs that start inside compute and count a DataFrame only once."""
    with ExitStack() as stack:
        stack.callback(_kept.reset, _kept.set((stack, {})))
        yield


def numbered(
    source: DataFrame,
    signature: Signature,
    table: str,
    run: ExitStack,
    parallelism: Callable[[], int],
    order: Order = None,
) -> NumberedFrame:
    """Number the rows, with the columns that the model is fed. The ids hold until `run` closes, or `keeping` ends."""
    stack, known = _kept.get() or (run, {})
    key = id(source), table, signature.is_raw, holdout.key_of(order, signature), *signature.columns
    if key not in known:
        frame = _counted(source, signature, table, stack, parallelism, order)
        known[key] = frame, source, order  # no other object may get their ids
    return known[key][0]


def _counted(
    source: DataFrame,
    signature: Signature,
    table: str,
    stack: ExitStack,
    parallelism: Callable[[], int],
    order: Order,
) -> NumberedFrame:
    """Count the rows of each partition, which turns a row's place in its partition into its id.

    A plan whose partitions may differ from job to job, as with any `orderBy`, is persisted meanwhile.
    """
    spark, projected = source.sparkSession, project(source, signature.columns, table, raw=signature.is_raw)
    width, aliases = row_bytes(signature, projected.schema), projected.columns
    check_width(spark, width or 0, table)
    rows, is_steady = _rows_at_once(projected, width), False
    if order is None:
        is_steady = is_cached(source) or _pinned(projected, stack, parallelism)
    elif holdout.is_column(order):
        projected = holdout.marked_last(holdout.marked(source, signature, order))
    else:
        stack.enter_context(at_most(spark, _WINDOW_ROWS, rows))
        projected = holdout.by_content(source, signature, parallelism())
    is_steady = is_steady or (width or 0) > _WIDEST_CACHED
    with ExitStack() as counting:
        sample = Projection(_by_id(projected, aliases), width)
        if is_steady or width:
            counting.enter_context(batches_for(spark, sample.row_bytes))
        if not is_steady:
            projected = counting.enter_context(_persisted(projected, stack, rows))
            sample = Projection(_by_id(projected, aliases), width)
        mark = F.col(holdout.MARK) if holdout.is_column(order) else F.lit(False)
        counted = projected.select(F.spark_partition_id().alias("partition"), mark.alias("mark"))
        sizes = {(row[0], row[1]): row[2] for row in counted.groupBy("partition", "mark").count().collect()}
    check_width(spark, sample.row_bytes, table)
    stack.enter_context(batches_for(spark, sample.row_bytes))
    partitions = range(max((partition for partition, _ in sizes), default=0) + 1)
    unmarked, marked = ([sizes.get((partition, side), 0) for partition in partitions] for side in (False, True))
    frame = projected.withColumn("position", F.monotonically_increasing_id())
    origin = [] if order is None else [holdout.ORIGIN]
    frame = frame.select(_ids(F.col("position"), unmarked, marked).alias("id"), *aliases, *origin)
    return NumberedFrame(sample, frame, sum(sizes.values()), sum(marked))


def _by_id(frame: DataFrame, aliases: list[str]) -> DataFrame:
    """The projected columns, with the rows in the order of their ids."""
    if holdout.MARK in frame.columns:
        frame = frame.where(~F.col(holdout.MARK)).union(frame.where(holdout.MARK))
    return frame.select(*aliases)


def _ids(position: Column, unmarked: list[int], marked: list[int]) -> Column:
    """Each partition has that many unmarked rows, and then that many marked ones. The marked ones get the last ids."""
    partition = F.shiftright(position, _PARTITION_SHIFT).cast("int")
    offset = position.bitwiseAND(2**_PARTITION_SHIFT - 1)

    def own(numbers: Iterable[int]) -> Column:
        return F.get(F.from_json(F.lit(json.dumps(list(numbers))), "array<long>"), partition)

    ids = own(accumulate(unmarked, initial=0)) + offset
    if not any(marked):
        return ids
    among_marked = offset - own(unmarked)
    return F.when(among_marked < 0, ids).otherwise(own(accumulate(marked, initial=sum(unmarked))) + among_marked)


def _pinned(frame: DataFrame, stack: ExitStack, parallelism: Callable[[], int]) -> bool:
    """Whether a frame only scans columnar files. Reading those twice is faster than a copy, and takes no disk.

    Spark cuts files by the number of cores, so that is fixed meanwhile: executors may come and go.
    """
    spark, plan = frame.sparkSession, physical_plan(frame.select("*")).strip().splitlines()[1:]
    if not all(_REPEATABLE.match(line) and not _UNREPEATABLE.search(line.partition(" Batched: ")[0]) for line in plan):
        return False
    stack.enter_context(at_most(spark, _PARALLELISM, int(setting(spark, _PARALLELISM) or parallelism())))
    return bool(setting(spark, _PARALLELISM))


def _rows_at_once(frame: DataFrame, width: int | None) -> int:
    """How many rows of `width` bytes Spark may gather in its heap."""
    is_narrow = all(isinstance(field.dataType, T.NumericType) for field in frame.schema)
    return min(max(_CACHE_BATCH_BYTES // width, 1), 4096) if width else 1024 if is_narrow else 64


@contextmanager
def _persisted(frame: DataFrame, stack: ExitStack, rows: int) -> Iterator[DataFrame]:
    """Cache on disk, in batches of `rows`, until `stack` is closed. The job that fills the cache must run inside."""
    # Spark shares one cache entry among equal plans; the literal makes this one ours to drop.
    own = frame.withColumn("owner", F.lit(secrets.randbits(31)))
    with at_most(frame.sparkSession, _CACHE_ROWS, rows):
        cache_for_training(own, stack)
        yield own
