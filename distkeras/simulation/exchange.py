"""The slice exchange in memory, with its cost in virtual time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distkeras.simulation.fabric import Fabric, Moment, Passing, Round
from distkeras.simulation.link import SimulatedLink
from distkeras.transport.exchange import Exchange


class SimulatedExchange(Exchange):
    """An exchange ends one latency, plus a worker's bytes over the bandwidth, after the last worker arrives."""

    def __init__(self, rank: int, workers: int, fabric: Fabric, link: SimulatedLink, passing: Passing) -> None:
        super().__init__(rank, workers)
        self._fabric, self._link, self._passing = fabric, link, passing
        self._generation = self._round = 0

    def connect(self, endpoints: Sequence[str], generation: int) -> None:
        self._generation, self._round = generation, 0

    def disconnect(self) -> None:
        pass

    def _swap(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._round += 1
        fabric, key = self._fabric, (self._generation, self._round)
        this = fabric.rounds.setdefault(key, Round())
        this.parts[self.rank] = parts
        if len(this.parts) < self.workers:
            this.wakers.append(self._link.wake)
        else:
            del fabric.rounds[key]
            if self.workers > 1:
                sent = this.parts[0][0].nbytes * (self.workers - 1)
                fabric.scheduler.sleep(fabric.cluster.latency + sent / fabric.cluster.bandwidth)
            this.ended = fabric.scheduler.now
            for wake in this.wakers:
                wake()
        self._passing(Moment.EXCHANGE)
        while this.ended is None:
            self._link.check()
            self._link.doze()
        return [this.parts[rank][self.rank] for rank in range(self.workers)]
