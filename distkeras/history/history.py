"""What happened in a run, as pandas frames."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distkeras.history import file
from distkeras.history.commit_log import CommitLog

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEADING_COLUMNS = {
    "epochs": ["epoch", "seconds", "rows", "loss"],
    "validations": ["seconds", "rows"],
    "workers": ["worker"],
    "events": ["seconds", "kind", "detail"],
}
_OWN_COLUMNS = ("epoch", "seconds", "rows", "member")
INTERVENTION, COLLAPSE = "intervention", "collapse"  # the kinds of event that staleness control records


class History:
    """The record of a run. It fills as the run goes, so it is there after an error or an interrupt too.

    Every `seconds` counts from when the first worker was ready to train, and is virtual time if `simulated`.
    """

    def __init__(self, *, trainer: str = "", seed: int | None = None, simulated: bool = False) -> None:
        self.trainer, self.seed, self.simulated = trainer, seed, simulated
        self._tables: dict[str, list[dict[str, Any]]] = {name: [] for name in _LEADING_COLUMNS}
        self.commit_log = CommitLog()
        self.directions: dict[str, bool] = {}  # whether higher is better, for the metrics where that is known
        self.settings: dict[str, Any] = {}  # what the run was made with; see docs/api.md

    def __repr__(self) -> str:
        epochs = len(self._tables["epochs"])
        return f"<History of {self.trainer or 'no run'}: {epochs} epochs{', simulated' if self.simulated else ''}>"

    @property
    def epochs(self) -> pd.DataFrame:
        """A row an epoch: `epoch` (from 1), `seconds`, the `rows` trained on in it, and the logs."""
        return self._frame("epochs")

    @property
    def validations(self) -> pd.DataFrame:
        """A row a validation: `seconds`, the `rows` trained on and `validation_seconds` so far, and each `val_*`."""
        return self._frame("validations")

    @property
    def commits(self) -> pd.DataFrame:
        """A row a commit, in the order in which the centre took them; an even sample if there were very many."""
        return pd.DataFrame(self.commit_log.records.copy())

    @property
    def workers(self) -> pd.DataFrame:
        """A row a worker: its rows and steps, where its time went, its traffic and its peak memory in bytes."""
        return self._frame("workers")

    @property
    def events(self) -> pd.DataFrame:
        """A row for each thing out of the ordinary: `seconds`, `kind` and `detail`."""
        return self._frame("events")

    @property
    def num_commits(self) -> int:
        """All of them, also where `commits` is a sample."""
        return self.commit_log.count

    @property
    def num_interventions(self) -> int:
        """How often staleness control took the run back to a good state."""
        return len(self.seconds_of(INTERVENTION))

    @property
    def mean_staleness(self) -> float:
        """In steps, over all commits but each worker's first. NaN if there are none."""
        log = self.commit_log
        return log.later_staleness / log.later_count if log.later_count else math.nan

    def plot(self) -> Figure:
        """The loss and each metric over the epochs, in training and in validation. Interventions are marked."""
        from distkeras.history import plots

        return plots.learning_curves(self.epochs, self.validations, self.marks(), self.trainer, self.simulated)

    def plot_staleness(self) -> Figure:
        """For each worker: the distribution of staleness, and the distance and the scale over time."""
        from distkeras.history import plots

        return plots.staleness(self.commits, self.marks(), self.trainer, self.simulated)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as a JSON file, which later releases will read too."""
        file.HISTORY.write(path, self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> History:
        """Read what `save` wrote."""
        return file.HISTORY.read(path, cls.from_json)

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("trainer", "seed", "simulated", "directions", "settings")}
        return {**fields, "tables": self._tables, "commits": self.commit_log.to_json()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> History:
        history = cls(trainer=fields["trainer"], seed=fields["seed"], simulated=fields["simulated"])
        history.directions, history.settings = dict(fields["directions"]), dict(fields.get("settings", {}))
        for table in _LEADING_COLUMNS:
            history.add(table, *map(_with_arrays, fields["tables"][table]))
        history.commit_log = CommitLog.from_json(fields["commits"])
        return history

    def seconds_of(self, kind: str) -> list[float]:
        """When each event of that kind happened."""
        return [event["seconds"] for event in self._tables["events"] if event["kind"] == kind]

    def marks(self) -> dict[str, list[float]]:
        """For each kind of event that plots show, and that this run has, when those happened."""
        return {kind: seconds for kind in (INTERVENTION, COLLAPSE) if (seconds := self.seconds_of(kind))}

    def add(self, table: str, *rows: Mapping[str, Any]) -> None:
        self._tables[table] += map(dict, rows)

    def add_epoch(self, epoch: int, seconds: float, rows: int, logs: Mapping[str, Any]) -> None:
        self.add("epochs", {"epoch": epoch, "seconds": seconds, "rows": rows, **_as_columns(logs)})

    def amend_epoch(self, logs: Mapping[str, Any], logged: Mapping[str, Any]) -> dict[str, Any]:
        """Add what callbacks have `logged` to the `logs` of the last epoch. Returns them all."""
        both = {**logs, **{str(name): _storable(value) for name, value in logged.items()}}
        self._tables["epochs"][-1].update(_as_columns(both))
        return both

    def rows_after(self, counts: Mapping[str, int]) -> dict[str, list[dict[str, Any]]]:
        """The rows of each table that follow its first `counts[name]`."""
        return {name: rows[counts.get(name, 0) :] for name, rows in self._tables.items()}

    def prepend(self, parts: Sequence[Mapping[str, list[dict[str, Any]]]]) -> None:
        """Put what `rows_after` gave in an earlier run before this one's rows."""
        for name, rows in self._tables.items():
            rows[:0] = [row for part in parts for row in part.get(name, ())]

    @classmethod
    def of_members(cls, members: Sequence[History]) -> History:
        """The runs of an ensemble as one, with a `member` column."""
        joined = cls(trainer=members[0].trainer, seed=members[0].seed, simulated=members[0].simulated)
        joined.settings = members[0].settings
        for number, member in enumerate(members):
            for table, rows in member.rows_after({}).items():
                joined.add(table, *({**row, "member": number} for row in rows))
        return joined

    def _frame(self, table: str) -> pd.DataFrame:
        rows = self._tables[table]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=_LEADING_COLUMNS[table])


def _as_columns(logs: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is named like one of the table's own columns gets "train_" before its name."""
    columns = {}
    for name, value in logs.items():
        column = name
        while column in _OWN_COLUMNS or (column != name and column in logs):
            column = f"train_{column}"
        columns[column] = value
    return columns


def _storable(value: Any) -> Any:
    """A copy of a logged value that a file and a checkpoint can hold. What is not data is kept as its `repr`."""
    if hasattr(value, "requires_grad"):  # a tensor of PyTorch
        value = value.detach().cpu()
    if hasattr(value, "__array__"):
        value = value.tolist() if hasattr(value, "tolist") else np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return _as_array([_storable(each) for each in value])
    return value if isinstance(value, str | int | float | None) else repr(value)


def _as_array(values: list[Any]) -> Any:
    """An array, if the values are numbers that make one."""
    with suppress(ValueError):  # they are ragged
        if (array := np.array(values)).dtype.kind in "biuf":
            return array
    return values


def _with_arrays(row: Mapping[str, Any]) -> dict[str, Any]:
    """A metric with a value for each class is an array."""
    return {name: _storable(value) for name, value in row.items()}
