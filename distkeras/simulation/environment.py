"""What the simulator gives a worker: the clock, the transports, and greenlets for calls that run beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from distkeras.centre.base import Centre
from distkeras.protocol.centre import Shard
from distkeras.protocol.reports import FromWorker
from distkeras.simulation.centre import SimulatedCentre
from distkeras.simulation.network import SimulatedExchange, SimulatedLink, SimulatedRowServer
from distkeras.simulation.scheduler import Scheduler
from distkeras.simulation.state import Fabric, Moment
from distkeras.transport.collectives import Exchange
from distkeras.work_stealing.row_server import RowServer, Serve

T = TypeVar("T")


class SimulatedPending(Generic[T]):
    """A call in a greenlet of its own. It implements `workers.context.Pending`."""

    def __init__(self, call: Callable[[], T], scheduler: Scheduler, link: SimulatedLink) -> None:
        self._call, self._scheduler, self._link = call, scheduler, link
        self._outcome: Future[T] = Future()
        self._waiters: list[Any] = []
        self._process = scheduler.spawn(self._run, scheduler.now)

    def result(self) -> T:
        self._join()
        return self._outcome.result()

    def cancel(self) -> None:
        if not self._outcome.done() and not self._scheduler.is_closed:
            self._link.cancelled.add(self._process)
            self._link.wake()
            self._join()

    def _join(self) -> None:
        while not self._outcome.done():
            self._scheduler.wait(self._waiters)

    def _run(self) -> None:
        try:
            self._outcome.set_result(self._call())
        except Exception as error:
            self._outcome.set_exception(error)
        self._link.cancelled.discard(self._process)
        self._scheduler.notify(self._waiters)


class SimulatedEnvironment:
    """`WorkerEnvironment` in virtual time, for one process. `hear` and `passing` are told which one that is."""

    host = "the simulator"

    def __init__(
        self,
        rank: int,
        seed: int,
        fabric: Fabric,
        hear: Callable[[SimulatedEnvironment, FromWorker], None],
        passing: Callable[[SimulatedEnvironment, Moment], None],
    ) -> None:
        self.rank, self._fabric, self.passing = rank, fabric, partial(passing, self)
        self.link = SimulatedLink(rank, fabric.scheduler, partial(hear, self), self.passing)
        self._random = np.random.default_rng([seed, rank])
        self.silent_until = 0.0  # it serves no rows until then, being dead or frozen

    def spend(self, steps: float) -> None:
        """Let the time of some training steps pass."""
        cluster = self._fabric.cluster
        seconds = steps * cluster.step_seconds / cluster.speeds[self.rank % len(cluster.speeds)]
        seconds *= len(range(self.rank % self._fabric.tasks, self._fabric.workers, self._fabric.tasks))
        self.sleep(seconds * (self._random.gamma(cluster.jitter**-2, cluster.jitter**2) if cluster.jitter else 1))
        self.passing(Moment.STEP)

    def validates(self) -> None:
        self.passing(Moment.VALIDATION)

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def now(self) -> float:
        return self._fabric.scheduler.now

    def sleep(self, seconds: float) -> None:
        self._fabric.scheduler.sleep(seconds)

    def peak_memory(self) -> float:
        return math.nan

    def open_exchange(self, workers: int) -> Exchange:
        return SimulatedExchange(self.rank, workers, self._fabric, self.link, self.passing)

    def open_devices(self, exchange: Exchange) -> None:
        return None

    def open_centre(self, shards: Sequence[Shard]) -> Centre:
        return SimulatedCentre(self._fabric.host.connect(shards), self._fabric, self.rank, self.passing)

    def open_row_server(self, workers: int, serve: Serve) -> RowServer:
        return SimulatedRowServer(self._fabric, serve, self.passing, lambda: self.now() < self.silent_until)

    def start(self, call: Callable[[], T]) -> SimulatedPending[T]:
        return SimulatedPending(call, self._fabric.scheduler, self.link)
