"""The plots of one run."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distkeras.errors import DistKerasError
from distkeras.history.figures import panels, plain, time_label, trainer_styles, worker_colours


def learning_curves(epochs: pd.DataFrame, validations: pd.DataFrame, trainer: str, simulated: bool) -> Figure:
    if epochs.empty:
        raise DistKerasError("There is no finished epoch to plot. Call `train` or `simulate` first.")
    names = [n for n in epochs.select_dtypes("float").columns if n != "seconds" and not n.startswith("val_")]
    figure, axes = panels(len(names), _title(trainer, simulated))
    colour = trainer_styles([trainer])[0]["color"]
    for name, each in zip(names, axes, strict=True):
        for run, checks in zip(_members(epochs), _members(validations, len(_members(epochs))), strict=True):
            each.plot(run["epoch"], run[name], "o--", color=colour, alpha=0.45, label="training (epoch's mean)")
            if column := next((c for c in (f"val_{name}", f"val_{name.removeprefix('train_')}") if c in checks), None):
                position = run["epoch"].iloc[0] - 1 + checks["rows"] / run["rows"].iloc[0]
                each.plot(position, checks[column], ".-", color=colour, label="validation")
        each.set(xlabel="epoch", ylabel=plain(name))
        each.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lines = dict(zip(*reversed(axes[0].get_legend_handles_labels()), strict=True))
    axes[0].legend(lines.values(), lines.keys())
    return figure


def staleness(commits: pd.DataFrame, trainer: str, simulated: bool) -> Figure:
    if commits.empty:
        raise DistKerasError("There are no commits to plot: only asynchronous trainers make them.")
    figure, (steps, distance, scale) = panels(3, f"Staleness: {_title(trainer, simulated)}")
    count = int(commits["worker"].max()) + 1
    workers = [commits[commits["worker"] == worker] for worker in range(count)]
    colours, most = worker_colours(count), int(commits["staleness_steps"].max())
    steps.hist(
        [own["staleness_steps"] for own in workers],
        bins=np.arange(-0.5, most + 1.5 + most // 60, most // 60 + 1),
        stacked=True,
        color=colours,
        label=[f"worker {worker}" for worker in range(count)],
    )
    steps.set(xlabel="staleness (commits by others since the pull)", ylabel="commits")
    steps.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for each, column, label in (
        (distance, "staleness_distance", "distance moved by the centre (L2 norm)"),
        (scale, "scale", "scale given to the update"),
    ):
        for own, colour in zip(workers, colours, strict=True):
            each.plot(own["seconds"], own[column], ".", color=colour, markersize=3, alpha=0.6, rasterized=True)
        each.set(xlabel=time_label(simulated), ylabel=label)
    if count <= 10:
        steps.legend(fontsize="small")
    else:
        figure.colorbar(ScalarMappable(Normalize(0, count - 1), "viridis"), ax=scale, label="worker")
    return figure


def _title(trainer: str, simulated: bool) -> str:
    return f"{trainer} (simulated)" if simulated else trainer


def _members(table: pd.DataFrame, count: int = 1) -> list[pd.DataFrame]:
    return [part for _, part in table.groupby("member")] if "member" in table else [table] * count
