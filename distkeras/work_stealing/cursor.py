"""An asynchronous worker's way along its route: which window is next, and that window's rows, whoever holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk, Share, chunked
from distkeras.errors import LostError
from distkeras.protocol.schedules import Borrow, Lender, LentBatch, Loan, Route, joined, split
from distkeras.work_stealing.row_server import Lending
from distkeras.work_stealing.windows import Windows

_LOAN_BYTES = 2**24


class OutOfReach(Exception):
    """The owner of a window has not lent its rows in time."""


@dataclass(frozen=True)
class Task:
    """One window."""

    owner: int
    number: int  # in its owner's share
    steps: range
    step: int  # its first, counted from the start of the run
    rows: int
    alone: bool  # it belongs to the warm-up
    endpoint: str  # of its owner; empty for the worker's own


def serve(share: Share, request: Borrow) -> Loan:
    """On the thread that lends."""
    batches, size = [], 0
    for step in range(request.first, request.stop):
        batches.append(LentBatch(*share.lend(share.batch(step))))
        if (size := size + sum(data.nbytes for data, _ in batches[-1].columns)) >= _LOAN_BYTES:
            break
    return Loan(request, batches)


class Itinerary:
    """`windows_of` is given an owner and the rows of its share."""

    def __init__(
        self, rank: int, own: Share, lending: Lending | None, windows_of: Callable[[int, int], Windows], route: Route
    ) -> None:
        self._rank, self._own, self._lending, self._windows_of = rank, own, lending, lru_cache(None)(windows_of)
        self.revision, self.position, self._stints = route.revision, route.position, route.stints
        self._lenders = {rank: Lender("", len(own))} | route.lenders

    def reroute(self, route: Route) -> None:
        if route.position < self.position:
            raise LostError(f"Worker {self._rank} has passed the start of its new route: the centre has lost commits.")
        self._stints = joined([*split(self._stints, route.position - self.position)[0], *route.stints])
        self.revision, self._lenders = route.revision, self._lenders | route.lenders

    def next(self, later: int = 0) -> Task | None:
        for stint in self._stints:
            if (number := stint.first + later) < stint.stop:
                lender = self._lenders[stint.owner]
                windows = self._windows_of(stint.owner, lender.rows)
                steps, rows = windows.steps(number, number + 1), windows.rows(number, number + 1)
                first = steps.start - windows.first_step
                return Task(stint.owner, number, steps, first, rows, number < windows.warmup, lender.endpoint)
            later -= stint.windows
        return None

    def advance(self) -> None:
        self.position, self._stints = self.position + 1, split(self._stints[:1], 1)[1] + self._stints[1:]

    def chunks(self, task: Task, patience: float) -> Iterator[Chunk]:
        """Of the next window. Borrowed rows begin to arrive before this returns, and those after them are asked for."""
        if task.owner == self._rank:
            self._ask_ahead()
            return self._own.chunks(list(map(self._own.batch, task.steps)), task.owner, task.step)
        return chunked(self._borrowed(task, self._loan(task, task.steps.start, patience), patience))

    def _borrowed(self, task: Task, loan: Loan, patience: float) -> Iterator[Batch]:
        while True:
            for step, lent in enumerate(loan.batches, task.step + loan.request.first - task.steps.start):
                yield self._own.borrowed(lent.places, lent.columns, task.owner, step)
            if (first := loan.request.first + len(loan.batches)) == task.steps.stop:
                return
            loan = self._loan(task, first, patience)

    def _loan(self, task: Task, first: int, patience: float) -> Loan:
        lending = self._lending if task.endpoint else None
        if not lending or not (loan := lending.take(task.endpoint, Borrow(first, task.steps.stop), patience)):
            raise OutOfReach
        if (rest := first + len(loan.batches)) < task.steps.stop:
            lending.ask(task.endpoint, Borrow(rest, task.steps.stop))
        else:
            self._ask_ahead()
        return loan

    def _ask_ahead(self) -> None:
        if self._lending and (task := self.next(1)) and task.endpoint:
            self._lending.ask(task.endpoint, Borrow(task.steps.start, task.steps.stop))
