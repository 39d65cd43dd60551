"""Works out, for a block of AllReduce's steps, which rows of a table a worker holds, sends and receives in each."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distkeras.embeddings.ids import LookUp
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.messages import INDEX, Parcel, grouped
from distkeras.embeddings.store import Store

EARLY, LATE, _NEVER = range(3)  # when a row is sent: during the step before, after it, or not at all


class Block(NamedTuple):
    """The look-ups of several steps in one table, end to end."""

    ids: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray  # of each step's look-up

    @classmethod
    def of(cls, look_ups: Sequence[LookUp]) -> Block:
        ids, counts = map(np.concatenate, zip(*look_ups, strict=True))
        return cls(ids, counts, np.array([len(each.ids) for each in look_ups], np.int64))

    def look_ups(self) -> list[LookUp]:
        spans = pairwise([0, *self.sizes.cumsum().tolist()])
        return [LookUp(self.ids[start:stop], self.counts[start:stop]) for start, stop in spans]

    def steps(self) -> np.ndarray:
        """The step of each id."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


class Plan:
    """What one worker does with one table in a block of steps. All is worked out at once, so that a step costs little.

    A *request* is an id that one worker asks of its owner for one step. A *use* is one of the rows of one step at this
    worker: there is one for each id and step of the requests that it gets, and of those that it makes.
    """

    def __init__(
        self, store: Store, asked: Sequence[Block], asking: Sequence[Block], rank: int, *, state: bool
    ) -> None:
        self._store, self._rank, self._state = store, rank, state
        self._steps, self._workers = len(asked[0].sizes), len(asked)
        got, made = _Requests.of(asked), _Requests.of(asking)
        uses = _Uses(np.concatenate([got.ids, made.ids]), np.concatenate([got.steps, made.steps]))
        got_uses, made_uses = np.split(uses.of_request, [len(got.ids)])
        places = uses.see(store, np.bincount(got_uses, got.counts, len(uses.ids)).astype(np.int64))
        is_late = (uses.steps == 0) | (uses.follows() & store.spec.trains)
        when = np.where(places < 0, _NEVER, np.where(is_late, LATE, EARLY)).astype(np.uint8)[got_uses]
        when[got.workers == rank] = _NEVER

        order, self._bounds = grouped(uses.steps, self._steps)
        self._ids, self._places, position = uses.ids[order], places[order], np.empty_like(order)
        position[order] = np.arange(len(order))
        indices = position - np.array(self._bounds)[uses.steps]  # of each use, in its step's rows

        self._sent = self._by_message(places[got_uses], got, when)
        self._made, self._made_positions, self._made_indices = made, position[made_uses], indices[made_uses]
        self.waits = np.bincount(got.steps[when == LATE], minlength=self._steps) > 0  # in each step, for late rows
        ends = np.cumsum([len(block.ids) for block in asked[:-1]])
        parts = zip(np.split(when, ends), np.split(indices[got_uses].astype(INDEX), ends), strict=True)
        self.replies: list[Parcel] = [(*part, self.waits) for part in parts]

    def take_replies(self, replies: Sequence[Parcel]) -> None:
        """Each owner has said when each row comes, its index among the owner's rows, and in which steps any is late."""
        when, indices, waits = map(np.concatenate, zip(*replies, strict=True))
        self._received = self._by_message(self._made_indices, self._made, when)
        self.waits = waits.reshape(self._workers, -1).sum(axis=0) > 0
        self._owners = np.full(len(self._ids), self._workers, np.uint16)  # that is nobody, for an id of others only
        self._at_owner = np.zeros(len(self._ids), INDEX)
        self._owners[self._made_positions], self._at_owner[self._made_positions] = (
            self._made.workers,
            indices.view(INDEX),
        )

    def read(self, step: int) -> Rows:
        """The step's rows, of which only this worker's own are filled in."""
        return self._store.read(self._ids[self._span(step)], self._places[self._span(step)])

    def write(self, step: int, rows: Rows) -> None:
        self._store.write(self._places[self._span(step)], rows.values)

    def parcels(self, step: int, when: int) -> list[Parcel]:
        """For each worker, the values that it is sent at that time."""
        places, bounds = self._of_message(self._sent, step, when)
        values = self._store.read(places, places, state=self._state).values
        return [[values[start - bounds[0] : stop - bounds[0]]] for start, stop in pairwise(bounds)]

    def fill(self, step: int, when: int, rows: Rows, parcels: Sequence[Parcel]) -> None:
        indices, _ = self._of_message(self._received, step, when)
        values, data = rows.values if self._state else rows.vectors, np.concatenate([each for [each] in parcels])
        values[indices], rows.made[indices] = data.view(values.dtype).reshape(-1, *values.shape[1:]), True

    def for_owners(self, step: int, indices: np.ndarray, gradients: np.ndarray) -> list[Parcel]:
        """For each worker, the gradients of its rows. Those of rows that this one has not looked up are left out."""
        order, bounds = grouped(self._owners[self._span(step)][indices], self._workers + 1)
        indices, gradients = self._at_owner[self._span(step)][indices[order]], gradients.take(order, 0)
        return [(indices[start:stop], gradients[start:stop]) for start, stop in pairwise(bounds[:-1])]

    def _span(self, step: int) -> slice:
        return slice(self._bounds[step], self._bounds[step + 1])

    def _by_message(self, values: np.ndarray, requests: _Requests, when: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Sort a value of each request by when its row travels, then by step, and then by worker."""
        keys = (when.astype(np.int64) * self._steps + requests.steps) * self._workers + requests.workers
        order, bounds = grouped(keys, (_NEVER + 1) * self._steps * self._workers)
        return values[order], bounds

    def _of_message(self, sorted_: tuple[np.ndarray, list[int]], step: int, when: int) -> tuple[np.ndarray, list[int]]:
        """From what `_by_message` has returned, the values of one round, and the bounds of each worker's."""
        first = (when * self._steps + step) * self._workers
        bounds = sorted_[1][first : first + self._workers + 1]
        return sorted_[0][bounds[0] : bounds[-1]], bounds


class _Requests(NamedTuple):
    """The requests to or from all workers, end to end."""

    ids: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    workers: np.ndarray

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> _Requests:
        ids, counts, steps = map(np.concatenate, zip(*((b.ids, b.counts, b.steps()) for b in blocks), strict=True))
        return cls(ids, counts, steps, np.repeat(np.arange(len(blocks)), [len(block.ids) for block in blocks]))


class _Uses:
    """The distinct pairs of an id and a step among some requests, by id and then by step."""

    def __init__(self, ids: np.ndarray, steps: np.ndarray) -> None:
        order, _ = grouped(steps, steps.max(initial=0) + 1)
        order = order[np.argsort(ids[order], kind="stable")]
        ids, steps, is_first = ids[order], steps[order], np.ones(len(order), bool)
        is_first[1:] = ids[1:] != ids[:-1]
        is_new = is_first | (np.diff(steps, prepend=0) != 0)
        self.of_request = np.empty_like(order)
        self.of_request[order] = np.cumsum(is_new) - 1
        new = np.flatnonzero(is_new)
        self.ids, self.steps, self._is_first = ids[new], steps[new], is_first[new]  # whether it is its id's first

    def follows(self) -> np.ndarray:
        """Whether the step before has the same id."""
        return ~self._is_first & (np.diff(self.steps, prepend=0) == 1)

    def see(self, store: Store, counts: np.ndarray) -> np.ndarray:
        """Count all the steps' look-ups at once. Returns each use's place, or -1 if it has no row here at its step."""
        own, spec = np.flatnonzero(counts), store.spec
        counts, is_first = counts[own], self._is_first[own]
        firsts, of_use = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        ids, has_row = self.ids[own[firsts]], np.ones(len(own), bool)
        if spec.min_count > 1 or not spec.trains:
            before, running = store.find(ids, state=False), np.cumsum(counts)
            so_far = running + (before.counts - (running - counts)[firsts])[of_use]
            has_row = before.made[of_use] | ((so_far >= spec.min_count) & spec.trains)
        places = np.full(len(self.ids), -1)
        places[own] = np.where(has_row, store.see(LookUp(ids, np.add.reduceat(counts, firsts)))[of_use], -1)
        return places
