"""What the loop over epochs needs from either family of trainers."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from distkeras.driver.callbacks import Mirror
from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.launcher import Launcher
from distkeras.driver.planning import Prepared
from distkeras.driver.reporting.checkpointing import Resumed, SnapshotTimer
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.rows import no_rows
from distkeras.protocol.commands import Restore, SetHeld, SetRates
from distkeras.protocol.progress import SyncPoints
from distkeras.protocol.reports import Event, FromWorker, Loading, Ready, Tick, Validated
from distkeras.protocol.snapshots import ModelState


class Phase(Enum):
    STARTING = auto()  # no worker has been told to train
    TRAINING = auto()
    RECOVERING = auto()  # synchronous workers are being brought back to where the run is
    TRAINED = auto()  # an asynchronous centre has had every row, and is needed no more


@dataclass(frozen=True)
class Arrival:
    """At a mark."""

    seconds: float
    has_model: bool = True  # see `backlog`


class Coordinator(ABC):
    """Gets training from mark to mark, and mends faults on the way, so that none shows to the loop."""

    sync_points: SyncPoints  # set by `start`

    def __init__(self, spec: RunSpec, prepared: Prepared, launcher: Launcher, recorder: Recorder) -> None:
        self.spec, self.launcher, self.recorder = spec, launcher, recorder
        self.assignment, self.layout = prepared.plan.assignment, prepared.layout
        self.tables = no_rows(self.layout.trainable, prepared.plan.tables).tables
        self.phase, self.warms_up = Phase.STARTING, prepared.plan.warms_up
        self.group = WorkerGroup(launcher, spec.max_failures, spec.stall_timeout, self._take, recorder.event)
        self.mirror = Mirror(prepared, spec.callbacks)
        needed = launcher.can_fail or spec.checkpoints
        self.timer = SnapshotTimer(launcher.now, spec.snapshot_seconds if needed else math.inf)

    @abstractmethod
    def start(self, model: ModelState, sync_points: SyncPoints, resumed: Resumed | None) -> None:
        """Let the workers begin at the recorder's position."""

    @abstractmethod
    def advance(self) -> Arrival:
        """Return at the next mark, counting rows and taking snapshots on the way."""

    @abstractmethod
    def model_at_sync_point(self) -> ModelState: ...

    @abstractmethod
    def validate(self) -> list[Validated]:
        """Each worker's answer on the model at the mark."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Of the end of an epoch."""

    @abstractmethod
    def handle(self, event: Event) -> None:
        """All but the answers to questions."""

    @abstractmethod
    def tell(self, change: Restore | SetRates | SetHeld) -> None:
        """Have every worker follow a change that a callback has made."""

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
        """Free what it holds for marks that will not be reached."""

    def end_start_up(self, resumed: Resumed | None) -> None:
        """For `start`, just before the workers train. A comparison's clock begins here."""
        if self.warms_up and not resumed:
            self.recorder.start_timing()

    def pass_on_changes(self) -> None:
        for change in self.mirror.changes():
            self.tell(change)

    def _take(self, event: Event) -> None:
        match None if self.recorder.is_timing else event:
            case FromWorker(report=Ready() as ready):
                self.recorder.start_timing()
                for text in ready.warnings:
                    warnings.warn(text, stacklevel=2)
            case FromWorker(rank=rank, report=Loading(rows=rows)):
                self.recorder.progress.loading({rank: rows})
            case Tick():
                self.recorder.progress.loading({})
        if isinstance(event, FromWorker) and isinstance(event.report, Ready):
            self.recorder.ready_seconds.setdefault(event.rank, self.recorder.elapsed())
        self.handle(event)
