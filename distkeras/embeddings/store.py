"""A table, or a part of one, in this process's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from distkeras.embeddings.ids import HASHES, LookUp, hashed, hashes_of, parts_of
from distkeras.embeddings.index import Index, grow
from distkeras.embeddings.rows import BLOCK_BYTES, Rows, first_values
from distkeras.protocol.tables import RowFormat, TableSpec

_AT_ONCE = 2**20  # ids that are hashed or sorted together
_ID_BYTES = 40  # about what an integer id takes beside its row


class Store:
    """Implements `rows.Table`, and can be trained. An id that has no row yet takes no memory for one.

    `before_growing` is told how many more bytes the rows are about to take, and may raise. Nothing has changed then.
    """

    def __init__(self, spec: TableSpec, before_growing: Callable[[int], None] = lambda _: None) -> None:
        self.spec, self._before_growing = spec, before_growing
        self._index = Index(spec.format.has_texts)
        # These three are by place, and each has a last entry to spare, for the place -1.
        self._counts, self._changed = np.zeros(1, np.int64), np.zeros(1, bool)
        self._rows = np.zeros(1, np.int32)  # in `_values`, whose first row stays zeros, for the ids that have none
        self._values = np.zeros((1, *spec.format.shape), spec.format.dtype)
        self.rows = 0  # how many ids have one

    def __len__(self) -> int:
        """The number of ids, with or without a row."""
        return len(self._index)

    @property
    def format(self) -> RowFormat:
        return self.spec.format

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._index, self._counts, self._changed, self._rows, self._values))

    def find(self, ids: np.ndarray, *, state: bool = True) -> Rows:
        return self.read(ids, self._index.find(ids), state=state)

    def see(self, look_up: LookUp) -> np.ndarray:
        """Count a training step's look-ups, and make the rows that are due. Returns the places, which never change."""
        if not self.spec.trains:
            return self._index.find(look_up.ids)
        places = self._add(look_up.ids)
        self._counts[places] = counts = self._counts[places] + look_up.counts
        self._changed[places] = True
        if len(due := np.flatnonzero((self._rows[places] == 0) & (counts >= self.spec.min_count))):
            self._values[self._new_rows(places[due])] = first_values(self.spec, look_up.ids[due])
        return places

    def read(self, ids: np.ndarray, places: np.ndarray, *, state: bool = True) -> Rows:
        """A copy of what those ids have, which are at those places."""
        rows = self._rows[places]
        return Rows(
            ids, self._counts[places], rows > 0, self._values.take(rows, 0) if state else self._values[rows, :1]
        )

    def write(self, places: np.ndarray, values: np.ndarray) -> None:
        """Replace the values at places that `see` has returned. An id that has no row still has none."""
        if self.spec.trains:
            self._values[self._rows[places]] = values
            self._values[0], self._changed[places] = 0, True

    def put(self, rows: Rows, *, is_change: bool = True) -> None:
        """Add those ids, or replace what it has for them."""
        places = self._add(rows.ids)
        self._new_rows(places[rows.made & (self._rows[places] == 0)])
        self._counts[places], self._changed[places] = rows.counts, is_change
        self._values[self._rows[places]] = rows.values
        self._values[0] = 0

    def load(self, blocks: Iterable[Rows]) -> None:
        """Take in rows that are stored already, and so do not count as changed."""
        for block in blocks:
            self.put(block, is_change=False)

    def blocks(self, hashes: range = HASHES, *, state: bool = True) -> Iterator[Rows]:
        return self._in_order(np.ones(len(self), bool), hashes, state)

    def changes(self) -> Iterator[Rows]:
        """Like `blocks`, of the ids that have changed since `forget_changes`."""
        return self._in_order(self._changed[: len(self)].copy(), HASHES, True)

    def count_changes(self) -> int:
        return int(np.count_nonzero(self._changed[: len(self)]))

    def forget_changes(self) -> None:
        self._changed[:] = False

    def _add(self, ids: np.ndarray) -> np.ndarray:
        ids_lack, rows_lack = len(self) + len(ids) >= len(self._counts), self.rows + len(ids) >= len(self._values)
        if ids_lack or rows_lack:
            row_bytes = ids_lack * _ID_BYTES + rows_lack * self.format.row_bytes
            self._before_growing((len(ids) + len(self) // 32) * row_bytes)
            for array in (self._counts, self._changed, self._rows):
                grow(array, len(self) + len(ids) + 1)
            grow(self._values, self.rows + len(ids) + 1)
        return self._index.add(ids)

    def _new_rows(self, places: np.ndarray) -> slice:
        new = slice(self.rows + 1, self.rows + 1 + len(places))
        self._rows[places], self.rows = np.arange(new.start, new.stop), self.rows + len(places)
        return new

    def _in_order(self, chosen: np.ndarray, hashes: range, state: bool) -> Iterator[Rows]:
        """Sort the chosen places a part at a time, so that sorting takes one byte for each id."""
        parts = 255 if np.count_nonzero(chosen) > _AT_ONCE else 1
        part_at = np.full(len(chosen), parts, np.uint8)
        for first in range(0, len(chosen), _AT_ONCE):
            places = first + np.flatnonzero(chosen[first : first + _AT_ONCE])
            part_at[places] = parts_of(hashed(self._index.ids[places]), parts)
        length = max(BLOCK_BYTES // (self.format.row_bytes + _ID_BYTES), 1)
        for part in range(parts):
            span = hashes_of(part, parts)
            if (start := max(span.start, hashes.start)) < (stop := min(span.stop, hashes.stop)):
                places = np.flatnonzero(part_at == part)
                own = hashed(self._index.ids[places])
                inside = (own >= np.uint64(start)) & (own <= np.uint64(stop - 1))
                places = places[inside][np.argsort(own[inside], kind="stable")]
                for first in range(0, len(places), length):
                    block = places[first : first + length]
                    yield self.read(self._index.ids[block], block, state=state)
