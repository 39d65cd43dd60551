"""A comparison's table, as a person reads it."""

from __future__ import annotations

import math

import pandas as pd

_PREFIXES = ("", "k", "M", "G", "T", "P")


def summary(table: pd.DataFrame, seeds: int) -> pd.DataFrame:
    return pd.DataFrame.from_dict({name: _row(row, seeds) for name, row in table.iterrows()}, orient="index")


def _row(row: pd.Series, seeds: int) -> dict[str, str]:
    missed = f"{row['seeds_at_target']} of {seeds} seeds" if row["seeds_at_target"] else "never"
    beside = {"start-up, s": _number(row["start_up_seconds"]), "validation, s": _number(row["validation_seconds"])}
    return {
        "trainer": row["trainer"],
        "workers × batch": f"{row['workers']} × {row['batch_size']}",  # noqa: RUF001
        "rate": f"{row['optimizer']} {row['learning_rate']}",
        "window": str(row["window"]),
        "options": row["options"] or "-",
        "status": row["status"],
        "final": _number(row["final"], 4) + f" ± {row['final_std']:.2g}" * (not math.isnan(row["final_std"])),
        "best": _number(row["best"], 4),
        "to target, s": missed if math.isnan(row["seconds_to_target"]) else _number(row["seconds_to_target"]),
        "rows to target": _large(row["rows_to_target"]),
        "training, s": _number(row["seconds"]),
        **(beside if row["clock"] == "real" else {}),
        "bytes": _large(row["bytes_moved"]),
        "staleness": _number(row["mean_staleness"]),
    }


def _number(value: float, digits: int = 3) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.{digits}g}"


def _large(value: float) -> str:
    power = min(int(math.log10(value) // 3), len(_PREFIXES) - 1) if value >= 1 else 0
    return _number(value / 1000**power) + _PREFIXES[power]
