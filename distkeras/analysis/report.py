"""A comparison as HTML. Users' names are escaped, and the plot is an embedded picture."""

from __future__ import annotations

import base64
import os
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from distkeras.history.figures import png
from distkeras.history.file import write_atomically

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>Comparison of trainers</title>
<style>
body {{ font-family: system-ui, sans-serif; margin: 2em; }}
table {{ border-collapse: collapse; font-size: 0.85em; font-variant-numeric: tabular-nums; }}
th, td {{ border-bottom: 1px solid #ddd; padding: 0.3em 0.7em; text-align: right; }}
img {{ max-width: 100%; margin-top: 2em; }}
</style>
</head>
<body>
<h1>Comparison of trainers</h1>
{table}
<img alt="{caption}" src="data:image/png;base64,{picture}">
</body>
</html>
"""


def table_html(table: pd.DataFrame, caption: str) -> str:
    cells = table.to_html(escape=True, border=0, na_rep="-", float_format=_number, index_names=False)
    return f"<p>{escape(caption)}</p>\n{cells}"


def write_page(table: pd.DataFrame, caption: str, plot: Figure, path: str | os.PathLike[str]) -> None:
    picture = base64.b64encode(png(plot)).decode()
    write_atomically(path, _PAGE.format(table=table_html(table, caption), caption=escape(caption), picture=picture))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
