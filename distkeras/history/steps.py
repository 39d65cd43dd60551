"""The loss and the metrics of each worker, step by step, in the form that dist-keras scripts read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from distkeras.protocol.snapshots import StepRecords


@dataclass(frozen=True)
class RecordedSteps:
    """A recorded step is a step of AllReduce and a window of the others; several of them in a long run."""

    updates: int = 0  # how often the central model changed
    workers: Sequence[StepRecords] = ()
    results: Callable[[np.ndarray], list[Any]] = list  # from the state of the metrics to `[loss, *metrics]`
    merged: Callable[[Sequence[np.ndarray]], Any] = sum  # makes one state of the workers'

    def of_worker(self, worker: int) -> list[dict[str, Any]]:
        if worker not in range(len(self.workers)):
            raise ValueError(
                f"`executor_id` must be below {len(self.workers)}, the number of workers. Received: {worker!r}."
            )
        log = self.workers[worker]
        return [
            {"worker_id": worker, "iteration": int(step), "timestamp": float(seconds), "history": self.results(metrics)}
            for step, seconds, metrics in zip(log.step, log.seconds, log.metrics, strict=True)
        ]

    def averaged(self) -> list[list[Any]]:
        steps = zip_longest(*(log.metrics for log in self.workers))
        return [self.results(self.merged([state for state in step if state is not None])) for step in steps]
