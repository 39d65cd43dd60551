"""How long a worker's steps take once they are compiled: to find slow workers, and for a simulator to be set to.

The state of a worker's metrics, step by step, in bounded memory.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from distkeras.data.binding import Batch
from distkeras.protocol.reports import Work
from distkeras.protocol.snapshots import StepRecords

_CALLS = 1024  # the last ones count
_BYTES, _RECORDS = 2**22, 1024
_COLUMNS = ("step", "seconds", "metrics")


class Pace:
    """Follows a worker's `seconds` by activity.

    A process's first call compiles, and with `jit_compile` so does each that meets a new shape of batch. That takes as
    long as thousands of steps, and not all workers bear it alike: one has replaced another, or has a short last batch.
    """

    def __init__(self, seconds: Mapping[str, float], batch_size: int, *, jit_compile: bool) -> None:
        self._seconds, self._batch_size, self._jit_compile = seconds, batch_size, jit_compile
        self._calls: deque[tuple[float, float]] = deque(maxlen=_CALLS)  # the full batches and the seconds of each
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        self._rows, self._busy = 0, 0.0
        self.timed = Work(0, 0.0)  # of the calls that did not compile

    def note(self, batches: Iterable[Batch]) -> None:
        """After each compiled call, or step of AllReduce, with the batches that it trained on."""
        shapes = [tuple(array.shape for array in batch) for batch in batches]
        rows, busy = sum(shape[0][0] for shape in shapes), self._seconds["data"] + self._seconds["compute"]
        if not self._rows or (self._jit_compile and not self._shapes.issuperset(shapes)):
            self._shapes.update(shapes)
        else:
            self._calls.append((rows / self._batch_size, busy - self._busy))
            self.timed = Work(self.timed.rows + rows, self.timed.seconds + busy - self._busy)
        self._rows, self._busy = self._rows + rows, busy

    def work(self) -> Work:
        """If every call has compiled, only the time for the data tells anything."""
        return self.timed if self.timed.rows else Work(self._rows, self._seconds["data"])

    def totals(self) -> dict[str, float]:
        """The seconds of a full batch, and their spread from call to call. NaN after too few."""
        batches, seconds = np.reshape(self._calls, (-1, 2)).T
        if not batches.any():
            return {"step_seconds": math.nan, "step_jitter": math.nan}
        mean, usual = seconds.sum() / batches.sum(), seconds[batches >= np.median(batches[batches > 0])]
        return {"step_seconds": float(mean), "step_jitter": float(usual.std() / (usual.mean() or 1))}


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
