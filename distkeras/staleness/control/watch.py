"""Tells from the losses of the commits whether the centre is collapsing, and until when it was good.

A collapse is a rise of the loss that passes four tests:

- It is not noise. A lower bound on the present loss is compared with an upper bound on the best.
- It is large, beside the progress that the run has made.
- Staleness can be its cause. If the centre moves no further in a window than the worker does, which is a *reach* of 1,
  the workers together are no bolder than one. Then only a loss far above the first one counts.
- It lies in the centre. Windows at the same place in their shares have like rows and the same learning rate, but begin
  from centres of different ages. If the later ones do no worse, it is the rows or the loss that have changed.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

_EVERY = 4  # commits between two judgements
_WIDTHS = (1, 4, 16)  # of the means, in units of half a round or 16 commits. A wider one sees through more noise
_SPIKE = 6  # commits in a row at twice the best loss, which need no mean
_LEAST_RISE, _OF_PROGRESS, _MOST_RISE = 0.05, 0.25, math.log(3)  # in logarithms of the loss
_BOLD_REACH = 1.1
_GRAVE_RISE, _RUNAWAY = math.log(10), math.log(100)  # over the first loss
_RECENT_ROUNDS, _SETTLED_ROUNDS = 3, 6
_SURE_SLOPE, _DOUBTED_SLOPE = 5, 3  # standard errors


class Reading(NamedTuple):
    """What the watch needs of a commit."""

    began: int  # the commits that the centre had when the window began
    loss: float
    rows: int
    reach: float  # NaN if it is not known
    place: int  # of the window in its share
    setting: int  # 0 unless a callback has changed what the loss reads. Equal for equal values


@dataclass
class Levels:
    """The losses that later ones are compared with."""

    first: float | None = None
    best: dict[int, float] = field(default_factory=dict)  # an upper bound, for each of `_WIDTHS`
    explained: float = -math.inf  # the highest that the rows turned out to be the cause of


class Verdict(Enum):
    COLLAPSING = auto()
    RUNAWAY = auto()  # far above the first loss, with no sign of whether the centre or the rows are the cause


def round_of(workers: int) -> int:
    """The commits of a round, in which each worker makes one. With few workers it takes several of each."""
    return max(workers, 16)


class Watch:
    """Is shown the commits in order, from the one numbered `start`.

    With `is_steady`, the rows come in random order and the loss means the same throughout. A rise then counts unless
    it is shown not to lie in the centre. Otherwise it counts only if it is shown to lie there.
    """

    def __init__(self, workers: int, start: int, levels: Levels, *, is_steady: bool, is_wary: bool = False) -> None:
        self._round, self._width = round_of(workers), max(workers // 2, 16)
        self.levels, self._is_steady = levels, is_steady
        self.is_wary = is_wary  # whether a rise counts at any reach
        self._readings = deque[Reading](maxlen=_RECENT_ROUNDS * self._round)
        # For each `_EVERY` commits, the newest first: their rows, their loss times those, and one row's variance.
        self._blocks = np.zeros((_WIDTHS[-1] * self._width // _EVERY, 3))
        self._start = self.next = self._unrisen_at = self._worse_at = start
        self.good_until = -1  # the centre was good when it had that many commits
        self._best_at = start  # the same, for the last time that the loss was at its best
        self.is_worse = False  # whether the loss is above its best, beyond doubt
        self.loss = math.nan  # of the last commits

    @property
    def reach(self) -> float:
        """The largest of the medians over the recent stretches of commits, or 0 if none is known."""
        known = [each.reach for each in reversed(self._readings) if not math.isnan(each.reach)]
        return max((median(known[first : first + 8]) for first in range(0, len(known), 8)), default=0.0)

    @property
    def lasted(self) -> int:
        """The commits until the loss was last at its best."""
        return self._best_at - self._start

    def see(self, reading: Reading) -> Verdict | None:
        self._readings.append(reading)
        self._is_steady = self._is_steady and not reading.setting
        self.next += 1
        return None if (self.next - self._start) % _EVERY else self._judge()

    def _judge(self) -> Verdict | None:
        levels, bounds = self.levels, self._bounds()
        self.loss = bounds[1][1]
        levels.first = self.loss if levels.first is None else levels.first
        for width, (_, _, upper) in bounds.items():
            if width == 1 or self.next - self._start >= width * self._width:
                levels.best[width] = min(levels.best.get(width, math.inf), upper)
        first, best = self._scaled(levels.first), self._scaled(levels.best[1])
        bar = min(max(_OF_PROGRESS * (first - best), _LEAST_RISE), _MOST_RISE)
        rise = max(self._scaled(bounds[width][0]) - self._scaled(each) for width, each in levels.best.items())
        last = list(islice(reversed(self._readings), _SPIKE))
        lowest = min(each.loss for each in last) if len(last) == _SPIKE else -math.inf
        if (spike := self._scaled(lowest) - best) > math.log(2):
            rise = max(rise, spike)
        self.is_worse = rise > 0
        over = self._scaled(max(bounds[1][0], lowest)) - max(first, self._scaled(levels.explained))
        is_bold = (rise > bar or over > _RUNAWAY) and (self.is_wary or self.reach > _BOLD_REACH)
        if rise > bar and (is_bold or over > _GRAVE_RISE) and self._lies_in_the_centre(bar):
            return Verdict.COLLAPSING
        if is_bold and over > _RUNAWAY:
            return Verdict.RUNAWAY
        if is_best := self.loss <= levels.best[1] and rise <= bar:
            self._best_at = int(median(each.began for each in islice(reversed(self._readings), self._width)))
        if rise <= (bar if self._is_steady else 0):
            self._unrisen_at = self.next
        elif self.next - self._unrisen_at > _SETTLED_ROUNDS * self._round:  # it is the new normal
            self.levels, self._unrisen_at = Levels(levels.first, {}, levels.explained), self.next
        self._worse_at = self.next if self.is_worse else self._worse_at
        if over <= math.log(2) or self.next - self._worse_at >= _RECENT_ROUNDS * self._round:
            settled = self._unrisen_at - _SETTLED_ROUNDS * self._round
            self.good_until = max(self.good_until, self._best_at if is_best else settled)
        return None

    def _bounds(self) -> dict[int, list[float]]:
        """For each width, the mean loss between its bounds. Those widen with the tries that noise has had."""
        last, seen = list(islice(reversed(self._readings), _EVERY)), self.next - self._start
        variances = [(a.loss - b.loss) ** 2 / (1 / a.rows + 1 / b.rows) for a, b in pairwise(last)]  # of one row
        self._blocks[1:] = self._blocks[:-1]
        self._blocks[0] = sum(each.rows for each in last), sum(each.rows * each.loss for each in last), fmean(variances)
        counts = np.minimum(np.array(_WIDTHS) * self._width, seen) // _EVERY
        rows, losses, noise = self._blocks.cumsum(0)[counts - 1].T
        errors = (1.5 + math.sqrt(2 * math.log(2 + seen / self._width))) * (1 + 8 / seen)
        means, margins = losses / rows, errors * np.sqrt(np.maximum(noise / counts, noise[1] / counts[1]) / rows)
        return dict(zip(_WIDTHS, np.transpose([means - margins, means, means + margins]).tolist(), strict=True))

    def _scaled(self, loss: float) -> float:
        """The logarithm, but for a loss that is negative, or a thousandth of the first one."""
        return math.asinh(loss / (1e-3 * abs(self.levels.first or 1e-9)))

    def _lies_in_the_centre(self, bar: float) -> bool:
        """Regress the loss on the centre's age, among the windows of each place, since the loss was at its best."""
        readings = [each for each in self._readings if each.began >= self._best_at]
        ages = np.array([each.began for each in readings], float)
        if len(readings) < _EVERY or not np.ptp(ages):
            return False
        losses = np.array([self._scaled(each.loss) for each in readings])
        _, groups = np.unique([(each.place, each.setting) for each in readings], return_inverse=True, axis=0)
        slope, error = _slope(ages, losses, groups.reshape(-1))
        if self._is_steady:
            return slope + _DOUBTED_SLOPE * error >= _slope(ages, losses, np.zeros(len(ages), int))[0] / 2
        return slope > _SURE_SLOPE * error and slope * np.ptp(ages) > max(bar, math.log(2))


def _slope(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The least-squares slope within the groups, and its standard error."""
    sizes = np.bincount(groups)
    x, y = (each - (np.bincount(groups, each) / sizes)[groups] for each in (x, y))
    if (freedom := len(x) - len(sizes) - 1) < _EVERY or not x.any():
        return 0.0, math.inf
    slope = float(x @ y / (x @ x))
    return slope, math.sqrt(np.sum((y - slope * x) ** 2) / freedom / (x @ x))
