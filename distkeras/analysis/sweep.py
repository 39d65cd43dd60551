"""One trainer over a grid of workers and windows."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import pandas as pd

from distkeras import checks
from distkeras.analysis.compare import compare
from distkeras.analysis.comparison import Comparison
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.trainers.base import BaseTrainer, sized

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sweep:
    """The result of `sweep`.

    Attributes:
        table: The table of a comparison, indexed by `workers` and `window`.
        comparison: The runs themselves.
    """

    def __init__(self, comparison: Comparison, cells: list[tuple[int, Any]]) -> None:
        self.comparison = comparison
        index = pd.MultiIndex.from_tuples(cells, names=["workers", "window"])
        self.table = comparison.table.drop(columns=index.names).set_axis(index)

    def plot(self, column: str = "final") -> Figure:
        """A heat map of one column of the table. Brighter is better, and each intervention is a mark in its cell."""
        from distkeras.analysis.plots import heat_map

        checks.choice("column", column, list(self.table.select_dtypes("number").columns))
        comparison = self.comparison
        is_metric = column in ("final", "best")
        higher = comparison.higher_is_better if is_metric else column in ("temporal_efficiency", "rows_per_second")
        blank = self.table["status"].where(self.table["status"].str.contains("diverged"), "-")
        trainer = next(iter(comparison.histories.values()))[0].trainer
        return heat_map(
            _grid(self.table[column]),
            f"{trainer}\n{comparison.caption}",
            f"{column} {comparison.metric}" if is_metric else column.replace("_", " "),
            higher,
            _grid(blank),
            _grid(pd.Series(list(comparison.histories.values()), self.table.index)),
        )


def _grid(cells: pd.Series) -> pd.DataFrame:
    """Workers by windows, in the order in which they were given."""
    return cells.unstack().loc[cells.index.unique(0), cells.index.unique(1)]


def sweep(
    trainer: BaseTrainer,
    data: Any,
    *,
    validation: Any,
    workers: Iterable[int],
    windows: Iterable[int],
    simulate: bool | SimulatedCluster = True,
    seeds: Iterable[int] = (0,),
    metric: str | None = None,
    target: float | None = None,
    results_dir: str | os.PathLike[str] | None = None,
) -> Sweep:
    """Run a windowed trainer with every pair of `workers` and `windows`. The rest is as in `compare`."""
    checks.instance("trainer", trainer, BaseTrainer, "a trainer")
    if not hasattr(trainer, "communication_window"):
        raise TypeError(f"`trainer` must have a `communication_window`, and {type(trainer).__name__} has none.")
    for name, values in (("workers", workers), ("windows", windows)):
        checks.instance(name, values, Iterable, "a list of integers")
    cells = list(product(dict.fromkeys(workers), dict.fromkeys(windows)))
    windowed: Any = trainer
    trainers = {
        f"{n} workers, window {k}": replace(windowed, **sized(windowed, n), communication_window=k) for n, k in cells
    }
    options: dict[str, Any] = {"simulate": simulate, "seeds": seeds, "metric": metric, "target": target}
    return Sweep(compare(trainers, data, validation=validation, results_dir=results_dir, **options), cells)
