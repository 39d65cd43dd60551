"""How stale a commit is: in steps, in distance, and beside its own length."""

from __future__ import annotations

import math

import numpy as np

_BLOCK = 2**15  # values whose difference stays in the processor's cache


def steps(commits_now: int, commits_at_pull: int) -> int:
    """The commits by others that the centre has taken since the pull. A replica that took over may lack some."""
    return max(commits_now - commits_at_pull, 0)


def squared_distance(centre_now: np.ndarray, centre_at_pull: np.ndarray) -> float:
    """How far the centre has moved since the pull, squared, so that it adds up over shards."""
    total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(centre_now), _BLOCK):
            moved = centre_now[start : start + _BLOCK] - centre_at_pull[start : start + _BLOCK]
            total += float(np.dot(moved, moved))
    return total


def squared_lengths(centre: np.ndarray, start: np.ndarray, end: np.ndarray, stride: int = 1) -> np.ndarray:
    """Estimate those of `c - s` and of `d` from every `stride`-th weight. They add up over shards."""
    with np.errstate(all="ignore"):
        start = start[::stride]
        missed, own = centre[::stride] - start, end[::stride] - start
        return stride * np.array([np.dot(missed, missed), np.dot(own, own)], np.float64)


def reach(moved: float, missed: float, own: float) -> float:
    """How far the others took the centre during a window, in lengths of that window's `d`. All three are squared.

    A move that the rule foresaw does not count, and nor does a distance that the worker keeps on purpose.
    """
    return math.sqrt(min(moved, missed) / own) if 0 < own < math.inf and min(moved, missed) < math.inf else math.nan
