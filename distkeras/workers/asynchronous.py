"""The worker of the asynchronous trainers: a window of local steps, a commit, and again."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.backends.protocols import LocalReplica, Steps
from distkeras.centre.base import Centre, Ids, NotFinite, Window
from distkeras.centre.blocks import Pieces
from distkeras.centre.client import Committer, Ended, Receipt, Trained, View
from distkeras.centre.rows import RowMerger, WindowRows
from distkeras.embeddings.ids import counted
from distkeras.embeddings.rows import Rows
from distkeras.errors import DivergedError
from distkeras.protocol.centre import CommitRecord, Shard, summary
from distkeras.protocol.commands import (
    Allow,
    Command,
    GiveSmallValues,
    GiveState,
    GoBack,
    LendOptimizer,
    Question,
    Reschedule,
    Restore,
    SetGain,
    SetHeld,
    Start,
    Validate,
)
from distkeras.protocol.reports import (
    AtSyncPoint,
    Commits,
    Diverged,
    FetchFailed,
    Given,
    LentOptimizer,
    Readings,
    Reply,
    ShareDone,
    SmallValues,
    WarmedUp,
)
from distkeras.protocol.snapshots import Arrays, ModelState, OptimizerState, WorkerState
from distkeras.staleness import Commit, Rule
from distkeras.staleness.downpour import Downpour
from distkeras.staleness.state import Average, State
from distkeras.work_stealing.cursor import Cursor, OutOfReach, Task, serve
from distkeras.work_stealing.windows import Windows
from distkeras.workers.base import Planned, Worker
from distkeras.workers.context import Pending, WorkerContext, together

_LONGEST_PAUSE = 0.02  # seconds between looks at the clocks, while held back by `max_staleness`
_PATIENCE_SECONDS, _PATIENCE_WINDOWS = 2.0, 10  # to wait for another worker's rows, whichever is longer
_PROMPT_FROM = 4  # workers. With fewer, the usual reports show a collapse soon enough
_UNSEEN = 1 / 50  # the part of its windows so far that a worker may keep from the driver's control


@dataclass(frozen=True)
class AsynchronousScheme:
    rule: Rule
    window: int
    max_staleness: int | None
    warmup_steps: int
    ramp: int = 0  # see `Windows`
    adapt_optimizer: Callable[[Any], Any] | None = None
    share_rows: bool = False
    overlap: bool = False
    row_rule: Rule = field(default_factory=Downpour)  # see `staleness.rows`
    dense_because: str | None = None
    state: State = field(default_factory=State)
    averages: tuple[Average, ...] = ()  # with any, the rule is a `WithAverage`
    is_controlled: bool = False  # whether the driver takes a run that collapses back
    combines = False
    compression = None

    def windows(self, owner: int, rows: int, batch_size: int, epochs: Sequence[int], warmup_steps: int) -> Windows:
        return Windows(rows, batch_size, epochs, warmup_steps if owner == 0 else 0, self.window, self.ramp)

    def steps_the_model(self, workers: int) -> bool:
        """True if a lone worker's commit puts the centre where that worker is, which a trial commit shows."""
        start, end = np.ones(1, np.float32), np.full(1, 1.5, np.float32)
        kinds = self.rule.centre_state, self.rule.worker_state
        shared, own = ({name: np.zeros_like(start) for name in names} for names in kinds)
        commit = Commit(centre=start, start=start, end=end, window=self.window, centre_state=shared, worker_state=own)
        return workers == 1 and np.allclose(self.rule.apply(commit).centre, end)

    def worker(self, context: WorkerContext) -> AsynchronousWorker:
        return AsynchronousWorker(context, self)


@dataclass
class _Outgoing:
    """A window whose commit has yet to end."""

    trained: Trained
    record: CommitRecord
    last_step: int  # in its owner's share, counted from the start of the run
    pending: Pending[tuple[View, Receipt | None]] | None = None  # if it runs in the background


