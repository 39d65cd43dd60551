"""Measures of convergence, taken from validation curves."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd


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
        seconds, rows, values = (validations[name].to_numpy(float) for name in ("seconds", "rows", metric))
        seconds = seconds - np.nan_to_num(np.asarray(validations.get("validation_seconds", 0), float))
        return cls(np.maximum.accumulate(seconds), rows, values, higher_is_better)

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

    def collapses(self, least_gain: float) -> bool:
        """Whether it ever loses half of what it has gained, once that is more than `least_gain`."""
        gains = (self.values - self.values[0]) * (1 if self.higher_is_better else -1)
        most = np.fmax.accumulate(gains)
        return bool(((most > least_gain) & ~(gains >= most / 2)).any())

    def reaches(self, target: float) -> tuple[float, float]:
        """The seconds and the rows at which the curve first gets to `target`; NaN if it never does."""
        reached = self.values >= target if self.higher_is_better else self.values <= target
        if not reached.any():
            return math.nan, math.nan
        after = int(reached.argmax())
        before = max(after - 1, 0)
        part = (target - self.values[before]) / (self.values[after] - self.values[before]) if after else 0.0
        seconds, rows = (axis[before] + part * (axis[after] - axis[before]) for axis in (self.seconds, self.rows))
        return float(seconds), float(rows)

    def area(self, until: float) -> float:
        times = np.append(self.seconds[self.seconds < until], until)
        values = np.interp(times, self.seconds, self.values)
        return float(np.diff(times) @ (values[:-1] + values[1:]) / 2)


def temporal_efficiency(run: Curve, against: Curve) -> float:
    """The ratio of the areas under two curves over time, to the end of the shorter run (Hermans, 2017).

    Above 1, `run` is the better: for a loss, the ratio is turned over.
    """
    until = min(run.seconds[-1], against.seconds[-1])
    above, below = (run, against) if run.higher_is_better else (against, run)
    return above.area(until) / below.area(until) if below.area(until) else math.nan
