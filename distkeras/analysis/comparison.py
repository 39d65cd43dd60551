"""The result of `compare`: a table, curves, and a page that holds both."""

from __future__ import annotations

import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distkeras.analysis.curves import Curve, temporal_efficiency
from distkeras.analysis.report import body_html, page, summary
from distkeras.analysis.storage import COMPARISON, Run, from_json, to_json
from distkeras.analysis.verdict import control_sentences, verdict
from distkeras.history.file import write_atomically
from distkeras.history.history import COLLAPSE, INTERVENTION, History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TARGET_GAIN = 0.98  # of the first trainer's gain, for the default target
_LEAST_GAIN = 0.1  # of the best gain: a run that ends below it has not learnt
_GAIN_TO_LOSE = 0.25  # of the best gain: a fall from a smaller gain is noise
_MEASURES = [
    *("seconds_to_target", "rows_to_target", "temporal_efficiency", "seconds", "rows_per_second", "bytes_moved"),
    *("start_up_seconds", "validation_seconds"),
]
_SETTINGS = ("workers", "batch_size", "optimizer", "learning_rate", "window", "weights")
OTHER_LOSSES = "Losses"  # the name of the condition that the compared loss is not the same one for all


def choose_metric(histories: Mapping[str, History], metric: str | None) -> str:
    """The column of `validations` to compare: by default the first metric that all have, or else the loss."""
    columns = {
        name: [column for column in history.validations.select_dtypes("number") if column.startswith("val_")]
        for name, history in histories.items()
    }
    common = [column for column in next(iter(columns.values())) if all(column in own for own in columns.values())]
    if metric is None:
        return next((column for column in common if not column.endswith("loss")), "val_loss")
    column = metric if any(metric in own for own in columns.values()) else f"val_{metric}"
    for name, own in columns.items():
        if column not in own:
            raise ValueError(f"`metric` must be one of {common}, since {name!r} has {own}. Received: {metric!r}.")
    return column


