"""The state of a worker's metrics, step by step, in bounded memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from distkeras.protocol.snapshots import StepRecords

_BYTES, _RECORDS = 2**22, 1024
_COLUMNS = ("step", "seconds", "metrics")


class StepLog:
    """A record for each compiled call. When it is full, neighbours are added up, which loses no row."""

    def __init__(self) -> None:
        self._records: list[dict[str, Any]] = []
        self._calls, self._stride = 0, 1

    def add(self, step: int, seconds: float, metrics: np.ndarray) -> None:
        room = 2 * max(4, min(_RECORDS, _BYTES // metrics.nbytes) // 2)
        if self._calls % self._stride == 0 and len(self._records) >= room:
            pairs = zip(self._records[::2], self._records[1::2], strict=True)
            self._records = [{**last, "metrics": first["metrics"] + last["metrics"]} for first, last in pairs]
            self._stride *= 2
        earlier = self._records.pop()["metrics"] if self._calls % self._stride else 0
        self._records.append({"step": step, "seconds": seconds, "metrics": earlier + metrics})
        self._calls += 1

    def records(self) -> StepRecords:
        step, seconds, metrics = (np.array([record[name] for record in self._records]) for name in _COLUMNS)
        return StepRecords(step, seconds, metrics, self._calls, self._stride)

    def restore(self, state: StepRecords) -> None:
        rows = zip(state.step, state.seconds, state.metrics, strict=True)
        self._records = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
        self._calls, self._stride = state.calls, state.stride
