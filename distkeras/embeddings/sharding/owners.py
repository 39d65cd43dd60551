"""Each row has one owner among the workers, which alone keeps it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from distkeras.embeddings.ids import from_bytes, hashed, no_ids, parts_of, to_bytes
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.messages import (
    exchanged,
    grouped,
    messages_of,
    packed,
    parcels_of,
    rows_from,
    rows_parcel,
)
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import TableSpec
from distkeras.transport.collectives import Exchange


class OwnedRows:
    """This worker's part of each table: the ids whose hashes are in `hashes_of(rank, workers)`.

    All workers call the same methods in the same order, except that `serve` stands for any number of `fetch`.
    """

    def __init__(
        self, exchange: Exchange, specs: Sequence[TableSpec], before_growing: Callable[[int], None] = lambda _: None
    ) -> None:
        self.exchange, self.specs, self.before_growing = exchange, specs, before_growing
        self.stores = [Store(spec, before_growing) for spec in specs]

    def owners(self, ids: np.ndarray) -> np.ndarray:
        return parts_of(hashed(ids), self.exchange.workers)

    def by_owner(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each worker, the indices of the ids that it owns."""
        order, bounds = grouped(self.owners(ids), self.exchange.workers)
        return [order[start:stop] for start, stop in pairwise(bounds)]

    def fetch(self, ids: Sequence[np.ndarray], *, state: bool = True) -> list[Rows]:
        """Get a copy of what the owners have for those ids of each table, in the order of the ids."""
        if not self.specs or self.exchange.workers == 1:
            return [store.find(each, state=state) for store, each in zip(self.stores, ids, strict=True)]
        routes = list(map(self.by_owner, ids))
        asking = [[[to_bytes(each[part])] for part in route] for each, route in zip(ids, routes, strict=True)]
        asked = self.exchange.all_to_all(messages_of(asking, self.exchange.workers))
        found = []
        for spec, each, route, parcels in zip(self.specs, ids, routes, self._answer(asked, state), strict=True):
            shape = spec.format.shape if state else (1, spec.format.width)
            count = len(each)
            rows = Rows(
                each, np.empty(count, np.int64), np.empty(count, bool), np.empty((count, *shape), spec.format.dtype)
            )
            for part, parcel in zip(route, parcels, strict=True):
                for array, data in zip(rows.arrays[1:], parcel, strict=True):
                    array[part] = data.view(array.dtype).reshape(-1, *array.shape[1:])
            found.append(rows)
        return found

    def serve(self) -> None:
        """Give other workers the vectors that they `fetch`, until all have called this."""
        if self.specs:
            while any(map(len, asked := self.exchange.all_to_all([packed([])] * self.exchange.workers))):
                self._answer(asked, state=False)

    def send_home(self, rows: Sequence[Rows]) -> list[list[Rows]]:
        """Send those rows to their owners. Returns `arrived[table][sender]`, which lasts until the next exchange."""
        parcels = [[rows_parcel(each[part]) for part in self.by_owner(each.ids)] for each in rows]
        arrived = zip(self.specs, exchanged(self.exchange, parcels), strict=True)
        return [[rows_from(parcel, spec.format) for parcel in each] for spec, each in arrived]

    def _answer(self, messages: Sequence[np.ndarray], state: bool) -> Sequence[Sequence[Sequence[np.ndarray]]]:
        """A worker that only serves has sent an empty message."""
        nothing = packed(to_bytes(no_ids(spec.format.has_texts)) for spec in self.specs)
        asked, answers = parcels_of([each if len(each) else nothing for each in messages], len(self.specs)), []
        for store, parcels in zip(self.stores, asked, strict=True):
            ids = [from_bytes(data, store.format.has_texts) for [data] in parcels]
            rows, ends = store.find(np.concatenate(ids), state=state), np.cumsum([0, *map(len, ids)])
            answers.append([rows[start:stop].arrays[1:] for start, stop in pairwise(ends.tolist())])
        return exchanged(self.exchange, answers)
