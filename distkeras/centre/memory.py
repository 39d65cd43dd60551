"""The central variable in this process, with the guarantees that Redis gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

import numpy as np

from distkeras.centre.base import Centre, Change, Ids, RowChange, RowsRead, Standing, Window
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.errors import LostError
from distkeras.protocol.centre import CentreState, Shard, Stored
from distkeras.protocol.tables import TableSpec

T = TypeVar("T")


@dataclass
class _Contents:
    stored: list[Stored] = field(default_factory=list)
    tables: list[list[Store]] = field(default_factory=list)  # of each shard
    frozen: dict[int, tuple[Stored, list[list[Rows]]]] = field(default_factory=dict)
    tokens: dict[int, int] = field(default_factory=dict)
    clocks: dict[int, int] = field(default_factory=dict)
    summaries: dict[int, bytes] = field(default_factory=dict)
    revisions: dict[int, int] = field(default_factory=dict)
    number: int = 0  # of the centres that were made before this one


class MemoryHost:
    """Where a simulation keeps its centre."""

    def __init__(self) -> None:
        self.contents, self._numbers = _Contents(), count()

    def create_centre(self, state: CentreState) -> Centre:
        """Replace any earlier centre, and return the driver's connection."""
        tables = [[Store(TableSpec("", 0, form)) for form in shard.tables] for shard in state.shards]
        self.contents = _Contents(list(state.stored), tables, number=next(self._numbers))
        return MemoryCentre(state.shards, self, self.contents.number)

    def connect(self, shards: Sequence[Shard]) -> Centre:
        return MemoryCentre(shards, self)

    def wipe(self) -> None:
        self.contents = _Contents()

    def dump(self) -> Callable[[], None]:
        """Return a function that brings back all that is there now."""
        dumped = deepcopy(self.contents)
        return lambda: setattr(self, "contents", dumped)


class MemoryCentre(Centre):
    """Other workers may commit while a `change` runs. It is then called again, as after a lease that has run out."""

    def __init__(self, shards: Sequence[Shard], host: MemoryHost, number: int = 0) -> None:
        super().__init__(shards)
        self._host, self._number = host, number

    def read(self, index: int) -> Stored:
        stored = self._contents().stored[index]
        stored.values.flags.writeable = False
        return stored

    def commit(self, index: int, window: Window, change: Change[T]) -> T | None:
        while True:
            self.check_token(window.worker)
            before = self._contents().stored[index]
            if window.number <= (last := before.windows.get(window.worker, 0)):
                return None
            if window.number > last + 1:
                raise LostError(f"Shard {index} of the central variable has lost commits.")
            values, result = change(self.read(index))
            self.check_token(window.worker)
            if self.is_unchanged(index, before):
                break
        windows = before.windows | {window.worker: window.number}
        self._host.contents.stored[index] = Stored(values, before.commits + 1, before.rows + window.rows, windows)
        if index == 0:
            self._host.contents.summaries[before.commits] = window.summary
            self.standing = None if window.clock is None else self.tick(window.worker, window.clock)
        return result

    def read_rows(self, index: int, ids: Ids) -> RowsRead:
        return RowsRead(self.read(index), list(map(Store.find, self._contents().tables[index], ids)))

    def commit_rows(self, index: int, window: Window, read: RowsRead, change: RowChange[T]) -> T | None:
        def changed(stored: Stored) -> tuple[np.ndarray, tuple[Sequence[Rows], T]]:
            return stored.values, change(stored, self.read_rows(index, [rows.ids for rows in read.rows]).rows)

        if (done := self.commit(index, window, changed)) is None:
            return None
        for store, rows in zip(self._host.contents.tables[index], done[0], strict=True):
            store.put(rows)
        return done[1]

    def load_rows(self, index: int, table: int, rows: Rows) -> None:
        self._contents().tables[index][table].load([rows])

    def freeze(self, index: int, *, whole: bool = False) -> Stored:
        contents = self._contents()
        if index not in contents.frozen:
            rows = [list(store.blocks() if whole else store.changes()) for store in contents.tables[index]]
            contents.frozen[index] = self.read(index), rows
            for store in contents.tables[index]:
                store.forget_changes()
        return contents.frozen[index][0]

    def frozen_rows(self, index: int) -> Iterator[tuple[int, Iterator[Rows]]]:
        if index not in self._contents().frozen:
            raise LostError(f"Shard {index} of the central variable has lost commits.")
        return ((table, iter(blocks)) for table, blocks in enumerate(self._contents().frozen[index][1]) if blocks)

    def thaw(self, index: int) -> None:
        self._contents().frozen.pop(index, None)

    def tick(self, worker: int, clock: int | None) -> Standing:
        self.check_token(worker)
        clocks = self._host.contents.clocks
        clocks[worker] = min(clocks.values(), default=0) if clock is None else clock
        return Standing(min(clocks.values()), self._host.contents.revisions.get(worker, 0))

    def leave(self, worker: int) -> None:
        self._host.contents.clocks.pop(worker, None)

    def fence(self, worker: int, token: int) -> int:
        contents = self._contents()
        contents.tokens[worker] = token
        self.leave(worker)
        return min(stored.windows.get(worker, 0) for stored in contents.stored)

    def revise(self, worker: int, revision: int) -> list[int]:
        self._contents().revisions[worker] = revision
        return [stored.windows.get(worker, 0) for stored in self._contents().stored]

    def summaries(self, first: int) -> dict[int, bytes]:
        return {number: data for number, data in self._host.contents.summaries.items() if number >= first}

    def forget(self, first: int) -> None:
        self._host.contents.summaries = self.summaries(first)

    def check_token(self, worker: int) -> None:
        if self._contents().tokens.get(worker, 0) != self.token:
            raise LostError(f"Worker {worker} has been replaced, and may commit no more.")

    def is_unchanged(self, index: int, before: Stored) -> bool:
        return self._contents().stored[index] is before

    def _contents(self) -> _Contents:
        if not self._host.contents.stored:
            raise LostError("The central variable is gone.")
        if self._host.contents.number < self._number:  # as the stamps show in Redis
            raise LostError("The central variable has lost commits.")
        return self._host.contents
