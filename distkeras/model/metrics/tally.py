"""How the states of a model's metrics, each from some rows, make the state from all of them.

A state is a float64 vector. It begins with the values of `ModelLayout.metrics`, which merge as sums, maxima or minima.
Metrics that merge in no such way are replayed on the driver, from the entries that follow those values.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import keras

SUM, MAXIMUM, MINIMUM = 0, 1, -1
_HEADER = 3  # values before an entry's data: its kind, its metric, and the number of bytes


class Kind(IntEnum):
    """What an entry holds. No kind is 0, so zeros may pad a state."""

    UPDATE = 1  # the arguments of a call of `update_state`
    RESET = 2  # nothing: a step has called `reset_state`
    READ = 3  # the values of the model's variables that the metric reads, from here on
    BATCH_END = 4  # the number of rows in the batch that the entries before it belong to, as digits
    FRESH = 5  # all that a metric holds before its first update
    SAVED = 6  # all that a metric holds after some updates
    DROPPED = 7  # nothing: it stands for updates that there was no room for


class Entry(NamedTuple):
    kind: Kind
    metric: int = 0  # its place in `Tally.replayed`
    data: bytes = b""

    def encoded(self) -> np.ndarray:
        data = np.frombuffer(self.data + bytes(-len(self.data) % 8), np.float64)
        return np.concatenate([[self.kind, self.metric, len(self.data)], data])


class Rule(NamedTuple):
    """How the values of one variable merge. Both arrays are flat."""

    variable: keras.Variable
    merges: np.ndarray  # `SUM`, `MAXIMUM` or `MINIMUM`
    start: np.ndarray  # the values after `reset_state`


class Replay(NamedTuple):
    """A metric that the driver updates."""

    metric: keras.Metric
    is_savable: bool = False  # whether its whole state is in its variables and in plain data
    reads: Sequence[Any] = ()  # variables of the model or an optimizer, of which the driver has only old values


@dataclass(frozen=True)
class MetricRules:
    """What a trial has found. A variable that is not named here is a sum that starts from 0."""

    rules: Sequence[Rule] = ()
    replays: Sequence[Replay] = ()


@dataclass(eq=False)
class Tally:
    """Merges states. With no arguments it adds up vectors of any length."""

    start: np.ndarray = field(default_factory=lambda: np.zeros(0))
    merges: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    sums: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # for each value, whether it adds up
    replayed: list[keras.Metric] = field(default_factory=list)  # the metrics that are updated in one place

    def __post_init__(self) -> None:
        self.only_adds = bool(self.sums.all() and not self.start.any() and not self.replayed)
        self._offset = np.where(self.sums, self.start, 0.0)

    @classmethod
    def of(cls, variables: Sequence[keras.Variable], spans: Sequence[slice], found: MetricRules) -> Tally:
        size = spans[-1].stop if spans else 0
        start, merges, sums = np.zeros(size), np.full(size, SUM), np.ones(size, bool)
        span_of = dict(zip(map(id, variables), spans, strict=True))
        for rule in found.rules:
            span = span_of[id(rule.variable)]
            start[span], merges[span], sums[span] = rule.start, rule.merges, rule.merges == SUM
        replayed = [replay.metric for replay in found.replays]
        for metric in replayed:
            for variable in metric.variables:
                sums[span_of[id(variable)]] = False
        return cls(start, merges, sums, replayed)

    def description(self) -> int | list[Any]:
        """Plain data that is equal for two tallies if one can go on from the other's states."""
        if self.only_adds:
            return len(self.start)
        digest = zlib.crc32(np.concatenate([self.start, self.merges, self.sums]).tobytes())
        return [len(self.start), digest, *(type(metric).__name__ for metric in self.replayed)]

    def empty(self) -> np.ndarray:
        """The state of no rows."""
        return self.start.copy()

    def merged(self, states: Sequence[np.ndarray]) -> np.ndarray:
        """The state of all the rows of `states`, in their order."""
        if self.only_adds and states:
            return reduce(np.add, states)
        total = self.empty()
        for values in map(self.values, states):
            np.add(total, values - self._offset, out=total, where=self.sums)
            np.maximum(total, values, out=total, where=self.merges == MAXIMUM)
            np.minimum(total, values, out=total, where=self.merges == MINIMUM)
        return np.concatenate([total, *(state[len(total) :] for state in states)])

    def of_logs(self, states: Sequence[np.ndarray]) -> np.ndarray:
        """Like `merged`, for rows of the workers' step logs, which may be padded."""
        return self.merged(list(map(self.unpadded, states)))

    def part(self, state: np.ndarray, start: float, stop: float) -> np.ndarray:
        """The state of the rows between two fractions of them, as near as can be told.

        Sums are shared in proportion and recorded batches in order. Every part has the maxima and minima of the whole.
        """
        values = self.values(state)
        if self.only_adds:
            return values * (stop - start)
        share = values.copy()
        share[self.sums] = (self._offset + np.where(self.sums, values - self._offset, 0.0) * (stop - start))[self.sums]
        batches = self.batches(state)
        own = batches[round(start * len(batches)) : round(stop * len(batches))]
        return with_entries(share, [entry for batch in own for entry in batch])

    def values(self, state: np.ndarray) -> np.ndarray:
        """A state without its entries."""
        return state[: len(self.start)] if self.replayed else state

    def entries(self, state: np.ndarray) -> Iterator[Entry]:
        for at, stop in self._bounds(state):
            kind, metric, size = map(int, state[at : at + _HEADER])
            yield Entry(Kind(kind), metric, state[at + _HEADER : stop].tobytes()[:size])

    def unpadded(self, state: np.ndarray) -> np.ndarray:
        """A state without the zeros that made it as long as others."""
        return state[: max((stop for _, stop in self._bounds(state)), default=len(self.values(state)))]

    def without_updates(self, state: np.ndarray) -> np.ndarray:
        """A small state in place of one with entries. The replayed metrics have no result in it."""
        values = self.values(state)
        return state if len(values) == len(state) else with_entries(values, [Entry(Kind.DROPPED)])

    def _bounds(self, state: np.ndarray) -> Iterator[tuple[int, int]]:
        at = len(self.values(state))
        while at < len(state) and state[at]:
            stop = at + _HEADER + math.ceil(state[at + 2] / 8)
            yield at, stop
            at = stop

    def batches(self, state: np.ndarray) -> list[list[Entry]]:
        """The state's updates, batch by batch."""
        batches: list[list[Entry]] = [[]]
        for entry in self.entries(state):
            if entry.kind is Kind.BATCH_END:
                batches.append([])
            else:
                batches[-1].append(entry)
        return batches if batches[-1] else batches[:-1]


class InTurn:
    """Puts the workers' recorded batches in an order that timing cannot change: the first of each, and so on."""

    def __init__(self, tally: Tally, workers: int) -> None:
        self._tally = tally
        self._waiting: list[list[list[Entry]]] = [[] for _ in range(workers)]

    def add(self, worker: int, state: np.ndarray) -> np.ndarray:
        """Returns a state with these values, and with the batches of any worker whose turn has now come."""
        if not self._tally.replayed:
            return state
        self._waiting[worker] += self._tally.batches(state)
        return self._taken(self._tally.values(state), min(map(len, self._waiting)))

    def rest(self) -> np.ndarray:
        """A state with the batches that still wait, once no more will come."""
        return self._taken(self._tally.empty(), max(map(len, self._waiting)))

    def _taken(self, values: np.ndarray, count: int) -> np.ndarray:
        rounds = zip_longest(*(batches[:count] for batches in self._waiting), fillvalue=())
        self._waiting = [batches[count:] for batches in self._waiting]
        return with_entries(values, [entry for batches in rounds for batch in batches for entry in batch])


def with_entries(state: np.ndarray, entries: Iterable[Entry]) -> np.ndarray:
    return np.concatenate([state, *(entry.encoded() for entry in entries)], dtype=np.float64)
