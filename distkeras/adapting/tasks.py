"""What the executors compute for `adapt`. Each task has a column for each layer, where a missing value is null."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkeras.adapting.columns import numbers_of
from distkeras.data.columns.shapes import OpenShape, Shape, depth, fit_shape, is_list, leaves, row_shape
from distkeras.errors import DataError
from distkeras.spark.job.gpus import configure_backend

Moments = tuple[int, np.ndarray, np.ndarray]  # count, mean, sum of squared deviations
Batches = Iterator[pa.RecordBatch]
MOMENTS = "layer int, rows long, mean array<double>, squares array<double>"
VALUES = "layer int, value float"
TOKENS = "layer int, text binary, number long, occurrences long, documents long"


@dataclass(frozen=True)
class MomentsOf:
    """Computes the moments of a column for one Normalization layer."""

    name: str
    shape: OpenShape  # of a row
    kept: tuple[int, ...]  # the axes of a row that have statistics of their own

    def __call__(self, column: pa.Array) -> Moments | None:
        first = min(self.kept, default=len(self.shape))
        tail: Shape = tuple(length or 0 for length in self.shape[first:])
        if not self.kept:
            column = leaves(column)
        elif depth(column.type) == len(self.shape):  # the axes before the kept ones may have any length
            for _ in range(first):
                column = column.flatten()
        if not len(column):
            return None
        found = row_shape(column, 0) or ()
        if depth(column.type) == len(tail):
            found = tuple(tail[i] if first + i in self.kept else length for i, length in enumerate(found))
        elif fit_shape(found, self.shape) is None:
            raise DataError(f"Column {self.name} has rows of shape {found}, but its layer was built for {self.shape}.")
        values = numbers_of(column, self.name, found).astype(np.float64)
        values = values if depth(column.type) == len(tail) else values.reshape(-1, *tail)
        axes = (0, *(1 + i for i in range(len(tail)) if first + i not in self.kept))
        count = math.prod(values.shape[axis] for axis in axes)
        return count, values.mean(axes).ravel(), values.var(axes).ravel() * count


def combined(parts: Iterable[Moments]) -> Moments:
    """Chan, Golub and LeVeque's update, which stays exact where the mean dwarfs the spread."""

    def pair(this: Moments, that: Moments) -> Moments:
        count, gap = this[0] + that[0], that[1] - this[1]
        return count, this[1] + gap * (that[0] / count), this[2] + that[2] + gap**2 * (this[0] * that[0] / count)

    return reduce(pair, parts)


def moments(layers: Sequence[MomentsOf], batches: Batches) -> Batches:
    """Yield a row of moments for each layer."""
    totals: dict[int, Moments] = {}
    for index, column in _columns(batches):
        if found := layers[index](column):
            totals[index] = combined([totals[index], found]) if index in totals else found
    for index, (count, mean, squares) in totals.items():
        yield _batch(index, rows=pa.array([count]), mean=pa.array([mean]), squares=pa.array([squares]))


def values(names: Sequence[str], batches: Batches) -> Batches:
    """Yield a row for each number, for Spark's own quantiles."""
    for index, column in _columns(batches):
        yield _batch(index, value=pa.array(numbers_of(leaves(column), names[index]).astype(np.float32)))


@dataclass(frozen=True)
class TokensOf:
    name: str
    takes_text: bool
    splitter: bytes | None  # a pickled TextVectorization


def tokens(layers: Sequence[TokensOf], batches: Batches) -> Batches:
    """Yield a row for each token of each batch. A row of the table is a document."""
    splitters = [layer.splitter and _splitter(layer.splitter) for layer in layers]
    for index, column in _columns(batches):
        layer, rows = layers[index], np.arange(len(column))
        while is_list(column.type):
            column, rows = column.flatten(), np.repeat(rows, pc.list_value_length(column).fill_null(0))
        column, rows = column.drop_null(), rows[np.asarray(column.is_valid())]
        if split := splitters[index]:
            words, counts = split(column.to_numpy(zero_copy_only=False))
            column, rows = pa.array(words, pa.binary()), np.repeat(rows, counts)
        found = column.cast(pa.binary()) if layer.takes_text else _integers(column, layer.name)
        table = pa.table({"token": found, "row": rows})
        counted = table.group_by("token", use_threads=False).aggregate([("row", "count"), ("row", "count_distinct")])
        names = "token", "row_count", "row_count_distinct"
        token, occurrences, documents = (counted[name].combine_chunks() for name in names)
        text = token if layer.takes_text else pa.nulls(len(token), pa.binary())
        number = pa.nulls(len(token), pa.int64()) if layer.takes_text else token
        yield _batch(index, text=text, number=number, occurrences=occurrences, documents=documents)


def _integers(column: pa.Array, name: str) -> pa.Array:
    found = numbers_of(column, name, whole=True)
    if found.dtype.kind == "f" and len(fractions := found[found != np.round(found)]):
        raise DataError(f"Column {name} holds {fractions[0]}, but an IntegerLookup takes whole numbers.")
    return pa.array(found.astype(np.int64))


def _splitter(pickled: bytes) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    configure_backend()
    from distkeras.model.preprocessing.internals import split_texts
    from distkeras.replication.pickling import loads

    return partial(split_texts, loads(pickled))


def _columns(batches: Batches) -> Iterator[tuple[int, pa.Array]]:
    for batch in batches:
        for index, column in enumerate(batch.columns):
            if column.null_count < len(column):
                yield index, column.drop_null()


def _batch(layer: int, **columns: Any) -> pa.RecordBatch:
    rows = len(next(iter(columns.values())))
    return pa.RecordBatch.from_pydict({"layer": np.full(rows, layer, np.int32), **columns})
