"""The workers of AllReduce: Dai et al., "BigDL: A Distributed Deep Learning Framework for Big Data", 2019."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from distkeras.arrays import raw
from distkeras.backends.protocols import SplitReplica, Team
from distkeras.data.binding import Batch, Feed
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.ids import counted, no_ids
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.prefetching import Prefetcher
from distkeras.embeddings.sharding.window import WindowRows
from distkeras.errors import ModelError
from distkeras.protocol.commands import Connect, GiveModel, GiveState, Question
from distkeras.protocol.reports import Connected, Reply
from distkeras.protocol.snapshots import Arrays
from distkeras.transport.compression import Compression
from distkeras.workers.base import Planned
from distkeras.workers.collectives import DeviceCollectives, StepCollectives, decoded, encoded, in_order
from distkeras.workers.context import WorkerContext
from distkeras.workers.synchronous import STEPS_AT_ONCE, LocalWorker, SingleWorker, SynchronousWorker

_AHEAD_BYTES = 2**24  # of batches whose ids are sent to their owners at once
_CALL_SECONDS = 0.1  # that a call of several steps should take. Only between calls can a worker report or be stopped


@dataclass(frozen=True)
class AllReduceScheme:
    compression: Compression | None = None
    is_whole: bool = False  # whether the first worker takes each combined batch by itself
    window = 1
    adapt_optimizer = dense_because = None
    combines = True
    overlap = share_rows = False

    def steps_the_model(self, workers: int) -> bool:
        return True

    def worker(self, context: WorkerContext) -> SynchronousWorker[Any]:
        workers = context.assignment.workers
        if workers == 1:
            return _LoneWorker(context, context.replicas.local())
        if self.is_whole:
            return WholeWorker(context, context.replicas.local())
        return SplitWorker(context, context.replicas.split(Team(workers, bool(self.compression))), self.compression)


class SplitWorker(SynchronousWorker[SplitReplica]):
    """Takes its part of each step. The replica holds the weights, so `weights` is filled only to answer the driver."""

    def __init__(self, context: WorkerContext, replica: SplitReplica, compression: Compression | None) -> None:
        super().__init__(context, replica, compression)
        self._prefetcher = Prefetcher(self.owned, owns_rows=replica.owns_rows)
        self._devices = self.environment.open_devices(self.exchange)
        parts = self.exchange, self._prefetcher, self.compressed, self.lap, self.book_halves
        if self._devices and replica.device:
            self._peers: StepCollectives = DeviceCollectives(replica.device, self._devices, *parts)
        else:
            self._peers = StepCollectives(*parts)
        self._steps_a_call = 1

    def answer(self, question: Question) -> Reply:
        if isinstance(question, Connect) and self._devices:
            super().answer(question)
            obstacle = self._devices.connect(self.replica.device, self.replica.on_host_because)
            return Connected(self._devices.library or "host", obstacle)
        if isinstance(question, GiveModel | GiveState) and not self.rank:
            self.weights = self.replica.weights()
        try:
            return super().answer(question)
        finally:
            self.weights = np.empty(0)

    def drop_work(self) -> None:
        if self._devices:
            self._devices.close()

    def reach_sync_point(self) -> None:
        """The proof cannot see a write that eager code makes only later. A mean of such values would be wrong."""
        if unmerged := self.replica.unmerged():
            digests = np.array([zlib.crc32(raw(value)) for _, value in unmerged])
            differs = np.ptp(self.exchange.all_gather(digests).reshape(self.exchange.workers, -1), axis=0)
            if differs.any():
                raise ModelError(
                    f"The model has written {unmerged[differs.argmax()][0]!r} from one worker's rows, which it did "
                    "not do in its first steps, so the run is not set up to merge that. Write it in every step, if "
                    "only with its own value, or compute it from `distkeras.all_gather` of the rows."
                )

    def restore_weights(self, weights: np.ndarray) -> None:
        self.replica.set_weights(self.rank, weights)

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        if not self.replica.repeats:
            self._step_one_by_one(steps, batches, rows)
            return
        first = 0
        for step_rows, alike in groupby(rows.T.tolist()):
            part = slice(first, first := first + len(list(alike)))
            if step_rows[self.rank]:
                self._peers.begin(step_rows, partial(self.owners, steps[part][0], step_rows))
                self._step_together(batches[part], step_rows[self.rank])
            else:
                self._step_one_by_one(steps[part], batches[part], rows[:, part])

    def _step_one_by_one(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        taken = self._with_rows(_groups(self, batches), len(steps))
        for step, step_rows, (groups, table_rows) in zip(steps, rows.T.tolist(), taken, strict=True):
            self._peers.begin(step_rows, cache(partial(self.owners, step, step_rows)))
            self._count([self.replica.step(groups, self._peers, table_rows)], groups, self._lap_began)

    def _step_together(self, batches: Sequence[range], size: int) -> None:
        """Take steps on batches of one size, several in a call. Where a call ends changes no bit."""
        calls = self._calls(batches, size)
        pairs = self._sent_ahead(calls, size) if self.replica.is_on_gpu else ((own, own) for own in calls)
        for own, arguments in pairs:
            began = self._lap_began
            taken = self.replica.steps(arguments, self._peers)
            self._count(taken, [[array[:size] for array in own]] * len(taken), began)
            fitting = _CALL_SECONDS * len(taken) / max(self._lap_began - began, 1e-6)
            self._steps_a_call = int(min(max(fitting, 1), STEPS_AT_ONCE))

    def _calls(self, batches: Sequence[range], size: int) -> Iterator[Batch]:
        """Yield the batches of each call, end to end."""
        for chunk in self.chunks(batches):
            self.lap("data")
            arrays = chunk.arrays
            while len(arrays[0]):
                length = self._steps_a_call * size
                own, arrays = [array[:length] for array in arrays], [array[length:] for array in arrays]
                yield own

    def _sent_ahead(self, calls: Iterator[Batch], size: int) -> Iterator[tuple[Batch, Batch]]:
        """Yield each call's batches with their copy on the GPU, while the next call's are being copied."""
        with ThreadPoolExecutor(1, "distkeras-batches") as thread:
            begun = ((own, thread.submit(self.replica.sent_ahead, own, size)) for own in calls)
            following = next(begun, None)
            while following:
                (own, copy), following = following, next(begun, None)
                arguments = copy.result()
                self.lap("data")
                yield own, arguments

    def _count(self, taken: Sequence[tuple[np.ndarray, float]], batches: Sequence[Batch], began: float) -> None:
        """Count the steps of one call, which are taken to have been equally long."""
        self.lap("compute")
        each, rows = (self._lap_began - began) / len(taken), self._peers.rows[self.rank]
        for number, (metrics, loss) in enumerate(taken, 1):
            self.exchanges += 1
            self.count_steps(1, rows, loss, metrics, ago=each * (len(taken) - number))
            self.add_progress(metrics)
        self.pace.note(batches)

    def optimizer_slice(self) -> Arrays:
        return self.replica.slice_state(self.rank)

    def restore_optimizer(self, state: Arrays) -> None:
        super().restore_optimizer(state)
        self.replica.set_slice_state(self.rank, state)

    def _with_rows(self, steps: Iterator[list[Batch]], count: int) -> Iterator[tuple[list[Batch], list[Rows]]]:
        """Yield the groups of each step with its rows of the tables."""
        if not self.owned.specs:
            yield from ((groups, []) for groups in steps)
            return
        nothing = [counted(no_ids(spec.format.has_texts)) for spec in self.owned.specs]
        for block in self._blocks(steps, count):
            look_ups = [self.replica.look_ups(groups, "train_step") if groups else nothing for groups in block]
            self.lap("data")
            for step in zip(block, self._prefetcher.steps(look_ups), strict=True):
                self.lap("communication")
                yield step
            self.lap("communication")

    def _blocks(self, steps: Iterator[list[Batch]], count: int) -> Iterator[list[list[Batch]]]:
        """Yield as many steps at a time as every worker has room for."""
        ahead: list[list[Batch]] = []
        while count:
            size = sum(map(_size, ahead))
            while len(ahead) < min(count, STEPS_AT_ONCE) and size < _AHEAD_BYTES:
                ahead.append(next(steps))
                size += _size(ahead[-1])
            self.lap("data")
            length = int(self.exchange.all_gather(np.array([len(ahead)])).min())
            block, ahead, count = ahead[:length], ahead[length:], count - length
            if self.replica.aligns:
                block = self._aligned(block)
            self.lap("waiting")
            yield block

    def _aligned(self, block: list[list[Batch]]) -> list[list[Batch]]:
        """Pad each batch to the longest row of its combined batch, as the step would. The padding is looked up too."""
        feeds = self.training.binding.feeds
        own = np.zeros((len(block), sum(len(feed.shape) for feed in feeds)), np.int64)
        for lengths, groups in zip(own, block, strict=True):
            if groups:
                lengths[:] = [length for array in groups[0] for length in array.shape[1:]]
        longest = self.exchange.all_gather(own.reshape(-1)).reshape(-1, *own.shape).max(axis=0)
        aligned = []
        for groups, row in zip(block, map(iter, longest.tolist()), strict=True):
            shapes = [tuple(next(row) for _ in feed.shape) for feed in feeds]
            aligned.append([list(map(Feed.padded, feeds, batch, shapes)) for batch in groups])
        return aligned


class WholeWorker(LocalWorker):
    """For a step that cannot be split. All workers prepare their rows, and the first takes the step on all of them.

    The others get its model only to validate.
    """

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        nothing = np.zeros(0, np.uint8)
        for step, step_rows, groups in zip(steps, rows.T.tolist(), _groups(self, batches), strict=True):
            arrived = self.exchange.all_to_all([encoded(groups[0] if groups else []), *[nothing] * (len(rows) - 1)])
            self.lap("waiting" if self.rank else "communication")
            self.exchanges += 1
            planned = []
            if not self.rank:
                joined = self.training.binding.concatenated(list(filter(None, map(decoded, arrived))))
                batch = [in_order(array, self.owners(step, step_rows)) for array in joined]
                planned = list(self.planned([Chunk(batch, np.array([0, len(batch[0])], np.int32))]))
            self.add_progress(self._step(planned))

    def _step(self, planned: Sequence[Planned]) -> np.ndarray:
        """Returns the metrics' state. The other workers have no step, and only lend their rows of the tables."""
        window = WindowRows(self.owned)
        window.fetch([each.look_ups for each in planned])
        self.lap("communication")
        if planned:
            metrics = self.train_on(planned, window.stores).metrics
        else:
            self.count_steps(1, 0, 0.0, metrics := self.replica.tally.empty())
        window.hand_in([1, *[0] * (self.exchange.workers - 1)])
        self.lap("waiting" if self.rank else "communication")
        return metrics

    def reach_sync_point(self) -> None:
        self.replica.set_moving(self._of_first(self.replica.moving()))

    def publish(self) -> None:
        self.weights = self._of_first(self.weights)
        message = self.exchange.all_to_all(
            [encoded([] if self.rank else self.replica.counters())] * self.exchange.workers
        )
        self.replica.set_counters(decoded(message[0]))

    def _of_first(self, vector: np.ndarray) -> np.ndarray:
        return self.combine(vector, lambda parts: parts[0]) if len(vector) else vector


class _LoneWorker(SingleWorker):
    """With nobody to exchange with, the model's own step needs no help."""

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        super().train(steps, batches, rows)
        self.exchanges = self.steps_taken


def _groups(worker: SynchronousWorker[Any], batches: Sequence[range]) -> Iterator[list[Batch]]:
    """Yield the groups of each step: none if it is empty, and several if its rows run by shape.

    It counts the steps itself, as they seed `augment`, and may be asked for before those ahead of them are taken.
    """
    step = worker.steps_taken
    for has_rows, group in groupby(batches, bool):
        alike = list(group)
        if has_rows:
            for chunk in worker.training.chunks(alike, worker.rank, step):
                worker.lap("data")
                yield from (list(chunk.groups or [batch]) for batch in chunk.batches())
        else:
            yield from ([] for _ in alike)
        step += len(alike)


def _size(groups: Sequence[Batch]) -> int:
    return sum(array.nbytes for batch in groups for array in batch)
