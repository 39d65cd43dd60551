"""The rows that a worker trains on by itself for a while, and how their owners take the changes in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from distkeras.embeddings.ids import LookUp, hashed, joined, no_ids
from distkeras.embeddings.rows import Rows, first_values
from distkeras.embeddings.sharding.messages import rows_from, rows_parcel
from distkeras.embeddings.sharding.owners import OwnedRows
from distkeras.embeddings.store import Store

_PARTS = "ids", "counts", "made", "values"  # of `rows_parcel`


class WindowRows:
    """Working copies of the rows that a worker has looked up in one window. The owners' rows stay as they are."""

    def __init__(self, owned: OwnedRows, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """With `arrays`, it goes on from what `as_arrays` has returned."""
        self._owned, self._ids = owned, [no_ids(spec.format.has_texts) for spec in owned.specs]
        self.stores = [Store(spec, owned.before_growing) for spec in owned.specs]
        for table, spec in enumerate(owned.specs):
            if arrays and f"rows/{table}/ids" in arrays:
                parcel = [arrays[f"rows/{table}/{part}"].reshape(-1).view(np.uint8) for part in _PARTS]
                self._take(table, rows_from(parcel, spec.format))

    def rows(self) -> list[Rows]:
        return [store.find(ids) for store, ids in zip(self.stores, self._ids, strict=True)]

    def fetch(self, steps: Sequence[Sequence[LookUp]]) -> None:
        """Get what those steps look up, as far as it is not here yet. A worker without steps calls this too."""
        wanted = []
        for table, store in enumerate(self.stores):
            ids = joined([look_ups[table] for look_ups in steps])[0].ids if steps else self._ids[table][:0]
            wanted.append(ids[store.find(ids, state=False).counts == 0] if len(store) else ids)
        for table, rows in enumerate(self._owned.fetch(wanted)):
            self._take(table, rows)

    def hand_in(self, shares: Sequence[int], rounds: int = 1) -> None:
        """End the window: each row becomes the mean of the workers' copies, weighted by their `shares`.

        A worker that has not looked a row up counts with the row as it was. More `rounds` make smaller messages.
        """
        if not self.stores:
            return
        turns = [hashed(ids) % np.uint64(rounds) for ids in self._ids] if rounds > 1 else None
        for turn in range(rounds):
            chosen = [ids[own == turn] for ids, own in zip(self._ids, turns, strict=True)] if turns else self._ids
            sent = [store.find(ids) for store, ids in zip(self.stores, chosen, strict=True)]
            for store, copies in zip(self._owned.stores, self._owned.send_home(sent), strict=True):
                if store.spec.trains:
                    _average(store, copies, shares)

    def _take(self, table: int, rows: Rows) -> None:
        """Only the ids of a table that trains are noted, as no others go back."""
        self.stores[table].put(rows)
        if self.stores[table].spec.trains:
            self._ids[table] = np.concatenate([self._ids[table], rows.ids])


def as_arrays(tables: Sequence[Rows]) -> dict[str, np.ndarray]:
    """A window's rows, for `WorkerState.carried`."""
    parcels = enumerate(map(rows_parcel, tables))
    return {f"rows/{table}/{part}": array for table, each in parcels for part, array in zip(_PARTS, each, strict=True)}


def _average(store: Store, copies: Sequence[Rows], shares: Sequence[int]) -> None:
    """The workers' counts add up, which may make a row that none of them has made.

    The mean is not taken as a sum of changes, whose rounding could make an optimizer's mean square negative.
    """
    (ids, counts), places = joined([LookUp(each.ids, each.counts) for each in copies])
    before = store.find(ids)
    counts -= (np.bincount(places, minlength=len(ids)) - 1) * before.counts
    made, values = before.made | (counts >= store.spec.min_count), before.values
    if len(new := np.flatnonzero(made & ~before.made)):
        values[new] = first_values(store.spec, ids[new])
    by_worker = np.split(places, np.cumsum([len(each) for each in copies[:-1]]))
    unchanged = np.full(len(ids), sum(shares))
    for copy, own, share in zip(copies, by_worker, shares, strict=True):
        unchanged[own] -= share * copy.made
    values *= (unchanged / sum(shares)).astype(values.dtype)[:, None, None]
    for copy, own, share in zip(copies, by_worker, shares, strict=True):
        values[own] += copy.values * (share / sum(shares))  # zeros where the worker has no row
    store.put(Rows(ids, counts, made, values))
