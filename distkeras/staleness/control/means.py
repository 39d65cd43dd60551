"""Running means of a noisy loss, with bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

BLOCK = 4  # commits that are added at once
_WIDTHS = (1, 4, 16)  # in units of the narrowest mean. A wider one sees through more noise, and sees later


class Bounded(NamedTuple):
    lower: float
    mean: float
    upper: float


class Means:
    """The noise is judged by the differences between commits in a row, which a trend hardly touches."""

    def __init__(self, commits: int) -> None:
        self._unit = commits // BLOCK
        self._blocks = np.zeros((_WIDTHS[-1] * self._unit, 3))  # the newest first, so that no old spike rounds them off
        self._count = self._ever = 0

    def forget(self) -> None:
        self._count = 0

    def add(self, commits: Sequence[tuple[float, int]]) -> dict[int, Bounded]:
        """Take in the loss and the rows of a block of commits. Returns the first mean, and the others that are full.

        The bounds are wider while the noise is little known, and widen with the tries that it has had.
        """
        variance = fmean((a - b) ** 2 / (1 / m + 1 / n) for (a, m), (b, n) in pairwise(commits))  # of one row
        self._blocks[1:] = self._blocks[:-1]
        self._blocks[0] = sum(rows for _, rows in commits), sum(loss * rows for loss, rows in commits), variance
        self._count, self._ever = self._count + 1, self._ever + 1
        counts = np.minimum(np.array(_WIDTHS) * self._unit, self._count)
        rows, losses, variances = self._blocks.cumsum(0)[counts - 1].T
        variances = np.maximum(variances / counts, variances[1] / counts[1])
        errors = (1.5 + math.sqrt(2 * math.log(2 + self._ever / self._unit))) * (1 + 2 / self._count)
        means, margins = (losses / rows).tolist(), (errors * np.sqrt(variances / rows)).tolist()
        return {
            width: Bounded(mean - margin, mean, mean + margin)
            for width, mean, margin in zip(_WIDTHS, means, margins, strict=True)
            if width == 1 or self._count >= width * self._unit
        }
