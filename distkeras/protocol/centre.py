"""The central variable as plain data, and the record of a commit to it."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from distkeras.protocol.codec import Record

Part = Literal["trainable", "moving"]


class Shard(Record, frozen=True):
    """A stretch of the trainable or the moving weights, with `arrays - 1` arrays of a rule's state."""

    part: Part
    start: int
    stop: int
    arrays: int
    dtype: str

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def shape(self) -> tuple[int, int]:
        return self.arrays, self.stop - self.start

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Stored(Record, frozen=True):
    """A shard's contents."""

    values: np.ndarray  # read-only; the weights first, then the rule's state
    commits: int  # applied so far
    rows: int  # that those commits trained on
    windows: dict[int, int] = {}  # each worker's last one; see `Centre.gives_windows`


class CentreState(Record, frozen=True):
    """Every shard, each read whole. Two shards need not hold the same windows: each ignores those that it has."""

    shards: list[Shard]
    stored: list[Stored]

    @property
    def commits(self) -> int:
        """Commits are numbered by the first shard."""
        return self.stored[0].commits

    def weights(self, part: Part) -> np.ndarray:
        pieces = [each.values[0] for shard, each in zip(self.shards, self.stored, strict=True) if shard.part == part]
        return np.concatenate(pieces) if pieces else np.zeros(0, np.float32)


class CommitRecord(Record, frozen=True):
    """A window, and how it went at the first shard."""

    number: int  # of commits before it
    worker: int
    rows: int
    loss: float
    metrics: np.ndarray  # their state, for this window alone
    seconds: float
    lead: int  # windows by which the worker was ahead of the slowest
    staleness_steps: int
    staleness_distance: float = math.nan
    scale: float = math.nan
    window: int = 0  # which of its worker's, from 1; 0 if that is not known


def summary(
    worker: int, window: int, rows: int, lead: int, pulled_at: int, loss: float, seconds: float, metrics: np.ndarray
) -> bytes:
    """What the centre keeps of a commit, so that the driver can count it if its worker is lost. No two are equal."""
    return np.concatenate([[worker, window, rows, lead, pulled_at, loss, seconds], metrics], dtype="<f8").tobytes()


def from_summary(number: int, data: bytes) -> CommitRecord:
    values = np.frombuffer(data, "<f8")
    (worker, window, rows, lead, pulled_at), (loss, seconds) = map(int, values[:5]), map(float, values[5:7])
    return CommitRecord(number, worker, rows, loss, values[7:], seconds, lead, number - pulled_at, window=window)
