"""A comparison as HTML. Users' names are escaped, and the plot is an embedded picture."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from html import escape

import pandas as pd
from matplotlib.figure import Figure

from distkeras.history.figures import png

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


def body_html(summary: pd.DataFrame, conditions: Mapping[str, str], verdict: str) -> str:
    with pd.option_context("display.max_colwidth", None):
        cells = summary.to_html(escape=True, border=0, index_names=False, justify="left")
    small_print = " ".join(f"<b>{escape(name)}:</b> {escape(text)}." for name, text in conditions.items())
    return f"{cells}\n<p><small>{small_print}</small></p>\n<p><b>Verdict.</b> {escape(verdict)}</p>"


def page(caption: str, plot: Figure, body: str) -> str:
    plot.suptitle("")
    return _PAGE.format(caption=escape(caption), picture=base64.b64encode(png(plot)).decode(), body=body)
