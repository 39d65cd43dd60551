"""Faults at chosen moments of a simulation, declared as data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from distkeras.centre.memory import MemoryHost
from distkeras.errors import LostError
from distkeras.model.inputs.matching import Tables
from distkeras.protocol.reports import Lost, Stalled, Tick
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.simulation.environment import SimulatedEnvironment
from distkeras.simulation.launcher import SimulatedLauncher
from distkeras.simulation.state import Fabric, Moment
from distkeras.transport.queues import Dismissed

DRIVER = None
_TICK_SECONDS = 0.5


class Harm(Enum):
    """What a fault does, and to whom."""

    KILL = auto()  # the worker, whose last report may not get out
    KILL_JOB = auto()  # all the workers
    SHRINK = auto()  # all go on in one task
    GROW = auto()  # the slots are back
    FREEZE = auto()  # a worker, which is replaced after `timeout` but goes on when it wakes; or the driver
    HANG = auto()  # a worker, in the user's code: it still answers heartbeats
    CUT = auto()  # a connection to a peer or the centre, for longer than `timeout`
    LOSE_REPLY = auto()  # to a commit, which is then sent again
    WIPE_CENTRE = auto()
    OLD_DUMP = auto()  # the centre comes back as it was half as many passes ago


_ONLY_AT = {
    Harm.CUT: (Moment.EXCHANGE, Moment.COMMIT, Moment.COMMITTED, Moment.FETCH, Moment.CENTRE),
    Harm.LOSE_REPLY: (Moment.COMMITTED,),
}


@dataclass(frozen=True, eq=False)
class Fault:
    """It strikes when the processes of worker `who`, or the `DRIVER`, have been at `moment` `passes` times before."""

    harm: Harm
    who: int | None
    moment: Moment | None = None  # by default any at which that harm can be done
    passes: int = 0
    seconds: float = math.inf  # of a freeze or a hang

    def is_at(self, who: int | None, moment: Moment) -> bool:
        return who == self.who and self.moment in (None, moment) and moment in _ONLY_AT.get(self.harm, Moment)


@dataclass(frozen=True, kw_only=True)
class FaultyCluster(SimulatedCluster):
    """A cluster with faults, good for one run. Those of its `faults` that have struck are added to `fired`."""

    faults: Sequence[Fault] = ()
    host: MemoryHost = field(default_factory=MemoryHost)
    hangs_after: float = 1000.0  # virtual seconds, after which the run fails
    fired: list[Fault] = field(default_factory=list)


class FaultyLauncher(SimulatedLauncher):
    can_fail = True

    def __init__(self, cluster: FaultyCluster, workers: int, tables: Tables, timeout: float) -> None:
        super().__init__(Fabric(cluster, cluster.host, workers), tables)
        self._cluster, self._timeout, self._scheduler = cluster, timeout, self.fabric.scheduler
        self._passes: Counter[Fault] = Counter()
        self._dumps: dict[Fault, Callable[[], None]] = {}
        self._hanging_since: dict[SimulatedEnvironment, float] = {}
        self._scheduler.spawn(self._tick, 0.0)

    def passing(self, process: SimulatedEnvironment | None, moment: Moment) -> None:
        for fault in self._cluster.faults:
            if fault.is_at(process.rank if process else DRIVER, moment):
                passes, self._passes[fault] = self._passes[fault], self._passes[fault] + 1
                if fault.harm is Harm.OLD_DUMP and passes == fault.passes // 2:
                    self._dumps[fault] = self._cluster.host.dump()
                if passes == fault.passes:
                    self._cluster.fired.append(fault)
                    self._strike(fault, process)

    def _strike(self, fault: Fault, process: SimulatedEnvironment | None) -> None:
        match fault.harm:
            case Harm.KILL if process:
                self._notice(process, _TICK_SECONDS, "ended")
                process.silent_until = math.inf
                raise Dismissed
            case Harm.KILL_JOB:
                self.restart(Lost(list(range(self.workers)), "job", "Spark gave the job up."))
            case Harm.SHRINK:
                self.resize(1)
            case Harm.GROW:
                self.may_grow = True
            case Harm.FREEZE if process:
                if fault.seconds > self._timeout:
                    self._notice(process, self._timeout, f"was silent for {self._timeout:g} s")
                process.silent_until = max(process.silent_until, self.now() + fault.seconds)
                process.sleep(fault.seconds)
            case Harm.FREEZE:
                self._scheduler.run_for(fault.seconds)
            case Harm.HANG if process:
                self._hanging_since[process] = self.now()
                process.sleep(fault.seconds)
                del self._hanging_since[process]
            case Harm.CUT:
                raise LostError("A connection was cut.")
            case Harm.LOSE_REPLY:
                raise TimeoutError
            case Harm.WIPE_CENTRE:
                self._cluster.host.wipe()
            case Harm.OLD_DUMP:
                self._dumps[fault]()
            case _:
                raise ValueError(f"{fault.harm.name} needs a worker.")

    def _notice(self, process: SimulatedEnvironment, after: float, how: str) -> None:
        def lose() -> None:
            if self.holders[process.rank] is process:
                self.replace([process.rank], how)

        self._scheduler.spawn(lose, self.now() + after)

    def _tick(self) -> None:
        while self.now() < self._cluster.hangs_after:
            self._scheduler.sleep(_TICK_SECONDS)
            for process, since in self._hanging_since.items():
                if self.holders[process.rank] is process and self.now() - since >= self._timeout:
                    self.events.add(Stalled([process.rank], self.now() - since, f"on {process.host}"))
            self.events.add(Tick())
        raise TimeoutError(f"The run has not ended in {self._cluster.hangs_after:g} virtual seconds.")
