"""The result of `compare`: a table, curves, and a page that holds both."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distkeras.analysis.curves import Curve, temporal_efficiency
from distkeras.history.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TARGET_GAIN = 0.98  # of the first trainer's gain, for the default target
_COLLAPSED_GAIN = 0.1  # of the best gain: a run that ends below it has not learnt
_MEASURES = ["seconds_to_target", "rows_to_target", "temporal_efficiency", "seconds", "rows_per_second", "bytes_moved"]


@dataclass(frozen=True)
class Run:
    history: History
    divergence: str | None = None  # the error's message, if the loss stopped being finite


def choose_metric(history: History, metric: str | None) -> str:
    """The column of `history.validations` to compare: by default the first metric, or else the loss."""
    columns = history.validations.select_dtypes("number").columns
    names = [name for name in columns if name.startswith("val_")]
    if metric is None:
        return next((name for name in names if not name.endswith("loss")), "val_loss")
    column = metric if metric in names else f"val_{metric}"
    if column not in names:
        raise ValueError(f"`metric` must be one of {names}. Received: {metric!r}.")
    return column


class Comparison:
    """Several trainers' runs on one task, one run for each seed.

    Attributes:
        metric: The validation metric that is compared.
        histories: By trainer's name, a history for each seed.
    """

    def __init__(self, runs: Mapping[str, Sequence[Run]], metric: str, target: float | None = None) -> None:
        self._runs, self.metric, self._target = runs, metric, target
        self.histories = {name: [run.history for run in own] for name, own in runs.items()}
        self.simulated = any(history.simulated for own in self.histories.values() for history in own)

    def __repr__(self) -> str:
        return f"{self.caption}\n{self.table.to_string(float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        from distkeras.analysis.report import table_html

        return table_html(self.table, self.caption)

    @property
    def caption(self) -> str:
        seeds = len(next(iter(self._runs.values())))
        clock = "simulated time" if self.simulated else "real time"
        return f"{self.metric}, {seeds} seed{'s' * (seeds > 1)}, {clock}; target {self.target:.4g}"

    @cached_property
    def curves(self) -> dict[str, list[Curve]]:
        """By trainer's name, a curve for each run that got as far as one validation."""
        higher = self.higher_is_better
        return {
            name: [Curve.of(history.validations, self.metric, higher) for history in own if len(history.validations)]
            for name, own in self.histories.items()
        }

    @cached_property
    def target(self) -> float:
        """As given; by default the level at which the first trainer that learnt has made 98 % of its gain."""
        if self._target is not None:
            return self._target
        for name in self._runs:
            if self._status(name) == "ok":
                return float(np.mean([np.interp(_TARGET_GAIN, [0, 1], c.values[[0, -1]]) for c in self.curves[name]]))
        return math.nan

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row a trainer, with means over the seeds. See the documentation of `compare` for the columns."""
        rows = {name: self._row(name) for name in self._runs}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")

    def plot(self) -> Figure:
        """The metric against time and against rows: the mean over the seeds, in a band of their range."""
        from distkeras.analysis.comparison_plots import convergence

        firsts = [own[0] for own in self.histories.values()]
        return convergence(self.curves, firsts, self.table["status"], self.metric, self.target, self.caption)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the table and the plot as one page that needs no other file."""
        from distkeras.analysis.report import write_page

        write_page(self.table, self.caption, self.plot(), path)

    def _row(self, name: str) -> dict[str, Any]:
        finished = self._finished(name)
        finals, bests = pd.Series([c.final for _, _, c in finished], dtype=float), self._bests(name)
        measures = pd.DataFrame([self._measure(*each) for each in finished], columns=_MEASURES, dtype=float)
        return {
            "status": self._status(name),
            "final": finals.mean(),
            "final_std": finals.std(),
            "best": bests.mean(),
            "best_std": bests.std(),
            **measures.mean(skipna=False),
            "mean_staleness": float(np.mean([history.mean_staleness for history in self.histories[name]])),
            "clock": "simulated" if self.simulated else "real",
        }

    def _bests(self, name: str) -> pd.Series:
        return pd.Series([curve.best for curve in self.curves[name]], dtype=float)

    def _finished(self, name: str) -> list[tuple[int, History, Curve]]:
        """(which seed, history, curve) of the runs that did not diverge."""
        return [
            (index, run.history, Curve.of(run.history.validations, self.metric, self.higher_is_better))
            for index, run in enumerate(self._runs[name])
            if run.divergence is None
        ]

    def _measure(self, index: int, history: History, curve: Curve) -> list[float]:
        first = {seed: curve for seed, _, curve in self._finished(next(iter(self._runs)))}
        efficiency = temporal_efficiency(curve, first[index]) if index in first else math.nan
        seconds = curve.seconds[-1]
        moved = (history.workers["bytes_in"] + history.workers["bytes_out"]).sum()
        return [*curve.reaches(self.target), efficiency, seconds, curve.rows[-1] / seconds, moved]

    def _status(self, name: str) -> str:
        runs = len(self._runs[name])
        gains = [curve.gain for _, _, curve in self._finished(name)]
        collapsed = sum(not gain > _COLLAPSED_GAIN * self._best_gain for gain in gains)
        counts = {"diverged": runs - len(gains), "did not learn": collapsed}
        words = [what if count == runs else f"{what} ({count} of {runs})" for what, count in counts.items() if count]
        return ", ".join(words) or "ok"

    @cached_property
    def _best_gain(self) -> float:
        return float(np.nanmax([0.0, *(c.gain for name in self._runs for _, _, c in self._finished(name))]))

    @cached_property
    def higher_is_better(self) -> bool:
        """As Keras knows it; for a metric that it does not know, whether the metric rises as the loss falls."""
        histories = [history for own in self.histories.values() for history in own]
        for history in histories:
            if self.metric in history.directions:
                return history.directions[self.metric]
        seen = pd.concat([history.validations for history in histories if len(history.validations)]).rank(
            numeric_only=True
        )
        return bool(seen[self.metric].cov(seen["val_loss"]) < 0)
