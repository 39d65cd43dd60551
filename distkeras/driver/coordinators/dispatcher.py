"""Gives the asynchronous workers their routes, and changes them while they run."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from itertools import count

from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.reporting.recorder import Recorder
from distkeras.protocol.centre import CommitRecord
from distkeras.protocol.commands import Reroute
from distkeras.protocol.reports import Ready, Stranded
from distkeras.protocol.schedules import Lender, Route, Stint, length, split
from distkeras.work_stealing.policy import Balance, Move
from distkeras.work_stealing.schedule import Ledger
from distkeras.workers.asynchronous import AsynchronousScheme

Revise = Callable[[int, int], Sequence[int]]  # see `Centre.revise`
_SHUNNED_SECONDS = 60.0  # before workers try again to reach each other
_NO_SHARING = (
    "{}, so each keeps its own rows, and the run waits for a slow one. Executors must reach each other: check "
    "`ClusterOptions(ports=..., interface=...)`, and open those ports. Or pass `share_rows=False`."
)


class Dispatcher:
    """Neither worker has to answer for a window to move, so one that has stalled can be relieved.

    A revision at the centre tells the driver how far a worker is, and makes that worker wait for its new route before
    it begins more than `_ahead` further windows.
    """

    def __init__(
        self, group: WorkerGroup, recorder: Recorder, ledger: Ledger, scheme: AsynchronousScheme, last_epoch: int
    ) -> None:
        self._group, self._recorder, self.ledger, self._ahead = group, recorder, ledger, 1 + scheme.overlap
        self._shares_rows = scheme.share_rows and group.launcher.recorded is None
        self._balance = Balance(ledger, scheme.window, self._ahead, last_epoch)
        self._lenders: dict[int, Lender] = {}
        self._numbers = count(1)
        self._revisions: dict[int, int] = {}
        self._shunned_until: dict[int, float] = {}
        self._unreached: dict[int, int] = {}  # an owner that may be dead, and who could not reach it
        self._has_complained = False
        for rank, ready in group.ready.items():
            self.welcome(rank, ready)

    def welcome(self, rank: int, ready: Ready) -> None:
        self.ledger.add_share(rank, ready.training.usable)
        self._lenders[rank] = Lender(ready.endpoint, ready.training.usable)
        self._shunned_until.pop(rank, None)
        self._unreached.pop(rank, None)

    def start(self, rank: int, position: int) -> Route:
        self._balance.start(rank, position, self._recorder.elapsed())
        return self._route(rank, position, next(self._numbers))

    def stop(self, ranks: Collection[int]) -> None:
        self._balance.stop(ranks)

    def hear(self, rank: int, commits: Sequence[CommitRecord]) -> None:
        for commit in commits:
            self._balance.hear(commit)
        if (borrower := self._unreached.pop(rank, None)) is not None:  # so it lives
            self._shunned_until[borrower] = self._recorder.elapsed() + _SHUNNED_SECONDS
            self._complain(f"Worker {borrower} could not get rows from worker {rank} at {self._lenders[rank].endpoint}")

    def balance(self, takers: Collection[int], now: float, revise: Revise) -> None:
        for taker in takers if self._shares_rows else ():
            may_take = taker in self._balance.running and not self._is_shunned(taker)
            if may_take and (move := self._balance.move_to(taker, now, self._may_lend)):
                self._move(move, revise)

    def rescue(self, rank: int, stranded: Stranded, revise: Revise) -> None:
        """The owner gets its windows back, except one that some shards have from this worker already."""
        if stranded.revision != self._revisions[rank]:  # it has had another route since
            return
        owner, revision = stranded.owner, next(self._numbers)
        position = self._position(rank, revision, revise, ahead=0)
        rest, is_there = self.ledger.rest(rank, position), owner in self._group.ready
        if not is_there or stranded.endpoint == self._lenders[owner].endpoint:  # else its successor is worth a try
            self._shunned_until[owner], self._unreached[owner] = self._recorder.elapsed() + _SHUNNED_SECONDS, rank
            if is_there and position > stranded.position:
                self._group.failed("connection", f"Worker {rank} could not get rows from worker {owner}.")
            self.ledger.set_rest(rank, position, [stint for stint in rest if stint.owner != owner])
            back = self._position(owner, revision, revise, self._ahead)
            returned = [stint for stint in rest if stint.owner == owner]
            self.ledger.set_rest(owner, back, [*returned, *self.ledger.rest(owner, back)])
            self._send(owner, back, revision)
        self._send(rank, position, revision)

    def _move(self, move: Move, revise: Revise) -> None:
        revision, balance = next(self._numbers), self._balance
        at = {rank: self._position(rank, revision, revise, self._ahead) for rank in (move.giver, move.taker)}
        (early, late), (own, later) = (balance.parted(self.ledger.rest(*each), move.epoch) for each in at.items())
        offered = balance.offered(early, move.epoch, lambda owner: owner == move.taker or self._may_lend(owner))
        stuck: list[Stint] = [stint for stint in early if stint not in offered]
        kept, given = split(offered, length(offered) - move.windows)
        self.ledger.set_rest(move.giver, at[move.giver], [*stuck, *kept, *late])
        self.ledger.set_rest(move.taker, at[move.taker], [*own, *given, *later])
        for rank, position in at.items():
            self._send(rank, position, revision)

    def _position(self, rank: int, revision: int, revise: Revise, ahead: int) -> int:
        """From which a worker's route may change."""
        first, *others = revise(rank, revision)
        return min(max([first + ahead * (rank in self._balance.running), *others]), self.ledger.lengths[rank])

    def _send(self, rank: int, position: int, revision: int) -> None:
        if pace := self._balance.running.get(rank):
            if pace.position == position:  # it has been resting
                pace.heard = max(pace.heard, self._recorder.elapsed())
            self._group.launcher.send(rank, Reroute(self._route(rank, position, revision)))

    def _route(self, rank: int, position: int, revision: int) -> Route:
        self._revisions[rank] = revision
        owners = {stint.owner for stint in self.ledger.routes[rank]} - {rank}
        lenders = {owner: self._lenders[owner] for owner in owners}
        return Route(revision, position, self.ledger.rest(rank, position), lenders)

    def _may_lend(self, owner: int) -> bool:
        if not self._lenders[owner].endpoint:
            self._complain(f"Worker {owner} has no port to lend its rows on")
        return owner in self._group.ready and bool(self._lenders[owner].endpoint) and not self._is_shunned(owner)

    def _is_shunned(self, rank: int) -> bool:
        return self._recorder.elapsed() < self._shunned_until.get(rank, -math.inf)

    def _complain(self, cause: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._recorder.event("no_sharing", _NO_SHARING.format(cause))
