"""Sends the numbered rows of a DataFrame to the workers, and takes them in there."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.partitioning import Arithmetic, RowAssignment
from distkeras.spark.frames.row_ids import NumberedFrame


class SparkArithmetic(Arithmetic):
    """The same operations on Spark columns."""

    def widen(self, value: Any) -> Column:
        return value.cast("decimal(38,0)")

    def divide(self, value: Any, by: int) -> Column:
        return F.call_function("div", value, F.lit(by))

    def draw(self, below: Any, *keys: Any) -> Column:
        return F.pmod(F.xxhash64(*(F.lit(key).cast("long") for key in keys)), F.lit(below))

    def where(self, condition: Any, then: Any, otherwise: Any) -> Column:
        return F.when(condition, then).otherwise(otherwise)


def to_workers(
    training: NumberedFrame, validation: NumberedFrame | None, assignment: RowAssignment
) -> tuple[DataFrame, Column]:
    """The rows as `receive` reads them, and the worker that each goes to.

    A validation row's place is counted down from -1: one more column would slow narrow rows down.
    """
    ops, ids = SparkArithmetic(), F.col("id")
    is_split = assignment.validation_rows and not validation
    held_out, place = assignment.split(ids, ops) if is_split else (F.lit(False), ids)
    frame = training.numbered.select(ops.where(held_out, -1 - place, place).alias("place"), *training.frame.columns)
    frame = _routed(frame, assignment)
    if validation:
        more = validation.numbered.select((-1 - ids).alias("place"), *validation.frame.columns)
        frame = frame.unionByName(more, allowMissingColumns=True)
    place = F.col("place")
    worker = ops.where(place < 0, assignment.validation_worker(-1 - place, ops), assignment.training_worker(place, ops))
    return frame, worker.cast("int")


def _routed(frame: DataFrame, assignment: RowAssignment) -> DataFrame:
    """Give the training rows their places, and drop those that the run will not use."""
    ops, place = SparkArithmetic(), F.col("place")
    for renumbered in assignment.renumberings(ops):
        frame = frame.withColumn("place", ops.where(place < 0, place, renumbered(place)))
    if assignment.routed_rows == assignment.training_rows:
        return frame
    # Spark would move a `where` ahead of the steps above, by writing each out in full wherever the next one uses it.
    return frame.withColumn("place", F.explode(F.when(place < assignment.routed_rows, F.array(place))))


def receive(batches: Iterable[pa.RecordBatch], training: ShareBuilder, validation: ShareBuilder) -> None:
    """Fill a worker's shares from its partition of `to_workers`."""
    for batch in batches:
        own = [name for name in batch.schema.names if name.startswith("training")]
        other = [name for name in batch.schema.names if name.startswith("validation")] or own
        places = batch["place"].to_numpy()
        for builder, numbers, aliases in ((training, places, own), (validation, -1 - places, other)):
            part, wanted = batch.select(aliases), numbers >= 0
            if wanted.any():
                builder.add(numbers[wanted], (part if wanted.all() else part.filter(wanted)).columns)
