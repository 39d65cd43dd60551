"""How long a worker's steps take once they are compiled, for a simulator to be set to."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

_CALLS = 1024  # the last ones count
_COLD_CALLS = 2


class Pace:
    def __init__(self) -> None:
        self._totals: deque[tuple[float, float]] = deque(maxlen=_CALLS)

    def note(self, batches: float, seconds: float) -> None:
        """After each compiled call, its work so far."""
        self._totals.append((batches, seconds))

    def totals(self) -> dict[str, float]:
        """The seconds of a full batch, and their spread from call to call. NaN after too few."""
        batches, seconds = np.diff(np.reshape(self._totals, (-1, 2))[_COLD_CALLS - 1 :], axis=0).T
        if not batches.any():
            return {"step_seconds": math.nan, "step_jitter": math.nan}
        mean, usual = seconds.sum() / batches.sum(), seconds[batches >= np.median(batches[batches > 0])]
        return {"step_seconds": float(mean), "step_jitter": float(usual.std() / (usual.mean() or 1))}
