"""How a share's steps are cut into windows. It is arithmetic, so the driver and every worker agree on it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple


class _Run(NamedTuple):
    """Windows of one length, of which the last may be cut short."""

    number: int
    step: int
    length: int


class Windows:
    """Windows are numbered from 0. Steps count from the start of epoch 0, also if the run begins later.

    A window ends at each of `epochs`, and after the `warmup_steps`. With a `ramp`, windows grow from 1 step to
    `window`, by one step after every `ramp` windows.
    """

    def __init__(
        self, rows: int, batch_size: int, epochs: Sequence[int], warmup_steps: int, window: int, ramp: int
    ) -> None:
        self._rows, self._batch_size, self.epoch_steps = rows, batch_size, -(-rows // batch_size)
        ends = [epoch * self.epoch_steps for epoch in epochs]
        self._runs: list[_Run] = []
        number, warm = 0, min(ends[0] + warmup_steps, ends[1])
        for step, stop in pairwise([ends[0], warm, *ends[1:]]):
            while step < stop:
                length = min(window, 1 + number // ramp) if ramp else window
                count = -(-(stop - step) // length)
                count = count if length == window else min(count, ramp - number % ramp)
                self._runs.append(_Run(number, step, length))
                number, step = number + count, step + count * length
        self._runs.append(_Run(number, ends[-1], 1))
        self.count, self.first_step, self.warmup = number, ends[0], self.number_at(warm)

    def steps(self, first: int, stop: int) -> range:
        """The steps of the windows from `first` up to `stop`."""
        return range(self._step(first), self._step(stop))

    def rows(self, first: int, stop: int) -> int:
        steps = self.steps(first, stop)
        return self._rows_before(steps.stop) - self._rows_before(steps.start)

    def number_at(self, step: int) -> int:
        """The first window that begins at that step or later."""
        run = self._runs[max(bisect_right(self._runs, step, key=attrgetter("step")) - 1, 0)]
        return min(run.number + max(-(-(step - run.step) // run.length), 0), self._runs[-1].number)

    def _step(self, number: int) -> int:
        run = self._runs[bisect_right(self._runs, number, key=attrgetter("number")) - 1]
        return run.step + (number - run.number) * run.length

    def _rows_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.epoch_steps or 1)
        return epochs * self._rows + steps * self._batch_size
