"""The rows of AllReduce's steps, fetched a step ahead: Agarwal et al., "BagPipe", 2023.

The order of the batches is known, so the owners are sent the ids of many steps at once. While a step computes, they
send the rows of the next, except those that this step changes. Those follow when it has ended, so no row is stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from distkeras.embeddings.ids import LookUp, from_bytes, joined, to_bytes
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.messages import (
    INDEX,
    Parcel,
    SparseGradient,
    exchanged,
    messages_of,
    parcels_of,
)
from distkeras.embeddings.sharding.owners import OwnedRows
from distkeras.embeddings.store import Store

T = TypeVar("T")


class Prefetcher:
    """Gives each step its rows, takes its gradients to the workers that step them, and keeps what it has written.

    If `owns_rows`, a step has the vectors that it looks up, and the whole of this worker's rows that any worker looks
    up. If not, every worker gets the whole of all the rows of the combined batch.
    """

    def __init__(self, owned: OwnedRows, *, owns_rows: bool) -> None:
        self._owned, self._exchange, self._owns_rows = owned, owned.exchange, owns_rows
        self._tables: list[_TableStep] = []  # of the step under way

    def steps(self, blocks: Iterable[Sequence[tuple[T, Sequence[LookUp]]]]) -> Iterator[tuple[T, list[Rows]]]:
        """Yield each step with its rows, and store those when the caller returns. All workers' blocks are as long."""
        begun = self._begun(blocks)
        upcoming = next(begun, None)
        while upcoming:
            step, self._tables, early = upcoming
            rows = self._completed(early())
            upcoming = next(begun, None)
            yield step, rows
            for table, written in zip(self._tables, rows, strict=True):
                table.write(written)

    def ids(self, table: int) -> np.ndarray:
        """The ids of the rows of the step under way."""
        return self._tables[table].ids

    def hand_in(self, tables: Sequence[int], gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        """See `Collectives.hand_in`. It is only for steps that own their rows."""
        steps = [self._tables[table] for table in tables]
        arrived = exchanged(self._exchange, list(map(_TableStep.for_owners, steps, gradients)))
        return list(map(_TableStep.from_workers, steps, arrived, [rows for _, rows in gradients]))

    def _begun(
        self, blocks: Iterable[Sequence[tuple[T, Sequence[LookUp]]]]
    ) -> Iterator[tuple[T, list[_TableStep], Callable[[], list[np.ndarray]]]]:
        """Count each step's look-ups, and begin to send the rows that the step before it leaves alone."""
        before: Sequence[_TableStep | None] = [None] * len(self._owned.stores)
        rank, workers = self._exchange.rank, self._exchange.workers
        for block in blocks:
            steps, look_ups = zip(*block, strict=True)
            for step, *requests in zip(steps, *self._requests(list(zip(*look_ups, strict=True))), strict=True):
                each_table = zip(self._owned.stores, requests, before, strict=True)
                before = tables = [_TableStep(*each, rank, state=not self._owns_rows) for each in each_table]
                yield step, tables, self._exchange.post(messages_of([each.early() for each in tables], workers))

    def _completed(self, early: Sequence[np.ndarray]) -> list[Rows]:
        """The step's rows. It takes a round only if the step before has changed a row that another worker needs."""
        rows, has_late = [table.read() for table in self._tables], False
        for table, own, parcels in zip(self._tables, rows, parcels_of(early, len(rows)), strict=True):
            table.fill(own, parcels)
            has_late = has_late or any(flag[0] for *_, flag in parcels)
        if has_late:
            late = exchanged(self._exchange, [table.late() for table in self._tables])
            for table, own, parcels in zip(self._tables, rows, late, strict=True):
                table.fill(own, parcels)
        return rows

    def _requests(self, look_ups: Sequence[Sequence[LookUp]]) -> list[list[_Lists]]:
        """Send `look_ups[table][step]` to the owners. Returns the lists of `_TableStep` for each table and step."""
        if not self._owns_rows:
            look_ups = self._combined(look_ups)
        sent = list(map(self._by_owner, look_ups))
        arrived = self._swapped(sent)
        return [
            _by_step([*asked, *(each._replace(counts=np.zeros_like(each.counts)) for each in asking)])
            for asked, asking in zip(arrived, sent, strict=True)
        ]

    def _combined(self, look_ups: Sequence[Sequence[LookUp]]) -> list[list[LookUp]]:
        """The look-ups of the combined batches. Only an id's owner has its count, so that it is counted once."""
        combined = []
        for arrived in self._swapped([[_Lists.of(steps)] * self._exchange.workers for steps in look_ups]):
            steps = [joined([LookUp(each.ids, each.counts)])[0] for each in _by_step(arrived)]
            combined.append([LookUp(i, n * (self._owned.owners(i) == self._exchange.rank)) for i, n in steps])
        return combined

    def _by_owner(self, steps: Sequence[LookUp]) -> list[_Lists]:
        """For each worker, its ids in each step."""
        ids, counts, sizes = _Lists.of(steps)
        keys = self._owned.owners(ids) * len(steps) + np.repeat(np.arange(len(steps)), sizes)
        return _grouped(ids, counts, keys, (self._exchange.workers, len(steps)))

    def _swapped(self, lists: Sequence[Sequence[_Lists]]) -> list[list[_Lists]]:
        """Send `lists[table][worker]`. What arrives has the same form, and lasts until the next round."""
        parcels = [[(to_bytes(ids), counts.astype(INDEX), sizes) for ids, counts, sizes in each] for each in lists]
        return [
            [_Lists(from_bytes(a, spec.format.has_texts), b.view(INDEX), c.view(np.int64)) for a, b, c in arrived]
            for spec, arrived in zip(self._owned.specs, exchanged(self._exchange, parcels), strict=True)
        ]


class _Lists(NamedTuple):
    """Several look-ups, end to end."""

    ids: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray  # of each look-up

    @classmethod
    def of(cls, look_ups: Sequence[LookUp]) -> _Lists:
        ids, counts = map(np.concatenate, zip(*look_ups, strict=True))
        return cls(ids, counts, np.array([len(each.ids) for each in look_ups], np.int64))


def _by_step(lists: Sequence[_Lists]) -> list[_Lists]:
    """Transpose: from a look-up for each step in each of `lists`, to one for each of `lists` in each step."""
    ids, counts, sizes = map(np.concatenate, zip(*lists, strict=True))
    shape = len(lists[0].sizes), len(lists)
    return _grouped(ids, counts, np.repeat(np.arange(sizes.size).reshape(shape).T, sizes), shape)


def _grouped(ids: np.ndarray, counts: np.ndarray, keys: np.ndarray, shape: tuple[int, int]) -> list[_Lists]:
    """Sort ids into a grid of look-ups, where `keys` has the flat index of each one's cell. Returns the grid's rows."""
    cells = shape[0] * shape[1]
    order = np.argsort(keys.astype(np.min_scalar_type(cells)), kind="stable")  # NumPy sorts up to 16 bits by radix
    ids, counts, sizes = ids[order], counts[order], np.bincount(keys, minlength=cells).reshape(shape)
    spans = pairwise([0, *sizes.sum(axis=1).cumsum().tolist()])
    return [_Lists(ids[start:stop], counts[start:stop], row) for (start, stop), row in zip(spans, sizes, strict=True)]


class _TableStep:
    """One table in one step, at one worker.

    It is made from two lists of ids for each worker: first those that each asks of this worker, with their counts, and
    then those that this worker asks of each. Both ends have a list, so a message names an id by its position there.
    """

    def __init__(self, store: Store, lists: _Lists, before: _TableStep | None, rank: int, *, state: bool) -> None:
        self._store, self._state, workers = store, state, len(lists.sizes) // 2
        (self.ids, counts), indices = joined([LookUp(lists.ids, lists.counts)])
        sizes = lists.sizes.reshape(2, workers)
        split = int(sizes[0].sum())
        self._asked, self._asking = _Entries(indices[:split], sizes[0]), _Entries(indices[split:], sizes[1])
        self._is_owned, self._places = counts > 0, np.full(len(counts), -1)
        self._places[self._is_owned] = store.see(LookUp(self.ids[self._is_owned], counts[self._is_owned]))
        is_late = np.zeros(split, bool)
        if before and store.spec.trains and len(before.ids):
            is_late = before.ids.take(np.searchsorted(before.ids, lists.ids[:split]), mode="clip") == lists.ids[:split]
        is_early, own = ~is_late, slice(*self._asked.bounds[rank : rank + 2])
        is_early[own] = is_late[own] = False
        self._early, self._late = np.flatnonzero(is_early), np.flatnonzero(is_late)

    def early(self) -> list[Parcel]:
        """For each worker, the rows that can be sent now, and whether any worker has more to wait for."""
        flag = np.array([len(self._late) > 0])
        return [(*parcel, flag) for parcel in self._parcels(self._early)]

    def late(self) -> list[Parcel]:
        return self._parcels(self._late)

    def read(self) -> Rows:
        """The step's rows, of which only this worker's own are filled in."""
        return self._store.read(self.ids, self._places)

    def fill(self, rows: Rows, parcels: Sequence[Parcel]) -> None:
        indices, data = self._asking.joined(parcels)
        values = rows.values if self._state else rows.values[:, :1]
        values[indices], rows.made[indices] = data.view(values.dtype).reshape(-1, *values.shape[1:]), True

    def write(self, rows: Rows) -> None:
        """A row that the next step has made meanwhile must keep its first values."""
        kept = np.flatnonzero(self._is_owned & rows.made)
        self._store.write(self._places[kept], rows.values.take(kept, 0))

    def for_owners(self, gradient: SparseGradient) -> list[Parcel]:
        """Rows that this worker has not looked up come first, with the entry -1, and are left out."""
        entry_of = np.full(len(self.ids), -1)
        entry_of[self._asking.indices] = np.arange(len(self._asking.indices))
        entries = entry_of[gradient[0]]
        order = np.argsort(entries, kind="stable")
        return self._asking.parcels(entries[order], gradient[1].take(order, 0))

    def from_workers(self, parcels: Sequence[Parcel], like: np.ndarray) -> SparseGradient:
        indices, data = self._asked.joined(parcels)
        return indices, data.view(like.dtype).reshape(-1, like.shape[1])

    def _parcels(self, entries: np.ndarray) -> list[Parcel]:
        """Nothing is sent for an id that has no row."""
        indices = self._asked.indices[entries]
        rows = self._store.read(indices, self._places[indices], state=self._state)
        if not rows.made.all():
            return self._asked.parcels(entries[rows.made], rows.values[rows.made])
        return self._asked.parcels(entries, rows.values)


class _Entries:
    """A list of ids for each worker, end to end. `indices` has the index of each entry in the step's rows."""

    def __init__(self, indices: np.ndarray, sizes: np.ndarray) -> None:
        self.indices, self.bounds = indices, [0, *sizes.cumsum().tolist()]

    def parcels(self, entries: np.ndarray, values: np.ndarray) -> list[Parcel]:
        """Divide values for those entries, which must ascend, among the workers."""
        spans = zip(self.bounds, pairwise(np.searchsorted(entries, self.bounds).tolist()), strict=False)
        return [((entries[start:stop] - first).astype(INDEX), values[start:stop]) for first, (start, stop) in spans]

    def joined(self, parcels: Sequence[Parcel]) -> tuple[np.ndarray, np.ndarray]:
        """Join the `parcels` from each worker. Returns indices into the step's rows, and the bytes of their values."""
        entries = [parcel[0].view(INDEX) + first for parcel, first in zip(parcels, self.bounds, strict=False)]
        return self.indices[np.concatenate(entries)], np.concatenate([parcel[1] for parcel in parcels])
