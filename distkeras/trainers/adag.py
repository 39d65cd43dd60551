"""AGN and ADAG: the options and defaults around `staleness.adag`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from distkeras import checks
from distkeras.staleness import Rule, adag
from distkeras.trainers.asynchronous import AsynchronousTrainer
from distkeras.trainers.base import options


@options
@dataclass(eq=False, repr=False)
class AGN(AsynchronousTrainer):
    """Accumulated gradient normalization: c += d / k. The window k is max(5, num_workers) by default."""

    def _default_window(self, workers: int) -> int:
        return max(5, workers)

    def _rule(self, workers: int) -> Rule:
        return adag.Agn()


@options
@dataclass(eq=False, repr=False)
class ADAG(AGN):
    """AGN with a learning rate for each weight that falls with how far the centre has moved it.

    c += (d / k) / ((c - s)**2 / gamma + 1). The window k is max(5, num_workers) by default.

    Args:
        gamma: The squared distance at which a weight's update is halved.
    """

    _: KW_ONLY
    gamma: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("gamma", self.gamma)

    def _rule(self, workers: int) -> Rule:
        return adag.Adag(float(self.gamma))
