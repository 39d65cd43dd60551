"""What a call to the central variable costs in virtual time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from distkeras.protocol.centre import Stored
from distkeras.simulation.fabric import Fabric, Moment, Passing
from distkeras.transport.centre import Centre, Window

T = TypeVar("T")


class SimulatedCentre(Centre):
    """A server moves one shard at a time, in order of arrival. `rank` None is the driver, who pays nothing."""

    def __init__(self, inner: Centre, fabric: Fabric, rank: int | None, passing: Passing) -> None:
        super().__init__(inner.shards)
        self._inner, self._fabric, self._rank, self._passing = inner, fabric, rank, passing

    def read(self, index: int) -> Stored:
        if self._rank is not None:
            self._travel(index, round_trips=1, transfers=1)
            if self._fabric.replay and index == 0:
                self._fabric.replay.await_pull(self._rank, self._fabric.scheduler)
        self.bytes_in += self.shards[index].nbytes
        return self._reached().read(index)

    def commit(self, index: int, window: Window, change: Callable[[Stored], tuple[np.ndarray, T]]) -> T | None:
        def holding(stored: Stored) -> tuple[np.ndarray, T]:
            changed = change(stored)
            self.bytes_in += stored.values.nbytes
            self.bytes_out += stored.values.nbytes
            self._passing(Moment.COMMIT)
            return changed

        self._travel(index, round_trips=3, transfers=2)  # as with Redis: lease, read, write
        if self._fabric.replay and index == 0:
            self._fabric.replay.await_commit(window.worker, self._fabric.scheduler)
        result = self._reached().commit(index, window, holding)
        try:
            self._passing(Moment.COMMITTED)
        except TimeoutError:  # the reply was lost, so the commit is sent again
            result = self._inner.commit(index, window, holding) or result
        return result

    def tick(self, worker: int, clock: int | None) -> int:
        return self._reached().tick(worker, clock)

    def leave(self, worker: int) -> None:
        self._reached().leave(worker)
        if self._fabric.replay:
            self._fabric.replay.leave(worker)

    def fence(self, worker: int, token: int) -> int:
        return self._reached().fence(worker, token)

    def summaries(self, first: int) -> dict[int, bytes]:
        return self._reached().summaries(first)

    def forget(self, first: int) -> None:
        self._reached().forget(first)

    def _reached(self) -> Centre:
        self._passing(Moment.CENTRE)
        self._inner.token, self._inner.gives_windows = self.token, self.gives_windows
        return self._inner

    def _travel(self, index: int, round_trips: int, transfers: int) -> None:
        fabric, server = self._fabric, index % self._fabric.cluster.servers
        fabric.scheduler.sleep(2 * round_trips * fabric.cluster.latency)
        now = fabric.scheduler.now
        served = max(now, fabric.servers_free_at[server])
        fabric.servers_free_at[server] = served + transfers * self.shards[index].nbytes / fabric.cluster.bandwidth
        self.queued_seconds += served - now
        fabric.scheduler.sleep(fabric.servers_free_at[server] - now)
