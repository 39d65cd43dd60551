"""The worker of AllReduce for a step that does more than take one gradient. Every worker applies the optimizers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from distkeras.arrays import Merge
from distkeras.backends.protocols import SteppingReplica
from distkeras.errors import ModelError
from distkeras.staleness.averaging import merged
from distkeras.workers.synchronous import SynchronousWorker

_END = -1


class SteppingWorker(SynchronousWorker[SteppingReplica]):
    """It is its replica's `Peers`."""

    _rows: list[int]  # of each worker, in this step

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        for step_rows, batch in zip_longest(rows.T.tolist(), self.fetch(batches)):
            self._rows = step_rows
            taken = self.replica.step(self.weights, batch, self)
            self._meet(_END, 0)
            self.weights, self.exchanges = taken.weights, self.exchanges + 1
            self.count_steps(1, self._rows[self.rank], taken.loss, taken.metrics)
            self.pace.note([batch] if batch else [])
            self.add_progress(taken.metrics)

    @property
    def share(self) -> float:
        return self._rows[self.rank] / sum(self._rows)

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray:
        self._meet(site, len(values))
        return self.combine(values.copy(), lambda parts: merged(how, parts, self._rows))

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        self._meet(site, 0)
        gathered = self.exchange.broadcast(values.copy() if self.share else values[:0])
        self.lap("communication")
        return gathered

    def _meet(self, site: int, size: int) -> None:
        """Workers that took different branches would wait for ever, or add up what does not belong together."""
        self.lap("compute")
        calls = self.exchange.broadcast(np.array([site, size])).reshape(-1, 2)
        self.lap("waiting")
        if (calls != calls[0]).any():
            raise ModelError(
                f"In step {self.steps_taken + 1}, the model's `train_step` applied an optimizer on some workers and "
                "not on others. AllReduce needs them to agree: let the count of steps decide, not a worker's own "
                "rows, or train with AveragingTrainer."
            )
