"""Some rows of a model's embedding tables, with all its other weights: what a step touches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from distkeras.arrays import aligned_empty

if TYPE_CHECKING:
    from distkeras.model.layout import FlatLayout

SparseGradient = tuple[np.ndarray, np.ndarray]  # an embedding's gradient: ids, which may repeat, and a row for each


@dataclass(frozen=True)
class Table:
    """Where an embedding lies in the flat trainable weights."""

    place: int  # among the trainable variables
    start: int
    rows: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.width

    def within(self, weights: np.ndarray) -> np.ndarray:
        return weights[self.start : self.stop].reshape(self.rows, self.width)


@dataclass(frozen=True, eq=False)
class RowSet:
    """Some rows of each table. Its *gathered weights* are the flat weights without the tables' other rows."""

    size: int  # of the flat weights
    tables: Sequence[Table] = ()
    ids: Sequence[np.ndarray] = ()  # of each table: int64, ascending, each once

    def with_ids(self, ids: Sequence[np.ndarray]) -> RowSet:
        """Another set of rows of the same tables. The ids may be in any order, and may repeat."""
        return RowSet(self.size, self.tables, [_unique(each) for each in ids])

    def everything(self) -> RowSet:
        return RowSet(self.size, self.tables, [np.arange(table.rows) for table in self.tables])

    def __or__(self, other: RowSet) -> RowSet:
        return self.with_ids(list(map(np.concatenate, zip(self.ids, other.ids, strict=True))))

    def __sub__(self, other: RowSet) -> RowSet:
        ids = [np.setdiff1d(own, others, assume_unique=True) for own, others in zip(self.ids, other.ids, strict=True)]
        return RowSet(self.size, self.tables, ids)

    @cached_property
    def length(self) -> int:
        """The length of the gathered weights."""
        return self._at(self.size)

    def span(self, start: int, stop: int) -> slice:
        """Where that stretch of the flat weights lies in the gathered weights. It must not cut a row."""
        return slice(self._at(start), self._at(stop))

    def ids_in(self, start: int, stop: int) -> np.ndarray:
        """The ids in a stretch of one table, counted from the stretch's first row."""
        table, ids = next(pair for pair in zip(self.tables, self.ids, strict=True) if start < pair[0].stop)
        first, last = (start - table.start) // table.width, (stop - table.start) // table.width
        return ids[slice(*np.searchsorted(ids, [first, last]))] - first

    def rows(self, gathered: np.ndarray) -> list[np.ndarray]:
        """Each table's rows in the gathered weights, as views."""
        return [gathered[span].reshape(-1, table.width) for table, span in zip(self.tables, self._spans, strict=True)]

    def take(self, weights: np.ndarray) -> np.ndarray:
        """Gather from the flat weights. Without tables, this returns `weights` itself."""
        if not self.tables:
            return weights
        gathered = aligned_empty((self.length,), weights.dtype)
        for whole, own in self._others():
            gathered[own] = weights[whole]
        for table, ids, rows in zip(self.tables, self.ids, self.rows(gathered), strict=True):
            table.within(weights).take(ids, 0, rows, "clip")
        return gathered

    def put(self, weights: np.ndarray, gathered: np.ndarray) -> None:
        for whole, own in self._others():
            weights[whole] = gathered[own]
        for table, ids, rows in zip(self.tables, self.ids, self.rows(gathered), strict=True):
            table.within(weights)[ids] = rows

    def adopt(self, gathered: np.ndarray, other: RowSet, values: np.ndarray) -> None:
        """Copy what both sets have from the other's gathered weights, `values`, into this one's."""
        for (_, own), (_, others) in zip(self._others(), other._others(), strict=True):
            gathered[own] = values[others]
        by_table = zip(self.ids, self.rows(gathered), other.ids, other.rows(values), strict=True)
        for ids, rows, other_ids, given in by_table:
            here, there = in_common(ids, other_ids)
            rows[here] = given[there]

    @cached_property
    def _spans(self) -> list[slice]:
        spans, left_out = [], 0
        for table, ids in zip(self.tables, self.ids, strict=True):
            spans.append(slice(table.start - left_out, table.start - left_out + len(ids) * table.width))
            left_out += (table.rows - len(ids)) * table.width
        return spans

    def _at(self, offset: int) -> int:
        for table, ids, span in zip(self.tables[::-1], self.ids[::-1], self._spans[::-1], strict=True):
            if offset >= table.stop:
                return span.stop + offset - table.stop
            if offset >= table.start:
                return span.start + int(np.searchsorted(ids, (offset - table.start) // table.width)) * table.width
        return offset

    def _others(self) -> Iterator[tuple[slice, slice]]:
        """Where each stretch outside the tables lies in the flat weights, and in the gathered ones."""
        for start, stop in between(self.size, self.tables):
            first = self._at(start)
            yield slice(start, stop), slice(first, first + stop - start)


def no_rows(layout: FlatLayout, places: Sequence[int]) -> RowSet:
    """The set that has no row of the tables at those places among the layout's variables."""
    tables = [Table(place, layout.spans[place].start, *layout.variables[place].shape) for place in places]
    return RowSet(layout.size, tables, [np.zeros(0, np.int64)] * len(tables))


def between(size: int, tables: Sequence[Table]) -> list[tuple[int, int]]:
    """The stretches of the flat weights that are in none of the `tables`."""
    starts, stops = [0, *(table.stop for table in tables)], [*(table.start for table in tables), size]
    return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def in_common(ids: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the ids that both arrays have are in the first, and in the second."""
    return np.intersect1d(ids, others, assume_unique=True, return_indices=True)[1:]


def _unique(ids: np.ndarray) -> np.ndarray:
    """`np.unique`, which from NumPy 2.3 hashes first, and is many times slower for that."""
    ordered = np.sort(ids).astype(np.int64, copy=False)
    return ordered[np.flatnonzero(np.diff(ordered, prepend=-1))]
