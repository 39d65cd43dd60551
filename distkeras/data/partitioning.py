"""Which worker holds a row, and when it is used: a function of the seed and the row's id alone.

A row's id is its position in the DataFrame. The formulas are written once, over `Arithmetic`, so that
Spark, which shuffles the rows, and NumPy, in the workers and the simulator, cannot disagree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

_PRIMES = [
    np.uint64(prime)
    for prime in (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
]
_SPARK_HASH_SEED = 42
_AT_ONCE = 2**14  # values whose hashing stays in the processor's cache
_SPLIT, _WORKER, _ORDER, SAMPLE = range(4)  # independent uses of one seed


def xxhash64(*keys: Any) -> np.ndarray:
    """XXH64 chained over 64-bit integers, which is what Spark's `xxhash64` computes for long columns."""
    return chained_hash(keys)


def chained_hash(keys: Iterable[Any]) -> np.ndarray:
    """`xxhash64`, for keys that are too many to hold at once."""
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


def _permuted(numbers: np.ndarray, counts: np.ndarray, lanes: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Where each number goes in a random order of `range(count)`. Each lane has its own order, and `most` or fewer.

    This is a Feistel network over the cells of a grid. A number that lands beyond its count goes through it again.
    """
    width = math.isqrt(most - 1) + 1
    height = -(-most // width)
    row, column = np.divmod(numbers, width)
    for turn in (0, 2):
        row = (row + NUMPY.draw(height, seed + turn, lanes * width + column)) % height
        column = (column + NUMPY.draw(width, seed + turn + 1, lanes * height + row)) % width
    moved = row * width + column
    if (beyond := moved >= counts).any():
        moved[beyond] = _permuted(moved[beyond], counts[beyond], lanes[beyond], most, seed)
    return moved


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

    Training rows are dealt out to *lanes* in rounds, of which each gives every lane a row. A worker is one lane, and
    shuffles its own rows. With a `global_batch_size` there is a lane for each row of the combined batch instead. Each
    lane is shuffled apart, and a step takes a row from each, so the batches do not depend on the number of workers.
    The workers only share the lanes out: `batch_size` is then the most lanes that one has. Where rows are skipped,
    later ones fill the combined batch, so a worker may have more rows than `batch_size` in a step, or none.

    An epoch is one *pass* over the training rows. For `steps_per_epoch`, see `SampledAssignment`.
    """

    training_rows: int
    validation_rows: int
    workers: int
    batch_size: int
    shuffle: bool
    seed: int
    split_seed: int
    validation_batch: int | None = None  # rows in a batch of validation, if not `batch_size`
    global_batch_size: int | None = None
    holdout: str = "seeded"  # the way in which `split` picks rows: see `data.holdout`

    @property
    def step_rows(self) -> int:
        """The number of rows in the combined batch."""
        return self.global_batch_size or self.workers * self.batch_size

    @property
    def lanes(self) -> int:
        return max(1, min(self.global_batch_size, self.training_rows)) if self.global_batch_size else self.workers

    @property
    def routed_rows(self) -> int:
        """The training rows with lower places than this go to the workers."""
        return self.training_rows

    @property
    def digested_rows(self) -> int:
        """A checkpoint is recognised by the training rows with lower places than this."""
        return self.training_rows

    @property
    def epoch_rows(self) -> int:
        """The rows of an epoch, if none is skipped."""
        return self.rows_for(self._even_shares)

    @property
    def epoch_steps(self) -> int:
        """The steps of an epoch, if no row is skipped."""
        return self.steps_for(self._even_shares)

    @property
    def shares_steps_evenly(self) -> bool:
        """Whether each worker has the same number of rows in a full step, if none is skipped."""
        return not self.step_rows % self.workers

    def batch_rows(self, *, training: bool) -> int:
        """The number of rows in a worker's full batch of training or of validation."""
        return self.batch_size if training else self.validation_batch or self.batch_size

    def own_batch_size(self, worker: int, *, training: bool) -> int:
        """Like `batch_rows`, for one worker. Its part of a `global_batch_size` may be a row less than another's."""
        if training and self.global_batch_size:
            return max(dealt(self.global_batch_size, worker, self.workers), 1)
        return self.batch_rows(training=training)

    def first_epoch(self, usable: int, worker: int | None = None) -> range:
        """The positions of epoch 0 among the `usable` rows of one worker, or of all. Later epochs follow it."""
        return range(usable)

    def rows_for(self, shares: Sequence[int]) -> int:
        """The rows that an epoch really has, given how many usable rows each worker holds."""
        if self.global_batch_size:
            return len(self.first_epoch(sum(shares)))
        return sum(len(self.first_epoch(usable, worker)) for worker, usable in enumerate(shares))

    def steps_for(self, shares: Sequence[int]) -> int:
        """Like `rows_for`, for the steps."""
        if self.global_batch_size:
            return -(-self.rows_for(shares) // self.step_rows)
        return -(-len(self.first_epoch(max(shares), 0)) // self.batch_size)

    def with_more_rows(self, shares: Sequence[int]) -> RowAssignment | None:
        """An assignment that routes more of the table, if so many rows were skipped that the run needs more."""
        return None

    def renumberings(self, ops: Arithmetic = NUMPY) -> list[Callable[[Any], Any]]:
        """The functions that, one after another, turn the training rows' numbers in the table into their places."""
        return []

    def place_in_table(self, place: int) -> int:
        """Invert `renumberings`."""
        return place

    def split(self, ids: Any, ops: Arithmetic = NUMPY) -> tuple[Any, Any]:
        """Hold validation rows out of one table: (whether a row is held out, its place).

        In the seeded way, the table is cut into as many stretches as there are rows to hold out, and each gives one.
        In any other, they are its last rows.
        """
        if self.holdout != "seeded":
            return ids >= self.training_rows, ops.where(ids >= self.training_rows, ids - self.training_rows, ids)
        wanted, total = self.validation_rows, self.training_rows + self.validation_rows
        wide = ops.widen if wanted * (total + 1) >= 2**63 else lambda value: value
        stretch = ops.divide(wide(ids) * wanted, total)
        first = ops.divide(wide(stretch) * total + wanted - 1, wanted)
        after = ops.divide(wide(stretch + 1) * total + wanted - 1, wanted)
        chosen = first + ops.draw(after - first, self.split_seed, _SPLIT, stretch)
        return ids == chosen, ops.where(ids == chosen, stretch, ids - stretch - ops.where(ids > chosen, 1, 0))

    def id_before_split(self, place: int, *, held_out: bool) -> int:
        """Invert `split`."""
        if self.holdout != "seeded":
            return place + self.training_rows if held_out else place
        total = self.training_rows + self.validation_rows
        rows = self.validation_rows if held_out else self.training_rows
        middle, reach = place * total // rows, 2 * (total // rows + 1)
        ids = np.arange(max(middle - reach, 0), min(middle + reach, total))
        held, places = self.split(ids)
        return int(ids[(held == held_out) & (places == place)][0])

    def training_worker(self, places: Any, ops: Arithmetic = NUMPY) -> Any:
        return self._lane(places, ops) % self.workers

    def validation_worker(self, places: Any, ops: Arithmetic = NUMPY) -> Any:
        """Whole batches go to one worker: they are then the batches that `model.evaluate` makes."""
        return ops.divide(places, self._validation_batch) % self.workers

    def places(self, worker: int, *, training: bool) -> Iterator[np.ndarray]:
        """Yield the places of one worker's training or validation rows, ascending, some thousands at a time."""
        if training:
            rows, length, own = self.routed_rows, self.lanes, np.arange(worker, self.lanes, self.workers)
        else:
            size = self._validation_batch
            rows, length, own = self.validation_rows, self.workers * size, worker * size + np.arange(size)
        count, at_once = -(-rows // length), max(_AT_ONCE // max(len(own), 1), 1)
        for first in range(0, count, at_once):
            rounds = np.arange(first, min(first + at_once, count))[:, None]
            offsets = np.sort((own - self._first_lane(rounds, NUMPY)) % length) if training else own
            places = (rounds * length + offsets).ravel()
            yield places[places < rows]

    def keys(self, places: np.ndarray, pass_: int, *, training: bool) -> np.ndarray:
        """The sort keys that give a worker's rows their order in a pass. They are spread evenly over all of int64."""
        if training and self._is_shuffled(pass_) and not self.global_batch_size:
            return _in_pieces(partial(xxhash64, self.seed, _ORDER, pass_), places)
        rows = self.routed_rows if training else self.validation_rows
        return ((self.positions(places, pass_) if training else places) - rows // 2) * (2**64 // (rows + 2))

    def positions(self, places: np.ndarray, pass_: int) -> np.ndarray:
        """Where training rows come in a pass's order over all workers, with a `global_batch_size` or no shuffling."""
        if not self._is_shuffled(pass_):
            return places
        (full, rest), seed = divmod(self.training_rows, self.lanes), derive_seed(self.seed, _ORDER, pass_)

        def shuffled(places: np.ndarray) -> np.ndarray:
            lanes = self._lane(places, NUMPY)
            return _permuted(places // self.lanes, full + (lanes < rest), lanes, full + 1, seed) * self.lanes + lanes

        return _in_pieces(shuffled, places)

    @property
    def _validation_batch(self) -> int:
        return max(1, min(self.batch_rows(training=False), self.validation_rows))

    @property
    def _even_shares(self) -> list[int]:
        return [dealt(self.training_rows, worker, self.workers) for worker in range(self.workers)]

    def _is_shuffled(self, pass_: int) -> bool:
        """Whether that pass takes the rows in another order than that of their places."""
        return self.shuffle

    def _lane(self, places: Any, ops: Arithmetic) -> Any:
        return (places + self._first_lane(ops.divide(places, self.lanes), ops)) % self.lanes

    def _first_lane(self, rounds: Any, ops: Arithmetic) -> Any:
        """A random start for each round keeps periodic data (alternating labels, say) from sorting itself."""
        if not self.shuffle:
            return 0
        first = ops.draw(self.lanes, self.seed, _WORKER, rounds)
        if self.global_batch_size:  # a short last round fills the first lanes, so that no position stays empty
            return ops.where(rounds < self.training_rows // self.lanes, first, 0)
        return first


def dealt(lanes: Any, worker: Any, workers: int) -> Any:
    """How many of the first `lanes` are that worker's."""
    return -((worker - lanes) // workers)


def _in_pieces(function: Callable[[np.ndarray], np.ndarray], places: np.ndarray) -> np.ndarray:
    results = np.empty(len(places), np.int64)
    for first in range(0, len(places), _AT_ONCE):
        results[first : first + _AT_ONCE] = function(places[first : first + _AT_ONCE])
    return results
