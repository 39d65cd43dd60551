"""What the processes of a simulation share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from distkeras.centre.memory import MemoryHost
from distkeras.protocol.schedules import FetchedRows, RowFetch
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.simulation.replay import Replay
from distkeras.simulation.scheduler import Scheduler


class Moment(Enum):
    """Where a fault can strike."""

    START = auto()  # a worker, before it is ready
    STEP = auto()
    VALIDATION = auto()
    REPORT = auto()  # before it is sent
    EXCHANGE = auto()  # a worker has given its slices, and has yet to get the others'
    COMMIT = auto()  # it holds a shard's new value, and has yet to write it
    COMMITTED = auto()  # it has written, and has yet to hear so
    FETCH = auto()  # it waits for another's rows
    CENTRE = auto()  # before any other call to the centre, the driver's too
    LISTEN = auto()  # the driver, before it takes an event


Passing = Callable[[Moment], None]


@dataclass
class Round:
    """One all-to-all exchange, as it fills."""

    parts: dict[int, Sequence[np.ndarray]] = field(default_factory=dict)
    wakers: list[Callable[[], None]] = field(default_factory=list)
    ended: float | None = None


class Fabric:
    """The simulated cluster during one run: its clock, its exchanges and its servers."""

    def __init__(self, cluster: SimulatedCluster, host: MemoryHost, workers: int) -> None:
        self.cluster, self.host, self.scheduler = cluster, host, Scheduler()
        self.workers = self.tasks = workers  # with fewer tasks, workers are colocated and so slower
        self.replay = Replay(cluster.replay, workers, self.scheduler) if cluster.replay else None
        self.rounds: dict[tuple[int, int], Round] = {}  # by generation and number, until all have arrived
        self.servers_free_at = [0.0] * cluster.servers
        self.row_servers: dict[str, Callable[[RowFetch], tuple[FetchedRows, float] | None]] = {}  # by endpoint
