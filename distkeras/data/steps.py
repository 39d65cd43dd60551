"""Which rows each synchronous worker has in a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distkeras.data.partitioning import RowAssignment, dealt


class _Gaps(NamedTuple):
    """The skipped rows, in the order of one pass."""

    usable_before: np.ndarray  # for each of them, how many usable rows come before it
    by_worker: list[np.ndarray]  # their positions

    def past(self, numbers: np.ndarray) -> np.ndarray:
        """The positions of the usable rows that have those numbers in the pass."""
        return numbers + np.searchsorted(self.usable_before, numbers, "right")


class StepRows:
    """`shares` has each worker's usable rows. Later rows move up to fill in for those at the `skipped` places."""

    def __init__(self, assignment: RowAssignment, shares: Sequence[int], skipped: np.ndarray) -> None:
        self._assignment, self._shares, self._skipped = assignment, np.array(shares), skipped
        self._gaps = lru_cache(2)(self._gaps_of)
        if assignment.global_batch_size:
            epochs, size = [assignment.first_epoch(sum(shares))], assignment.global_batch_size
        else:
            epochs, size = list(map(assignment.first_epoch, shares, range(len(shares)))), assignment.batch_size
        self._starts, self._lengths = np.array([[each.start, len(each)] for each in epochs]).T[:, :, None]
        self._size = min(size, max(map(len, epochs)))

    def rows_before(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        """Each worker's position in its share before each of an epoch's `steps`, as `[worker, step]`. See `Share`."""
        if not self._assignment.global_batch_size:
            return self._before(epoch, steps)
        workers, lanes = self._assignment.workers, self._assignment.lanes
        ranks, parts = np.arange(workers)[:, None], []
        for pass_, numbers in self._by_pass(self._before(epoch, steps)[0]):
            gaps = self._gaps(pass_)
            rounds, rest = np.divmod(ends := gaps.past(numbers), lanes)
            rows = rounds * dealt(lanes, ranks, workers) + dealt(rest, ranks, workers)
            if len(self._skipped):
                rows -= np.array([np.searchsorted(own, ends) for own in gaps.by_worker])
            parts.append(pass_ * self._shares[:, None] + rows)
        return np.concatenate(parts, axis=1)

    def owners(self, epoch: int, step: int, rows: Sequence[int]) -> np.ndarray:
        """The worker of each row of a step's combined batch, in order, given how many `rows` each worker has in it."""
        counts, (first, stop) = np.asarray(rows), self._before(epoch, np.array([step, step + 1]))[0]
        usable, lanes = self._shares.sum(), self._assignment.lanes
        is_one_round = first % usable % lanes == 0 and stop - first <= min(lanes, usable - first % usable)
        if not self._assignment.global_batch_size or (is_one_round and not len(self._skipped)):
            return np.nonzero(np.arange(counts.max())[:, None] < counts)[1]
        passes = self._by_pass(np.arange(first, stop))
        owners = self._worker_at(np.concatenate([self._gaps(pass_).past(numbers) for pass_, numbers in passes]))
        firsts = [np.flatnonzero(owners == worker)[:count] for worker, count in enumerate(counts)]  # if thinned
        return owners[np.sort(np.concatenate(firsts))]

    def _before(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        """How many usable rows come before those steps: in each share or, with a `global_batch_size`, in them all."""
        return self._starts + epoch * self._lengths + np.minimum(steps * self._size, self._lengths)

    def _by_pass(self, counts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Cut rising counts of usable rows at the ends of passes. Yield each pass, and the counts from its start."""
        passes, numbers = np.divmod(counts, self._shares.sum())
        which, firsts = np.unique(passes, return_index=True)
        return zip(which.tolist(), np.split(numbers, firsts[1:]), strict=True)

    def _gaps_of(self, pass_: int) -> _Gaps:
        if not len(self._skipped):
            return _Gaps(self._skipped, [])
        positions = np.sort(self._assignment.positions(self._skipped, pass_))
        owners, workers = self._worker_at(positions), range(self._assignment.workers)
        return _Gaps(positions - np.arange(len(positions)), [positions[owners == each] for each in workers])

    def _worker_at(self, positions: np.ndarray) -> np.ndarray:
        return positions % self._assignment.lanes % self._assignment.workers
