"""Runs the workers as greenlets of this process, in virtual time."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import numpy as np

from distkeras.backends.protocols import Replicas
from distkeras.centre.base import Centre
from distkeras.data.holdout import HeldOut
from distkeras.data.loading.dataset import Share
from distkeras.data.loading.store import Space
from distkeras.model import internals
from distkeras.model.inputs.matching import Tables
from distkeras.protocol.centre import CentreState
from distkeras.protocol.commands import Allow, Command, Dismiss
from distkeras.protocol.reports import Event, FromWorker, Lost
from distkeras.seeding import seeded
from distkeras.simulation.centre import SimulatedCentre
from distkeras.simulation.environment import SimulatedEnvironment
from distkeras.simulation.state import Fabric, Moment
from distkeras.spark.frames.collect import LocalTable
from distkeras.transport.queues import Dismissed, EventQueue
from distkeras.workers.asynchronous import AsynchronousScheme
from distkeras.workers.context import WorkerContext
from distkeras.workers.plan import Plan
from distkeras.workers.shared_replica import ReplicaViews, SharedReplicas

_ROWS_AT_ONCE = 8192
_RESTART_SECONDS = 1.0


class SimulatedLauncher:
    """`driver.launcher.Launcher` in one process. Workers run while the coordinator waits for an event."""

    simulated, can_fail, may_grow = True, False, False

    def __init__(self, fabric: Fabric, tables: Tables) -> None:
        self.fabric, self.workers, self.tables, self.servers = fabric, fabric.workers, tables, fabric.cluster.servers
        self.events, self.recorded = EventQueue(), fabric.replay.recorded if fabric.replay else None
        self.holders: dict[int, SimulatedEnvironment] = {}  # by rank, the process that is that worker now

    def launch(self, plan: Plan, archive: bytes) -> None:
        scheme, starts = plan.scheme, self.fabric.cluster.start_times
        if self.fabric.replay and not (isinstance(scheme, AsynchronousScheme) and scheme.max_staleness is None):
            raise ValueError(
                "`replay` needs an asynchronous trainer without `max_staleness`, whose waits are not recorded."
            )
        self._plan, self._shares, self._replicas = plan, _load(plan, self.tables), compiled(plan, archive)
        for rank in range(self.workers):
            self._spawn(rank, starts[rank % len(starts)])

    def relaunch(self, plan: Plan, text: str) -> None:
        self._plan, self._shares = plan, _load(plan, self.tables)
        self.restart(Lost(list(range(self.workers)), "more_rows", text))

    def send(self, rank: int, command: Command) -> None:
        if self.fabric.replay and isinstance(command, Allow):
            return  # the record alone says who waits
        if not self.events.holds_loss_of(rank):
            self.holders[rank].link.deliver(command)

    def receive(self) -> Event:
        self.passing(None, Moment.LISTEN)
        while not self.events:
            self.fabric.scheduler.step()
        return self.events.pop()

    def replace(self, ranks: list[int], how: str) -> None:
        for rank in ranks:
            self.restart(Lost([rank], rank, f"Worker {rank} on {SimulatedEnvironment.host} was lost: it {how}."))

    def restart(self, loss: Lost) -> None:
        self.events.add(loss)
        for rank in loss.ranks:
            self.holders[rank].link.deliver(Dismiss())
            self.holders[rank].silent_until = math.inf
            self._spawn(rank, self.now() + _RESTART_SECONDS)

    def grow(self) -> None:
        if self.may_grow:
            self.resize(self.workers)

    def resize(self, tasks: int) -> None:
        self.may_grow, self.fabric.tasks = False, tasks
        self.restart(Lost(list(range(self.workers)), "resize", f"The run goes on with {tasks} task slots."))

    def now(self) -> float:
        return self.fabric.scheduler.now

    def value_limit(self, wanted: int) -> int:
        return wanted

    def create_centre(self, state: CentreState) -> Centre:
        return SimulatedCentre(self.fabric.host.create_centre(state), self.fabric, None, partial(self.passing, None))

    def passing(self, process: SimulatedEnvironment | None, moment: Moment) -> None:
        """Called by a worker's process, or with None by the driver, wherever a fault can strike."""

    def _spawn(self, rank: int, at: float) -> None:
        process = SimulatedEnvironment(rank, self._plan.assignment.seed, self.fabric, self._hear, self.passing)
        self.holders[rank] = process
        self.fabric.scheduler.spawn(partial(self._work, process), at)

    def _hear(self, process: SimulatedEnvironment, message: FromWorker) -> None:
        if self.holders[process.rank] is process:
            self.events.add(message)

    def _work(self, process: SimulatedEnvironment) -> None:
        rank, assignment, (training, validation) = process.rank, self._plan.assignment, self._shares
        replicas = ReplicaViews(self._replicas, process, assignment.batch_size)
        with suppress(Dismissed):
            process.passing(Moment.START)
            context = WorkerContext(rank, assignment, process, replicas, training[rank], validation[rank])
            self._plan.scheme.worker(context).run()


def compiled(plan: Plan, archive: bytes) -> SharedReplicas:
    def replicas() -> Replicas:
        with seeded(plan.assignment.seed), internals.own_default_seeds(plan.assignment.seed):
            return plan.replicas(archive)

    return SharedReplicas(replicas)


def _load(plan: Plan, tables: Tables) -> tuple[dict[int, Share], dict[int, Share]]:
    """Each worker's training rows, and its validation rows."""
    assignment = plan.assignment
    sources = [table for table in (tables.training, tables.validation) if isinstance(table, LocalTable)]
    kept, held = plan.share_builders(range(assignment.workers), Space())
    for source, builder in zip(sources, (kept, held), strict=False):
        first = 0
        for batch in source.table.to_batches(_ROWS_AT_ONCE):
            ids, first = np.arange(first, first + len(batch)), first + len(batch)
            held_out, places = np.full(len(ids), builder is held), ids
            if isinstance(tables.validation, HeldOut):
                held_out, places = assignment.split(ids)
            held.add(places[held_out], batch.filter(held_out).columns)
            rows, places = np.flatnonzero(~held_out), places[~held_out]
            for renumbered in assignment.renumberings():
                places = renumbered(places)
            routed = places < assignment.routed_rows
            kept.add(places[routed], batch.take(rows[routed]).columns)
    return kept.finish(), held.finish()
