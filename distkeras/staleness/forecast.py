"""Forecast: outer momentum (Douillard et al., DiLoCo, 2023) with look-ahead (Hakimi et al., DANA, 2019)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distkeras.staleness.rule import Arrays, Commit, Rule, Update


@dataclass
class Forecast(Rule):
    """Start where the centre is expected to be when the commit arrives, and correct by the miss.

    b = 1 - 1 / sqrt(n)
    u = d - mu * (c - s)
    m = b**(1/n) * m + u / n
    c = c + (u + b * m) / n
    s = c + (n - 1) / n * m
    """

    mu: float
    centre_state = ("velocity",)
    coarse_state = True

    def apply(self, commit: Commit) -> Update:
        n = commit.workers
        b = 1 - 1 / math.sqrt(n)
        corrected = commit.delta
        corrected -= self.mu * (commit.centre - commit.start)
        velocity = corrected / n
        velocity += b ** (1 / n) * commit.centre_state["velocity"]
        centre = corrected
        centre += b * velocity
        centre /= n
        centre += commit.centre
        return Update(centre, centre_state={"velocity": velocity})

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        return centre + (workers - 1) / workers * state["velocity"]

    def foresee(self, commit: Commit) -> np.ndarray:
        """s' = w + (c - s) / 2 + 5/4 * (n - 1) / n * m

        The next commit is two rounds away. Looking ahead by `m` alone, from a centre that old, oscillates: so the
        worker goes on from its own weights, half-way drawn back. Then no direction of a quadratic loss grows.
        """
        n = commit.workers
        return commit.end + (commit.centre - commit.start) / 2 + 1.25 * (n - 1) / n * commit.centre_state["velocity"]


class LazyForecast(Rule):
    """c += d / sqrt(n)

    For rows that most commits do not reach. That is what a `d` adds to the centre in the end under `Forecast`, through
    the velocity, and here it is added at once. A velocity that decayed only when its row is looked up would grow.
    """

    def apply(self, commit: Commit) -> Update:
        return Update(commit.centre + commit.delta / math.sqrt(commit.workers))
