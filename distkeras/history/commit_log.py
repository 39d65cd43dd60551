"""The commits of a run, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from distkeras.protocol.centre import CommitRecord, CommitTotals

RECORD = np.dtype(
    [
        ("worker", "i8"),
        ("seconds", "f8"),
        ("rows", "i8"),
        ("loss", "f8"),
        ("staleness_steps", "i8"),
        ("staleness_distance", "f8"),
        ("scale", "f8"),
        ("lead", "i8"),
        ("owner", "i8"),
        ("owners_window", "i8"),
        ("pulled", "?"),
    ]
)
COLUMNS = list(RECORD.names or ())
_as_row = attrgetter(*COLUMNS)
CAPACITY = 200_000
_TOTALS = ("stride", "count", "later_count", "later_staleness")


class CommitLog:
    """Keeps every commit up to `CAPACITY`; then every second one of each worker, every fourth, and so on."""

    revision = 0  # raised whenever records are taken out

    def __init__(self) -> None:
        self._records = np.empty(0, RECORD)
        self._turns = np.empty(0, np.int64)  # which of its worker's commits each record is
        self._kept = 0
        self._seen: Counter[int] = Counter()
        self.stride = 1
        self.count = 0
        self.later_count = 0  # of the commits that were not their worker's first
        self.later_staleness = 0

    @property
    def records(self) -> np.ndarray:
        return self._records[: self._kept]

    def add(self, commit: CommitRecord) -> None:
        turn = self._seen[commit.worker]
        self._seen[commit.worker] += 1
        self.count += 1
        if commit.owner < 0:
            commit = replace(commit, **_unshared(commit.worker, turn))
        if turn:
            self.later_count += 1
            self.later_staleness += commit.staleness_steps
        if self._kept == len(self._records):
            self._make_room()
        if turn % self.stride == 0:
            self._records[self._kept], self._turns[self._kept] = _as_row(commit), turn
            self._kept += 1

    def totals(self) -> CommitTotals:
        return CommitTotals(self.stride, self.count, self.later_count, self.later_staleness, dict(self._seen))

    def rewind(self, totals: CommitTotals) -> None:
        """Forget the commits that were added since these `totals`."""
        seen = np.array([totals.seen.get(worker, 0) for worker in range(max(self._seen, default=0) + 1)])
        self._keep(self._turns[: self._kept] < seen[self.records["worker"]])
        self._set_totals(totals)

    def columns(self, first: int) -> dict[str, np.ndarray]:
        """The records from that one on, for `restore`."""
        return {name: self.records[name][first:] for name in COLUMNS} | {"turn": self._turns[first : self._kept]}

    def restore(self, parts: Sequence[Mapping[str, np.ndarray]], totals: CommitTotals) -> None:
        self._turns = np.concatenate([np.empty(0, np.int64), *(part["turn"] for part in parts)])
        self._records, self._kept, self.stride = np.empty(len(self._turns), RECORD), len(self._turns), totals.stride
        parts = [_unshared(part["worker"], part["turn"]) | dict(part) for part in parts]
        for name in COLUMNS:
            self._records[name] = np.concatenate([np.empty(0, RECORD[name]), *(part[name] for part in parts)])
        self._set_totals(totals)

    def to_json(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in _TOTALS}
        return {"columns": {name: self.records[name] for name in COLUMNS}, **totals}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> CommitLog:
        """The log that comes back is only for reading."""
        log, workers = cls(), pd.Series(fields["columns"]["worker"], dtype="i8")
        columns = _unshared(workers, workers.groupby(workers).cumcount() * fields["stride"]) | fields["columns"]
        log._records = np.array(list(zip(*(columns[name] for name in COLUMNS), strict=True)), RECORD)
        log._kept = len(log._records)
        for name in _TOTALS:
            setattr(log, name, int(fields[name]))
        return log

    def _set_totals(self, totals: CommitTotals) -> None:
        self.count, self.later_count, self.later_staleness = totals.count, totals.later_count, totals.later_staleness
        self._seen = Counter(totals.seen)

    def _keep(self, wanted: np.ndarray) -> None:
        self._records, self._turns = self.records[wanted], self._turns[: self._kept][wanted]
        self._kept, self.revision = len(self._records), self.revision + 1

    def _make_room(self) -> None:
        if self._kept >= CAPACITY:
            self.stride *= 2
            self._keep(self._turns % self.stride == 0)
        size = min(CAPACITY, max(1024, 2 * self._kept))
        self._records, self._turns = np.resize(self._records, size), np.resize(self._turns, size)


def _unshared(worker: Any, turn: Any) -> dict[str, Any]:
    """The columns that older formats lack. Every worker then kept its own rows."""
    return {"owner": worker, "owners_window": turn, "pulled": turn == 0}