class Comparison:
    """Several trainers' runs on one task, one run for each seed.

    Attributes:
        metric: The validation metric that is compared.
        histories: By trainer's name, a history for each seed.
    """

    def __init__(
        self,
        runs: Mapping[str, Sequence[Run]],
        metric: str,
        target: float | None = None,
        conditions: Mapping[str, str] | None = None,
    ) -> None:
        self._runs, self.metric, self._target, self._conditions = runs, metric, target, dict(conditions or {})
        self.histories = {name: [run.history for run in own] for name, own in runs.items()}
        self.simulated = any(history.simulated for own in self.histories.values() for history in own)
        self._seeds = len(next(iter(runs.values())))

    def __repr__(self) -> str:
        lines = [f"{name}: {text}." for name, text in self.conditions.items()]
        table = summary(self.table, self.histories).to_string()
        return "\n".join([self.caption, table, *(textwrap.fill(line, 120) for line in (*lines, self.verdict))])

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.caption)}</p>\n{self._body_html()}"

    @property
    def caption(self) -> str:
        clock = "simulated time" if self.simulated else "real time"
        return f"{self.metric}, {self._seeds} seed{'s' * (self._seeds > 1)}, {clock}; target {self.target:.4g}"

    @property
    def conditions(self) -> dict[str, str]:
        """What holds for all the runs: the data's size, the versions, and what the simulator assumes."""
        known = [own[0].settings for own in self.histories.values() if own[0].settings]
        epochs = " or ".join(map(str, sorted({each["epochs"] for each in known})))
        weights = " or ".join(f"{count:,}" for count in sorted({each["weights"] for each in known}))
        rows = "{training_rows:,} training and {validation_rows:,} validation rows"
        data = {"Data": f"{rows.format(**known[0])}; {weights} weights; epochs: {epochs}"} if known else {}
        return data | self._conditions

    @cached_property
    def verdict(self) -> str:
        """Which trainer to use and why, or how many seeds would settle that, and what staleness control did."""
        control = [
            text for name, own in self.histories.items() for text in control_sentences(name, own, self._ends(name))
        ]
        if OTHER_LOSSES in self._conditions:
            choice = "No trainer can be chosen by losses that differ. Compile all with one metric, and compare by that."
            return " ".join([choice, *control])
        seeds = [history.seed for history in next(iter(self.histories.values()))]
        places = [place for place, seed in enumerate(seeds) if seed is None or seeds.index(seed) == place]
        finished = {name: {place: curve for place, _, curve in self._finished(name)} for name in self._runs}
        runs = {name: [own.get(place) for place in places] for name, own in finished.items()}  # a seed counts once
        statuses = [f"{name}: {status}." for name, status in self.table["status"].items() if status != "ok"]
        times_count = not self.simulated or self.table["weights"].nunique() <= 1
        return " ".join([verdict(runs, self.target, self.metric, times_count=times_count), *statuses, *control])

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
        for name in sorted(self._runs, key=lambda name: self._status(name) != "ok"):
            if "diverged" not in self._status(name) and "did not learn" not in self._status(name):
                return float(np.mean([np.interp(_TARGET_GAIN, [0, 1], c.values[[0, -1]]) for c in self.curves[name]]))
        return math.nan

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row a trainer, with means over the seeds. See the documentation of `compare` for the columns."""
        rows = {name: self._row(name) for name in self._runs}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")

    def plot(self) -> Figure:
        """The metric against time and against rows: the mean over the seeds, in a band of their range.

        Each intervention is a mark at the top, in its trainer's colour.
        """
        from distkeras.analysis.plots import convergence

        return convergence(self.curves, self.histories, self.table["status"], self.metric, self.target, self.caption)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the plot, the table and the verdict as one page that needs no other file."""
        write_atomically(path, page(self.caption, self.plot(), self._body_html()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all of it, with every history, as a JSON file that later releases will read too."""
        fields = {"metric": self.metric, "target": self._target, "conditions": self._conditions}
        COMPARISON.write(path, fields | {"runs": to_json(self._runs)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Comparison:
        """Read what `save` wrote."""
        return COMPARISON.read(
            path, lambda it: cls(from_json(it["runs"]), it["metric"], it["target"], it["conditions"])
        )

    def _body_html(self) -> str:
        return body_html(summary(self.table, self.histories), self.conditions, self.verdict)

    def _row(self, name: str) -> dict[str, Any]:
        finished = self._finished(name)
        finals, bests = pd.Series([c.final for _, _, c in finished], dtype=float), self._bests(name)
        measures = pd.DataFrame([self._measure(*each) for each in finished], columns=_MEASURES, dtype=float)
        first, known = self._runs[name][0], measures.mean(skipna=False)
        options = dict(first.options)
        if combined := first.history.settings.get("global_batch_size"):  # also if it is the default
            options["global_batch_size"] = str(combined)
        return {
            "status": self._status(name),
            "final": finals.mean(),
            "final_std": finals.std(),
            "best": bests.mean(),
            "best_std": bests.std(),
            **known[:-2],
            "mean_staleness": float(np.mean([history.mean_staleness for history in self.histories[name]])),
            "interventions": float(np.mean([history.num_interventions for history in self.histories[name]])),
            "clock": "simulated" if self.simulated else "real",
            **known[-2:],
            "seeds_at_target": int(measures["seconds_to_target"].notna().sum()),
            "trainer": first.history.trainer,
            **{name: first.history.settings.get(name) for name in _SETTINGS},
            "options": ", ".join(f"{name}={text}" for name, text in options.items()),
        }

    def _bests(self, name: str) -> pd.Series:
        return pd.Series([curve.best for curve in self.curves[name]], dtype=float)

    def _finished(self, name: str) -> list[tuple[int, History, Curve]]:
        """(which seed, history, curve) of the runs that did not diverge."""
        return self._all_finished[name]

    @cached_property
    def _all_finished(self) -> dict[str, list[tuple[int, History, Curve]]]:
        return {
            name: [
                (index, run.history, Curve.of(run.history.validations, self.metric, self.higher_is_better))
                for index, run in enumerate(own)
                if run.divergence is None
            ]
            for name, own in self._runs.items()
        }

    def _measure(self, index: int, history: History, curve: Curve) -> list[float]:
        first = {seed: curve for seed, _, curve in self._finished(next(iter(self._runs)))}
        efficiency = temporal_efficiency(curve, first[index]) if index in first else math.nan
        seconds = curve.seconds[-1]
        moved = (history.workers["bytes_in"] + history.workers["bytes_out"]).sum()
        beside = history.settings.get("start_up_seconds", math.nan), history.validations["seconds"].max() - seconds
        return [*curve.reaches(self.target), efficiency, seconds, curve.rows[-1] / seconds, moved, *beside]

    def _status(self, name: str) -> str:
        ends = self._ends(name)
        runs, counts = len(ends), {what: ends.count(what) for what in ("diverged", "did not learn", "collapsed")}
        words = [what if count == runs else f"{what} ({count} of {runs})" for what, count in counts.items() if count]
        return ", ".join(words) or "ok"

    def _ends(self, name: str) -> list[str]:
        """The status of each run. A fall that staleness control has taken back is no collapse."""
        ends, most = ["diverged"] * len(self._runs[name]), self._most_to_gain(name)
        for index, history, curve in self._finished(name):
            last = max(history.seconds_of(INTERVENTION), default=-math.inf)
            excused = int((history.validations["seconds"] <= last).sum())
            if not curve.gain > _LEAST_GAIN * most:
                ends[index] = "did not learn"
            elif history.seconds_of(COLLAPSE) or curve.collapses(_GAIN_TO_LOSE * most, excused):
                ends[index] = "collapsed"
            else:
                ends[index] = "ok"
        return ends

    def _most_to_gain(self, name: str) -> float:
        """The gain from this trainer's start to the best end of any run. Another model may start far behind it."""
        starts = {seed: curve.values[0] for seed, _, curve in self._finished(name)}
        ends = [(seed, curve.final) for other in self._runs for seed, _, curve in self._finished(other)]
        sign = 1 if self.higher_is_better else -1
        return float(np.nanmax([0.0, *(sign * (end - starts[seed]) for seed, end in ends if seed in starts)]))

    @cached_property
    def higher_is_better(self) -> bool:
        """As Keras knows it; for a metric that it does not know, whether the metric rises as the loss falls."""
        histories = [history for own in self.histories.values() for history in own]
        for history in histories:
            if self.metric in history.directions:
                return history.directions[self.metric]
        seen = pd.concat([history.validations for history in histories if len(history.validations)])
        return bool(seen[self.metric].rank().cov(seen["val_loss"].rank()) < 0)
