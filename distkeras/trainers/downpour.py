"""DOWNPOUR: the options and defaults around `staleness.downpour`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from distkeras import checks
from distkeras.staleness import Rule, downpour
from distkeras.trainers.asynchronous import AsynchronousTrainer
from distkeras.trainers.base import options


@options
@dataclass(eq=False, repr=False)
class DOWNPOUR(AsynchronousTrainer):
    """Each worker adds what it learnt to the centre: c += d. The window is 5 by default.

    Args:
        adagrad_rate: If given, the centre applies Adagrad with this rate to each d, as in the paper.
    """

    _: KW_ONLY
    adagrad_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("adagrad_rate", self.adagrad_rate, optional=True)

    def _rule(self, workers: int) -> Rule:
        return downpour.DownpourAdagrad(float(self.adagrad_rate)) if self.adagrad_rate else downpour.Downpour()
