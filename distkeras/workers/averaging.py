"""The worker of the windowed synchronous trainers: local steps, then a mean over the slice exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.backends.protocols import LocalReplica
from distkeras.protocol.snapshots import OpenWindow, WorkerState
from distkeras.staleness.averaging import OuterNesterov, weighted_mean
from distkeras.workers.context import WorkerContext
from distkeras.workers.synchronous import STEPS_AT_ONCE, SynchronousWorker


@dataclass(frozen=True)
class AveragingScheme:
    window: int | None
    outer: OuterNesterov | None = None
    adapt_optimizer: Callable[[Any], Any] | None = None
    combines = False

    def steps_the_model(self, workers: int) -> bool:
        return workers == 1 and self.outer in (None, OuterNesterov(rate=1, momentum=0))

    def worker(self, context: WorkerContext) -> AveragingWorker:
        return AveragingWorker(context, self)


class AveragingWorker(SynchronousWorker[LocalReplica]):
    def __init__(self, context: WorkerContext, scheme: AveragingScheme) -> None:
        super().__init__(context, context.replicas.local())
        self._scheme = scheme
        self._velocity: np.ndarray | None = None  # of this worker's slice
        self._local: np.ndarray | None = None  # the weights so far, in the middle of a window
        self._window_rows = np.zeros(self.assignment.workers, int)

    def train(self, steps: range, batches: Sequence[np.ndarray], rows: np.ndarray) -> None:
        length, first = self._scheme.window or self.epoch_steps, steps.start
        while first < steps.stop:
            window_end = min(first - first % length + length, self.epoch_steps)
            last = min(first + STEPS_AT_ONCE, window_end)
            part, first = slice(first - steps.start, last - steps.start), last
            weights = self.weights if self._local is None else self._local
            if own := [batch for batch in batches[part] if len(batch)]:
                weights, metrics, _ = self.train_locally(weights, own)
                self.add_progress(metrics)
            self._local, self._window_rows = weights, self._window_rows + rows[:, part].sum(axis=1)
            if last == window_end:
                self.exchanges += 1
                self.combine(weights, partial(weighted_mean, rows=self._window_rows.tolist()), self._new_slice)
                self._local, self._window_rows = None, np.zeros_like(self._window_rows)

    def thinned(self, rows: np.ndarray, steps: range, paces: np.ndarray) -> np.ndarray:
        """A slow worker takes fewer steps in a window, but always the first."""
        into = np.array(steps) % (self._scheme.window or self.epoch_steps)
        return rows * (np.ceil((into + 1) * paces) > np.ceil(into * paces))

    def own_state(self) -> WorkerState:
        window = OpenWindow(self._local, self._window_rows, self._velocity)
        return replace(super().own_state(), optimizer=self.optimizer_state(), window=window)

    def restore_own(self, own: WorkerState) -> None:
        super().restore_own(own)
        assert own.window is not None
        self._local, self._window_rows, self._velocity = own.window.weights, own.window.rows, own.window.velocity

    def _new_slice(self, mean: np.ndarray) -> np.ndarray:
        if self._scheme.outer is None:
            return mean
        centre = self.weights[self.own]
        velocity = np.zeros_like(centre) if self._velocity is None else self._velocity
        centre, self._velocity = self._scheme.outer.apply(centre, mean[: len(centre)], velocity)
        return centre
