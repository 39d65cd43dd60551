"""DynSGD: the options and defaults around `staleness.dynsgd`."""

from __future__ import annotations

from dataclasses import dataclass

from distkeras.staleness import Rule, dynsgd
from distkeras.trainers.asynchronous import AsynchronousTrainer
from distkeras.trainers.base import options


@options
@dataclass(eq=False, repr=False)
class DynSGD(AsynchronousTrainer):
    """Damps a commit by the commits that overtook it: c += d / (tau + 1). The window is 5 by default."""

    def _rule(self, workers: int) -> Rule:
        return dynsgd.DynSgd()
