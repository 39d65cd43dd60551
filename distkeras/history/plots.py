"""The plots of one run, and the style that all plots share."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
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
MARKERS = {"intervention": "v", "collapse": "X"}  # by the kind of event
_MARK_COLOUR = "#444444"

Marks = Mapping[str, Sequence[float]]  # see `History.marks`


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


def mark_key(kind: str) -> Line2D:
    """What stands for all the marks of a kind in a legend."""
    return Line2D([], [], color=_MARK_COLOUR, marker=MARKERS[kind], linestyle="none", label=kind)


def mark(
    axes: Any, kind: str, places: Any, height: float = 1.0, color: str = _MARK_COLOUR, linestyle: Any = "--"
) -> None:
    """Mark these `places` on the x axis. `height` is a fraction of the axes, so no range of values can hide a mark."""
    style = {"color": color, "transform": axes.get_xaxis_transform()}
    axes.plot(places, [height] * len(places), MARKERS[kind], clip_on=False, gid=kind, **style)
    for place in places:
        axes.add_artist(
            Line2D([place, place], [0, height], linestyle=linestyle, linewidth=0.8, alpha=0.45, zorder=1, **style)
        )


def learning_curves(
    epochs: pd.DataFrame, validations: pd.DataFrame, marks: Marks, trainer: str, simulated: bool
) -> Figure:
    if epochs.empty:
        raise DistKerasError("There is no finished epoch to plot. Call `train` or `simulate` first.")
    names = [n for n in epochs.select_dtypes("float").columns if n != "seconds" and not n.startswith("val_")]
    figure, axes = panels(len(names), _title(trainer, simulated))
    colour = trainer_styles([trainer])[0]["color"]
    for name, each in zip(names, axes, strict=True):
        for run, checks in zip(_members(epochs), _members(validations, len(_members(epochs))), strict=True):
            each.plot(run["epoch"], run[name], "o--", color=colour, alpha=0.45, label="training (epoch's mean)")
            if column := next((c for c in (f"val_{name}", f"val_{name.removeprefix('train_')}") if c in checks), None):
                each.plot(_epochs_of_validations(run, checks), checks[column], ".-", color=colour, label="validation")
        for kind, seconds in marks.items():
            mark(each, kind, _epochs_at(seconds, epochs, validations))
        each.set(xlabel="epoch", ylabel=plain(name))
        each.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lines = dict(zip(*reversed(axes[0].get_legend_handles_labels()), strict=True))
    axes[0].legend(handles=[*lines.values(), *map(mark_key, marks)])
    return figure


def staleness(commits: pd.DataFrame, marks: Marks, trainer: str, simulated: bool) -> Figure:
    if commits.empty and not marks:  # interventions may have undone every commit
        raise DistKerasError("There are no commits to plot: only asynchronous trainers make them.")
    figure, (steps, distance, scale) = panels(3, f"Staleness: {_title(trainer, simulated)}")
    count = int(commits["worker"].to_numpy().max(initial=0)) + 1
    workers = [commits[commits["worker"] == worker] for worker in range(count)]
    colours, most = worker_colours(count), int(commits["staleness_steps"].to_numpy().max(initial=0))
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
        for kind, seconds in marks.items():
            mark(each, kind, seconds)
        each.set(xlabel=time_label(simulated), ylabel=label, xlim=(0, None))  # so that work that was undone is a gap
    if marks:
        distance.legend(handles=list(map(mark_key, marks)), loc="upper right", fontsize="small")
    if count <= 10:
        steps.legend(fontsize="small")
    else:
        figure.colorbar(ScalarMappable(Normalize(0, count - 1), "viridis"), ax=scale, label="worker")
    return figure


def _epochs_of_validations(epochs: pd.DataFrame, validations: pd.DataFrame) -> np.ndarray:
    """Epochs may differ in their rows. One that was not finished is taken to be as long as the last."""
    numbers, rows = list(epochs["epoch"]), list(epochs["rows"])
    return np.interp(validations["rows"], np.cumsum([0, *rows, rows[-1]]), [numbers[0] - 1, *numbers, numbers[-1] + 1])


def _epochs_at(seconds: Sequence[float], epochs: pd.DataFrame, validations: pd.DataFrame) -> np.ndarray:
    """How far the run was at those times. An epoch that was not finished is taken to have the pace of the others."""
    before, last, end = epochs["epoch"].iloc[0] - 1, epochs["epoch"].iloc[-1], epochs["seconds"].iloc[-1]
    times = [0, *epochs["seconds"], *validations["seconds"]]
    places = [before, *epochs["epoch"], *_epochs_of_validations(epochs, validations)]
    times.append(max(times) + (last + 1 - max(places)) * end / (last - before))
    return np.interp(seconds, sorted(times), sorted([*places, last + 1]))


def _title(trainer: str, simulated: bool) -> str:
    return f"{trainer} (simulated)" if simulated else trainer


def _members(table: pd.DataFrame, count: int = 1) -> list[pd.DataFrame]:
    return [part for _, part in table.groupby("member")] if "member" in table else [table] * count
