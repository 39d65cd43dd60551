"""The base of the workers that go through the driver's steps together, and its simplest case: a worker alone."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import slices
from distkeras.backends.protocols import LocalReplica
from distkeras.data.steps import StepRows
from distkeras.embeddings.ids import hashes_of
from distkeras.embeddings.room import Room
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding import OwnedRows
from distkeras.embeddings.sharding.saving import RowSaver
from distkeras.protocol.commands import (
    Command,
    Connect,
    CountRows,
    GiveModel,
    GiveRows,
    GiveSmallValues,
    GiveState,
    LoadRows,
    PutRows,
    Question,
    SaveRows,
    Settle,
    Train,
    Validate,
)
from distkeras.protocol.reports import Connected, Given, Progress, Reply, RowsGiven, SmallValues, Trained
from distkeras.protocol.snapshots import Arrays, ModelState, WorkerState
from distkeras.staleness.averaging import moving_mean
from distkeras.transport.collectives import Merge
from distkeras.transport.compression import CompressedExchange, Compression
from distkeras.workers.base import R, Worker
from distkeras.workers.context import WorkerContext

STEPS_AT_ONCE = 128  # a longer window is taken in parts, between which a worker can report and be stopped
_LESS_MEMORY = (
    "Use more workers on more machines, give the executors more memory (`spark.executor.memoryOverhead`), raise a "
    "DynamicEmbedding's `min_count`, or take an optimizer with less state, such as Adagrad. With `checkpoint_dir` and "
    "`resume=True` the run goes on from its last checkpoint, on any number of workers."
)


class SynchronousWorker(Worker[R]):
    """At a sync point, all the workers hold the same weights and moving statistics."""

    _step_rows: StepRows  # set by `Connect`

    def __init__(self, context: WorkerContext, replica: R, compression: Compression | None = None) -> None:
        super().__init__(context, replica)
        self.exchange = self.environment.open_exchange(self.assignment.workers)
        has_peers = self.assignment.workers > 1
        self.compressed = CompressedExchange(self.exchange, compression) if compression and has_peers else None
        room = Room(f"worker {self.rank} on {self.environment.host}", _LESS_MEMORY)
        self.owned = OwnedRows(self.exchange, replica.tables, room.take)
        self._saver = RowSaver(self.owned.stores, hashes_of(self.rank, self.assignment.workers), room.take, self._go_on)
        self.epoch_steps = 0
        self._unsynced_rows = np.zeros(self.assignment.workers, int)
        self._metrics: np.ndarray | None = None
        self._rows_reported = 0
        self._epoch = 0

    def endpoint(self) -> str:
        return self.exchange.endpoint

    def traffic(self) -> tuple[int, int]:
        return self.exchange.bytes_in, self.exchange.bytes_out

    def regroup(self, generation: int) -> None:
        super().regroup(generation)
        self.exchange.disconnect()

    def obey(self, command: Command) -> None:
        if isinstance(command, PutRows):
            self._saver.put(command)
        else:
            super().obey(command)

    def answer(self, question: Question) -> Reply:
        match question:
            case Connect():
                self._step_rows = StepRows(self.assignment, question.shares, question.skipped)
                self.epoch_steps = self.assignment.steps_for(question.shares)
                self.exchange.connect(question.endpoints, self.generation)
                return Connected()
            case Train():
                return self._train_stretch(question)
            case GiveModel():
                return Given(self._model(), self.optimizer_slice())
            case GiveSmallValues():
                return SmallValues([] if self.rank else self._small_values(question))
            case Settle():
                self._settle()
                return Given()
            case GiveState():
                return Given(self._model(), self.optimizer_slice(), self.own_state())
            case LoadRows():
                return self._saver.load(question)
            case CountRows():
                return self._saver.count()
            case SaveRows():
                return self._saver.save(question)
            case GiveRows():
                return self._saver.give(question) if question.rank == self.rank else RowsGiven()
            case Validate():
                self.publish()
                reply = super().answer(question)
                self.owned.serve()  # other workers may have more chunks
                self.lap("waiting")
                return reply
        return super().answer(question)

    @abstractmethod
    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        """Take `steps`, in which the workers have `rows[worker, step]`.

        A worker that has no rows in a step has an empty range among its `batches`, and still joins the exchange.
        """

    def owners(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """See `StepRows.owners`."""
        return self._step_rows.owners(self._epoch, step, rows)

    def reach_sync_point(self) -> None:
        """End any exchange that is under way."""

    def publish(self) -> None:
        """Bring every worker's `weights` up to date, to validate on."""

    def fetch_vectors(self, ids: Sequence[np.ndarray]) -> list[Rows]:
        return self.owned.fetch(ids, state=False)

    def thinned(self, rows: np.ndarray, steps: range, paces: np.ndarray) -> np.ndarray:
        """Cut each worker's `rows` down to about the fraction `paces` of them. By default, batches get smaller."""
        return np.ceil(rows * paces).astype(int)

    def end_of_part(self, first: int) -> int:
        """Up to which step, from `first` on, a scaled rate may go by the optimizer's own count."""
        rate = self.replica.scaled_rate
        return self.epoch_steps if rate and rate.counts_steps else first + 1

    def optimizer_state(self) -> Arrays:
        return self.replica.optimizer_state()

    def optimizer_slice(self) -> Arrays:
        return {}

    def own_state(self) -> WorkerState:
        carried = self.compressed.left_out if self.compressed else {}
        return replace(super().own_state(), unsynced_rows=self._unsynced_rows, carried=carried)

    def restore_own(self, own: WorkerState) -> None:
        super().restore_own(own)
        assert own.unsynced_rows is not None
        self._unsynced_rows = own.unsynced_rows
        if self.compressed:
            self.compressed.left_out = own.carried

    @property
    def own(self) -> slice:
        return slices(len(self.weights), self.assignment.workers)[self.rank]

    def combine(
        self, vector: np.ndarray, merge: Merge | None = None, update: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """All-reduce `vector`: each slice's owner adds up or `merge`s the workers' values, and sends all the result.

        With `update`, each owner makes its slice of the new weights from what it has merged, and sends that.
        """
        own = self.exchange.reduce_scatter(vector, merge)
        scattering = self.lap()
        own, result = (update(own), self.weights) if update else (own, np.empty_like(vector))
        self.lap("compute")
        self.exchange.all_gather_into(own, result)
        self.book_halves(scattering, self.lap())
        return result

    def book_halves(self, scattering: float, gathering: float) -> None:
        """Both halves of an all-reduce move as many bytes. What one takes longer is spent waiting for a slower peer."""
        self.seconds["communication"] += 2 * min(scattering, gathering)
        self.seconds["waiting"] += abs(scattering - gathering)

    def add_progress(self, metrics: np.ndarray) -> None:
        self._metrics = metrics if self._metrics is None else self.replica.tally.merged([self._metrics, metrics])
        if self.report_is_due():
            self._report_progress()

    def _train_stretch(self, command: Train) -> Trained:
        self._metrics, self._rows_reported = None, self.rows_trained
        self._epoch, steps = command.epoch, range(command.first, command.stop)
        before = self._step_rows.rows_before(command.epoch, np.arange(steps.start, steps.stop + 1))
        held = np.diff(before)
        rows = self.thinned(held, steps, np.array(command.paces)[:, None]) if command.paces else held
        own = zip(before[self.rank, :-1].tolist(), rows[self.rank].tolist(), strict=True)
        batches = [range(start, start + count) for start, count in own]
        if self.replica.scaled_rate:
            self._train_scaled(command.epoch, steps, batches, rows)
        else:
            self.train(steps, batches, rows)
        self._unsynced_rows = self._unsynced_rows + rows.sum(axis=1)
        if command.ends_at_sync_point:
            self._settle()
        self._report_progress()
        return Trained(int((held - rows)[self.rank].sum()), self.pace.timed)

    def _train_scaled(self, epoch: int, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        """Train a few steps at a time, and tell the scaled rate before each part where the run is."""
        first, began = steps.start, epoch * self.epoch_steps
        while first < steps.stop:
            stop = min(self.end_of_part(first), steps.stop)
            part = slice(first - steps.start, stop - steps.start)
            self.replica.place_rate(range(began + first, began + stop), self.epoch_steps)
            self.train(steps[part], batches[part], rows[:, part])
            first = stop

    def _settle(self) -> None:
        """Agree with the other workers on one model."""
        self.reach_sync_point()
        weights, self._unsynced_rows = self._unsynced_rows.tolist(), np.zeros_like(self._unsynced_rows)
        if len(moving := self.replica.moving()):
            self.replica.set_moving(self.combine(moving, lambda parts: moving_mean(parts, weights)))

    def _small_values(self, question: GiveSmallValues) -> list[np.ndarray | None]:
        counters = self.replica.counters() if question.counters else []
        optimizer = self.optimizer_state() | self.optimizer_slice()
        return [*(counters[place] for place in question.counters), *map(optimizer.get, question.optimizer)]

    def _model(self) -> ModelState | None:
        if self.rank:
            return None
        return ModelState(self.weights, self.replica.moving(), self.replica.counters(), self.optimizer_state())

    def _report_progress(self) -> None:
        self.report(Progress(self.rows_trained - self._rows_reported, self._metrics))
        self._metrics, self._rows_reported = None, self.rows_trained
        self.link.check()

    def _go_on(self) -> None:
        self.link.progressed()
        self.link.check()


@dataclass(frozen=True)
class SingleScheme:
    window = 1  # there is nobody to agree with
    adapt_optimizer = compression = dense_because = None
    combines = overlap = share_rows = False

    def steps_the_model(self, workers: int) -> bool:
        return True

    def worker(self, context: WorkerContext) -> SingleWorker:
        return SingleWorker(context, context.replicas.local())


class LocalWorker(SynchronousWorker[LocalReplica]):
    """Leaves the weights in its replica, so `weights` is filled only to answer the driver."""

    def answer(self, question: Question) -> Reply:
        if isinstance(question, GiveModel | GiveState | Validate):
            self.weights = self.replica.weights()
        try:
            return super().answer(question)
        finally:
            self.weights = np.empty(0)

    def restore_weights(self, weights: np.ndarray) -> None:
        self.replica.load_weights(weights)


class SingleWorker(LocalWorker):
    """Trains alone, as `fit` does."""

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        for first in range(0, len(batches), STEPS_AT_ONCE):
            planned = self.planned(self.chunks(batches[first : first + STEPS_AT_ONCE]))
            self.add_progress(self.train_on(planned, self.owned.stores).metrics)
        if steps.stop == self.epoch_steps:
            self.exchanges += 1
