"""Coordinates asynchronous workers: they do not wait at sync points, and the driver follows their commits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from distkeras.driver.coordinators.backpressure import Backlog, Backpressure, Missing
from distkeras.driver.coordinators.base import Arrival, Coordinator, Phase
from distkeras.driver.coordinators.beginning import Beginning
from distkeras.driver.coordinators.control import Control, State
from distkeras.driver.coordinators.dispatcher import Dispatcher
from distkeras.driver.coordinators.saved_rows import CentreRowSaver, SavedRows
from distkeras.driver.coordinators.supervisor import CentreSupervisor
from distkeras.driver.reporting.checkpointing import Resumed
from distkeras.driver.reporting.diagnostics import Queueing
from distkeras.errors import DistKerasError
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers, learning_rates
from distkeras.protocol.centre import CentreState, CommitRecord, Shard
from distkeras.protocol.commands import Allow, GiveSmallValues, GiveState, Restore, SetHeld, SetRates, Start, Validate
from distkeras.protocol.progress import RunPosition, SyncPoints
from distkeras.protocol.reports import (
    AtSyncPoint,
    Commits,
    Cut,
    Event,
    FromWorker,
    Given,
    Ready,
    ShareDone,
    Tick,
    Validated,
)
from distkeras.protocol.schedules import Schedule
from distkeras.protocol.snapshots import (
    Arrays,
    ModelState,
    StreamState,
    WorkerState,
)
from distkeras.protocol.tables import StoredTable
from distkeras.work_stealing.schedule import ScheduleTable
from distkeras.workers.asynchronous import AsynchronousScheme

T = TypeVar("T")
_DROPPED = (
    "So many sync points were passed while a worker was absent that the driver had no room for their models. Those "
    "are not validated, and callbacks see the last model that it kept."
)


class AsynchronousCoordinator(Coordinator):
    """The worker whose commit passes a sync point sends the centre with it, so a late driver sees the same model.

    For a batch hook no centre is sent. If the hook needs the weights, the driver reads the centre as it is by then.

    A checkpoint is made of a centre only once the driver has followed exactly the commits that it holds.

    The rows of tables stay in the centre, and no worker can send them. So if anything may look at the model at a sync
    point, the workers of a run with tables end their windows there, and wait until the driver goes on.
    """

    scheme: AsynchronousScheme
    _supervisor: CentreSupervisor
    _rates: SetRates | None = None
    _held = SetHeld({})  # all that callbacks have assigned
    _synced_by: CommitRecord | None = None  # the commit that passed the last sync point
    _at_sync_point: CentreState | Missing = Missing.UNREPORTED
    _is_behind = False  # whether commits have been followed since the weights of `_model`
    _is_following = False  # whether the driver is between two sync points, which stays true after an error there
    _shown_rows = 0  # that the weights of `_model` were trained on
    _unwritten: tuple[CentreState, SavedRows] | None = None  # a snapshot's, which the driver has yet to catch up with
    _written: tuple[CentreState, SavedRows] | None = None  # the last checkpoint's, if the run has tables
    _allowed = 0  # the limit of rows that the workers have been told
    _stops_at = math.inf  # the rows of the next sync point, if the workers are to wait there
    _is_paused = False  # whether no worker may begin a window
    _is_validating = False
    _is_undone = False  # whether the run has gone back behind the last sync point, and has yet to pass it again
    _recount_from: RunPosition | None = None  # the driver's position at the state that the run has gone back to

    def needs_everyone(self) -> bool:
        return self.warms_up or self.spec.skip_invalid or self.launcher.recorded is not None

    def start(self, model: ModelState, sync_points: SyncPoints, resumed: Resumed | None) -> None:
        scheme, recorder, epochs = self.scheme, self.recorder, self.spec.epochs
        self.sync_points, self._model = sync_points, replace(model, tables=[])
        self._first_model = self._model
        self._last_row = recorder.position.began + sync_points.epoch_rows * (epochs - recorder.position.epoch)
        saver = CentreRowSaver(recorder.folder, self.tables, scheme.row_rule, self._pause)
        first, good, control = Beginning(self, scheme, model, saver).states(resumed, is_controlled=self._is_controlled)
        snapshot = first.snapshot
        self._own = list(snapshot.workers)
        if not snapshot.stream.ahead:  # the checkpoint's last commit may have passed later sync points too
            self._synced_by, self._at_sync_point = snapshot.stream.last, snapshot.centre

        model_bytes = sum(shard.nbytes for shard in snapshot.centre.shards) + self.layout.optimizer_bytes()
        window_rows = scheme.window * min(self.assignment.batch_size, -(-sync_points.epoch_rows // self.group.size))
        spacing, hook_rows = sync_points.without_hooks.spacing, sync_points.hooks_every
        self._backpressure = Backpressure(
            snapshot.stream.rows, spacing, model_bytes, self.group.size, window_rows, hook_rows
        )
        self._is_paused = self._waits_at_sync_points()
        self._allowed = self._limit()
        self._counted_at = recorder.position.rows  # the rows at which `_model` got its optimizer's state
        counts = {id(step_counter(leaf)) for leaf in leaf_optimizers(*self.layout.optimizers)}
        self._step_counts = {key: each for key, each in self.layout.optimizer_variables().items() if id(each) in counts}
        self._backlog = Backlog(model_bytes)
        for rank in self.group.ready:
            self._brief(rank, self._own[rank], None)
        cuts = partial(
            scheme.windows,
            batch_size=self.assignment.batch_size,
            epochs=snapshot.epochs,
            warmup_steps=snapshot.warmup_steps,
        )
        schedules = self.launcher.recorded.schedules if self.launcher.recorded else snapshot.schedules
        self._schedule_table = ScheduleTable(schedules, self.group.size, cuts)
        self._queueing = Queueing(self.group.size, self.launcher.servers)
        log, dispatcher = (
            recorder.history.commit_log,
            Dispatcher(self.group, recorder, self._schedule_table, scheme, epochs),
        )
        orders = partial(self._orders, snapshot.centre.shards, snapshot.epochs, snapshot.warmup_steps)
        self.end_start_up(resumed)
        gain = control.pace["gain"] if control and self._is_controlled else 1.0
        self._supervisor = CentreSupervisor(self.group, log, self._backlog, dispatcher, first, orders, saver, gain)
        self._control = Control(
            self.group,
            recorder,
            self._supervisor,
            good,
            control,
            self._went_back,
            acts=self._is_controlled,
            is_steady=self.spec.shuffle,
            last_row=self._last_row,
            snapshot_seconds=0.0 if self.launcher.simulated else self.timer.guess,
        )
        self.phase = Phase.TRAINING

    def advance(self) -> Arrival:
        supervisor, recorder, synced = self._supervisor, self.recorder, self.recorder.position.synced
        sync_point = self.sync_points.next_after(synced)
        epoch_end = recorder.position.began + self.sync_points.epoch_rows
        self._go_on_to(self.sync_points.without_hooks.next_after(synced))
        while (rows := self._counted_rows()) < sync_point:
            if not self._count(up_to=epoch_end):
                self._is_following = True
                self.check_can_go_on((self._written[1] if self._written else supervisor.rows).tables)
                self._keep_snapshots()
                if self.launcher.may_grow:
                    self._gather_states()
                    self.launcher.grow()
                self._update_backpressure()
                self._follow()
        last, self._is_following, self._is_undone = supervisor.stream.last, False, False
        assert last is not None
        recorder.position = replace(recorder.position, synced=rows)
        is_new = last is not self._synced_by  # one commit may pass several sync points
        if is_new and self.sync_points.without_hooks.next_after(synced) <= rows:
            self._take_model(last)
        elif is_new:
            self._synced_by, self._is_behind = last, True
        if rows == self._last_row:  # the last commit at one shard need not be the last at the others
            self._go_on_to(math.inf)
            self._is_following = True
            supervisor.finish(self._last_row)
            self._is_following = self._is_undone = False
            self.phase, self._synced_by = Phase.TRAINED, supervisor.stream.last
            self._show(supervisor.snapshot.centre)
        at_hook = rows == epoch_end or (is_new and self.sync_points.hook_between(synced, rows))
        return Arrival(
            (self._synced_by or last).seconds,
            max(recorder.position.into_epoch - 1, 0) // self.assignment.step_rows if at_hook else None,
            self.sync_points.validation_between(synced, rows),
            has_model=self._is_behind or self._at_sync_point is not Missing.DROPPED,
        )

    def rows_between_hooks(self) -> int:
        """With a single row, every commit passes a hook."""
        return self.spec.callback_steps * self.assignment.step_rows if self.spec.callback_steps else 1

    def next_step(self) -> int:
        return self.recorder.position.into_epoch // self.assignment.step_rows

    def current_model(self) -> ModelState:
        if self._is_undone and not self._is_following:
            self._catch_up()
        if self._is_behind or self._is_following:
            self._take_weights(self._supervisor.read())
        return replace(self._with_assignments(), optimizer=self._optimizer_state())

    def current_tables(self) -> list[StoredTable]:
        return self._current_rows().tables if self.tables else []

    def kept_model(self) -> tuple[ModelState, int]:
        centre, saved = self._supervisor.snapshot.centre, self._supervisor.rows
        if self._written and self._written[0].commits > centre.commits:
            centre, saved = self._written
        if self.tables or centre.stored[0].rows > self._shown_rows:  # a sync point's weights came without rows
            self._take_weights(centre)
        model = replace(self._with_assignments(), optimizer=self._optimizer_state(), tables=saved.tables)
        return model, self._shown_rows

    def salvage(self, error: BaseException) -> int:
        if self._is_undone:
            self.mirror.expire()
        return super().salvage(error)

    def can_fetch(self) -> bool:
        return self._supervisor.has_centre

    def small_values(self, question: GiveSmallValues) -> list[np.ndarray | None]:
        counters, optimizer = self._with_assignments().counters, self._optimizer_state()
        return [*(counters[place] for place in question.counters), *map(optimizer.get, question.optimizer)]

    def validate(self, first: int, stop: int | None) -> list[Validated]:
        """A model that turns out to have been collapsing gives way to the one that the run reaches next."""
        answers = self._validate(first, stop)
        while self._is_undone and not first:
            self.mirror.expire()
            answers = self._validate(first, stop)
        return answers

    def _validate(self, first: int, stop: int | None) -> list[Validated]:
        model = self._with_assignments() if first else self.current_model()
        question = Validate(model.trainable, model.moving, model.counters if self.scheme.state else None, first, stop)
        if not self.tables:
            return list(self.group.ask(question, Validated).values())
        question, self._is_validating = replace(question, shards=self._supervisor.snapshot.centre.shards), True
        answers = self._at_rest(lambda: self.group.ask(question, Validated))
        self._is_validating = False
        return list(answers.values())

    def pause(self, answers: Sequence[Validated], waited: float) -> float:
        return sum(answer.seconds for answer in answers) / self.group.size

    def checkpoint(self) -> None:
        saved = self._current_rows() if self.tables else self._supervisor.rows
        self._gather_states()
        centre = self._at_sync_point
        if isinstance(centre, CentreState) and self._supervisor.is_current(centre):
            self._write(saved.within(centre), saved)
        else:  # a fault has taken that centre, or undone its commit
            self.timer.expire()

    def handle(self, event: Event) -> None:
        report = event.report if isinstance(event, FromWorker) else None
        if self.phase is not Phase.STARTING and isinstance(event, FromWorker) and isinstance(report, Ready):
            self._brief(event.rank, self._own[event.rank], self._supervisor.done.get(event.rank))
        if self.phase is Phase.TRAINING:
            self._supervisor.handle(event)
            self._control.handle(event)
            self._update_backpressure()
            if isinstance(event, Tick):  # all that the workers have sent has been taken in
                self._supervisor.balance(range(self.group.size), self.recorder.elapsed())
        elif self._is_validating:  # the last validation reads rows from the centre too
            self._supervisor.handle(event)
        if (
            isinstance(event, FromWorker)
            and isinstance(report, Commits)
            and (text := self._queueing.complaint(event.rank, report))
        ):
            self.recorder.event("queueing", text)
        if isinstance(report, Ready | Cut) and self.group.is_whole:
            self.group.recovered("Every worker goes on from its last commit.")

    def tell(self, change: Restore | SetRates | SetHeld) -> None:
        if isinstance(change, Restore) or (isinstance(change, SetHeld) and self._is_trained(change)):
            raise DistKerasError(
                f"A callback changed the model during the run, which {self.recorder.history.trainer} cannot follow: "
                "its workers have already gone on. Callbacks may set the learning rate, assign to a variable that "
                "the loss only reads, and stop training. For more, use AllReduce or AveragingTrainer."
            )
        if isinstance(change, SetRates):
            self._rates = change
        else:
            self._held = SetHeld(self._held.values | change.values)
        self.group.broadcast(change)

    def worker_totals(self, rank: int) -> dict[str, int]:
        return {} if self.phase is Phase.STARTING else self._schedule_table.totals(rank)

    def close(self) -> None:
        if self.phase is not Phase.STARTING:
            self._backlog.close()

    @property
    def _is_controlled(self) -> bool:
        """A lone worker is never stale, and a replay has the recorded commits and no others."""
        return self.scheme.is_controlled and self.group.size > 1 and self.launcher.recorded is None

    def _went_back(self, good: State) -> None:
        """Forget all that the driver has of the undone commits."""
        assert good.optimizer is not None
        first, lent = good.kept.snapshot.centre.stored[0], good.optimizer
        self._own = [own and replace(own, optimizer=lent.variables, steps=lent.steps, rule={}) for own in self._own]
        self._unwritten = self._written = None
        self._recount_from = good.position
        if first.rows < max(self.recorder.position.synced, self._shown_rows):
            self._is_undone, self._shown_rows, self._loaded_rows = True, -1, 0
            self._model, self._counted_at = replace(self._model, optimizer=lent.variables), first.rows

    def _counted_rows(self) -> int:
        """The epoch's metrics leave out the commits that were undone. Earlier epochs stay as they were reported."""
        position, (earlier, self._recount_from) = self.recorder.position, (self._recount_from, None)
        if earlier and earlier.rows < position.rows:
            anew = earlier if earlier.epoch == position.epoch else position.same_epoch_anew(self.layout.tally.empty())
            self.recorder.position = replace(anew, synced=position.synced)
        return self.recorder.position.rows

    def _count(self, up_to: int) -> bool:
        """Count the last commit that was followed. False if it is counted, or repeats one that a fault undid."""
        stream, rows = self._supervisor.stream, self.recorder.position.rows
        if not (stream.last and min(stream.rows, up_to) > rows):
            return False
        part, size = min(stream.rows, up_to) - rows, stream.last.rows
        counted = size - (stream.rows - rows)  # a commit may end one epoch and begin the next
        self.recorder.count(part, self.layout.tally.part(stream.last.metrics, counted / size, (counted + part) / size))
        return True

    def _follow(self) -> None:
        """The control also hears of the commits that a lost worker never reported."""
        self._supervisor.follow(self._stops_at)
        if last := self._supervisor.stream.last:
            self._control.hear([last])

    def _catch_up(self) -> None:
        """Follow the commits until they have made up for the counted rows that were undone."""
        supervisor, rows = self._supervisor, self.recorder.position.rows
        if supervisor.stream.rows < rows:
            self._go_on_to(rows)
            self._is_following = True
            while min(self._counted_rows(), supervisor.stream.rows) < rows:
                self.interrupts.check()
                if not self._count(up_to=rows):
                    self._follow()
            self._is_following = False
        if self._is_undone and supervisor.stream.last:
            self._is_undone, self.caught_up_at = False, supervisor.stream.last.seconds
            self._take_model(supervisor.stream.last)

    def _with_assignments(self) -> ModelState:
        """Workers hear late of what a callback assigns, so their values must not come back in its place."""
        counters = enumerate(self._model.counters, -len(self.layout.counters))
        return replace(self._model, counters=[self._held.values.get(place, value) for place, value in counters])

    def _optimizer_state(self) -> Arrays:
        """Workers send it at the end of an epoch. In between, its counts of steps go on with the rows."""
        state, rows = self._model.optimizer, max(self.recorder.position.rows - self._counted_at, 0)
        steps = rows // self.assignment.step_rows
        counts = {key: np.asarray(state.get(key, 0) + steps, each.dtype) for key, each in self._step_counts.items()}
        return state | counts

    def _take_model(self, commit: CommitRecord) -> None:
        self._synced_by, self._is_behind, found = commit, False, self._backlog.take(commit.number)
        if isinstance(found, AtSyncPoint):
            if found.optimizer:
                self._counted_at = self._supervisor.stream.rows
            optimizer = found.optimizer or self._model.optimizer
            self._model = replace(self._model, counters=found.counters, optimizer=optimizer)
            self._show(found.centre)
            return
        if found is Missing.UNREPORTED:
            self._show(self._supervisor.read())  # the nearest that there is
        elif self._at_sync_point is not Missing.DROPPED:
            self.recorder.event("skipped_marks", _DROPPED)
        self._at_sync_point = found

    def _show(self, centre: CentreState) -> None:
        self._at_sync_point = centre
        self._take_weights(centre)

    def _take_weights(self, centre: CentreState) -> None:
        self._model, self._is_behind, self._shown_rows = self._with_weights_of(centre), False, centre.stored[0].rows

    def _with_weights_of(self, centre: CentreState) -> ModelState:
        trainable, moving = centre.weights("trainable"), centre.weights("moving")
        model = replace(self._with_assignments(), trainable=trainable, moving=moving)
        model = self.scheme.state.written(model, centre.weights("state"))
        if not self.scheme.averages:
            return model
        average = model.trainable + centre.weights("trainable", -1)  # see `WithAverage`
        averages = {each.key: average[each.span].reshape(each.shape) for each in self.scheme.averages if each.span}
        return replace(model, optimizer=model.optimizer | averages)

    def _is_trained(self, change: SetHeld) -> bool:
        """Whether a callback has assigned to a variable that the workers write too."""
        places = {len(self.layout.counters) + place for place in change.values}
        return any(each.part == "counters" and each.start in places for each in self.scheme.state.variables)

    def _waits_at_sync_points(self) -> bool:
        return bool(self.tables and (self.assignment.validation_rows or self.spec.callbacks or self.spec.checkpoints))

    def _go_on_to(self, rows: float) -> None:
        """Let the workers train, if need be only until the centre has had that many rows."""
        self._is_paused, self._stops_at = False, rows if self._waits_at_sync_points() else math.inf
        self._allow()

    def _pause(self) -> None:
        self._is_paused = True
        self._allow()

    def _limit(self) -> int:
        return 0 if self._is_paused else int(min(self._backpressure.rows, self._stops_at))

    def _allow(self) -> None:
        if self._allowed != self._limit():
            self._allowed = self._limit()
            self.group.broadcast(Allow(self._allowed))

    def _current_rows(self) -> SavedRows:
        if self.phase is Phase.TRAINED and all(map(self.recorder.folder.is_intact, self._supervisor.rows.tables)):
            return self._supervisor.rows
        saved = self._at_rest(self._supervisor.save_rows)
        assert saved is not None
        return saved

    def _at_rest(self, read: Callable[[], T]) -> T:
        """Call `read` while the centre's rows stay as they are, and have had all that the driver has counted."""
        supervisor = self._supervisor
        while True:
            if self._is_following:  # after an error, when a worker may never answer
                self._pause()
                return read()
            self._catch_up()
            rebuilds = supervisor.rebuilds
            if not self._is_paused and self.phase is Phase.TRAINING:
                self._pause()
                supervisor.await_rest()
            result = read()
            if supervisor.rebuilds == rebuilds:
                return result

    def _update_backpressure(self) -> None:
        """While a worker is absent the driver may be unable to follow, but that must not hold the others back."""
        stream = self._supervisor.stream
        self._backpressure.move(stream.rows if self.group.is_whole else stream.rows_heard_of, stream.rows_heard_of)
        self._allow()

    def _keep_snapshots(self) -> None:
        """Called between commits, when all that have been followed are counted."""
        supervisor = self._supervisor
        if self._unwritten is None and self.timer.due:
            self._gather_states()  # no worker waits, so this has no cost to time
            with self.timer.timing():
                supervisor.take_snapshot()
                self._go_on_to(self._stops_at)  # a long copy of rows has paused the workers
                self._unwritten = (supervisor.snapshot.centre, supervisor.rows) if self.spec.checkpoints else None
                self._write_if_caught_up()
        else:
            self._write_if_caught_up()
            if self._control.keep_state():
                self._go_on_to(self._stops_at)

    def _write_if_caught_up(self) -> None:
        stream, position = self._supervisor.stream, self.recorder.position
        if self._unwritten and stream.number >= self._unwritten[0].commits:
            (centre, saved), self._unwritten = self._unwritten, None
            if stream.has_followed(centre.stored[0]) and stream.rows == position.rows >= position.synced:
                self._write(centre, saved)

    def _gather_states(self) -> None:
        """If the run goes back meanwhile, the answers may be of the work that was undone, so it asks again."""
        rebuilds = -1
        while rebuilds != self._supervisor.rebuilds:
            rebuilds = self._supervisor.rebuilds
            answers = self.group.ask(GiveState(), Given, everyone=False)
        for rank, answer in answers.items():
            self._own[rank] = answer.own

    def _write(self, centre: CentreState, saved: SavedRows) -> None:
        stream = self._supervisor.stream
        followed = StreamState(stream.number, stream.rows, stream.last)
        done = [min(stored.windows.get(rank, 0) for stored in centre.stored) for rank in range(self.group.size)]
        snapshot = replace(
            self._supervisor.snapshot,
            whole_epochs=self._schedule_table.whole_epochs(done, self.spec.epochs),
            workers=self._own,
            centre=centre,
            stream=followed,
            schedules=self._schedule_table.schedules,
            control=self._control.stored(centre.commits),
        )
        self.recorder.checkpoint(replace(self._with_weights_of(centre), tables=saved.tables), snapshot)
        self._written = (centre, saved) if self.tables else None

    def _brief(self, rank: int, own: WorkerState | None, done: ShareDone | None) -> None:
        """Send a worker the state that the run began with, and all changes since. Its weights come from the centre."""
        self.launcher.send(rank, Restore(self._first_model, own, (done.steps, done.rows) if done else None))
        self.launcher.send(rank, Allow(self._allowed))
        if self._rates:
            self.launcher.send(rank, self._rates)
        if self._held.values:
            self.launcher.send(rank, self._held)

    def _orders(
        self, shards: list[Shard], epochs: list[int], warmup_steps: int, rank: int, token: int, schedule: Schedule
    ) -> Start:
        return Start(
            shards=shards,
            token=token,
            schedule=schedule,
            counts=self._schedule_table.counts(rank, schedule.position),
            epochs=epochs,
            warmup_steps=warmup_steps,
            sync_points=self.sync_points,
            seconds=self.recorder.elapsed(),
            checkpoints=self.spec.checkpoints is not None,
            last_row=self._last_row,
            has_schedule=None in learning_rates(*self.layout.optimizers),
            pulls=self.launcher.recorded.pulls[rank] if self.launcher.recorded else [],
            is_controlled=self._is_controlled,
        )
