"""The plots of one run, and the style that all plots share."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distkeras.errors import DistKerasError

# A trainer has one colour in every plot.
_TRAINER_COLOURS = {
    "AllReduce": "#222222",
    "DOWNPOUR": "#d62728",
    "AGN": "#ff9f1c",
    "ADAG": "#1f77b4",
    "Forecast": "#2ca02c",
    "DynSGD": "#9467bd",
    "AveragingTrainer": "#8c564b",
    "DiLoCo": "#17becf",
    "AEASGD": "#e377c2",
    "EAMSGD": "#bcbd22",
    "SingleTrainer": "#999999",
}
_OTHER_COLOUR = "#c51b7d"
_LINE_STYLES = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 4))]


class NotebookFigure(Figure):
    """Shows itself as the value of a notebook cell, with no need for pyplot or a display."""

    def _repr_png_(self) -> bytes:
        return png(self)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def panels(count: int, title: str, *, width: float = 4.6) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes, three to a row."""
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = NotebookFigure(figsize=(max(width * columns, 6), 3.7 * rows), layout="constrained")
    figure.suptitle(plain(title))
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for each in axes:
        each.grid(alpha=0.25)
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: str) -> str:
    """Keep Matplotlib from reading a user's name as mathematics."""
    return text.replace("$", r"\$")


def time_label(simulated: bool) -> str:
    return "simulated time (s)" if simulated else "time (s)"


def trainer_styles(trainers: Iterable[str]) -> list[dict[str, Any]]:
    """The colour of each kind of trainer; a kind that comes again gets another kind of line."""
    colours = [_TRAINER_COLOURS.get(trainer, _OTHER_COLOUR) for trainer in trainers]
    return [
        {"color": colour, "linestyle": _LINE_STYLES[colours[:index].count(colour) % len(_LINE_STYLES)]}
        for index, colour in enumerate(colours)
    ]


def worker_colours(count: int) -> list[Any]:
    return [colormaps["tab10"](i) if count <= 10 else colormaps["viridis"](i / (count - 1)) for i in range(count)]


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
