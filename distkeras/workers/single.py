"""The worker that trains alone, as `fit` does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distkeras.backends.protocols import LocalReplica
from distkeras.workers.context import WorkerContext
from distkeras.workers.synchronous import STEPS_AT_ONCE, SynchronousWorker


@dataclass(frozen=True)
class SingleScheme:
    window = 1  # there is nobody to agree with
    adapt_optimizer = compression = None
    combines = overlap = share_rows = False
    dense_because = None

    def steps_the_model(self, workers: int) -> bool:
        return True

    def worker(self, context: WorkerContext) -> SingleWorker:
        return SingleWorker(context, context.replicas.local())


class SingleWorker(SynchronousWorker[LocalReplica]):
    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        for first in range(0, len(batches), STEPS_AT_ONCE):
            touched, chunks = self.looked_up(self.chunks(batches[first : first + STEPS_AT_ONCE]))
            weights, metrics, _ = self.train_on(touched.take(self.weights), chunks, touched)
            touched.put(self.weights, weights)
            self.add_progress(metrics)
        self.exchanges += steps.stop == self.epoch_steps
