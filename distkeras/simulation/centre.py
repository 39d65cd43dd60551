"""Wraps the centre, so that calls to it take virtual time and faults can strike in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from distkeras.centre.base import Centre, Change, Ids, RowChange, RowsRead, Standing, Window
from distkeras.embeddings.rows import Rows
from distkeras.protocol.centre import Stored
from distkeras.simulation.state import Fabric, Moment, Passing

T = TypeVar("T")


class SimulatedCentre(Centre):
    """A server or a worker's link moves one shard at a time, in order. The driver, with `rank` None, pays nothing."""

    def __init__(self, inner: Centre, fabric: Fabric, rank: int | None, passing: Passing) -> None:
        super().__init__(inner.shards, fabric.cluster.servers)
        self._link_free_at = 0.0
        self._inner, self._fabric, self._rank, self._passing = inner, fabric, rank, passing

    def read(self, index: int) -> Stored:
        self._pull(index, self.shards[index].nbytes)
        return self._reached().read(index)

    def commit(self, index: int, window: Window, change: Change[T]) -> T | None:
        commit = partial(self._inner.commit, index, window)
        return self._commit(index, window, self.shards[index].nbytes, commit, change)

    def read_rows(self, index: int, ids: Ids) -> RowsRead:
        self._pull(index, self._bytes_of(index, ids))
        return self._reached().read_rows(index, ids)

    def commit_rows(self, index: int, window: Window, read: RowsRead, change: RowChange[T]) -> T | None:
        commit = partial(self._inner.commit_rows, index, window, read)
        return self._commit(index, window, self._bytes_of(index, [rows.ids for rows in read.rows]), commit, change)

    def load_rows(self, index: int, table: int, rows: Rows) -> None:
        self._reached().load_rows(index, table, rows)

    def freeze(self, index: int, *, whole: bool = False) -> Stored:
        return self._reached().freeze(index, whole=whole)

    def frozen_rows(self, index: int) -> Iterator[tuple[int, Iterator[Rows]]]:
        return self._reached().frozen_rows(index)

    def thaw(self, index: int) -> None:
        self._reached().thaw(index)

    def tick(self, worker: int, clock: int | None) -> Standing:
        return self._reached().tick(worker, clock)

    def leave(self, worker: int) -> None:
        self._reached().leave(worker)
        if self._fabric.replay:
            self._fabric.replay.leave(worker)

    def fence(self, worker: int, token: int) -> int:
        return self._reached().fence(worker, token)

    def revise(self, worker: int, revision: int) -> list[int]:
        return self._reached().revise(worker, revision)

    def summaries(self, first: int) -> dict[int, bytes]:
        return self._reached().summaries(first)

    def forget(self, first: int) -> None:
        self._reached().forget(first)

    def _bytes_of(self, index: int, ids: Ids) -> int:
        return sum(len(each) * form.row_bytes for each, form in zip(ids, self.shards[index].tables, strict=True))

    def _pull(self, index: int, size: int) -> None:
        if self._rank is not None:
            self._travel(index, round_trips=1, size=size)
            if self._fabric.replay and index == 0:
                self._fabric.replay.await_pull(self._rank)
        self.note_traffic(size)

    def _commit(
        self, index: int, window: Window, size: int, commit: Callable[[Any], T | None], change: Callable[..., Any]
    ) -> T | None:
        def holding(*stored: Any) -> Any:
            changed = change(*stored)
            self.note_traffic(size, size)
            self._passing(Moment.COMMIT)
            return changed

        self._travel(index, round_trips=2, size=2 * size)  # as with Redis: lease and read, then write
        if self._fabric.replay and index == 0:
            self._fabric.replay.await_commit(window.worker)
        self._reached().standing = None
        result = commit(holding)
        standing = self._inner.standing if index == 0 else None
        try:
            self._passing(Moment.COMMITTED)
        except TimeoutError:  # the reply was lost, so the commit is sent again
            result = commit(holding) or result
        else:
            self.standing = standing or self.standing
        return result

    def _reached(self) -> Centre:
        self._passing(Moment.CENTRE)
        self._inner.token, self._inner.gives_windows = self.token, self.gives_windows
        return self._inner

    def _travel(self, index: int, round_trips: int, size: int) -> None:
        fabric, server = self._fabric, index % self._fabric.cluster.servers
        fabric.scheduler.sleep(2 * round_trips * fabric.cluster.latency)
        now = fabric.scheduler.now
        served = max(now, fabric.servers_free_at[server])
        seconds = size / fabric.cluster.bandwidth
        fabric.servers_free_at[server], self._link_free_at = served + seconds, max(now, self._link_free_at) + seconds
        self.note_queueing(served - now)
        fabric.scheduler.sleep(max(fabric.servers_free_at[server], self._link_free_at) - now)
