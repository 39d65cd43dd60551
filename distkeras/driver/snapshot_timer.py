"""When the next snapshot is due."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS = 20.0
_COST_AT_MOST = 0.02  # of the time


class SnapshotTimer:
    """`given` is the user's interval, if any."""

    def __init__(self, now: Callable[[], float], given: float | None) -> None:
        self._now, self._given = now, given
        self.interval = _SECONDS if given is None else given
        self._cost = 0.0
        self.restart()

    @property
    def due(self) -> bool:
        return self._now() - self._last >= self.interval

    def restart(self) -> None:
        self._last = self._now()

    def expire(self) -> None:
        self._last = -math.inf

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around a snapshot. One that is slow just once, as when it meets a fault, does not stretch the interval."""
        began = self._now()
        yield
        self.restart()
        before, self._cost = self._cost, self._last - began
        if self._given is None:
            self.interval = max(_SECONDS, min(before, self._cost) / _COST_AT_MOST)
