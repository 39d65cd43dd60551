"""Rows from one simulated worker to another, with their cost in virtual time."""

from __future__ import annotations

from collections.abc import Callable

from distkeras.errors import LostError
from distkeras.protocol.routes import Borrow, Loan
from distkeras.simulation.fabric import Fabric, Moment, Passing
from distkeras.work_stealing.row_server import Serve


class SimulatedLending:
    """`work_stealing.row_server.Lending`. A lender's link carries one loan at a time. `is_silent`: dead or frozen."""

    def __init__(self, fabric: Fabric, serve: Serve, passing: Passing, is_silent: Callable[[], bool]) -> None:
        self._fabric, self._serve, self._passing, self._is_silent = fabric, serve, passing, is_silent
        self.endpoint, self.bytes_in, self.bytes_out = f"process {len(fabric.lenders)}", 0, 0
        fabric.lenders[self.endpoint] = self.lend
        self._free_at = 0.0
        self._asked: dict[str, tuple[Borrow, tuple[Loan, float] | None]] = {}

    def lend(self, request: Borrow) -> tuple[Loan, float] | None:
        """And when it arrives."""
        if self._is_silent():
            return None
        cluster, loan = self._fabric.cluster, self._serve(request)
        self.bytes_out += _size(loan)
        self._free_at = (
            max(self._free_at, self._fabric.scheduler.now + cluster.latency) + _size(loan) / cluster.bandwidth
        )
        return loan, self._free_at + cluster.latency

    def ask(self, endpoint: str, request: Borrow) -> None:
        if endpoint not in self._asked or self._asked[endpoint][0] != request:
            self._asked[endpoint] = request, self._fabric.lenders[endpoint](request)

    def take(self, endpoint: str, request: Borrow, seconds: float) -> Loan | None:
        self.ask(endpoint, request)
        scheduler, answer = self._fabric.scheduler, self._asked.pop(endpoint)[1]
        try:
            self._passing(Moment.BORROW)
        except LostError:
            answer = None
        if answer is None or (answer[1] > scheduler.now + seconds and not self._fabric.replay):
            scheduler.sleep(seconds)
            return None
        scheduler.sleep(max(answer[1] - scheduler.now, 0))
        self.bytes_in += _size(answer[0])
        return answer[0]


def _size(loan: Loan) -> int:
    return sum(batch.places.nbytes + sum(a.nbytes + b.nbytes for a, b in batch.columns) for batch in loan.batches)
