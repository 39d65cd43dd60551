"""The plots of several runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from distkeras.analysis.curves import Curve, places_of
from distkeras.history.history import History
from distkeras.history.plots import MARKERS, mark, mark_key, panels, plain, time_label, trainer_styles

_NEAR = 0.75  # of the best gain
_MARK_ROW = 0.04  # of the height of the axes, from one trainer's marks to the next's


def convergence(
    runs: Mapping[str, Sequence[Curve]],
    histories: Mapping[str, Sequence[History]],
    statuses: pd.Series,
    metric: str,
    level: float,
    caption: str,
) -> Figure:
    """`histories` has those of each name in `runs`. `level` is the target."""
    figure, (by_time, by_rows) = panels(2, f"Convergence of the central model ({caption})", width=5.6)
    firsts = [own[0] for own in histories.values()]
    styles = trainer_styles(history.trainer for history in firsts)
    lines, labels, limits = [], [], _interesting_range(runs, level)
    for (name, curves), style in zip(runs.items(), styles, strict=True):
        for axes, axis in ((by_time, "seconds"), (by_rows, "rows")):
            xs = [getattr(curve, axis) for curve in curves] or [np.zeros(1)]
            grid = np.unique(np.concatenate(xs))
            grid = grid[grid <= min(x[-1] for x in xs)]
            values = np.array([np.interp(grid, x, c.values) for x, c in zip(xs, curves, strict=False)] or [[np.nan]])
            (line,) = axes.plot(grid, values.mean(axis=0), **style)
            axes.fill_between(grid, values.min(axis=0), values.max(axis=0), color=style["color"], alpha=0.2, lw=0)
        lines.append(line)
        labels.append(_label(name, statuses[name], curves, limits))
    for axes, label in ((by_time, time_label(firsts[0].simulated)), (by_rows, "rows trained on")):
        target = axes.axhline(level, color="grey", linewidth=0.8, linestyle=(0, (1, 3)))
        axes.set(xlabel=label, ylabel=plain(metric), ylim=limits)
    by_rows.xaxis.set_major_formatter(EngFormatter(sep=""))
    kinds = _mark_runs(by_time, by_rows, histories, styles)
    keys, texts = [*lines, target, *map(mark_key, kinds)], [*["target"] * (len(lines) + 1), *kinds]
    legend = figure.legend(keys, texts, loc="outside lower center", ncols=4)
    legend.set_frame_on(False)
    for text, label in zip(legend.get_texts(), labels, strict=False):  # before 3.10, `legend` drops those like "_a"
        text.set_text(label)
    return figure


def _mark_runs(
    by_time: Any, by_rows: Any, histories: Mapping[str, Sequence[History]], styles: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Mark the events of every seed, in a row for each trainer that has some. Returns their kinds."""
    pairs = zip(histories.values(), styles, strict=True)
    marked = [(own, style) for own, style in pairs if any(history.marks() for history in own)]
    for row, (own, style) in enumerate(marked):
        height = 1 - row * min(_MARK_ROW, 0.5 / len(marked))
        for history in own:
            for kind, seconds in history.marks().items():
                for axes, places in zip((by_time, by_rows), places_of(seconds, history.validations), strict=True):
                    mark(axes, kind, places, height, **style)
    return [kind for kind in MARKERS if any(kind in history.marks() for own, _ in marked for history in own)]


def _interesting_range(runs: Mapping[str, Sequence[Curve]], level: float) -> tuple[float, float] | None:
    """The y range from the best value to where the curves part. A trainer far behind the others may fall outside."""
    curves = [curve for own in runs.values() for curve in own if np.isfinite(curve.gain)]
    most = max((curve.gain for curve in curves), default=0)
    near = [curve for curve in curves if curve.gain >= _NEAR * most]
    ends = [value for curve in near for value in (curve.final, curve.best)]
    early = [curve.values[max(1, len(curve.values) // 5) :][:1] for curve in near]
    typical = [np.median(np.concatenate(early))] if early and all(map(len, early)) else []
    finite = [value for value in (*ends, *typical, level) if np.isfinite(value)]
    if len(set(finite)) < 2:
        return None
    margin = 0.08 * (max(finite) - min(finite))
    return min(finite) - margin, max(finite) + margin


def _label(name: str, status: str, curves: Sequence[Curve], limits: tuple[float, float] | None) -> str:
    final = np.mean([curve.final for curve in curves] or np.nan)
    is_outside = limits and np.isfinite(final) and "diverged" not in status and not limits[0] <= final <= limits[1]
    notes = [] if status == "ok" else [status]
    if is_outside:
        notes.append(f"ends at {final:.3g}")
    return plain(f"{name}: {', '.join(notes)}" if notes else name)


def heat_map(
    grid: pd.DataFrame, title: str, label: str, higher_is_better: bool, blank: pd.DataFrame, histories: pd.DataFrame
) -> Figure:
    """`grid` has workers as its index and windows as its columns.

    `blank` gives the text of its NaN cells, and `histories` has a list for each cell.
    """
    figure, (axes,) = panels(1, title, width=6.5)
    values = grid.to_numpy(float)
    image = axes.imshow(values, cmap="viridis" if higher_is_better else "viridis_r", origin="lower", aspect="auto")
    seen = set[str]()
    for (row, column), value in np.ndenumerate(values):
        is_dark = np.isfinite(value) and (image.norm(value) < 0.55) == higher_is_better
        text = f"{value:.3g}" if np.isfinite(value) else blank.iat[row, column]
        colour = "white" if is_dark else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour)
        kinds = [kind for history in histories.iat[row, column] for kind, own in history.marks().items() for _ in own]
        places = column + (np.arange(len(kinds)) - (len(kinds) - 1) / 2) * 0.8 / max(len(kinds), 8)
        for kind in set(kinds):
            xs = places[np.array(kinds) == kind]
            axes.plot(xs, [row - 0.3] * len(xs), MARKERS[kind], color=colour, markersize=5, gid=kind)
        seen.update(kinds)
    if seen:
        keys = [mark_key(kind) for kind in MARKERS if kind in seen]
        figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    axes.set_xticks(range(len(grid.columns)), map(str, grid.columns))
    axes.set_yticks(range(len(grid.index)), map(str, grid.index))
    axes.set(xlabel="communication window (steps)", ylabel="workers")
    axes.grid(False)
    figure.colorbar(image, ax=axes, label=plain(label))
    return figure
