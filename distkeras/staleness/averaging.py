"""Means over workers: SparkNet (Moritz et al., 2015), DiLoCo (Douillard et al., 2023), moving statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress

import numpy as np

from distkeras.arrays import Merge
from distkeras.staleness.rule import Commit, Rule, Update


def weighted_mean(arrays: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """SparkNet's rule: the mean of the workers' weights, each counting by the rows that it trained on."""
    total = int(sum(rows))
    mean = arrays[0] * (int(rows[0]) / total)
    for array, count in zip(arrays[1:], rows[1:], strict=True):
        mean += array * (int(count) / total)
    return mean


def moving_mean(arrays: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """`weighted_mean`, which leaves a value exact where all workers agree on it."""
    agreed = np.logical_and.reduce([array == arrays[0] for array in arrays])
    return np.where(agreed, arrays[0], weighted_mean(arrays, rows))


def merged(how: Merge, arrays: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """Merge the arrays of the workers that have rows, always in the workers' order, so that a seed repeats."""
    arrays, rows = list(compress(arrays, rows)), list(filter(None, rows))
    if how == "mean":
        return moving_mean(arrays, rows)
    return reduce({"sum": np.add, "max": np.maximum, "min": np.minimum}[how], arrays)


@dataclass(frozen=True)
class OuterNesterov:
    """DiLoCo's rule: m = b * m + mean(d);  c += rate * (mean(d) + b * m)"""

    rate: float
    momentum: float

    def apply(self, centre: np.ndarray, mean: np.ndarray, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The new centre and velocity, given the mean of the workers' weights."""
        return self.step(centre, mean - centre, velocity)

    def step(self, centre: np.ndarray, delta: np.ndarray, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `apply`, but given mean(d)."""
        velocity = self.momentum * velocity + delta
        return centre + self.rate * (delta + self.momentum * velocity), velocity


class RunningMean(Rule):
    """For moving statistics at an asynchronous centre: about the mean of the last `n` commits.

    Each worker keeps its own statistics, so they settle as fast as on one machine. A mean of variances
    cannot be negative, as a sum of their changes could.
    """

    def apply(self, commit: Commit) -> Update:
        weight = 1 / min(commit.number + 1, commit.workers)
        return Update(commit.centre + weight * (commit.end - commit.centre), start=commit.end)


class Overwrite(Rule):
    """c = w, for a worker that trains alone."""

    def apply(self, commit: Commit) -> Update:
        return Update(commit.end)
