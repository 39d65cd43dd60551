"""Which worker holds a row, and when it is used: a function of the seed and the row's id alone.

A row's id is its position in the DataFrame. The formulas are written once, over `Arithmetic`, so that
Spark, which shuffles the rows, and NumPy, in the workers and the simulator, cannot disagree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_PRIMES = [
    np.uint64(prime)
    for prime in (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
]
_SPARK_HASH_SEED = 42
_AT_ONCE = 2**14  # values whose hashing stays in the processor's cache
_SPLIT, _WORKER, _ORDER = range(3)  # independent uses of one seed


def xxhash64(*keys: Any) -> np.ndarray:
    """XXH64 chained over 64-bit integers, which is what Spark's `xxhash64` computes for long columns."""
    p1, p2, p3, p4, p5 = _PRIMES
    state = np.array([_SPARK_HASH_SEED], np.uint64)
    for key in keys:
        lane = _rotated(np.atleast_1d(np.asarray(key, np.int64)).view(np.uint64) * p2, 31)
        lane *= p1
        state += p5 + np.uint64(8)
        state = _rotated(state ^ lane, 27)
        state *= p1
        state += p4
        for shift, prime in ((33, p2), (29, p3)):
            state ^= state >> shift
            state *= prime
        state ^= state >> 32
    return state.view(np.int64)


def _rotated(bits: np.ndarray, by: int) -> np.ndarray:
    """Rotate to the left, in place."""
    top = bits >> (64 - by)
    bits <<= by
    bits |= top
    return bits


def derive_seed(*keys: int) -> int:
    """A 31-bit seed that depends on every key."""
    return int(xxhash64(*keys)[0]) % 2**31


class Arithmetic:
    """The operations that NumPy arrays and Spark columns spell differently. These are NumPy's."""

    def widen(self, value: Any) -> Any:
        """Cast to a type that holds the product of two 64-bit integers. `divide` makes it a 64-bit one again."""
        return value.astype(object)

    def divide(self, value: Any, by: int) -> Any:
        return (value // by).astype(np.int64, copy=False)

    def draw(self, below: Any, *keys: Any) -> Any:
        return xxhash64(*keys) % below

    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return np.where(condition, then, otherwise)


NUMPY = Arithmetic()


@dataclass(frozen=True)
class RowAssignment:
    """How the rows of one run are dealt out.

    Training rows and validation rows are each numbered from 0, in order: that number is a row's *place*.
    """

    training_rows: int
    validation_rows: int
    workers: int
    batch_size: int
    shuffle: bool
    seed: int
    split_seed: int
    validation_batch: int | None = None  # rows in a batch of validation, if not `batch_size`

    @property
    def step_rows(self) -> int:
        """The number of rows in the combined batch."""
        return self.workers * self.batch_size

    @property
    def epoch_steps(self) -> int:
        return -(-self.training_rows // self.step_rows)

    def batch_rows(self, *, training: bool) -> int:
        """The number of rows in a worker's full batch of training or of validation."""
        return self.batch_size if training else self.validation_batch or self.batch_size

    def owners(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """The worker of each row of a step's combined batch, in order, given how many `rows` each worker has in it.

        Call it on the worker's `assignment` of the moment, which is to know what rows were skipped. Where rows
        were skipped, later ones fill the combined batch, so a worker may then have more than `batch_size`.
        """
        counts = np.asarray(rows)
        return np.nonzero(np.arange(counts.max())[:, None] < counts)[1]

    def split(self, ids: Any, ops: Arithmetic = NUMPY) -> tuple[Any, Any]:
        """Hold validation rows out of one table: (whether a row is held out, its place).

        The table is cut into as many stretches as there are rows to hold out, and each gives one.
        """
        wanted, total = self.validation_rows, self.training_rows + self.validation_rows
        wide = ops.widen if wanted * (total + 1) >= 2**63 else lambda value: value
        stretch = ops.divide(wide(ids) * wanted, total)
        first = ops.divide(wide(stretch) * total + wanted - 1, wanted)
        after = ops.divide(wide(stretch + 1) * total + wanted - 1, wanted)
        chosen = first + ops.draw(after - first, self.split_seed, _SPLIT, stretch)
        return ids == chosen, ops.where(ids == chosen, stretch, ids - stretch - ops.where(ids > chosen, 1, 0))

    def id_before_split(self, place: int, *, held_out: bool) -> int:
        """Invert `split`."""
        total = self.training_rows + self.validation_rows
        rows = self.validation_rows if held_out else self.training_rows
        middle, reach = place * total // rows, 2 * (total // rows + 1)
        ids = np.arange(max(middle - reach, 0), min(middle + reach, total))
        held, places = self.split(ids)
        return int(ids[(held == held_out) & (places == place)][0])

    def training_worker(self, places: Any, ops: Arithmetic = NUMPY) -> Any:
        """Each round of `workers` rows gives every worker one, so shares differ by one row at most."""
        return (places + self._first_worker(ops.divide(places, self.workers), ops)) % self.workers

    def validation_worker(self, places: Any, ops: Arithmetic = NUMPY) -> Any:
        """Whole batches go to one worker: they are then the batches that `model.evaluate` makes."""
        return ops.divide(places, self._validation_batch) % self.workers

    def places(self, worker: int, *, training: bool) -> Iterator[np.ndarray]:
        """Yield the places of one worker's training or validation rows, ascending, some thousands at a time."""
        size, rows = (1, self.training_rows) if training else (self._validation_batch, self.validation_rows)
        count, at_once = -(-rows // (self.workers * size)), max(_AT_ONCE // size, 1)
        for first in range(0, count, at_once):
            rounds = np.arange(first, min(first + at_once, count))
            own = (worker - self._first_worker(rounds, NUMPY)) % self.workers if training else worker
            places = (((rounds * self.workers + own) * size)[:, None] + np.arange(size)).ravel()
            yield places[places < rows]

    def keys(self, places: np.ndarray, epoch: int, *, training: bool) -> np.ndarray:
        """The sort keys that give a worker's rows their order in an epoch. They are spread evenly over all of int64."""
        if not (training and self.shuffle):
            rows = self.training_rows if training else self.validation_rows
            return (places - rows // 2) * (2**64 // (rows + 2))
        keys = np.empty(len(places), np.int64)
        for first in range(0, len(places), _AT_ONCE):
            keys[first : first + _AT_ONCE] = xxhash64(self.seed, _ORDER, epoch, places[first : first + _AT_ONCE])
        return keys

    @property
    def _validation_batch(self) -> int:
        return max(1, min(self.batch_rows(training=False), self.validation_rows))

    def _first_worker(self, rounds: Any, ops: Arithmetic) -> Any:
        # A random start for each round keeps periodic data (alternating labels, say) from sorting itself.
        return ops.draw(self.workers, self.seed, _WORKER, rounds) if self.shuffle else 0
