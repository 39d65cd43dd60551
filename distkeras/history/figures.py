"""What all the plots share."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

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
