"""The synchronous trainers that exchange weights once a window."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from distkeras import checks
from distkeras.model.optimizers import lr_constants
from distkeras.staleness.averaging import OuterNesterov
from distkeras.trainers.base import options
from distkeras.trainers.synchronous import SynchronousTrainer
from distkeras.workers.local_sgd import AveragingScheme
from distkeras.workers.plan import Scheme


@options
@dataclass(eq=False, repr=False)
class AveragingTrainer(SynchronousTrainer):
    """SparkNet: workers train apart for a window, then all take the row-weighted mean of their weights.

    Args:
        communication_window: Local steps between exchanges, or "epoch".
        overlap: Exchange a window in the background, while the next one runs.
    """

    _: KW_ONLY
    communication_window: int | Literal["epoch"] = 50
    overlap: bool = False
    _compressions = ("bfloat16", "int8")
    _growth = lr_constants.AVERAGED

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("overlap", self.overlap, (True, False))
        if self.communication_window != "epoch":
            checks.integer("communication_window", self.communication_window)

    def _window(self) -> int | None:
        return None if self.communication_window == "epoch" else int(self.communication_window)

    def _scheme(self, workers: int) -> Scheme:
        return AveragingScheme(self._window(), overlap=bool(self.overlap), compression=self.compression)

    def _settings(self, workers: int) -> list[str]:
        overlapped = ["overlapped"] if self.overlap else []
        return [f"window {self.communication_window}", *overlapped, *super()._settings(workers)]


@options
@dataclass(eq=False, repr=False)
class DiLoCo(AveragingTrainer):
    """Averaging with outer Nesterov momentum: m = b * m + mean(d);  c += rate * (mean(d) + b * m).

    Args:
        outer_learning_rate: The rate.
        outer_momentum: b. By default 1 - 1 / sqrt(num_workers).
        worker_momentum: Keep the first moment of the workers' optimizer. By default it is switched off
            when there are several workers, because it compounds with the outer one.
    """

    _: KW_ONLY
    communication_window: int | Literal["epoch"] = 5
    outer_learning_rate: float = 1.0
    outer_momentum: float | None = None
    worker_momentum: bool = False
    _growth = lr_constants.WITH_OUTER_MOMENTUM

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("outer_learning_rate", self.outer_learning_rate)
        checks.number("outer_momentum", self.outer_momentum, "[0, 1)", optional=True)
        checks.choice("worker_momentum", self.worker_momentum, (True, False))

    def _scheme(self, workers: int) -> Scheme:
        from distkeras.model.optimizers.momentum import without_momentum

        momentum = 1 - 1 / math.sqrt(workers) if self.outer_momentum is None else self.outer_momentum
        outer = OuterNesterov(float(self.outer_learning_rate), float(momentum))
        adapter = without_momentum if workers > 1 and not self.worker_momentum else None
        return AveragingScheme(self._window(), outer, adapter, bool(self.overlap), self.compression)

    def _settings(self, workers: int) -> list[str]:
        from distkeras.model.optimizers.momentum import SWITCHED_OFF

        return super()._settings(workers) + ([SWITCHED_OFF] if self._scheme(workers).adapt_optimizer else [])
