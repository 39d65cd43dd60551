"""Medians of paired measurements, and tables of them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

Repeat = dict[str, float]  # what was measured in one turn of every contender
RESULTS = Path(__file__).parent / "results"


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Holds the true median with a chance of at least 95 %, whatever the distribution. Below 6 values: the range."""
    ordered, count = sorted(values), len(values)
    outside = max(
        (k for k in range(count // 2) if 2 * sum(math.comb(count, i) for i in range(k + 1)) <= 0.05 * 2**count),
        default=0,
    )
    return ordered[outside], ordered[-1 - outside]


def summary(values: Sequence[float], form: str) -> str:
    low, high = interval(values)
    return f"{median(values):{form}} ({low:{form}} to {high:{form}})"


class Table:
    """Prints a Markdown table with a column for each list of repeats."""

    def __init__(self, columns: Mapping[str, Sequence[Repeat]], title: str = "median (95 % interval)") -> None:
        self._columns = columns
        heading(title, *columns)

    def row(self, title: str, value: Callable[[Repeat], float], form: str = ".2f") -> None:
        line(title, *(summary([value(repeat) for repeat in repeats], form) for repeats in self._columns.values()))

    def ratio(self, title: str, above: str, below: str, form: str = ".2f") -> None:
        self.row(title, lambda repeat: repeat[above] / repeat[below], form)

    def plain(self, title: str, name: str, form: str) -> None:
        line(title, *(f"{median(repeat[name] for repeat in repeats):{form}}" for repeats in self._columns.values()))

    def milliseconds(self, title: str, name: str) -> None:
        self.row(title, lambda repeat: 1000 * repeat[name], ".1f")

    def restarts(self) -> None:
        """Prints a row for each peer that has crashed or hung. Its figures are those of the attempts that ended."""
        columns = self._columns.values()
        for name in sorted({name for repeats in columns for repeat in repeats for name in repeat}):
            counts = [int(sum(repeat[name] for repeat in repeats)) for repeats in columns if name.endswith(" restarts")]
            if any(counts):
                line(f"{name.removesuffix(' restarts')} crashed or hung, and was started again: times", *counts)


def flat(runs: Mapping[str, Repeat]) -> Repeat:
    """One turn, from each contender's run."""
    return {f"{who} {what}": value for who, run in runs.items() for what, value in run.items()}


def heading(*titles: object) -> None:
    print(f"\n| {' | '.join(map(str, titles))} |\n|---|{'--:|' * (len(titles) - 1)}")


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def record(benchmark: str, column: str, repeat: Repeat) -> Repeat:
    """Keep the raw figures, for a look at the spread."""
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{benchmark}.jsonl").open("a") as log:
        log.write(json.dumps({"column": column, **repeat}, default=float) + "\n")
    return repeat