class AsynchronousWorker(Worker[LocalReplica]):
    """Trains on the windows of its schedule, and obeys the driver between windows."""

    advice = (
        "Lower the learning rate or `communication_window`, use fewer workers, set `max_staleness` or "
        "`warmup_steps`, or choose a trainer that allows for staleness, such as Forecast or ADAG."
    )
    _committer: Committer
    _orders: Start

    def __init__(self, context: WorkerContext, scheme: AsynchronousScheme) -> None:
        super().__init__(context, context.replicas.local())
        self._scheme, self._row_server = scheme, None
        if scheme.share_rows and self.assignment.workers > 1:
            self._row_server = self.environment.open_row_server(self.assignment.workers, partial(serve, self.training))
        if not scheme.is_controlled:
            self.advice += " `staleness_control=True` may also save the run."
        self._centre: Centre | None = None
        self._cursor: Cursor | None = None  # from a `Start` until the work is dropped
        self._view: View | None = None
        self._outgoing: _Outgoing | None = None
        self._rule_state: Arrays = {}
        self._unreported: list[CommitRecord] = []
        self._origin = self._window_seconds = self._queued = 0.0
        self._next_sync_point = 0
        self._allowed_rows = math.inf
        self._unseen: list[CommitRecord] = []  # those of `_unreported` that were not sent ahead
        self._held: dict[int, int] = {}  # a checksum of each value that callbacks have assigned
        may_go_back = scheme.is_controlled and self.assignment.workers > 1
        self._new_optimizer = _compact(self.replica.optimizer_state()) if may_go_back else {}

    def endpoint(self) -> str:
        return self._row_server.endpoint if self._row_server else ""

    def traffic(self) -> tuple[int, int]:
        parts = [part for part in (self._centre, self._row_server) if part]
        return sum(part.bytes_in for part in parts), sum(part.bytes_out for part in parts)

    def obey(self, command: Command) -> None:
        match command:
            case Start():
                self._train_or_diverge(*self._start(command))
            case Reschedule():
                if self._cursor and self._centre:  # else a `Regroup` is on its way
                    self._cursor.reschedule(command.schedule)
                    self._train_or_diverge(self._centre, self._cursor)
            case Allow():
                self._allowed_rows = command.rows
            case SetGain():
                if self._centre:  # else `Start` will bring it
                    self._committer.set_gain(command.gain)
            case LendOptimizer():
                state = deepcopy(self.replica.optimizer_state())  # training goes on while it is sent
                lent = OptimizerState(state, self.steps_taken)
                self.report(LentOptimizer(command.commits, lent))
            case GoBack():
                self.restore_optimizer(self._new_optimizer | command.optimizer.variables)
                self.steps_taken, self._rule_state = command.optimizer.steps, {}
            case SetHeld():
                self._held |= {place: zlib.crc32(value.tobytes()) for place, value in command.values.items()}
                super().obey(command)
            case _:
                super().obey(command)

    def answer(self, question: Question) -> Reply:
        if isinstance(question, GiveState):
            return Given(own=self.own_state())
        if isinstance(question, GiveSmallValues):  # the driver only wants to know that this worker is between windows
            if self._cursor:  # else its commits are of an earlier generation
                self._report()
            return SmallValues([])
        if isinstance(question, Validate) and question.shards:
            self._open(question.shards)
        if not isinstance(question, Validate) or question.counters is None:
            return super().answer(question)
        own = self.replica.counters()
        self.replica.set_counters(question.counters)
        try:
            return super().answer(question)
        finally:
            self.replica.set_counters(own)

    def fetch_vectors(self, ids: Sequence[np.ndarray]) -> list[Rows]:
        return self._committer.vectors(ids)

    def drop_work(self) -> None:
        if self._outgoing and self._outgoing.pending:
            self._outgoing.pending.cancel()
        self._outgoing = self._cursor = self._view = None

    def restore(self, command: Restore) -> None:
        super().restore(command)
        if command.counts:
            self.steps_taken, self.rows_trained = command.counts

    def own_state(self) -> WorkerState:
        return replace(super().own_state(), optimizer=self.replica.optimizer_state(), rule=self._rule_state)

    def restore_own(self, own: WorkerState) -> None:
        super().restore_own(own)
        self._rule_state = own.rule

    def _open(self, shards: Sequence[Shard]) -> Centre:
        """Connect to the centre, the first time. A worker may have to validate before it has been started."""
        if self._centre is None:
            self._centre, scheme = self.environment.open_centre(shards), self._scheme
            sizes, at_once = (self.assignment.workers, scheme.window), partial(together, self.environment)
            mergers = [RowMerger(spec, scheme.row_rule, *sizes) for spec in self.replica.tables]
            self._committer = Committer(self._centre, scheme.rule, self.rank, *sizes, at_once, scheme.state, mergers)
        return self._centre

    def _start(self, orders: Start) -> tuple[Centre, Cursor]:
        self._orders, self._origin = orders, self.environment.now() - orders.seconds
        self._unreported, self._unseen, self._next_sync_point = [], [], 0
        centre = self._open(orders.shards)
        self._committer.set_gain(orders.gain)
        centre.token, centre.gives_windows = orders.token, orders.checkpoints
        self._count_from(*orders.counts)
        self._cursor = Cursor(self.rank, self.training, self._row_server, self._windows_of, orders.schedule)
        return centre, self._cursor

    def _windows_of(self, owner: int, rows: int) -> Windows:
        orders = self._orders
        return self._scheme.windows(owner, rows, self.assignment.batch_size, orders.epochs, orders.warmup_steps)

    def _train_or_diverge(self, centre: Centre, cursor: Cursor) -> None:
        try:
            self._train(centre, cursor)
        except DivergedError as error:
            if not self._orders.is_controlled:
                raise
            self._report()
            self.drop_work()
            self.report(Diverged(str(error)))

    def _train(self, centre: Centre, cursor: Cursor) -> None:
        """Train to the end of the schedule, or to a window whose rows cannot be fetched."""
        centre.standing = centre.tick(self.rank, None)
        clock, pulls, failed_fetch = centre.standing.slowest, True, None
        warming = bool(self._orders.warmup_steps) and self.rank == 0
        while not failed_fetch and (task := cursor.next()):
            if warming and not task.alone:
                self._end_warm_up()
                warming = False
            lead, waited = self._await_clearance(centre, cursor, clock)
            if task := cursor.next():  # the schedule may have changed
                try:
                    self._train_window(cursor, task, clock, lead, pulls or waited)
                except OutOfReach:
                    failed_fetch = FetchFailed(cursor.revision, cursor.position, task.owner, task.endpoint)
            clock, pulls = clock + 1, False
        if warming:
            self._end_warm_up()
        self._settle()
        self._report()
        centre.leave(self.rank)
        self.report(failed_fetch or ShareDone(cursor.position, self.steps_taken, self.rows_trained))

    def _end_warm_up(self) -> None:
        self._settle()
        self._report()
        self.report(WarmedUp())

    def _await_clearance(self, centre: Centre, cursor: Cursor, clock: int) -> tuple[int, bool]:
        """Obey the driver, and wait while more than `max_staleness` windows ahead of the slowest worker.

        Returns the lead, and whether it has waited for others. If the driver is too far behind, all wait alike.
        """
        bound, pause = self._scheme.max_staleness, 0.0
        while True:
            if command := self.link.poll():
                if isinstance(command, Reschedule):
                    cursor.reschedule(command.schedule)
                else:
                    self.obey(command)
                continue
            if centre.standing is None or bound is not None:
                centre.standing = centre.tick(self.rank, clock)
                self.lap("communication")
            lead = max(clock - centre.standing.slowest - (self._outgoing is not None and bound is None), 0)
            is_far_ahead = (self._view.stored[0].rows if self._view else 0) >= self._allowed_rows
            if is_far_ahead or centre.standing.revision > cursor.revision:
                self._report()
                self.link.wait()
            elif bound is not None and lead > bound:
                self._report()
                pause = min(max(2 * pause, 0.001), _LONGEST_PAUSE)
                self.environment.sleep(pause)
            else:
                return lead, bool(pause)
            self.lap("waiting")

    def _train_window(self, cursor: Cursor, task: Task, clock: int, lead: int, pulls: bool) -> None:
        began = self.environment.now()
        chunks = cursor.chunks(task, max(_PATIENCE_SECONDS, _PATIENCE_WINDOWS * self._window_seconds))
        planned, ids = self._with_ids(self.planned(chunks))
        self.lap("data")
        pulls = pulls or cursor.position in self._orders.pulls
        view = self._pull(ids) if pulls else self._go_on(ids)
        start, rounding = self._load_state(view)
        stores = list(map(WindowRows, self.replica.tables, zip(*view.rows.values(), strict=True)))
        steps = self._steps(task, start, planned, stores)
        rows = dict(zip(view.rows, zip(*(store.parts() for store in stores), strict=True), strict=True))
        end = self._end_of_window(view, Pieces(steps.weights), rounding)
        self._settle()
        cursor.advance()
        record = CommitRecord(
            number=0,  # this and the staleness come with the receipt
            staleness_steps=0,
            worker=self.rank,
            rows=task.rows,
            loss=steps.loss,
            metrics=steps.metrics,
            seconds=self._elapsed(),
            lead=lead,
            window=cursor.position,
            owner=task.owner,
            owners_window=task.number,
            pulled=pulls,
            setting=sum(self._held.values()),
        )
        ticks = clock + 1 if self._scheme.max_staleness is None else None  # a bound must see every shard written
        window = Window(self.rank, record.window, task.rows, summary(record, view.stored[0].commits), ticks)
        self._outgoing = _Outgoing(Trained(window, view, end, task.alone, rows), record, task.step + len(task.steps))
        if not self._scheme.overlap:
            self._settle()
        self._window_seconds = self.environment.now() - began

    def _with_ids(self, planned: Iterable[Planned]) -> tuple[Iterable[Planned], Ids]:
        """A window's steps, and all the ids that they look up in each table."""
        if not self.replica.tables:
            return planned, []
        planned = list(planned)
        tables = zip(*(step.look_ups for step in planned), strict=True)
        return planned, [counted(np.concatenate([each.ids for each in look_ups])).ids for look_ups in tables]

    def _load_state(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """Give the replica the window's first state. Returns the weights, and what the state's types round off."""
        if not (state := self._scheme.state):
            return view.start["trainable"], view.start["state"]
        model = state.written(self._model_with(view.start["trainable"]), view.start["state"])
        self.replica.set_moving(model.moving)
        self.replica.set_counters(model.counters)
        return model.trainable, view.start["state"] - state.read(model)

    def _end_of_window(self, view: View, weights: Pieces, rounding: np.ndarray) -> Ended:
        """The rule sees no change in the state that lies among the weights."""
        if not (state := self._scheme.state):
            return {"trainable": weights, "moving": self.replica.moving(), "state": rounding}
        model, among = self._model_with(weights[:]), state.where(lambda each: each.part == "trainable")
        flat = among.written(model, among.read(replace(model, trainable=view.start["trainable"]))).trainable
        return {"trainable": flat, "moving": state.other_moving(model), "state": state.read(model) + rounding}

    def _model_with(self, weights: np.ndarray) -> ModelState:
        return ModelState(weights, self.replica.moving(), self.replica.counters(), {})

    def _steps(self, task: Task, start: np.ndarray, planned: Iterable[Planned], stores: Sequence[WindowRows]) -> Steps:
        """Train on one window. A learning-rate schedule gives it the rate that its owner would have had."""
        counts = self.steps_taken, self.rows_trained
        try:
            with self._counting(task.step if self._orders.has_schedule else self.steps_taken):
                if self.replica.scaled_rate:
                    self.replica.place_rate(task.steps, task.epoch_steps)
                return self.train_on(planned, stores, start, len(task.steps))
        except OutOfReach:
            self._count_from(*counts)
            raise

    def _pull(self, ids: Ids) -> View:
        self._settle()
        if self._view is None:
            model = self._model_with(self.weights)
            like = {"trainable": model.trainable, "moving": model.moving, "state": self._scheme.state.read(model)}
            self._view = self._committer.first_view(like, self._rule_state)
            self.replica.set_moving(self._view.start["moving"])
        else:
            self._view = self._committer.pull(self._view)
        view = self._committer.fetch(self._view, ids) if ids else self._view
        self._book_communication()
        return view

    def _go_on(self, ids: Ids) -> View:
        """Go on from the last commit. If that is still to be made, start it in the background and guess its result."""
        assert self._view is not None
        view, outgoing = self._view, self._outgoing
        if ids:
            view = self._committer.fetch(view, ids, outgoing.trained if outgoing else None)
        if outgoing:
            outgoing.pending = self.environment.start(partial(self._commit, self._view, outgoing.trained))
            view = self._committer.foresee(view, outgoing.trained)
        self.lap("communication")
        return view

    def _commit(self, view: View, trained: Trained) -> tuple[View, Receipt | None]:
        assert self._centre is not None
        self._centre.standing = None
        return self._committer.commit(view, trained)

    def _settle(self) -> None:
        """Make the last window's commit, or wait for it if it runs in the background."""
        if not (outgoing := self._outgoing):
            return
        assert self._view is not None
        try:
            pending = outgoing.pending
            view, receipt = pending.result() if pending else self._commit(self._view, outgoing.trained)
        except NotFinite:
            raise self.diverged("The weights stopped being finite") from None
        self._outgoing, self._view, self._rule_state = None, view, dict(view.state)
        self._book_communication()
        if receipt:  # else the first shard had this window from an earlier attempt, and the driver knows of it
            self._tell_of(outgoing, view, receipt)

    def _tell_of(self, outgoing: _Outgoing, view: View, receipt: Receipt) -> None:
        record = replace(
            outgoing.record,
            seconds=self._elapsed(),
            number=receipt.number,
            staleness_steps=receipt.staleness_steps,
            staleness_distance=receipt.staleness_distance,
            scale=receipt.scale,
            reach=receipt.reach,
        )
        self._unreported.append(record)
        self._unseen.append(record)
        sync_points, before = self._orders.sync_points, receipt.rows_before
        after = before + record.rows
        if sync_points.without_hooks.next_after(before) <= after:  # the driver wants to see the centre as it is now
            ends_epoch = before // sync_points.epoch_rows != after // sync_points.epoch_rows
            is_whole = (ends_epoch and self._orders.checkpoints) or bool(self._scheme.averages)
            centre = self._committer.as_centre(view, whole=is_whole)
            optimizer = self._optimizer_at(outgoing.last_step, after) if ends_epoch else {}
            self.report(AtSyncPoint(centre, self.replica.counters(), optimizer))
        if after >= self._next_sync_point or self.report_is_due():  # the driver needs all commits to a sync point
            self._next_sync_point = sync_points.next_after(after)
            self._report()
        is_prompt = self._orders.is_controlled and self.assignment.workers >= _PROMPT_FROM
        if is_prompt and len(self._unseen) > _UNSEEN * record.window:
            self.report(Readings([replace(each, metrics=np.zeros(0)) for each in self._unseen]))
            self._unseen = []

    def _optimizer_at(self, step: int, rows: int) -> Arrays:
        """The optimizer's state for the run's model. Its count of steps ignores windows taken over from others."""
        own = self._windows_of(self.rank, len(self.training))
        with self._counting(len(own.steps(0, own.count)) if rows == self._orders.last_row else step):
            return self.replica.optimizer_state()

    @contextmanager
    def _counting(self, step: int) -> Iterator[None]:
        """Inside, the optimizer counts on from that step of the run."""
        if ahead := step - self.steps_taken:
            self.replica.skip_steps(ahead)
        try:
            yield
        finally:
            if ahead:
                self.replica.skip_steps(-ahead)

    def _count_from(self, steps: int, rows: int) -> None:
        if steps != self.steps_taken:
            self.replica.skip_steps(steps - self.steps_taken)
        self.steps_taken, self.rows_trained = steps, rows

    def _elapsed(self) -> float:
        return self.environment.now() - self._origin

    def _book_communication(self) -> None:
        """Book the time for which the centre has held the worker up. Time in its queue counts as waiting."""
        assert self._centre is not None
        seconds = self.lap()
        queued, self._centre.queued_seconds = min(self._centre.queued_seconds, seconds), 0.0
        self.seconds["communication"] += seconds - queued
        self.seconds["waiting"] += queued
        self._queued += queued

    def _report(self) -> None:
        if self._unreported:
            self.report(Commits(self._unreported, self._queued))
            self._unreported, self._unseen, self._queued = [], [], 0.0


def _compact(arrays: Arrays) -> Arrays:
    """Copies that take no memory where all values are equal, as in a new optimizer."""
    return {
        key: np.broadcast_to(each.flat[0], each.shape) if each.size and each.min() == each.max() else each.copy()
        for key, each in arrays.items()
    }
