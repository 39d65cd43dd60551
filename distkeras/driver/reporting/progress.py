"""What a run prints: a progress bar in a terminal or a notebook, plain lines in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from distkeras.data.partitioning import RowAssignment
from distkeras.history.history import History

_LINE_SECONDS = 10.0
logger = logging.getLogger("distkeras")
logger.addHandler(logging.NullHandler())  # or Python would print warnings despite `verbose=0`


class Progress:
    """The bar is text in notebooks too: it needs no widgets, and is still there when one is saved."""

    def __init__(self, verbose: int | str, epochs: int, rows: int = 0) -> None:
        """`rows` is how many the workers will load."""
        if verbose == "auto":
            verbose = 1 if _in_notebook() or (sys.stdout and sys.stdout.isatty()) else 2
        self._verbose, self._epochs = verbose, epochs
        self._bar: tqdm[Any] | None = None
        self._epoch, self._epoch_rows = 0, 0
        self._rows, self._arrived, self._said = rows, dict[int, int](), time.monotonic()

    @property
    def is_live(self) -> bool:
        return self._bar is not None

    def say(self, text: str) -> None:
        logger.info(text)
        self._print(text)

    def event(self, text: str, *, routine: bool) -> None:
        logger.log(logging.INFO if routine else logging.WARNING, text)
        if not routine:
            self._print(text)

    def loading(self, rows: Mapping[int, int]) -> None:
        """Given what some workers have so far. It shows in the epoch's bar, or else in a line now and then."""
        self._arrived |= rows
        count = sum(self._arrived.values())
        text = f"loading rows: {count:,} of {self._rows:,}" if count else "Spark is reading and routing the rows"
        if self._bar is not None:
            self._bar.set_postfix_str(text)
        elif time.monotonic() > self._said + _LINE_SECONDS:
            self._said = time.monotonic()
            self.say(text[0].upper() + text[1:])

    def loaded(self) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str("", refresh=False)
            self._bar.reset()

    def begin_epoch(self, epoch: int, rows: int) -> None:
        self._epoch, self._epoch_rows = epoch, rows
        if self._verbose == 1:
            self._bar = tqdm(
                desc=f"Epoch {epoch + 1}/{self._epochs}",
                total=rows,
                unit=" rows",
                unit_scale=True,
                file=sys.stdout,
                bar_format="{l_bar}{bar:12}| {elapsed}<{remaining}, {rate_noinv_fmt}{postfix}",
            )

    def show(self, rows: int, logs: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(describe(logs), refresh=False)
            self._bar.update(rows - self._bar.n)

    def validated(self, rows: int, when: str, logs: Mapping[str, Any]) -> None:
        """Show a validation after that many `rows` of an epoch. The one at its end is left to `end_epoch`."""
        place = f"{rows:,} of {self._epoch_rows:,} rows"
        self.say(f"Epoch {self._epoch + 1}/{self._epochs}, {place}, at {when}: {describe(logs)}")

    def make_room(self) -> None:
        """Take the bar off its line, where a callback may print."""
        if self._bar is not None:
            self._bar.clear()

    def end_epoch(self, epoch: int, rows: int, when: str, logs: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._bar.ncols = None  # the line that stays may wrap, and so keeps the validation metrics at its end
        self.show(rows, logs)
        self.close()
        line = f"Epoch {epoch + 1}/{self._epochs} at {when}: {describe(logs)}"
        logger.info(line)
        if self._verbose == 2:
            print(line, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _print(self, text: str) -> None:
        """Print a line above the bar, and flush it, since a log may be followed as it is written."""
        if self._verbose:
            self.make_room()
            print(text, flush=True)
        if self._bar is not None:
            self._bar.refresh()


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def describe_run(history: History, assignment: RowAssignment, own_settings: Sequence[str]) -> str:
    size = assignment.batch_size
    each = f"{size - 1} or {size}" if assignment.step_rows % assignment.workers else size
    settings = [
        f"{assignment.workers} {'simulated worker' if history.simulated else 'worker'}{'s' * (assignment.workers > 1)}",
        f"batch {each} each ({assignment.step_rows} combined)",
        *own_settings,
        f"{assignment.training_rows:,} rows",
        f"seed {assignment.seed}",
    ]
    return f"{history.trainer}: {', '.join(settings)}"


def describe(logs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in logs.items() if isinstance(value, int | float))
