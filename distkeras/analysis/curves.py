"""Measures of convergence, taken from validation curves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

_VALIDATIONS_TO_HOLD = 3  # in a row, for a level to count as reached


@dataclass(frozen=True)
class Curve:
    """One metric of the central model through one run. Between validations it is taken to be a straight line.

    Its `seconds` leave out those of validation.
    """

    seconds: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    higher_is_better: bool

    @classmethod
    def of(cls, validations: pd.DataFrame, metric: str, higher_is_better: bool) -> Curve:
        rows, values = (validations[name].to_numpy(float) for name in ("rows", metric))
        return cls(_training_seconds(validations), rows, values, higher_is_better)

    @property
    def final(self) -> float:
        return float(self.values[-1])

    @property
    def best(self) -> float:
        return float(np.nanmax(self.values) if self.higher_is_better else np.nanmin(self.values))

    @property
    def gain(self) -> float:
        """How much better the model is at the end than at the start."""
        return (self.final - float(self.values[0])) * (1 if self.higher_is_better else -1)

    @property
    def held(self) -> float:
        """The best level that it `reaches`. Unlike `best`, that is never a spike."""
        return float(np.nanmax(self._held_from) if self.higher_is_better else np.nanmin(self._held_from))

    @property
    def _held_from(self) -> np.ndarray:
        """For each validation, the worst of it and of the next two, as far as there are any."""
        windows = self.values.take(np.arange(len(self.values))[:, None] + np.arange(_VALIDATIONS_TO_HOLD), mode="clip")
        return windows.min(axis=1) if self.higher_is_better else windows.max(axis=1)

    def collapses(self, least_gain: float, excused: int = 0) -> bool:
        """Whether it ever loses half of what it has gained, once that is more than `least_gain`.

        A loss at one of the first `excused` validations does not count.
        """
        gains = (self.values - self.values[0]) * (1 if self.higher_is_better else -1)
        most = np.fmax.accumulate(gains)
        return bool(((most > least_gain) & ~(gains >= most / 2))[excused:].any())

    def reaches(self, target: float) -> tuple[float, float]:
        """The seconds and the rows at which the curve gets to `target` to stay; NaN if it never does.

        It stays if it is there for three validations in a row, or up to the end of the run.
        """
        reached = self._held_from >= target if self.higher_is_better else self._held_from <= target
        if not reached.any():
            return math.nan, math.nan
        after = int(reached.argmax())
        before = after - 1 if after and np.isfinite(self.values[after - 1]) else after
        part = (target - self.values[before]) / (self.values[after] - self.values[before]) if before < after else 0.0
        seconds, rows = (axis[before] + part * (axis[after] - axis[before]) for axis in (self.seconds, self.rows))
        return float(seconds), float(rows)

    def area(self, until: float) -> float:
        times = np.append(self.seconds[self.seconds < until], until)
        values = np.interp(times, self.seconds, self.values)
        return float(np.diff(times) @ (values[:-1] + values[1:]) / 2)


def places_of(seconds: Sequence[float], validations: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Where those times of a run's history are among the seconds and the rows of its curve."""
    times, rows = (np.append(0, validations[name].to_numpy(float)) for name in ("seconds", "rows"))
    left_out = times - np.append(0, _training_seconds(validations))
    return np.subtract(seconds, np.interp(seconds, times, left_out)), np.interp(seconds, times, rows)


def _training_seconds(validations: pd.DataFrame) -> np.ndarray:
    paused = np.nan_to_num(np.asarray(validations.get("validation_seconds", 0), float))
    return np.maximum.accumulate(validations["seconds"].to_numpy(float) - paused)


def temporal_efficiency(run: Curve, against: Curve) -> float:
    """The ratio of the areas under two curves over time, to the end of the shorter run (Hermans, 2017).

    Above 1, `run` is the better: for a loss, the ratio is turned over.
    """
    until = min(run.seconds[-1], against.seconds[-1])
    above, below = (run, against) if run.higher_is_better else (against, run)
    return above.area(until) / below.area(until) if below.area(until) else math.nan
