"""The transports between simulated processes: the control link, the collectives and the row servers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from greenlet import getcurrent

from distkeras.errors import LostError
from distkeras.protocol.commands import Command
from distkeras.protocol.reports import Answer, FromWorker, Report
from distkeras.protocol.schedules import FetchedRows, RowFetch
from distkeras.simulation.scheduler import Scheduler
from distkeras.simulation.state import Fabric, Moment, Passing, Round
from distkeras.transport.collectives import Arrival, Exchange
from distkeras.transport.queues import Inbox, Interrupted
from distkeras.work_stealing.row_server import Serve


class SimulatedLink:
    """A worker's end of the control link, as `workers.context.Link`. Its messages take no time."""

    def __init__(self, rank: int, scheduler: Scheduler, hear: Callable[[FromWorker], None], passing: Passing) -> None:
        self._rank, self._scheduler, self._hear, self._passing = rank, scheduler, hear, passing
        self._arrived: deque[Command] = deque()
        self._inbox = Inbox()
        self._waiters: list[Any] = []
        self.cancelled: set[Any] = set()  # greenlets in the background that are to end

    def deliver(self, command: Command) -> None:
        """The driver sends a command by calling this."""
        self._arrived.append(command)
        self.wake()

    def wake(self) -> None:
        self._scheduler.notify(self._waiters)

    def doze(self) -> None:
        """Wait until a command comes, or `wake` is called."""
        self._scheduler.wait(self._waiters)

    def send(self, report: Report, generation: int) -> None:
        self._passing(Moment.REPORT)
        sent = deepcopy(report) if isinstance(report, Answer) else report  # which may hold the live weights
        self._hear(FromWorker(self._rank, generation, sent))

    def receive(self) -> Command:
        self.wait()
        return self._inbox.pop()

    def wait(self) -> None:
        while not self._take_in():
            self.doze()

    def poll(self) -> Command | None:
        self.check()
        return self._inbox.pop() if self._inbox else None

    def check(self) -> None:
        if getcurrent() in self.cancelled:
            raise Interrupted
        self._take_in().check()

    def progressed(self) -> None:
        pass

    def _take_in(self) -> Inbox:
        self._inbox.check_end()
        while self._arrived:
            self._inbox.add(self._arrived.popleft())
        return self._inbox


class SimulatedExchange(Exchange):
    """An exchange ends one latency, plus a worker's bytes over the bandwidth, after the last worker arrives."""

    def __init__(self, rank: int, workers: int, fabric: Fabric, link: SimulatedLink, passing: Passing) -> None:
        super().__init__(rank, workers)
        self._fabric, self._link, self._passing = fabric, link, passing
        self._generation = self._round = 0

    def connect(self, endpoints: Sequence[str], generation: int) -> None:
        super().connect(endpoints, generation)
        self._generation, self._round = generation, 0

    def disconnect(self) -> None:
        pass

    def _all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._begin(parts)()

    def _begin(self, parts: Sequence[np.ndarray]) -> Arrival:
        self._round += 1
        fabric, key = self._fabric, (self._generation, self._round)
        this = fabric.rounds.setdefault(key, Round())
        this.parts[self.rank] = parts
        if len(this.parts) < self.workers:
            this.wakers.append(self._link.wake)
            return partial(self._received, this, None)
        del fabric.rounds[key]
        return partial(self._received, this, fabric.scheduler.now)

    def _received(self, this: Round, began: float | None) -> list[np.ndarray]:
        """The last worker to arrive knows when the parts `began` to travel, and ends the round."""
        fabric = self._fabric
        if began is not None:
            if self.workers > 1:
                sent = max(part.nbytes for parts in this.parts.values() for part in parts) * (self.workers - 1)
                seconds = fabric.cluster.latency + sent / fabric.cluster.bandwidth
                fabric.scheduler.sleep(max(seconds - (fabric.scheduler.now - began), 0))
            this.ended = fabric.scheduler.now
            for wake in this.wakers:
                wake()
        self._passing(Moment.EXCHANGE)
        while this.ended is None:
            self._link.check()
            self._link.doze()
        return [this.parts[rank][self.rank] for rank in range(self.workers)]


class SimulatedRowServer:
    """A `RowServer` that sends one answer at a time, and none while its worker `is_silent`: dead or frozen."""

    def __init__(self, fabric: Fabric, serve: Serve, passing: Passing, is_silent: Callable[[], bool]) -> None:
        self._fabric, self._serve, self._passing, self._is_silent = fabric, serve, passing, is_silent
        self.endpoint, self.bytes_in, self.bytes_out = f"process {len(fabric.row_servers)}", 0, 0
        fabric.row_servers[self.endpoint] = self._answer
        self._free_at = 0.0
        self._asked: dict[str, tuple[RowFetch, tuple[FetchedRows, float] | None]] = {}

    def _answer(self, request: RowFetch) -> tuple[FetchedRows, float] | None:
        """The rows, and the time at which they arrive."""
        if self._is_silent():
            return None
        cluster, fetched = self._fabric.cluster, self._serve(request)
        self.bytes_out += _size(fetched)
        begins = max(self._free_at, self._fabric.scheduler.now + cluster.latency)
        self._free_at = begins + _size(fetched) / cluster.bandwidth
        return fetched, self._free_at + cluster.latency

    def ask(self, endpoint: str, request: RowFetch) -> None:
        if endpoint not in self._asked or self._asked[endpoint][0] != request:
            self._asked[endpoint] = request, self._fabric.row_servers[endpoint](request)

    def take(self, endpoint: str, request: RowFetch, seconds: float) -> FetchedRows | None:
        self.ask(endpoint, request)
        scheduler, answer = self._fabric.scheduler, self._asked.pop(endpoint)[1]
        try:
            self._passing(Moment.FETCH)
        except LostError:
            answer = None
        if answer is None or (answer[1] > scheduler.now + seconds and not self._fabric.replay):
            scheduler.sleep(seconds)
            return None
        scheduler.sleep(max(answer[1] - scheduler.now, 0))
        self.bytes_in += _size(answer[0])
        return answer[0]


def _size(fetched: FetchedRows) -> int:
    return sum(batch.places.nbytes + sum(a.nbytes + b.nbytes for a, b in batch.columns) for batch in fetched.batches)
