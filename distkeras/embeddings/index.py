"""A hash table that numbers ids, many at a time. A `dict` would take more memory for an id than a narrow row does."""

from __future__ import annotations

import numpy as np

from distkeras.embeddings.ids import hashed, no_ids

_PROBES = np.arange(4)  # cells that are looked at in one go
_SMALLEST = 2**10  # cells
_AT_ONCE = 2**16  # ids, when all are entered anew


class Index:
    """Gives each id a *place*: 0 for the first that was added, and so on. Open addressing, with linear probing."""

    def __init__(self, has_texts: bool) -> None:
        self._ids, self._count = no_ids(has_texts), 0
        self._cells = np.full(_SMALLEST, -1, np.int32)  # places; at most half are taken

    def __len__(self) -> int:
        return self._count

    @property
    def ids(self) -> np.ndarray:
        """By place. It is a view, which must not be kept while ids are added."""
        return self._ids[: self._count]

    @property
    def nbytes(self) -> int:
        return self._ids.nbytes + self._cells.nbytes

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The place of each id, or -1."""
        if not self._count:
            return np.full(len(ids), -1)
        return self._cells[self._probe(ids, self._homes(ids))].astype(np.int64)

    def add(self, ids: np.ndarray) -> np.ndarray:
        """The place of each id, of which none may repeat. Those that are new get the next places, in their order."""
        if 2 * (self._count + len(ids)) > len(self._cells):
            self._spread(self._count + len(ids))
        grow(self._ids, self._count + len(ids))
        cells = self._probe(ids, self._homes(ids))
        places = self._cells[cells].astype(np.int64)
        if len(new := np.flatnonzero(places < 0)):
            places[new] = np.arange(self._count, self._count + len(new))
            self._ids[self._count : self._count + len(new)] = ids[new]
            self._count += len(new)
            self._enter(places[new], cells[new])
        return places

    def _homes(self, ids: np.ndarray) -> np.ndarray:
        """The lowest bits of the hash, since the highest are alike in one worker's ids."""
        return hashed(ids).view(np.int64) & (len(self._cells) - 1)

    def _probe(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """From each start on, the first cell that has the id or is empty."""
        found, pending, mask = np.empty(len(ids), np.int64), np.arange(len(ids)), len(self._cells) - 1
        while len(pending):
            places = self._cells[(starts[:, None] + _PROBES) & mask]
            ends = (places < 0) | (self._ids[places] == ids[:, None])
            found[pending] = (starts + ends.argmax(axis=1)) & mask
            goes_on = np.flatnonzero(~ends.any(axis=1))
            pending, ids, starts = pending[goes_on], ids[goes_on], starts[goes_on] + len(_PROBES)
        return found

    def _enter(self, places: np.ndarray, cells: np.ndarray) -> None:
        """Put each place in its empty cell. Where several want one cell, all but one look further."""
        while True:
            self._cells[cells] = places
            if not len(lost := np.flatnonzero(self._cells[cells] != places)):
                return
            places = places[lost]
            cells = self._probe(self._ids[places], cells[lost])

    def _spread(self, count: int) -> None:
        self._cells = np.full(1 << (2 * count - 1).bit_length(), -1, np.int32)
        for first in range(0, self._count, _AT_ONCE):
            ids = self.ids[first : first + _AT_ONCE]
            self._enter(np.arange(first, first + len(ids)), self._probe(ids, self._homes(ids)))


def grow(array: np.ndarray, length: int) -> None:
    """Make room in place for that many rows, and a little more. A large array is not copied for it."""
    if length > len(array):
        array.resize((length + length // 32 + 256, *array.shape[1:]), refcheck=False)
