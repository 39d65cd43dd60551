"""Coordinates synchronous workers: they train a stretch of steps at a time, and then wait for the driver."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import concatenated
from distkeras.driver.coordinators.base import Arrival, Coordinator, Phase
from distkeras.driver.coordinators.owners import Owners
from distkeras.driver.launcher import Launcher
from distkeras.driver.planning import Prepared
from distkeras.driver.reporting.checkpointing import Resumed
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.spec import RunSpec
from distkeras.model.layout import FlatLayout
from distkeras.model.metrics.tally import InTurn
from distkeras.protocol.commands import (
    Connect,
    GiveModel,
    GiveSmallValues,
    GiveState,
    Question,
    Restore,
    SetHeld,
    SetRates,
    Settle,
    Train,
    Validate,
)
from distkeras.protocol.progress import SyncPoints
from distkeras.protocol.reports import (
    Connected,
    Cut,
    Event,
    FromWorker,
    Given,
    Lost,
    Progress,
    Reply,
    SmallValues,
    Trained,
    Validated,
    Work,
)
from distkeras.protocol.snapshots import ModelState, SynchronousSnapshot, WorkerState
from distkeras.protocol.tables import StoredTable
from distkeras.workers.local_sgd import AveragingScheme
from distkeras.workers.synchronous import STEPS_AT_ONCE

R = TypeVar("R", bound=Reply)
T = TypeVar("T")
_Entry = Train | Validate | Settle | Restore | SetRates | SetHeld  # of the journal
_STRETCHES_A_SNAPSHOT = 4
_STRETCH_SECONDS = 3.0  # at most, as an interrupt waits for the end of one
_PACED_STRETCH_SECONDS = 0.5
_TOLERATED = 0.8  # of the usual speed; a smaller difference is as likely to be noise
_EVIDENCE_SECONDS = 0.25


class _Setback(Exception):
    """A worker or a connection was lost in the middle of a question."""


class Pacer:
    """Under `min_share`, keeps `paces`: the part of its rows that each worker is to take, or None for all of them."""

    def __init__(self, min_share: float) -> None:
        self._min_share = min_share
        self.paces: list[float] | None = None
        self._before: np.ndarray | None = None

    def observe(self, works: Sequence[Work]) -> None:
        """The first stretch, which compiles, is only a baseline."""
        totals = np.array([[work.rows, work.seconds] for work in works])
        rows, seconds = (totals - (totals if self._before is None else self._before)).T
        if self._before is None or rows.min() < 0:  # or a worker was replaced
            self._before = totals
        elif rows.min() > 0 and seconds.min() > 0 and seconds.max() >= _EVIDENCE_SECONDS:
            self._before, speeds = totals, rows / seconds
            relative = (speeds / np.sort(speeds)[len(speeds) // 2]).round(3)  # or a last bit may add a row
            paces = np.where(relative < _TOLERATED, np.maximum(relative, self._min_share), 1.0)
            self.paces = paces.tolist() if paces.min() < 1 else None


class SynchronousCoordinator(Coordinator):
    """Workers are deterministic, so a snapshot and the commands given since are their whole state.

    After a fault they go back to the snapshot, and obey those commands again. The driver does not count that work.

    At a batch hook the workers only pause. They settle on one model if the hook needs it. Averaging workers then go
    back to where they were, unless the hook has changed that model: to look must not end their window.
    """

    def __init__(self, spec: RunSpec, prepared: Prepared, launcher: Launcher, recorder: Recorder) -> None:
        super().__init__(spec, prepared, launcher, recorder)
        self._step = self._synced_step = 0  # of the epoch
        self._stretch = 1.0  # steps in the next `Train`
        self._pacer = Pacer(spec.min_share)
        self._journal: list[_Entry] = []
        self._is_settled = True  # whether the workers have one model
        self._goes_back = False  # whether they have settled only to show it, and the snapshot is from just before
        self._own: Sequence[WorkerState | None] = [None] * launcher.workers  # of the snapshot
        self._in_turn = InTurn(self.layout.tally, launcher.workers)
        self._kept: tuple[ModelState, int] | None = None  # the last finite model of a snapshot, and its rows
        self._is_asking = False  # which stays true if an error cuts a question short
        self._owners = Owners(prepared.plan.tables, self.group, recorder.folder)

    def start(self, model: ModelState, sync_points: SyncPoints, resumed: Resumed | None) -> None:
        self._shares = [report.training.held for report in self.group.await_everyone()]
        self._steps = self.assignment.steps_for(self._shares)
        self.sync_points, self._window = sync_points, self.spec.scheme.window or self._steps
        self._model, self._snapshot_position = model, self.recorder.position
        self.recorder.folder.hold("snapshot", model.tables)
        snapshot = resumed.snapshot if resumed and resumed.same_steps else None
        if isinstance(snapshot, SynchronousSnapshot):
            self._step, self._synced_step = snapshot.step, snapshot.synced_step
        if resumed and resumed.exact and isinstance(snapshot, SynchronousSnapshot):
            self._own = snapshot.workers
        elif self.launcher.can_fail:
            self.take_snapshot()  # a worker that has trained cannot find its own first state again
        self.end_start_up(resumed)

    def advance(self) -> Arrival:
        self._go_back()
        synced, sync_points = self.recorder.position.synced, self.sync_points.without_hooks
        sync_point = sync_points.next_after(synced)
        windows = -(-(sync_point - synced) // (self._window * self.assignment.step_rows))
        last = min(self._synced_step + windows * self._window, self._steps)
        last = self._steps if sync_point % sync_points.epoch_rows == 0 else last
        stop = min(last, hook := self._next_hook())
        while self._step < stop:
            if self.interrupts.is_pending and self.spec.checkpoints:
                self.checkpoint()
            self.check_can_go_on(self._model.tables)
            if self.timer.due or self.launcher.may_grow:
                self.checkpoint()
                self.launcher.grow()
            self._train(self._end_of_stretch(stop), last)
            self._is_settled = False
        self._is_settled, rows = stop == last, self.recorder.position.rows
        if self._is_settled:
            self._step = self._synced_step = last % self._steps
            self.recorder.position = replace(self.recorder.position, synced=rows)
        validates = self._is_settled and sync_points.validation_between(synced, rows)
        return Arrival(self.recorder.elapsed(), stop - 1 if stop == hook else None, validates)

    def rows_between_hooks(self) -> int:
        return (self.spec.callback_steps or self.layout.model.steps_per_execution) * self.assignment.step_rows

    def next_step(self) -> int:
        return self._step

    def current_model(self) -> ModelState:
        self._settle()
        return self._merged(self._perform(GiveModel(), Given))

    def current_tables(self) -> list[StoredTable]:
        self._settle()
        return self._saved_tables()

    def kept_model(self) -> tuple[ModelState, int] | None:
        return self._kept

    def can_fetch(self) -> bool:
        return not self._is_asking

    def keep_model(self) -> None:
        if self.spec.is_compared:  # a comparison keeps no model
            return
        if self.launcher.simulated and not self.launcher.can_fail:
            self._keep(replace(self.current_model(), tables=self.current_tables()))
        elif self._is_settled and self.timer.is_cheap and not (self.launcher.simulated or self.spec.checkpoints):
            with self.timer.timing():
                self.take_snapshot()

    def small_values(self, question: GiveSmallValues) -> list[np.ndarray | None]:
        return self._perform(question, SmallValues)[0].values

    def validate(self, first: int, stop: int | None) -> list[Validated]:
        self._settle()
        return self._perform(Validate(first=first, stop=stop), Validated)

    def checkpoint(self) -> None:
        self.pass_on_changes()
        with self.timer.timing():
            snapshot = self.take_snapshot()
            self.recorder.checkpoint(self._model, snapshot)

    def handle(self, event: Event) -> None:
        match event:
            case FromWorker(report=Progress() as progress) if self.phase is Phase.TRAINING:
                metrics = progress.metrics
                if metrics is not None and not self.spec.scheme.combines:  # else one worker records for all
                    metrics = self._in_turn.add(event.rank, metrics)
                self.recorder.count(progress.rows, metrics)
            case Lost() | FromWorker(report=Cut()) if self.group.question:
                raise _Setback

    def tell(self, change: Restore | SetRates | SetHeld) -> None:
        if self.phase is Phase.TRAINING:
            self._despite_faults(partial(self._repeat, change))
        if self.phase is not Phase.TRAINING or self.launcher.can_fail or self._goes_back:
            self._journal.append(change)
            if isinstance(change, Restore):
                self.take_snapshot()  # instead of a journal full of weights

    def take_snapshot(self) -> SynchronousSnapshot:
        """Take the snapshot that a fault goes back to, and begin a new journal."""
        answers = self._perform(GiveState(), Given)
        model = replace(self._merged(answers), tables=self._saved_tables())
        self._own = own = [answer.own for answer in answers if answer.own]
        self._model, self._snapshot_position = model, self.recorder.position
        self._journal = [*[entry for entry in self._journal if isinstance(entry, SetRates)][-1:]]
        self._goes_back = False
        self.recorder.folder.hold("snapshot", model.tables)
        self._keep(model)
        return SynchronousSnapshot(own, self._step, self._synced_step)

    def _keep(self, model: ModelState) -> None:
        if self.recorder.is_finite(model):
            self._kept = model, self.recorder.position.rows
            self.recorder.folder.hold("kept model", model.tables)
        self.recorder.folder.clean()

    def _next_hook(self) -> int:
        """The step before which batch hooks are next due. `callback_steps` is rounded up to the end of a window."""
        if self.sync_points.hooks_every is None:
            return self._steps
        every = self.sync_points.hooks_every // self.assignment.step_rows
        step, window = (self._step // every + 1) * every, self._window if self.spec.callback_steps else 1
        return min(-(-step // window) * window, self._steps)

    def _settle(self) -> None:
        if self._is_settled:
            return
        if isinstance(self.spec.scheme, AveragingScheme):
            self.take_snapshot()
            self._goes_back = True
        self._perform(Settle(), Given)
        self._is_settled = True

    def _go_back(self) -> None:
        """Undo `_settle`. Rates and held variables that callbacks have set since are set again."""
        if self._goes_back:
            self._journal = [entry for entry in self._journal if not isinstance(entry, Settle)]
            self._goes_back = False
            self._despite_faults(self._replay)
            self._is_settled = False

    def _end_of_stretch(self, last: int) -> int:
        """A stretch ends where a compiled call would end anyway, so that timing cannot change a bit of the result."""
        goal = int(min(self._step + self._stretch, last))
        soonest = min(self._step + STEPS_AT_ONCE, self._step + self._window - self._step % self._window)
        return last if goal == last else min(max(goal - goal % self._window % STEPS_AT_ONCE, soonest), last)

    def _train(self, until: int, sync_point: int) -> None:
        began, epoch = self.launcher.now(), self.recorder.position.epoch
        answers = self._perform(Train(epoch, self._step, until, until == sync_point, self._pacer.paces), Trained)
        self.recorder.count(0, self._in_turn.rest(), dropped=sum(answer.dropped for answer in answers))
        seconds = self.timer.interval / _STRETCHES_A_SNAPSHOT
        if not self.launcher.simulated:
            seconds = min(seconds, _STRETCH_SECONDS)
        if self.spec.min_share < 1:
            self._pacer.observe([answer.work for answer in answers])
            seconds = min(seconds, _PACED_STRETCH_SECONDS)
        taken = self.launcher.now() - began
        self._stretch, self._step = (until - self._step) * seconds / taken if taken else math.inf, until

    def _perform(self, question: Question, kind: type[R]) -> list[R]:
        """Ask every worker."""
        replies = self._despite_faults(partial(self.group.ask, question, kind))
        if isinstance(question, Train | Validate | Settle) and self.launcher.can_fail:  # each changes state
            self._journal.append(question)
        return list(replies.values())

    def _saved_tables(self) -> list[StoredTable]:
        self.recorder.folder.clean()
        return self._despite_faults(self._owners.save)

    def _despite_faults(self, talk: Callable[[], T]) -> T:
        """Talk to the workers. After a fault, recover and begin again."""
        position, self._is_asking = self.recorder.position, True
        while True:
            try:
                if self.phase is not Phase.TRAINING:
                    self._assemble()
                result = talk()
            except _Setback:
                self.phase, self.recorder.position = Phase.RECOVERING, position
                self._in_turn.rest()  # those batches will come again
                self.group.regroup()
            else:
                self._is_asking = False
                return result

    def _assemble(self) -> None:
        """Bring all the workers, old and new, to where the run is."""
        ready = self.group.await_everyone()
        skipped = np.concatenate([report.skipped for report in ready])
        connected = self.group.ask(Connect(self._shares, [report.endpoint for report in ready], skipped), Connected)[0]
        if connected.collectives:
            settings = self.recorder.history.settings
            settings["collectives"], settings["on_host_because"] = connected.collectives, connected.on_host_because
        self._owners.forget()
        self._replay()
        self.phase = Phase.TRAINING
        self.group.recovered(f"All workers went back to the snapshot taken {self._snapshot_position}, and caught up.")

    def _replay(self) -> None:
        for rank, own in enumerate(self._own):
            self.launcher.send(rank, Restore(self._model, own))
        self._owners.load(self._model.tables)
        for entry in self._journal:
            self._repeat(entry)

    def _repeat(self, entry: _Entry) -> None:
        match entry:
            case Train():
                self.group.ask(entry, Trained)
            case Validate():
                self.group.ask(entry, Validated)
            case Settle():
                self.group.ask(entry, Given)
            case Restore():
                self.group.broadcast(entry)
                self._owners.load(entry.model.tables)
            case _:
                self.group.broadcast(entry)

    def _merged(self, answers: list[Given]) -> ModelState:
        """The model without its tables: the first worker's, with the slices that each worker owns."""
        model = answers[0].model
        assert model is not None
        optimizer = dict(model.optimizer)
        owned = [answer.optimizer_slice for answer in answers]
        optimizer |= {key: value for key, value in owned[0].items() if "/" not in key}
        for kind in dict.fromkeys(key.partition("/")[0] for key in owned[0] if "/" in key):
            places = self.layout.applied_by(kind)
            keys = [f"{kind}/{place}" for place in places]
            whole = concatenated([pieces[key] for key in keys for pieces in owned if key in pieces])
            layout = FlatLayout([self.layout.trainable.variables[place] for place in places])
            optimizer.update(zip(keys, layout.split(whole), strict=True))
        return replace(model, optimizer=optimizer)
