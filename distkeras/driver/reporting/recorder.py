"""Keeps a run's position, and records it in the history, on the screen and in checkpoints."""

from __future__ import annotations

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distkeras.arrays import all_finite
from distkeras.driver.planning import Prepared
from distkeras.driver.reporting.checkpointing import Checkpointing, Resumed
from distkeras.driver.reporting.progress import Progress
from distkeras.driver.run_folder import RunFolder
from distkeras.driver.spec import RunSpec
from distkeras.errors import DivergedError
from distkeras.history.history import History
from distkeras.model.optimizers.traits import leaf_optimizers, learning_rates
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.reports import Ready
from distkeras.protocol.snapshots import ModelState, Snapshot

_SHOW_SECONDS = 0.2


class Recorder:
    def __init__(
        self,
        spec: RunSpec,
        prepared: Prepared,
        now: Callable[[], float],
        history: History,
        checkpoints: Checkpointing | None,
        folder: RunFolder,
    ) -> None:
        rows = prepared.plan.assignment.routed_rows + prepared.plan.assignment.validation_rows
        self.history, self.progress = history, Progress(spec.verbose, spec.epochs, rows)
        self.position = RunPosition(prepared.layout.tally.empty())
        history.settings, self._began = _settings(spec, prepared), spec.began
        self._now, self._layout, self.checkpoints = now, prepared.layout, checkpoints
        self.folder = folder
        self._step_rows = prepared.plan.assignment.step_rows
        self._began_finite = np.isfinite(prepared.layout.moving.read())  # a maximum may begin at minus infinity
        self._origin: float | None = None
        self._shown = 0.0
        self._paused = [(0.0, 0.0)]  # when each validation ended, and for how long all so far have held training up
        self.ready_seconds: dict[int, float] = {}  # when each worker was first ready

    @property
    def is_timing(self) -> bool:
        return self._origin is not None

    def start_timing(self) -> None:
        """Start the run's clock. It may be started again until training begins."""
        self._origin, self.ready_seconds = self._now(), dict.fromkeys(self.ready_seconds, 0.0)
        self.history.settings["start_up_seconds"] = 0.0 if self.history.simulated else time.perf_counter() - self._began
        self.progress.loaded()

    def elapsed(self) -> float:
        return 0.0 if self._origin is None else self._now() - self._origin

    def count(self, rows: int, metrics: np.ndarray | None = None, dropped: int = 0) -> None:
        """Take in training that has been done."""
        total = self.position.metrics
        if metrics is not None:
            total = self._layout.replayer.extended(total, metrics)
        self.position = self.position.plus(rows, total, dropped)
        if self.progress.is_live and self.position.into_epoch and time.monotonic() > self._shown + _SHOW_SECONDS:
            self.progress.show(self.position.into_epoch, self.training_logs())
            self._shown = time.monotonic()

    def validated(self, seconds: float, logs: Mapping[str, Any], pause: float, *, is_shown: bool) -> None:
        """Record a validation of the model as it was at `seconds`. It held training up for `pause` seconds."""
        paused = self._paused[max(bisect_right(self._paused, (seconds, math.inf)) - 1, 0)][1]
        row = {"seconds": seconds, "rows": self.position.trained, **logs, "validation_seconds": paused}
        self.history.add("validations", row)
        self._paused.append((self.elapsed(), self._paused[-1][1] + pause))
        if is_shown:
            self.progress.validated(self.position.into_epoch, self.when(seconds), logs)

    def when(self, seconds: float) -> str:
        """That time of the run, as the log shows it."""
        return f"{seconds:.1f} {'simulated s' if self.history.simulated else 's'}"

    def training_logs(self) -> dict[str, Any]:
        return self._layout.metric_results(self.position.metrics)

    def event(self, kind: str, detail: str) -> None:
        self.history.add("events", {"seconds": self.elapsed(), "kind": kind, "detail": detail})
        if kind == "learning_rate":
            return self.progress.say(detail)
        self.progress.event(detail, routine=kind == "checkpoint")

    def resume(self, ready: list[Ready]) -> Resumed | None:
        """Go on from the checkpoint, if there is one."""
        resumed = self.checkpoints.resume(ready, self.history) if self.checkpoints else None
        if resumed:
            self._origin, self.position = self._now() - resumed.seconds, resumed.position
            paused = np.nan_to_num(self.history.validations.get("validation_seconds", [])).max(initial=0)
            self._paused = [(0.0, float(paused))]
            self.event("resume", resumed.detail)
        return resumed

    def checkpoint(self, model: ModelState, snapshot: Snapshot) -> None:
        """Write a checkpoint, if the user asked for them. The model and the snapshot must be those of `position`."""
        if self.checkpoints:
            self.check_finite(model)
            self.event(*self.checkpoints.write(model, snapshot, self.position, self.history, self.elapsed()))
            self.folder.clean()

    def is_finite(self, model: ModelState) -> bool:
        are_rows_finite = all(segment.is_finite for table in model.tables for segment in table.segments)
        return are_rows_finite and all_finite(model.trainable) and all_finite(model.moving[self._began_finite])

    def check_finite(self, model: ModelState) -> None:
        if not self.is_finite(model):
            raise DivergedError(
                f"The weights are not finite after step {-(-self.position.rows // self._step_rows)}. "
                "Lower the learning rate, clip the gradients (`clipnorm`), or scale the inputs."
            )


def _settings(spec: RunSpec, prepared: Prepared) -> dict[str, Any]:
    assignment, split, optimizers = prepared.plan.assignment, prepared.plan.split, prepared.layout.optimizers
    leaves, rates = leaf_optimizers(*optimizers), learning_rates(*optimizers) or [0.0]  # a `train_step` may use none
    in_tables = sum((table.size or 0) * table.format.width for table in prepared.plan.tables)
    return {
        "workers": assignment.workers,
        "batch_size": assignment.batch_size,
        **({"global_batch_size": spec.global_batch_size} if spec.global_batch_size else {}),
        **({"way": split.way if split and assignment.workers > 1 else "whole"} if spec.scheme.combines else {}),
        "epochs": spec.epochs,
        "optimizer": type(leaves[0]).__name__ if leaves else "none",
        "learning_rate": "schedule" if rates[0] is None else float(f"{rates[0]:.6g}"),
        "window": spec.scheme.window or "epoch",
        "training_rows": assignment.training_rows,
        "validation_rows": assignment.validation_rows,
        "weights": prepared.layout.trainable.size + in_tables,
    }
