"""The workers of AllReduce: Dai et al., "BigDL: A Distributed Deep Learning Framework for Big Data", 2019."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from distkeras.arrays import Merge, aligned_zeros, slices
from distkeras.backends.protocols import Gradient, GradientReplica, Portion, SteppingReplica
from distkeras.data.binding import Batch
from distkeras.embeddings.gradients import combined
from distkeras.embeddings.sharding import OwnedRows
from distkeras.errors import ModelError
from distkeras.protocol.snapshots import Arrays
from distkeras.staleness.averaging import merged
from distkeras.transport.compression import Compression
from distkeras.workers.context import WorkerContext
from distkeras.workers.synchronous import SingleWorker, SynchronousWorker

_END = -1  # the `site` of the meeting at the end of a step


@dataclass(frozen=True)
class AllReduceScheme:
    compression: Compression | None = None
    window = 1
    adapt_optimizer = dense_because = None
    combines = True
    overlap = share_rows = False

    def steps_the_model(self, workers: int) -> bool:
        return True

    def worker(self, context: WorkerContext) -> SynchronousWorker[Any]:
        if context.own_step is None:
            return AllReduceWorker(context, context.replicas.gradient(context.assignment.workers), self.compression)
        if context.assignment.workers == 1:
            return _LoneWorker(context, context.replicas.local())
        return SteppingWorker(context, context.replicas.stepping(context.own_step))


class AllReduceWorker(SynchronousWorker[GradientReplica]):
    """For Keras's own step: take a gradient, add it up over the workers, and apply the optimizer."""

    def __init__(self, context: WorkerContext, replica: GradientReplica, compression: Compression | None) -> None:
        super().__init__(context, replica, compression)
        self.owned = OwnedRows(self.exchange, replica.no_rows.tables)
        self._of_tables = tuple(f"/{table.place}" for table in self.owned.tables)  # how the keys of their state end

    def restore_weights(self, weights: np.ndarray) -> None:
        """The optimizer takes slices of one length. Zeros after the weights give the last one that without a copy."""
        workers, length = self.assignment.workers, slices(len(weights), self.assignment.workers)[0].stop
        padded = aligned_zeros(workers * length, weights.dtype)
        padded[: len(weights)] = weights
        parts = padded.reshape(workers, length)
        self.weights, self._slice = padded[: len(weights)], parts[self.rank]
        if workers > 1:  # once the gradient is taken, another's slice only waits to be overwritten
            self.scratch = parts[self.rank - 1]

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        for combined_rows, batch in zip_longest(rows.sum(axis=0).tolist(), self.fetch(batches)):
            self._step(self._gradient(batch, combined_rows))
            self.pace.note([batch] if batch else [])

    def _step(self, gradient: Gradient) -> None:
        self.exchanges += 1
        replica, dense = self.replica, gradient.dense
        if replica.sliced and self.compressed:
            self.weights += self.compressed.summed(dense, self._change)
            self.lap("communication")
        elif replica.sliced:  # each owner steps its slice, and sends all the new weights
            self.combine(dense, update=partial(replica.apply_slice, self._slice))
        else:  # all get the summed gradient, and step the whole model except the table rows that others own
            total = Gradient(
                self.compressed.summed(dense) if self.compressed else self.combine(dense),
                combined(self.exchange, gradient.embeddings, replica.lengths, replica.moment, self.combine),
                self.owned.hand_in(gradient.tables),
            )
            self.lap("communication")
            replica.apply(self.weights, total)
            self.lap("compute")

    def _change(self, total: np.ndarray) -> np.ndarray:
        """How one step changes this worker's slice. That travels, as a rounded weight would lose a small step."""
        gradient = aligned_zeros(len(self._slice), total.dtype)
        gradient[: len(total)] = total
        self.lap("communication")
        change = (self.replica.apply_slice(self._slice, gradient) - self._slice)[: len(total)]
        self.lap("compute")
        return change

    def optimizer_slice(self) -> Arrays:
        return self.replica.slice_state(self.rank) if self.replica.sliced else {}

    def optimizer_state(self) -> Arrays:
        state = {} if self.replica.sliced else super().optimizer_state()
        return {key: value for key, value in state.items() if not key.endswith(self._of_tables)}

    def owned_rows(self) -> Arrays:
        state = self.replica.optimizer_state() if self._of_tables else {}
        own = {key: self.owned.of(value) for key, value in state.items() if key.endswith(self._of_tables)}
        return super().owned_rows() | own

    def restore_optimizer(self, state: Arrays) -> None:
        if self.replica.sliced:
            self.replica.set_slice_state(self.rank, state)
        else:
            super().restore_optimizer(state)

    def _gradient(self, batch: Batch | None, combined_rows: int) -> Gradient:
        """This worker's part of the combined batch's gradient."""
        own = total = None
        if self.replica.measures:
            own = self.replica.divisors(batch)
            self.lap("compute")
            total = self.exchange.all_gather(own).reshape(self.assignment.workers, -1).sum(axis=0)
            self.lap("waiting")
        if (rows := self.replica.no_rows).tables:
            rows = self.replica.select([batch] if batch else [])
            self.lap("data")
            self.owned.fetch(self.weights, rows)
            self.lap("communication")
        if not batch:
            self.count_steps(1, 0, 0.0, self.replica.tally.empty())
            return self.replica.no_gradient()
        portion = Portion(len(batch[0]) / combined_rows, own, total)
        gradient, metrics, loss = self.replica.gradient(self.weights, rows, batch, portion)
        self.lap("compute")
        self.count_steps(1, len(batch[0]), loss, metrics)
        self.add_progress(metrics)
        return gradient


class SteppingWorker(SynchronousWorker[SteppingReplica]):
    """For a step that does more than take one gradient. Every worker applies the optimizers.

    The replica calls back for each exchange: this worker is its `Peers`.
    """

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
    def fraction(self) -> float:
        return self._rows[self.rank] / sum(self._rows)

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray:
        self._meet(site, len(values))
        return self.combine(values.copy(), lambda parts: merged(how, parts, self._rows))

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        self._meet(site, 0)
        gathered = self.exchange.all_gather(values.copy() if self.fraction else values[:0])
        self.lap("communication")
        return gathered

    def _meet(self, site: int, size: int) -> None:
        """Workers that took different branches would wait for ever, or add up what does not belong together."""
        self.lap("compute")
        calls = self.exchange.all_gather(np.array([site, size])).reshape(-1, 2)
        self.lap("waiting")
        if (calls != calls[0]).any():
            raise ModelError(
                f"In step {self.steps_taken + 1}, the model's `train_step` applied an optimizer on some workers and "
                "not on others. AllReduce needs them to agree: let the count of steps decide, not a worker's own "
                "rows, or train with AveragingTrainer."
            )


class _LoneWorker(SingleWorker):
    """With nobody to exchange with, the model's own step needs no help."""

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        super().train(steps, batches, rows)
        self.exchanges = self.steps_taken
