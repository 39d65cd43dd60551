"""Follows an asynchronous worker's schedule: which window is next, and that window's rows, whoever holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk, Share, chunked
from distkeras.errors import LostError
from distkeras.protocol.schedules import FetchedBatch, FetchedRows, RowFetch, RowServerAddress, Schedule, joined, split
from distkeras.work_stealing.row_server import RowServer
from distkeras.work_stealing.windows import Windows

_FETCH_BYTES = 2**24


class OutOfReach(Exception):
    """The owner of a window has not sent its rows in time."""


@dataclass(frozen=True)
class Task:
    """One window to train on."""

    owner: int
    number: int  # in its owner's share
    steps: range
    step: int  # its first step, counted from the start of the run
    rows: int
    alone: bool  # it belongs to the warm-up
    endpoint: str  # its owner's row server; empty for a worker's own windows
    epoch_steps: int  # of its owner


def serve(share: Share, request: RowFetch) -> FetchedRows:
    """Answer another worker's request. This runs on the row server's thread."""
    batches, size = [], 0
    for step in range(request.first, request.stop):
        batches.append(FetchedBatch(*share.serialized(step)))
        if (size := size + sum(data.nbytes for data, _ in batches[-1].columns)) >= _FETCH_BYTES:
            break
    return FetchedRows(request, batches)


class Cursor:
    """A worker's position in its schedule. `windows_of` is given an owner and the number of rows in its share."""

    def __init__(
        self,
        rank: int,
        own: Share,
        row_server: RowServer | None,
        windows_of: Callable[[int, int], Windows],
        schedule: Schedule,
    ) -> None:
        self._rank, self._own, self._row_server, self._windows_of = rank, own, row_server, lru_cache(None)(windows_of)
        self.revision, self.position, self._spans = schedule.revision, schedule.position, schedule.spans
        self._row_servers = {rank: RowServerAddress("", len(own))} | schedule.row_servers

    def reschedule(self, schedule: Schedule) -> None:
        if schedule.position < self.position:
            raise LostError(
                f"Worker {self._rank} has passed the start of its new schedule: the centre has lost commits."
            )
        self._spans = joined([*split(self._spans, schedule.position - self.position)[0], *schedule.spans])
        self.revision, self._row_servers = schedule.revision, self._row_servers | schedule.row_servers

    def next(self, later: int = 0) -> Task | None:
        for span in self._spans:
            if (number := span.first + later) < span.stop:
                server = self._row_servers[span.owner]
                windows = self._windows_of(span.owner, server.rows)
                steps, rows = windows.steps(number, number + 1), windows.rows(number, number + 1)
                first, alone = steps.start - windows.first_step, number < windows.warmup
                return Task(span.owner, number, steps, first, rows, alone, server.endpoint, windows.epoch_steps)
            later -= span.windows
        return None

    def advance(self) -> None:
        self.position, self._spans = self.position + 1, split(self._spans[:1], 1)[1] + self._spans[1:]

    def chunks(self, task: Task, patience: float) -> Iterator[Chunk]:
        """The next window's rows. If they are another worker's, this waits for the first ones and asks for more."""
        if task.owner == self._rank:
            self._ask_ahead()
            return self._own.chunks(list(map(self._own.batch, task.steps)), task.owner, task.step)
        return chunked(self._fetched_batches(task, self._fetch(task, task.steps.start, patience), patience))

    def _fetched_batches(self, task: Task, fetched: FetchedRows, patience: float) -> Iterator[Batch | Chunk]:
        while True:
            for step, batch in enumerate(fetched.batches, task.step + fetched.request.first - task.steps.start):
                yield self._own.fetched_batch(batch.places, batch.columns, task.owner, step)
            if (first := fetched.request.first + len(fetched.batches)) == task.steps.stop:
                return
            fetched = self._fetch(task, first, patience)

    def _fetch(self, task: Task, first: int, patience: float) -> FetchedRows:
        server = self._row_server if task.endpoint else None
        if not server or not (fetched := server.take(task.endpoint, RowFetch(first, task.steps.stop), patience)):
            raise OutOfReach
        if (rest := first + len(fetched.batches)) < task.steps.stop:
            server.ask(task.endpoint, RowFetch(rest, task.steps.stop))
        else:
            self._ask_ahead()
        return fetched

    def _ask_ahead(self) -> None:
        if self._row_server and (task := self.next(1)) and task.endpoint:
            self._row_server.ask(task.endpoint, RowFetch(task.steps.start, task.steps.stop))
