"""The central variable of the asynchronous trainers, as workers and the driver see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from distkeras.protocol.centre import Part, Shard, Stored

T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    """What a commit is known by."""

    worker: int
    number: int  # from 1
    rows: int
    summary: bytes = b""  # the first shard keeps it for the driver, in case the worker does not live to report


def cut(part: Part, weights: np.ndarray, arrays: int, shard_bytes: int, at_least: int = 1) -> list[Shard]:
    """Nearly equal shards of at most about `shard_bytes`."""
    count = min(len(weights), max(at_least, -(-weights.nbytes * arrays // shard_bytes)))
    ends = [len(weights) * i // max(count, 1) for i in range(count + 1)]
    return [Shard(part, start, stop, arrays, weights.dtype.name) for start, stop in pairwise(ends)]


class Centre(ABC):
    """Shards that change one atomic commit at a time, and a clock for each running worker."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = list(shards)
        self.bytes_in = self.bytes_out = 0
        self.queued_seconds = 0.0
        self.token = 0  # the fencing token that this worker was given by `fence`
        self.gives_windows = False  # whether `change` is told a shard's `windows`, as `read` always is

    @abstractmethod
    def read(self, index: int) -> Stored: ...

    @abstractmethod
    def commit(self, index: int, window: Window, change: Callable[[Stored], tuple[np.ndarray, T]]) -> T | None:
        """Replace a shard's values by those that `change` makes of them, and return its other result.

        A window that the shard already had before this call changes nothing, and gives None. `change` must be
        pure: it is called again if its result could not be stored.
        """

    @abstractmethod
    def tick(self, worker: int, clock: int | None) -> int:
        """Set a worker's clock, and return the slowest running worker's. With None, join at that clock."""

    @abstractmethod
    def leave(self, worker: int) -> None:
        """Stop counting a worker as running."""

    @abstractmethod
    def fence(self, worker: int, token: int) -> int:
        """Shut out every process of a worker but the one with this fencing token, and free what they held.

        Returns how many of the worker's windows have reached every shard.
        """

    @abstractmethod
    def summaries(self, first: int) -> dict[int, bytes]:
        """The summaries of the commits from number `first` on."""

    @abstractmethod
    def forget(self, first: int) -> None:
        """Drop the summaries before that one."""
