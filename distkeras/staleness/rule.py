"""What an asynchronous update rule is given, and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from distkeras.arrays import aligned_empty

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One worker's window as it reaches one shard of the centre. The arrays are flat and read-only."""

    centre: np.ndarray  # c: the central weights as they stand now
    start: np.ndarray  # s: where the worker began the window
    end: np.ndarray  # w: where it ended
    staleness: int = 0  # tau: commits by others since this worker's pull
    number: int = 0  # commits that the centre has taken before this one
    workers: int = 1  # n
    window: int = 1  # k, also for a last window that is shorter
    centre_state: Arrays = field(default_factory=dict)
    worker_state: Arrays = field(default_factory=dict)

    @property
    def delta(self) -> np.ndarray:
        """d = w - s, in a new array each time. A rule that goes on in that array saves a copy of the shard."""
        delta = aligned_empty(self.end.shape, np.result_type(self.end, self.start))
        return np.subtract(self.end, self.start, out=delta)


@dataclass(frozen=True)
class Update:
    """What a rule makes of a commit. State that is left out stays as it was."""

    centre: np.ndarray
    scale: float = 1.0  # the mean factor by which the update was damped for staleness; only recorded
    start: np.ndarray | None = None  # of this worker's next window, if not what `Rule.pull` gives
    centre_state: Arrays = field(default_factory=dict)
    worker_state: Arrays = field(default_factory=dict)


class Rule(ABC):
    """A pure, per-weight function from a commit to an update.

    It sees one shard at a time, may be called twice for one commit, and runs in many processes. So it keeps
    nothing on `self`: it names the arrays that it needs, which start as zeros.
    """

    centre_state: tuple[str, ...] = ()  # kept beside the central weights
    worker_state: tuple[str, ...] = ()  # kept by each worker for itself
    coarse_state = False  # whether `centre_state` may be kept in 16 bits, rounded at random, to save bytes
    whole_variables = False  # whether each shard is to be one variable, so that `apply` may take norms and angles

    @abstractmethod
    def apply(self, commit: Commit) -> Update: ...

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        """Where a worker that has just read the centre begins its next window."""
        return centre

    def foresee(self, commit: Commit) -> np.ndarray:
        """With `overlap`: where the next window begins while `commit` is under way. Its centre is the last one seen.

        By default, where it would if nobody else committed meanwhile.
        """
        update = self.apply(commit)
        if update.start is not None:
            return update.start
        return self.pull(update.centre, {**commit.centre_state, **update.centre_state}, commit.workers)
