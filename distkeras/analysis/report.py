"""A comparison for a reader: its table, and an HTML page in which users' names are escaped."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from distkeras.history.history import History

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Comparison of trainers</title>
<style>
body {{ font: 14px/1.3 system-ui, sans-serif; max-width: 1200px; margin: 0.6em auto; padding: 0 1em; color: #222; }}
h1 {{ font-size: 1.15em; margin: 0; }}
p {{ margin: 0.4em 0; }}
table {{ border-collapse: collapse; width: 100%; font-size: 0.87em; font-variant-numeric: tabular-nums; }}
th, td {{ border-bottom: 1px solid #ddd; padding: 0.15em 0.45em; text-align: left; overflow-wrap: break-word; }}
thead th {{ vertical-align: bottom; }}
img {{ display: block; max-width: 100%; max-height: 46vh; margin: 0.3em auto; }}
small {{ color: #555; }}
</style>
</head>
<body>
<h1>Comparison of trainers: {caption}</h1>
<img alt="The metric against time and against rows" src="data:image/png;base64,{picture}">
{body}
</body>
</html>
"""
_PREFIXES = ("", "k", "M", "G", "T", "P")


def body_html(summary: pd.DataFrame, conditions: Mapping[str, str], verdict: str) -> str:
    with pd.option_context("display.max_colwidth", None):
        cells = summary.to_html(escape=True, border=0, index_names=False, justify="left")
    small_print = " ".join(f"<b>{escape(name)}:</b> {escape(text)}." for name, text in conditions.items())
    return f"{cells}\n<p><small>{small_print}</small></p>\n<p><b>Verdict.</b> {escape(verdict)}</p>"


def page(caption: str, plot: Figure, body: str) -> str:
    from distkeras.history.plots import png

    plot.suptitle("")
    return _PAGE.format(caption=escape(caption), picture=base64.b64encode(png(plot)).decode(), body=body)


def summary(table: pd.DataFrame, histories: Mapping[str, Sequence[History]]) -> pd.DataFrame:
    rows = pd.DataFrame.from_dict({name: _row(table.loc[name], own) for name, own in histories.items()}, orient="index")
    return rows if table["weights"].nunique() > 1 else rows.drop(columns="weights")


def _row(row: pd.Series, histories: Sequence[History]) -> dict[str, str]:
    seeds, interventions = len(histories), [history.num_interventions for history in histories]
    missed = f"{row['seeds_at_target']} of {seeds} seeds" if row["seeds_at_target"] else "never"
    beside = {"start-up, s": _number(row["start_up_seconds"]), "validation, s": _number(row["validation_seconds"])}
    return {
        "trainer": row["trainer"],
        "weights": _large(row["weights"] or math.nan),
        "workers × batch": f"{row['workers']} × {row['batch_size']}",  # noqa: RUF001
        "rate": f"{row['optimizer']} {row['learning_rate']}",
        "window": str(row["window"]),
        "options": row["options"] or "-",
        "status": row["status"],
        "final": _number(row["final"], 4) + ("" if math.isnan(row["final_std"]) else f" ± {row['final_std']:.2g}"),
        "best": _number(row["best"], 4),
        "to target, s": missed if math.isnan(row["seconds_to_target"]) else _number(row["seconds_to_target"]),
        "rows to target": _large(row["rows_to_target"]),
        "training, s": _number(row["seconds"]),
        **(beside if row["clock"] == "real" else {}),
        "bytes": _large(row["bytes_moved"]),
        "staleness": _number(row["mean_staleness"]),
        "interventions": ", ".join(map(str, interventions)) if any(interventions) else "-",
    }


def _number(value: float, digits: int = 3) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.{digits}g}"


def _large(value: float) -> str:
    power = min(int(math.log10(value) // 3), len(_PREFIXES) - 1) if value >= 1 else 0
    return _number(value / 1000**power) + _PREFIXES[power]
