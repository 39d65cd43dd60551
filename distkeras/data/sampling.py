"""The assignment under `steps_per_epoch`: epochs are cut from one endless order of the rows.

That order goes through the table in *passes*. A training row's place is its position in the first pass, so the rows
that a short run uses are those with the lowest places. Only they are routed to the workers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from distkeras.data.partitioning import NUMPY, SAMPLE, Arithmetic, RowAssignment, dealt, derive_seed

_TURNS = 4
_SPARE = 1.25  # times the rows that are likely to do, where invalid ones are skipped
_LEAST_GROWTH, _MOST_GROWTH = 2, 8


@dataclass(frozen=True, kw_only=True)
class SampledAssignment(RowAssignment):
    """Every batch is full, so one may hold the end of a pass and the start of the next.

    With a `global_batch_size` the workers go through the passes together. Otherwise each goes through its own share.
    """

    steps_per_epoch: int
    epochs: int
    first_row: int = 0  # of epoch 0, in the order. It differs from 0 if a run was resumed with another combined batch
    first_used: int = 0  # the `used_rows` of the run that this one resumes, as that was first started
    reach: int = 0  # if more than the `used_rows` are routed, to make up for skipped ones

    @property
    def used_rows(self) -> int:
        """How far the run goes in the order. That may be more than one pass."""
        return self.first_row + self.epochs * self.steps_per_epoch * self.step_rows

    @property
    def routed_rows(self) -> int:
        return min(max(self.used_rows, self.first_used, self.reach), self.training_rows)

    @property
    def digested_rows(self) -> int:
        return min(self.first_used or self.used_rows, self.training_rows)

    @property
    def shares_steps_evenly(self) -> bool:
        """A combined batch that spans two passes is shared out as the ends of those are."""
        is_cut = self.global_batch_size or self.training_rows < self.workers
        return super().shares_steps_evenly and not (is_cut and self.training_rows % self.workers)

    def first_epoch(self, usable: int, worker: int | None = None) -> range:
        first, size = self.first_row, self.step_rows
        if worker is not None:
            first, size = dealt(first, worker, self.workers), self.own_batch_size(worker, training=True)
        return range(first, first + self.steps_per_epoch * size) if usable else range(0)

    def with_spare_rows(self) -> SampledAssignment:
        return replace(self, reach=math.ceil(_SPARE * self.used_rows))

    def with_more_rows(self, shares: Sequence[int]) -> RowAssignment | None:
        pairs = [(dealt(self.used_rows, worker, self.workers), own) for worker, own in enumerate(shares)]
        if self.global_batch_size:
            pairs = [(self.used_rows, sum(shares))]
        if self.routed_rows == self.training_rows or all(needed <= usable for needed, usable in pairs):
            return None
        growth = max(_SPARE * needed / usable if usable else math.inf for needed, usable in pairs)
        return replace(self, reach=math.ceil(self.routed_rows * min(max(growth, _LEAST_GROWTH), _MOST_GROWTH)))

    def renumberings(self, ops: Arithmetic = NUMPY) -> list[Callable[[Any], Any]]:
        return [partial(self._turned, turn=turn, ops=ops) for turn in self._turns]

    def place_in_table(self, place: int) -> int:
        places = np.array([place])
        for turn in reversed(self._turns):
            places = self._turned(places, turn, NUMPY, direction=-1)
        return int(places[0])

    def _is_shuffled(self, pass_: int) -> bool:
        return self.shuffle and pass_ > 0

    def _first_lane(self, rounds: Any, ops: Arithmetic) -> Any:
        """The places are in a random order already."""
        return 0

    @property
    def _turns(self) -> range:
        return range(_TURNS if self.shuffle else 0)

    def _turned(self, places: Any, turn: int, ops: Arithmetic, direction: int = 1) -> Any:
        """One round of a Feistel network: it rotates each line, or each column, of a square grid by a random amount.

        The last line may be short. Each is rotated within its own length, so no number leaves the table, and Spark
        needs no loop.
        """
        width, seed = math.isqrt(max(self.training_rows - 1, 0)) + 1, derive_seed(self.seed, SAMPLE, turn)
        (full, rest), line, column = divmod(self.training_rows, width), ops.divide(places, width), places % width
        if turn % 2:
            length = ops.where(column < rest, full + 1, full)
            return (line + direction * ops.draw(length, seed, column)) % length * width + column
        length = ops.where(line < full, width, rest)
        return line * width + (column + direction * ops.draw(length, seed, line)) % length
