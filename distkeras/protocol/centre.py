"""The central variable as plain data, and the record of a commit to it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from distkeras.arrays import raw
from distkeras.protocol.codec import Record
from distkeras.protocol.tables import RowFormat

Part = Literal["trainable", "moving", "state", "rows"]  # for "state", see `staleness.state`


class Shard(Record, frozen=True):
    """A stretch of one part of the model, with `arrays - 1` arrays of a rule's state.

    A shard of "rows" has no such values. The n of them share out the rows of all tables, by `ids.parts_of`.
    """

    part: Part
    start: int
    stop: int
    arrays: int
    dtype: str
    coarse: bool = False  # the state is float32 whose lower 16 bits are zero, and those are not stored
    width: int = 0  # this and `page` are in older checkpoints, where a shard could be a stretch of a table
    page: int = 0
    tables: tuple[RowFormat, ...] = ()  # of a shard of "rows"

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def shape(self) -> tuple[int, int]:
        return self.arrays, self.stop - self.start

    @property
    def nbytes(self) -> int:
        size = np.dtype(self.dtype).itemsize
        return (self.stop - self.start) * (size + (self.arrays - 1) * (2 if self.coarse else size))

    def encoded(self, values: np.ndarray) -> memoryview:
        """The bytes of an array of this `shape`."""
        if not self.coarse:
            return raw(values)
        halves, length = np.empty(self.nbytes // 2, np.uint16), self.stop - self.start
        halves[: 2 * length].view(np.float32)[:] = values[0]
        # The state is bfloat16 already. A shift is several times faster than `ml_dtypes`, which rounds.
        np.right_shift(values[1:].reshape(-1).view(np.uint32), 16, out=halves[2 * length :], casting="unsafe")
        return raw(halves)

    def decoded(self, data: bytes | memoryview) -> np.ndarray:
        """The read-only array that `encoded` was given."""
        if self.coarse:
            values, length = np.empty(self.shape, np.float32), self.stop - self.start
            values[0] = np.frombuffer(data, np.float32, length)
            halves = np.frombuffer(data, np.uint16, offset=4 * length)
            np.left_shift(halves, 16, out=values[1:].reshape(-1).view(np.uint32), dtype=np.uint32)
        else:
            values = np.frombuffer(data, self.dtype).reshape(self.shape)
        values.flags.writeable = False
        return values


def row_shards(shards: Sequence[Shard]) -> list[int]:
    """The indices of the shards of "rows", in the order of their hashes."""
    return [index for index, shard in enumerate(shards) if shard.part == "rows"]


class Stored(Record, frozen=True):
    """The contents of a shard, and the counts that go with them."""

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
        """The commits that the first shard has had, as it numbers them."""
        return self.stored[0].commits

    def weights(self, part: Part, array: int = 0) -> np.ndarray:
        """The values of that part or, with another `array`, that one of its rule's state."""
        in_order = sorted(zip(self.shards, self.stored, strict=True), key=lambda pair: pair[0].start)
        pieces = [each.values[array] for shard, each in in_order if shard.part == part]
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
    owner: int = -1  # the worker whose rows these were; -1 in checkpoints from before rows were shared
    owners_window: int = 0  # which window of that worker's share, from 0
    pulled: bool = False  # whether it began with a read of the centre, rather than where the last commit left it
    reach: float = math.nan  # see `staleness.measures`
    setting: int = 0  # see `staleness.control.watch`


class CommitTotals(Record, frozen=True):
    """The counts of a `CommitLog`, without its records."""

    stride: int
    count: int
    later_count: int
    later_staleness: int
    seen: dict[int, int]  # each worker's commits


_SUMMARISED = ("worker", "window", "rows", "lead", "owner", "owners_window", "pulled", "setting")


def summary(commit: CommitRecord, pulled_at: int) -> bytes:
    """What the centre keeps of a commit, so that the driver can count it if its worker is lost. No two are equal."""
    numbers = [*(getattr(commit, name) for name in _SUMMARISED), pulled_at, commit.loss, commit.seconds]
    return np.concatenate([numbers, commit.metrics], dtype="<f8").tobytes()


def from_summary(number: int, data: bytes) -> CommitRecord:
    numbers, metrics = np.split(np.frombuffer(data, "<f8"), [len(_SUMMARISED) + 3])
    pulled_at, loss, seconds = numbers[-3:].tolist()
    known = dict(zip(_SUMMARISED, map(int, numbers[:-3]), strict=True))
    fields: dict[str, Any] = known | {"pulled": bool(known["pulled"]), "staleness_steps": number - int(pulled_at)}
    return CommitRecord(number=number, loss=loss, seconds=seconds, metrics=metrics, **fields)
