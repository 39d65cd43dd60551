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
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import islice
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from distkeras.staleness.control.means import BLOCK, Means

_SPIKE = 6  # commits in a row at twice the best loss, which need no mean
_LEAST_RISE, _OF_PROGRESS, _MOST_RISE = 0.05, 0.25, math.log(3)  # in logarithms of the loss
_BOLD_REACH = 1.1
_DOUBLE, _GRAVE_RISE, _RUNAWAY = math.log(2), math.log(10), math.log(100)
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
    best: dict[int, float] = field(default_factory=dict)  # an upper bound, for each width of `Means`
    explained: float = -math.inf  # the highest that the rows turned out to be the cause of
    lowest: float = 0.0  # of any commit, if that is negative

    def without_best(self) -> Levels:
        return replace(self, best={})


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
        self._means = Means(self._width)
        self._start = self.next = self._unrisen_at = self._worse_at = start
        self.good_until = -1  # the centre was good when it had that many commits
        self._best_at = start  # the same, for the last time that the loss was at its best
        self._best_place = 0.0
        self.is_worse = False  # whether the loss is above its best, beyond doubt
        self.loss = math.nan  # of the last commits

    def reach(self, later: Iterable[float] = ()) -> float:
        """The largest of the medians over recent stretches of commits, with those `later` ones. 0 if none is known."""
        known = [each for each in (*(each.reach for each in self._readings), *later) if not math.isnan(each)]
        return max((median(known[max(first, 0) :][:8]) for first in range(len(known) - 8, -8, -8)), default=0.0)

    def is_bold(self, later: Iterable[float] = ()) -> bool:
        """Whether staleness can be the cause of a rise."""
        return self.is_wary or self.reach(later) > _BOLD_REACH

    @property
    def lasted(self) -> int:
        """The commits until the loss was last at its best."""
        return self._best_at - self._start

    def see(self, reading: Reading) -> Verdict | None:
        self._readings.append(reading)
        self._is_steady = self._is_steady and not reading.setting
        self.levels.lowest = min(self.levels.lowest, reading.loss)
        self.next += 1
        if (self.next - self._start) % BLOCK:
            return None
        rise, bar, over_first = self._measure()
        self.is_worse = rise > 0
        is_bold = (rise > bar or over_first > _RUNAWAY) and self.is_bold()
        if rise > bar and (is_bold or over_first > _GRAVE_RISE) and self._lies_in_the_centre(bar):
            return Verdict.COLLAPSING
        if is_bold and over_first > _RUNAWAY:
            return Verdict.RUNAWAY
        self._vouch(has_risen=rise > bar, is_high=over_first > _DOUBLE)
        return None

    def ends_badly(self) -> bool:
        """For the last commit of a run. This is asked once, so it needs less proof than `see`."""
        if not (self._is_steady and self.levels.best and self.levels.first is not None and self.is_bold()):
            return False
        usual = max(self.levels.first, self.levels.best[1])
        self.loss = median(each.loss for each in self._last(2 * BLOCK))
        return self._scaled(self.loss) - self._scaled(usual) > _DOUBLE and self._lies_in_the_centre(_DOUBLE)

    def _last(self, count: int) -> list[Reading]:
        return list(islice(reversed(self._readings), count))

    def _place(self) -> float:
        return fmean(each.place for each in self._last(self._width))

    def _measure(self) -> tuple[float, float, float]:
        """How far the loss is surely above its best, how far would be much, and how far it is above the first one."""
        levels, means = self.levels, self._means.add([(each.loss, each.rows) for each in self._last(BLOCK)])
        self.loss = means[1].mean
        levels.first = self.loss if levels.first is None else levels.first
        for width, each in means.items():
            levels.best[width] = min(levels.best.get(width, math.inf), each.upper)
        first, best = self._scaled(levels.first), self._scaled(levels.best[1])
        rise = max(self._scaled(each.lower) - self._scaled(levels.best[width]) for width, each in means.items())
        lowest = min(each.loss for each in self._last(_SPIKE)) if len(self._readings) >= _SPIKE else -math.inf
        if (spike := self._scaled(lowest) - best) > _DOUBLE:
            rise = max(rise, spike)
        bar = min(max(_OF_PROGRESS * (first - best), _LEAST_RISE), _MOST_RISE)
        return rise, bar, self._scaled(max(means[1].lower, lowest)) - max(first, self._scaled(levels.explained))

    def _vouch(self, *, has_risen: bool, is_high: bool) -> None:
        """A centre was good if windows that began from it did as well as any, or if nothing has come of it for long.

        A high loss must also have stopped climbing. A rise that lasts, and was no collapse, is the new normal.
        """
        settled = _SETTLED_ROUNDS * self._round
        if is_best := self.loss <= self.levels.best[1] and not has_risen:
            self._best_at = int(median(each.began for each in self._last(self._width)))
            self._best_place = self._place()
        self._worse_at = self.next if self.is_worse else self._worse_at
        if not (has_risen if self._is_steady else self.is_worse):
            self._unrisen_at = self.next
        elif self.next - self._unrisen_at > settled:
            self.levels.best, self._unrisen_at = {}, self.next
            self._means.forget()
        if not is_high or self.next - self._worse_at >= _RECENT_ROUNDS * self._round:
            self.good_until = max(self.good_until, self._best_at if is_best else self._unrisen_at - settled)

    def _scaled(self, loss: float) -> float:
        """The logarithm, down to a thousandth of the first loss. Ratios say little of a loss that can be negative."""
        first = abs(self.levels.first or 1e-9)
        return math.asinh(loss / (max(first, -3 * self.levels.lowest) if self.levels.lowest else 1e-3 * first))

    def _lies_in_the_centre(self, bar: float) -> bool:
        """Regress the loss on the centre's age, among the windows of each place, since the loss was at its best."""
        readings = [each for each in self._readings if each.began >= self._best_at]
        ages = np.array([each.began for each in readings], float)
        if len(readings) < BLOCK or not np.ptp(ages):
            return False
        losses = np.array([self._scaled(each.loss) for each in readings])
        _, groups = np.unique([(each.place, each.setting) for each in readings], return_inverse=True, axis=0)
        slope, error = _slope(ages, losses, groups.reshape(-1))
        if self._is_steady and self._place() > self._best_place:  # else a late worker brings rows with fewer passes
            return slope + _DOUBTED_SLOPE * error >= _slope(ages, losses, np.zeros(len(ages), int))[0] / 2
        return slope > _SURE_SLOPE * error and slope * np.ptp(ages) > max(bar, _DOUBLE)


def _slope(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The least-squares slope within the groups, and its standard error."""
    sizes = np.bincount(groups)
    x, y = (each - (np.bincount(groups, each) / sizes)[groups] for each in (x, y))
    if (freedom := len(x) - len(sizes) - 1) < BLOCK or not x.any():
        return 0.0, math.inf
    slope = float(x @ y / (x @ x))
    return slope, math.sqrt(np.sum((y - slope * x) ** 2) / freedom / (x @ x))
