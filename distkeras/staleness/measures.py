"""How stale a commit is: in steps, and in distance."""

from __future__ import annotations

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
