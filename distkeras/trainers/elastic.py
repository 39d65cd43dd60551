"""AEASGD and EAMSGD: the options and defaults around `staleness.elastic`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from distkeras import checks
from distkeras.staleness import Rule, elastic
from distkeras.trainers.asynchronous import AsynchronousTrainer
from distkeras.trainers.base import compiled_with, options


@options
@dataclass(eq=False, repr=False)
class AEASGD(AsynchronousTrainer):
    """Elastic averaging: e = alpha * (w - c); c += e; the worker goes on from w - e.

    The window is 32 by default.

    Args:
        rho, learning_rate: Together they give alpha = rho * learning_rate; by default alpha is
            0.9 / num_workers. `learning_rate` is not the optimizer's.
    """

    _: KW_ONLY
    rho: float | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("rho", self.rho, optional=True)
        checks.number("learning_rate", self.learning_rate, optional=True)
        if (self.rho is None) != (self.learning_rate is None):
            raise ValueError("Give both `rho` and `learning_rate`, or neither: alpha is their product.")
        checks.number("rho * learning_rate", self._alpha(1), "(0, 1]")

    def _alpha(self, workers: int) -> float:
        return float(self.rho * self.learning_rate) if self.rho and self.learning_rate else 0.9 / workers

    def _default_window(self, workers: int) -> int:
        return 32

    def _rule(self, workers: int) -> Rule:
        return elastic.Elastic(self._alpha(workers))

    def _settings(self, workers: int) -> list[str]:
        return [*super()._settings(workers), f"alpha {self._alpha(workers):.3g}"]


@options
@dataclass(eq=False, repr=False)
class EAMSGD(AEASGD):
    """AEASGD with Nesterov momentum in the worker: SGD gets it, and Adam is run as Nadam.

    Args:
        momentum: Takes the place of the optimizer's own `momentum` or `beta_1`.
    """

    _: KW_ONLY
    momentum: float = 0.9

    def __post_init__(self) -> None:
        from distkeras.model.inspection import overrides

        super().__post_init__()
        checks.number("momentum", self.momentum, "[0, 1)")
        if not overrides(self.keras_model, "train_step"):  # which may not apply the model's optimizer
            self._adapt_optimizer(1)(compiled_with(self)["optimizer"])  # refuses others now, not in a worker

    def _adapt_optimizer(self, workers: int) -> Callable[[Any], Any]:
        from distkeras.model.optimizers.momentum import with_nesterov

        return partial(with_nesterov, momentum=self.momentum)
