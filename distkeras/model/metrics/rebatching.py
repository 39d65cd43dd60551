"""Cuts recorded updates into the batches of `evaluate`, which do not end where a partition does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distkeras.model.metrics.plain_data import Outline
from distkeras.model.metrics.tally import Entry, Kind, Tally, with_entries


def in_full_batches(tally: Tally, states: Iterable[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    """The same states, for metrics to which it matters where a batch ends, such as a moving average.

    An update is cut only if it is its metric's only one in the batch, and each of its tensors has the batch's rows.
    """
    cutters = [_Cutter(place, batch_size) for place in range(len(tally.replayed))]
    for state in states:
        entries: list[Entry] = []
        batch: list[Entry] = []
        for entry in tally.entries(state):
            if entry.kind is not Kind.BATCH_END:
                batch.append(entry)
                continue
            calls = Counter(each.metric for each in batch if each.kind is not Kind.READ)
            for each in batch:
                is_whole = each.kind is Kind.UPDATE and calls[each.metric] == 1
                if each.kind is Kind.READ:  # evaluating changes no weight
                    entries.append(each)
                else:
                    entries += cutters[each.metric].add(each, int(entry.data) if is_whole else None)
            batch = []
        yield with_entries(tally.values(state), [*entries, *batch])
    yield with_entries(tally.empty(), [entry for cutter in cutters for entry in cutter.rest()])


class _Cutter:
    """Holds one metric's rows that do not yet fill a batch."""

    def __init__(self, place: int, batch_size: int) -> None:
        self._place, self._size = place, batch_size
        self._outline = Outline(None, [])
        self._arrays: list[np.ndarray] = []

    def add(self, entry: Entry, rows: int | None) -> list[Entry]:
        """Take in an update of so many `rows`, and return those that are ready."""
        if rows is None or (rows == self._size and not self._arrays):
            return [*self.rest(), entry]
        outline, arrays = Outline.unpacked(entry.data)
        if not arrays or any(array.shape[:1] != (rows,) for array in arrays):
            return [*self.rest(), entry]
        ready = []
        if self._arrays and (outline, _rows(arrays)) == (self._outline, _rows(self._arrays)):
            arrays = list(map(np.concatenate, zip(self._arrays, arrays, strict=True)))
        else:
            ready = self.rest()
        self._outline = outline
        while len(arrays[0]) >= self._size:
            ready.append(self._update([array[: self._size] for array in arrays]))
            arrays = [array[self._size :] for array in arrays]
        self._arrays = arrays if len(arrays[0]) else []
        return ready

    def rest(self) -> list[Entry]:
        arrays, self._arrays = self._arrays, []
        return [self._update(arrays)] if arrays else []

    def _update(self, arrays: list[np.ndarray]) -> Entry:
        return Entry(Kind.UPDATE, self._place, self._outline.packed(arrays))


def _rows(arrays: list[np.ndarray]) -> list[Any]:
    return [array.shape[1:] for array in arrays]
