"""The place where a simulated worker finds itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from distkeras.centre.base import Centre
from distkeras.protocol.centre import Shard
from distkeras.protocol.reports import FromWorker
from distkeras.simulation.background import SimulatedPending
from distkeras.simulation.centre import SimulatedCentre
from distkeras.simulation.exchange import SimulatedExchange
from distkeras.simulation.fabric import Fabric, Moment
from distkeras.simulation.lending import SimulatedLending
from distkeras.simulation.link import SimulatedLink
from distkeras.transport.exchange import Exchange
from distkeras.work_stealing.row_server import Lending, Serve

T = TypeVar("T")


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
        self.silent_until = 0.0  # if it is dead or frozen

    def spend(self, steps: float) -> None:
        """Let the time of some training steps pass."""
        cluster = self._fabric.cluster
        seconds = steps * cluster.step_seconds / cluster.speeds[self.rank % len(cluster.speeds)]
        seconds *= len(range(self.rank % self._fabric.tasks, self._fabric.workers, self._fabric.tasks))
        self.sleep(seconds * (self._random.gamma(cluster.jitter**-2, cluster.jitter**2) if cluster.jitter else 1))
        self.passing(Moment.STEP)

    def validates(self) -> None:
        self.passing(Moment.VALIDATION)

    def now(self) -> float:
        return self._fabric.scheduler.now

    def sleep(self, seconds: float) -> None:
        self._fabric.scheduler.sleep(seconds)

    def peak_memory(self) -> float:
        return math.nan

    def open_exchange(self, workers: int) -> Exchange:
        return SimulatedExchange(self.rank, workers, self._fabric, self.link, self.passing)

    def open_centre(self, shards: Sequence[Shard]) -> Centre:
        return SimulatedCentre(self._fabric.host.connect(shards), self._fabric, self.rank, self.passing)

    def open_lending(self, workers: int, serve: Serve) -> Lending:
        return SimulatedLending(self._fabric, serve, self.passing, lambda: self.now() < self.silent_until)

    def start(self, call: Callable[[], T]) -> SimulatedPending[T]:
        return SimulatedPending(call, self._fabric.scheduler, self.link)
