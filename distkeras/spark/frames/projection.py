"""The columns of a DataFrame that a model is fed, and some or all of their rows on the driver."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from distkeras.data.columns.shapes import Ranges, length_ranges
from distkeras.errors import DataError
from distkeras.spark.frames.schema import as_it_is, readable, unnested
from distkeras.spark.session.internals import to_arrow
from distkeras.spark.session.settings import batches_for

_COLLECT_BYTES, _SAMPLE_BYTES = 8 * 2**20, 32 * 2**20
_GUESSED_ROW_BYTES = 2**22  # before any has been seen


class Projection:
    """Samples projected columns. Unless `row_bytes` is given, it fetches one row to learn their size."""

    def __init__(self, frame: DataFrame, row_bytes: int | None = None) -> None:
        self.frame, self._heads = frame, dict[int, list[pa.Array]]()
        if row_bytes:
            self.row_bytes = row_bytes

    @cached_property
    def row_bytes(self) -> int:
        with batches_for(self.frame.sparkSession, _GUESSED_ROW_BYTES):
            return max(to_arrow(self.frame.limit(1)).nbytes, 1)

    def head(self, rows: int) -> list[pa.Array]:
        """The first `rows` rows, or fewer if they are wide."""
        if (rows := min(rows, max(_SAMPLE_BYTES // self.row_bytes, 2))) not in self._heads:
            with batches_for(self.frame.sparkSession, self.row_bytes):
                self._heads[rows] = [column.combine_chunks() for column in to_arrow(self.frame.limit(rows)).columns]
        return self._heads[rows]

    def length_ranges(self, columns: Sequence[int]) -> list[Ranges]:
        """One job finds the shortest and the longest array at each depth."""
        bounds: list[list[Column]] = []
        for field in (self.frame.schema[index] for index in columns):
            lists, depths = F.array(field.name), []
            for _ in range(unnested(field.dataType)[1]):
                sizes = F.transform(lists, F.array_size)
                least, most = F.min(F.array_min(sizes)), F.max(F.array_max(sizes))
                depths.append(F.struct(least.alias("least"), most.alias("most")))
                lists = F.flatten(F.array_compact(lists))
            bounds.append(depths)
        (found,) = self.frame.select(*(F.array(*each) for each in bounds)).collect()
        return [tuple((axis.least, axis.most) for axis in axes) for axes in found]


class FirstRows(Projection):
    """Takes the lengths of arrays from the first rows alone, which saves a job over all of them."""

    def length_ranges(self, columns: Sequence[int]) -> list[Ranges]:
        arrays = self.head(32)
        return [length_ranges(arrays[index]) for index in columns]


def project(frame: DataFrame, names: Sequence[str], table: str, *, raw: bool = False) -> DataFrame:
    """Select the named columns. This runs no job."""
    if frame.isStreaming:
        raise DataError(f"The {table} data is a stream, which can only be predicted on. Write it to a table first.")
    return frame.select(*aliased(frame, names, table, raw=raw))


def aliased(frame: DataFrame, names: Sequence[str], table: str, *, raw: bool) -> list[Column]:
    """The named columns under safe aliases. If `raw`, as for `preprocess_cols`, they may be of any type."""
    return [(as_it_is if raw else readable)(frame, name, table).alias(f"{table}{i}") for i, name in enumerate(names)]


def collect(projected: DataFrame) -> pa.Table:
    """All the rows, in order. They come in small partitions: the JVM holds several copies of each on its way."""
    sample = Projection(projected).head(32)
    row_bytes = sum(column.nbytes for column in sample) // max(len(sample[0]), 1)
    size = projected.count() * row_bytes
    if size <= _COLLECT_BYTES:
        return to_arrow(projected)
    pieces = projected.withColumn("position", F.monotonically_increasing_id())
    with batches_for(projected.sparkSession, row_bytes):
        table = to_arrow(pieces.repartition(size // _COLLECT_BYTES + 1, "position"))
    return table.sort_by("position").drop_columns("position")


def frame_total(frame: DataFrame, columns: Iterable[Column | str]) -> str:
    """A digest of those columns that Spark computes. It is the same in any order of the rows."""
    return str(frame.select(F.sum(F.xxhash64(*columns).cast("decimal(38,0)"))).collect()[0][0])
