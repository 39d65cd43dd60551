"""What to do about workers that live, but make no progress."""

from __future__ import annotations

import warnings
from collections import defaultdict

from distkeras.driver.launcher import Launcher
from distkeras.driver.progress import logger
from distkeras.protocol.events import Stalled


class Stalls:
    """A slow step looks the same, so they are given up only at the user's `deadline`. Until then the user is told."""

    def __init__(self, launcher: Launcher, deadline: float | None) -> None:
        self._launcher, self._deadline = launcher, deadline
        self._told: defaultdict[int, float] = defaultdict(float)  # the longest stall of each that was told of

    def forget(self, rank: int) -> None:
        """Once it is ready: a slow start must not put off the warning of a hang."""
        self._told.pop(rank, None)

    def handle(self, stall: Stalled) -> None:
        how = f"has made no progress for {stall.seconds:.0f} s {stall.where}"
        if self._deadline is not None and stall.seconds >= self._deadline:
            self._launcher.replace(stall.ranks, f"{how}, and `stall_timeout` is {self._deadline:g} s")
        elif any(stall.seconds >= 2 * self._told[rank] for rank in stall.ranks):
            self._told.update(dict.fromkeys(stall.ranks, stall.seconds))
            who = (
                f"worker {stall.ranks[0]}, which" if len(stall.ranks) == 1 else f"workers {stall.ranks}, each of which"
            )
            remedy = " It may just be slow. To give it a deadline, set `ClusterOptions(stall_timeout=...)`."
            text = f"The run is waiting for {who} {how}.{remedy * (self._deadline is None)}"
            logger.warning(text)
            warnings.warn(text, stacklevel=2)
