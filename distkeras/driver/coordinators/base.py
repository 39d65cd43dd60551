"""What the loop over epochs needs from either family of trainers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from distkeras.driver.callbacks.mirror import Mirror
from distkeras.driver.callbacks.table_mirror import mirrors_of
from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.interrupts import Interrupts
from distkeras.driver.launcher import Launcher
from distkeras.driver.planning import Prepared
from distkeras.driver.reporting.checkpointing import Resumed
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.spec import RunSpec
from distkeras.driver.table_keeper import TableKeeper
from distkeras.errors import DivergedError
from distkeras.protocol.commands import GiveSmallValues, Restore, SetHeld, SetRates
from distkeras.protocol.progress import SyncPoints
from distkeras.protocol.reports import Event, FromWorker, Loading, Ready, Tick, Validated
from distkeras.protocol.snapshots import ModelState
from distkeras.protocol.tables import StoredTable

_SNAPSHOT_SECONDS = 20.0
_SNAPSHOT_COST = 0.02  # the part of the time that snapshots may take
_BYTES_A_SECOND = 200e6  # of a snapshot, until one has been timed


class Phase(Enum):
    STARTING = auto()  # no worker has been told to train
    TRAINING = auto()
    RECOVERING = auto()  # synchronous workers are being brought back to where the run is
    TRAINED = auto()  # an asynchronous centre has had every row, and is needed no more


@dataclass(frozen=True)
class Arrival:
    """Says when the run reached a sync point or a batch hook, and what is due there."""

    seconds: float
    step: int | None = None  # the last of the epoch so far, from 0, if batch hooks are due
    validates: bool = False  # whether `validation_every` rows have been passed
    has_model: bool = True  # False if `Backlog` had to drop it


class SnapshotTimer:
    """Tells when the next snapshot is due. `given` is the user's interval, if any."""

    def __init__(self, now: Callable[[], float], given: float | None, model_bytes: int) -> None:
        self._now, self._given, self.guess = now, given, model_bytes / _BYTES_A_SECOND
        self.interval = _SNAPSHOT_SECONDS if given is None else given
        self._cost = 0.0
        self.restart()

    @property
    def due(self) -> bool:
        return self._now() - self._last >= self.interval

    @property
    def is_cheap(self) -> bool:
        """Whether a snapshot before it is due would cost at most half as much as those that are due may."""
        return self._given is None and self._now() - self._last >= 2 * (self._cost or self.guess) / _SNAPSHOT_COST

    def restart(self) -> None:
        self._last = self._now()

    def expire(self) -> None:
        self._last = -math.inf

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Times a snapshot. One that is slow just once, as when it meets a fault, does not lengthen the interval."""
        began = self._now()
        yield
        self.restart()
        before, self._cost = self._cost, self._last - began
        if self._given is None:
            self.interval = max(_SNAPSHOT_SECONDS, min(before, self._cost) / _SNAPSHOT_COST)


class Coordinator(ABC):
    """Gets the workers from one sync point to the next. It recovers from faults, so the loop never sees one."""

    sync_points: SyncPoints  # set by `start`
    caught_up_at = 0.0  # when the run last came to a sync point for a second time, with another model

    def __init__(self, spec: RunSpec, prepared: Prepared, launcher: Launcher, recorder: Recorder) -> None:
        self.spec, self.launcher, self.recorder = spec, launcher, recorder
        self.assignment, self.layout, self.scheme = prepared.plan.assignment, prepared.layout, prepared.plan.scheme
        self.tables = prepared.plan.tables
        self.phase, self.warms_up = Phase.STARTING, prepared.plan.warms_up
        self.group = WorkerGroup(launcher, spec.max_failures, spec.stall_timeout, self._take, recorder.event)
        self.keeper = TableKeeper(spec.table_dir)
        tables = mirrors_of(prepared, recorder.folder, self.keeper)
        fetches = self._finite_model, self._finite_tables, self.small_values
        self.mirror = Mirror(prepared, tables, *fetches, has_callbacks=bool(spec.callbacks))
        needed = launcher.can_fail or spec.checkpoints
        size = 4 * self.layout.trainable.size + self.layout.optimizer_bytes()
        self.timer = SnapshotTimer(launcher.now, spec.snapshot_seconds if needed else math.inf, size)
        self.model_bytes = size + sum((table.size or 0) * table.format.row_bytes for table in self.tables)
        self.interrupts = Interrupts(self.model_bytes)
        self._loaded_rows = 0  # that the run had trained on when the driver's copy last got its model

    @abstractmethod
    def start(self, model: ModelState, sync_points: SyncPoints, resumed: Resumed | None) -> None:
        """Let the workers begin at the recorder's position."""

    @abstractmethod
    def advance(self) -> Arrival:
        """Return at the next sync point or batch hook, counting rows and taking snapshots on the way."""

    @abstractmethod
    def rows_between_hooks(self) -> int:
        """How often batch hooks fire, if there are any."""

    @abstractmethod
    def next_step(self) -> int:
        """The step of the epoch that comes next, from 0."""

    @abstractmethod
    def current_model(self) -> ModelState:
        """Fetch the model. That does not change how training goes on. It may leave the tables to `current_tables`."""

    @abstractmethod
    def kept_model(self) -> tuple[ModelState, int] | None:
        """The latest model that the driver has without asking for it, and the rows that it was trained on."""

    @abstractmethod
    def can_fetch(self) -> bool:
        """Whether `current_model` may still work after an error."""

    @abstractmethod
    def small_values(self, question: GiveSmallValues) -> list[np.ndarray | None]:
        """Fetch a few of the model's values, without its weights."""

    @abstractmethod
    def validate(self, first: int, stop: int | None) -> list[Validated]:
        """Have each worker validate the model of this sync point, on its batches from `first` up to `stop`."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Write the checkpoint that ends an epoch."""

    @abstractmethod
    def handle(self, event: Event) -> None:
        """Handle an event that is not the answer to a question."""

    @abstractmethod
    def tell(self, change: Restore | SetRates | SetHeld) -> None:
        """Have every worker follow a change that a callback has made."""

    def check_can_go_on(self, tables: Sequence[StoredTable]) -> None:
        """`advance` calls this wherever the run could end and lose nothing, with the last snapshot's tables."""
        self.interrupts.check()
        self.keeper.check_room(zip(self.tables, tables, strict=True))

    def current_tables(self) -> list[StoredTable]:
        return self.current_model().tables

    def needs_everyone(self) -> bool:
        """Whether the run can only begin when every worker has its rows."""
        return True

    def pause(self, answers: Sequence[Validated], waited: float) -> float:
        """For how long a validation held training up, if the driver `waited` that long for it."""
        return waited

    def worker_totals(self, rank: int) -> dict[str, int]:
        """Columns of `History.workers` that only the driver knows."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Free the models of sync points that will not be reached."""

    def keep_model(self) -> None:  # noqa: B027
        """Called at a sync point, so that an error in a worker loses little of a short run."""

    def salvage(self, error: BaseException) -> int:
        """Give the driver's copy the latest finite model that can be had, and return the rows it was trained on."""
        self.group.end_recoveries()
        if self.can_fetch() and not (self.interrupts.is_forced or isinstance(error, DivergedError)):
            with suppress(Exception, KeyboardInterrupt):
                self.mirror.load()
        if self.mirror.is_whole:
            return self.recorder.position.rows
        model, rows = self.kept_model() or (None, -1)
        if model is None or rows < self._loaded_rows or not self.recorder.is_finite(model):
            return self._loaded_rows
        self.mirror.write(model)
        return rows

    def end_start_up(self, resumed: Resumed | None) -> None:
        """`start` calls this just before the workers train. A comparison's clock begins here."""
        self._loaded_rows = self.recorder.position.rows
        if self.warms_up and not resumed:
            self.recorder.start_timing()

    def pass_on_changes(self) -> None:
        for change in self.mirror.changes():
            self.tell(change)

    def _finite_model(self) -> ModelState:
        model = self.current_model()
        self.recorder.check_finite(model)
        if len(model.tables) == len(self.tables):
            self._loaded_rows = self.recorder.position.rows
        return model

    def _finite_tables(self) -> list[StoredTable]:
        tables = self.current_tables()
        self.recorder.check_finite(ModelState(np.zeros(0), np.zeros(self.layout.moving.size), [], {}, tables))
        self._loaded_rows = self.recorder.position.rows
        return tables

    def _take(self, event: Event) -> None:
        match None if self.recorder.is_timing else event:
            case FromWorker(report=Ready()):
                self.recorder.start_timing()
            case FromWorker(rank=rank, report=Loading(rows=rows)):
                self.recorder.progress.loading({rank: rows})
            case Tick():
                self.recorder.progress.loading({})
        if isinstance(event, FromWorker) and isinstance(event.report, Ready):
            self.recorder.ready_seconds.setdefault(event.rank, self.recorder.elapsed())
        self.handle(event)
