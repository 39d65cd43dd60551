"""What a worker records of its steps: how long they take, and the state of the metrics after each."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from distkeras.data.binding import Batch
from distkeras.model.metrics.tally import Tally
from distkeras.protocol.reports import Work
from distkeras.protocol.snapshots import StepRecords

_CALLS = 1024  # how many of the latest calls the step time is taken from
_BYTES, _RECORDS = 2**22, 1024


class Pace:
    """Times a worker's steps without their compiling, to find slow workers and to set up a simulator.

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
        """Call this after each compiled call, with the batches that it trained on."""
        shapes = [tuple(array.shape for array in batch) for batch in batches]
        rows, busy = sum(shape[0][0] for shape in shapes), self._seconds["data"] + self._seconds["compute"]
        if not self._rows or (self._jit_compile and not self._shapes.issuperset(shapes)):
            self._shapes.update(shapes)
        else:
            self._calls.append((rows / self._batch_size, busy - self._busy))
            self.timed = Work(self.timed.rows + rows, self.timed.seconds + busy - self._busy)
        self._rows, self._busy = self._rows + rows, busy

    def work(self) -> Work:
        """The timed rows and seconds. If every call has compiled, only the time for the data tells anything."""
        return self.timed if self.timed.rows else Work(self._rows, self._seconds["data"])

    def totals(self) -> dict[str, float]:
        """The seconds of a full batch, and their spread from call to call. NaN if no call was timed."""
        batches, seconds = np.reshape(self._calls, (-1, 2)).T
        if not batches.any():
            return {"step_seconds": math.nan, "step_jitter": math.nan}
        is_usual = batches >= np.median(batches[batches > 0])
        mean, usual = seconds.sum() / batches.sum(), seconds[is_usual] / batches[is_usual]
        return {"step_seconds": float(mean), "step_jitter": float(usual.std() / (usual.mean() or 1))}


class StepLog:
    """The metrics' state for each compiled call. When the log is full, neighbours are merged, which loses no row.

    Merging makes the updates of replayed metrics no smaller, so those are dropped when they fill the log.
    """

    def __init__(self, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._records: list[tuple[int, float, np.ndarray]] = []  # the step, the seconds and the metrics
        self._calls, self._stride = 0, 1

    def add(self, step: int, seconds: float, metrics: np.ndarray) -> None:
        tally = self._tally
        room = 2 * max(4, min(_RECORDS, _BYTES // tally.values(metrics).nbytes) // 2)
        if self._calls % self._stride == 0 and len(self._records) >= room:
            pairs = zip(self._records[::2], self._records[1::2], strict=True)
            self._records = [(end, time, tally.merged([first, last])) for (_, _, first), (end, time, last) in pairs]
            self._stride *= 2
        if self._calls % self._stride:
            metrics = tally.merged([self._records.pop()[-1], metrics])
        self._records.append((step, seconds, metrics.copy()))
        self._calls += 1
        if tally.replayed and 8 * (self._width() - len(tally.start)) * len(self._records) > _BYTES:
            self._records = [(end, time, tally.without_updates(state)) for end, time, state in self._records]

    def records(self) -> StepRecords:
        """Zeros make the states equally long."""
        step, seconds = (np.array([record[column] for record in self._records]) for column in range(2))
        metrics = np.zeros((len(self._records), self._width()))
        for row, (_, _, state) in zip(metrics, self._records, strict=True):
            row[: len(state)] = state
        return StepRecords(step, seconds, metrics, self._calls, self._stride)

    def restore(self, state: StepRecords) -> None:
        self._records = list(zip(state.step, state.seconds, map(self._tally.unpadded, state.metrics), strict=True))
        self._calls, self._stride = state.calls, state.stride

    def _width(self) -> int:
        return max((len(state) for _, _, state in self._records), default=0)
