"""What all workers do: obey the driver's commands, validate, and account for their time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from distkeras.arrays import aligned_copy
from distkeras.backends.protocols import LocalReplica, Replica, Steps
from distkeras.data.loading.dataset import Chunk, Share, chunked
from distkeras.embeddings import rows as table_rows
from distkeras.embeddings.ids import LookUp
from distkeras.errors import DivergedError, LostError
from distkeras.protocol.commands import Ask, Command, Finish, Question, Regroup, Restore, SetHeld, SetRates, Validate
from distkeras.protocol.reports import REPORT_SECONDS, Answer, Cut, Finished, Ready, Reply, Report, Rows, Validated
from distkeras.protocol.snapshots import Arrays, WorkerState
from distkeras.transport.queues import Interrupted
from distkeras.workers.context import WorkerContext
from distkeras.workers.stats import Pace, StepLog

R = TypeVar("R", bound=Replica, covariant=True)
_VALIDATION_VALUES = 2**21  # of the vectors that are fetched at once


class Planned(NamedTuple):
    """Steps that are ready to be taken. With tables that is a single one, and `look_ups` has an entry for each."""

    chunk: Chunk
    look_ups: Sequence[LookUp] = ()


class WorkingRows(Protocol):
    """What steps need of a table. See `Store`, which is one."""

    def see(self, look_up: LookUp) -> np.ndarray: ...
    def read(self, ids: np.ndarray, places: np.ndarray) -> table_rows.Rows: ...
    def write(self, places: np.ndarray, values: np.ndarray) -> None: ...


class _Finished(Exception):
    """The worker has given its last report."""


class Worker(ABC, Generic[R]):
    """A subclass extends `obey` and `answer` by the commands and questions of its family."""

    advice = "Lower the learning rate, clip the gradients (`clipnorm`), or scale the inputs."

    def __init__(self, context: WorkerContext, replica: R) -> None:
        self.rank, self.assignment, self.environment = context.rank, context.assignment, context.environment
        self.training, self.validation = context.training, context.validation
        self.replica, self.link = replica, context.environment.link
        self.weights = np.empty(0)
        self.seconds = dict.fromkeys(["data", "compute", "communication", "waiting", "validation"], 0.0)
        self.steps_taken = self.rows_trained = self.exchanges = 0
        self.generation, self.step_log = 0, StepLog(replica.tally)
        self.pace = Pace(self.seconds, self.assignment.batch_size, jit_compile=replica.jit_compile)
        self._began = self._lap_began = self._reported = self.environment.now()

    def run(self) -> None:
        self.replica.reseed(self.assignment.seed, self.rank)
        rows = _rows(self.training), _rows(self.validation)
        self.report(Ready(*rows, self.endpoint(), self.training.skipped_places))
        with ExitStack() as stack, suppress(_Finished):
            stack.callback(self.drop_work)
            while True:
                try:
                    command = self.link.receive()
                    self.lap()
                    self.obey(command)
                except Interrupted:
                    self.drop_work()
                except LostError as error:
                    self.drop_work()
                    self.report(Cut(str(error)))

    def report(self, report: Report) -> None:
        self.link.send(report, self.generation)

    def obey(self, command: Command) -> None:
        match command:
            case Ask():
                self.report(Answer(command.number, self.answer(command.question)))
                if isinstance(command.question, Finish):
                    raise _Finished
            case Regroup():
                self.regroup(command.generation)
            case Restore():
                self.restore(command)
            case SetRates():
                self.replica.set_learning_rates(command.rates)
            case SetHeld():
                self.replica.set_held(command.values)
            case _:
                raise TypeError(f"{type(self).__name__} cannot obey {type(command).__name__}.")

    def answer(self, question: Question) -> Reply:
        match question:
            case Validate():
                return self._validate(question)
            case Finish():
                return self._last_report()
        raise TypeError(f"{type(self).__name__} cannot answer {type(question).__name__}.")

    def regroup(self, generation: int) -> None:
        self.drop_work()
        self.generation = generation

    def drop_work(self) -> None:
        """End what runs in the background."""

    def restore(self, command: Restore) -> None:
        self.restore_weights(command.model.trainable)
        self.replica.set_moving(command.model.moving)
        self.replica.set_counters(command.model.counters)
        self.restore_optimizer(command.model.optimizer)
        if command.own:
            self.restore_own(command.own)

    def own_state(self) -> WorkerState:
        counts = self.steps_taken, self.rows_trained, self.exchanges
        return WorkerState(self.replica.own_values(), self.step_log.records(), *counts)

    def restore_own(self, own: WorkerState) -> None:
        self.steps_taken, self.rows_trained, self.exchanges = own.steps, own.rows, own.exchanges
        self.replica.set_own_values(own.variables)
        self.step_log.restore(own.step_log)
        if own.optimizer:
            self.restore_optimizer(own.optimizer)

    def restore_weights(self, weights: np.ndarray) -> None:
        self.weights = aligned_copy(weights)

    def restore_optimizer(self, state: Arrays) -> None:
        self.replica.set_optimizer_state(state)

    def endpoint(self) -> str:
        """The address at which peers reach this worker, if they need to."""
        return ""

    @abstractmethod
    def traffic(self) -> tuple[int, int]:
        """The bytes of weights and gradients received and sent."""

    def lap(self, activity: str | None = None) -> float:
        """Book the time since the last lap to an activity, and return it."""
        began, self._lap_began = self._lap_began, self.environment.now()
        if activity:
            self.seconds[activity] += self._lap_began - began
        self.link.progressed()
        return self._lap_began - began

    def report_is_due(self) -> bool:
        if self._lap_began - self._reported < REPORT_SECONDS:
            return False
        self._reported = self._lap_began
        return True

    def chunks(self, batches: Sequence[range]) -> Iterator[Chunk]:
        """The worker's own rows for its next steps."""
        return self.training.chunks(batches, self.rank, self.steps_taken)

    def planned(self, chunks: Iterable[Chunk]) -> Iterator[Planned]:
        """Find the ids that each step will look up."""
        for chunk in chunks:
            if not self.replica.tables:
                yield Planned(chunk)
                continue
            for batch in chunk.batches():
                step = Chunk(batch, np.array([0, len(batch[0])], np.int32), chunk.groups)
                yield Planned(step, self.replica.look_ups(chunk.groups or [batch], "train_step"))

    def fetch_vectors(self, ids: Sequence[np.ndarray]) -> list[table_rows.Rows]:
        """The rows of those ids in each table, to validate on. They need no state."""
        raise NotImplementedError

    def train_on(
        self: Worker[LocalReplica],
        planned: Iterable[Planned],
        stores: Sequence[WorkingRows] = (),
        start: np.ndarray | None = None,
        read_after: int | None = None,
    ) -> Steps:
        """Take at least one step, in the tables' `stores` too, from `start` or else from the replica's weights.

        The result has the weights if `read_after` is the number of steps.
        """
        states = []
        loss_sum, count, taken = 0.0, 0, 0
        for chunk, look_ups in planned:
            self.lap("data")
            places = [store.see(each) for store, each in zip(stores, look_ups, strict=True)]
            rows = [store.read(each.ids, at) for store, each, at in zip(stores, look_ups, places, strict=True)]
            taken += len(chunk.bounds) - 1
            steps, start = self.replica.train(chunk, rows, start, taken == read_after), None
            for store, at, stepped in zip(stores, places, rows, strict=True):
                store.write(at, stepped.values)
            self.lap("compute")
            size = int(chunk.bounds[-1])
            self.count_steps(steps.count, size, steps.loss, steps.metrics)
            self.pace.note(chunk.batches())
            states.append(steps.metrics)
            loss_sum, count = loss_sum + steps.loss * size, count + size
        return Steps(self.replica.tally.merged(states), loss_sum / max(count, 1), taken, steps.weights)

    def count_steps(self, steps: int, rows: int, loss: float, metrics: np.ndarray, ago: float = 0.0) -> None:
        """Count steps that ended that many seconds `ago`, before the last lap."""
        self.steps_taken += steps
        self.rows_trained += rows
        self.step_log.add(self.steps_taken, self._lap_began - self._began - ago, metrics)
        if not math.isfinite(loss):
            raise self.diverged(f"The loss became {'NaN' if math.isnan(loss) else 'infinite'}")

    def diverged(self, what: str) -> DivergedError:
        return DivergedError(f"{what} at step {self.steps_taken} of worker {self.rank}. {self.advice}")

    def _validate(self, question: Validate) -> Validated:
        def chunks() -> Iterator[Chunk]:
            for chunk in self.validation.chunks(self.validation.batches()[question.first : question.stop]):
                yield chunk
                self.link.progressed()

        weights = self.weights if question.trainable is None else question.trainable
        moving = self.replica.moving() if question.moving is None else question.moving
        if not self.replica.tables:
            return Validated(self.replica.evaluate(weights, moving, chunks()), self.lap("validation"))
        states = [
            self.replica.evaluate(weights, moving, [part], self.fetch_vectors(ids))
            for chunk in chunks()
            for part, ids in self._in_parts(chunk)
        ]
        return Validated(self.replica.tally.merged(states), self.lap("validation"))

    def _in_parts(self, chunk: Chunk) -> Iterator[tuple[Chunk, list[np.ndarray]]]:
        """Yield a validation chunk with its ids, in parts if the vectors of all its batches would take much memory."""
        batches = list(chunk.batches())
        ids = [each.ids for each in self.replica.look_ups(batches, "test_step")]
        values = sum(len(each) * table.format.width for each, table in zip(ids, self.replica.tables, strict=True))
        if (length := max(len(batches) * _VALIDATION_VALUES // max(values, 1), 1)) >= len(batches):
            yield chunk, ids
            return
        for first in range(0, len(batches), length):
            for part in chunked(batches[first : first + length]):
                yield from self._in_parts(part)

    def _last_report(self) -> Finished:
        bytes_in, bytes_out = self.traffic()
        totals = {
            "rows": self.rows_trained,
            "steps": self.steps_taken,
            **{f"{name}_seconds": seconds for name, seconds in self.seconds.items()},
            **self.pace.totals(),
            "bytes_in": bytes_in,
            "bytes_out": bytes_out,
            "peak_memory": self.environment.peak_memory(),
        }
        return Finished(self.environment.host, totals, self.pace.work(), self.exchanges, self.step_log.records())


def _rows(share: Share) -> Rows:
    return Rows(len(share), share.usable, share.skipped, *share.digests)
