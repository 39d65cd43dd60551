"""Forecast: the options and defaults around `staleness.forecast`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from distkeras import checks
from distkeras.model.optimizers import lr_constants
from distkeras.staleness import Rule, forecast
from distkeras.trainers.asynchronous import AsynchronousTrainer
from distkeras.trainers.base import options


@options
@dataclass(eq=False, repr=False)
class Forecast(AsynchronousTrainer):
    """Workers start where the centre is expected to be when they commit, and correct by the miss.

    See `distkeras.staleness.forecast` for the rule. Unless `communication_window` is given, each worker's window
    grows from 1 step to 5 over its first 64 commits, or 32 with over 32 workers: early on, the centre turns too fast
    to forecast far ahead. With `scale_learning_rate` and over 16 workers the steps are longer, so it stops at 2.

    Args:
        worker_momentum: Keep the first moment of the workers' optimizer. By default it is switched off
            when there are several workers, because it is stale too and compounds with the centre's.
    """

    _: KW_ONLY
    worker_momentum: bool = False
    _growth = lr_constants.WITH_OUTER_MOMENTUM

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("worker_momentum", self.worker_momentum, (True, False))

    def _rule(self, workers: int) -> Rule:
        return forecast.Forecast(mu=1.0 if self.worker_momentum else 0.5)

    def _default_window(self, workers: int) -> int:
        return 2 if self.scale_learning_rate and workers > 16 else 5

    def _ramp(self, workers: int) -> int:
        """Short windows of very many workers would queue at the centre, so they grow sooner."""
        if self.communication_window is not None or workers == 1:
            return 0
        return 16 if workers <= 32 else 8

    def _adapt_optimizer(self, workers: int) -> Callable[[Any], Any] | None:
        from distkeras.model.optimizers.momentum import without_momentum

        return without_momentum if workers > 1 and not self.worker_momentum else None

    def _settings(self, workers: int) -> list[str]:
        from distkeras.model.optimizers.momentum import SWITCHED_OFF

        return super()._settings(workers) + ([SWITCHED_OFF] if self._adapt_optimizer(workers) else [])
