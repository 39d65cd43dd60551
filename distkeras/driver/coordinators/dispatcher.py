"""Gives the asynchronous workers their schedules, and changes them while they run."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from itertools import count

from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.reporting.recorder import Recorder
from distkeras.protocol.centre import CommitRecord
from distkeras.protocol.commands import Reschedule
from distkeras.protocol.reports import FetchFailed, Ready
from distkeras.protocol.schedules import RowServerAddress, Schedule, WindowRange, length, split
from distkeras.work_stealing.policy import Balance, Move
from distkeras.work_stealing.schedule import ScheduleTable
from distkeras.workers.asynchronous import AsynchronousScheme

Revise = Callable[[int, int], Sequence[int]]  # see `Centre.revise`
_SHUNNED_SECONDS = 60.0  # before workers try again to reach each other
_NO_SHARING = (
    "{}, so each keeps its own rows, and the run waits for a slow one. Executors must reach each other: check "
    "`ClusterOptions(ports=..., interface=...)`, and open those ports. Or pass `share_rows=False`."
)


class Dispatcher:
    """Moves windows between workers. Neither has to answer, so one that has stalled can be relieved.

    A revision at the centre tells the driver how far a worker is, and makes that worker wait for its new schedule
    before it begins more than `_ahead` further windows.
    """

    def __init__(
        self,
        group: WorkerGroup,
        recorder: Recorder,
        schedule_table: ScheduleTable,
        scheme: AsynchronousScheme,
        last_epoch: int,
    ) -> None:
        self._group, self._recorder, self.schedule_table, self._ahead = (
            group,
            recorder,
            schedule_table,
            1 + scheme.overlap,
        )
        self._shares_rows = scheme.share_rows and group.launcher.recorded is None
        self._balance = Balance(schedule_table, scheme.window, self._ahead, last_epoch)
        self._row_servers: dict[int, RowServerAddress] = {}
        self._numbers = count(1)
        self._revisions: dict[int, int] = {}
        self._shunned_until: dict[int, float] = {}
        self._unreached: dict[int, int] = {}  # an owner that may be dead, and who could not reach it
        self._has_complained = False
        for rank, ready in group.ready.items():
            self.welcome(rank, ready)

    def welcome(self, rank: int, ready: Ready) -> None:
        self.schedule_table.add_share(rank, ready.training.usable)
        self._row_servers[rank] = RowServerAddress(ready.endpoint, ready.training.usable)
        self._shunned_until.pop(rank, None)
        self._unreached.pop(rank, None)

    def start(self, rank: int, position: int) -> Schedule:
        self._balance.start(rank, position, self._recorder.elapsed())
        return self._schedule(rank, position, next(self._numbers))

    def stop(self, ranks: Collection[int]) -> None:
        self._balance.stop(ranks)

    def hear(self, rank: int, commits: Sequence[CommitRecord]) -> None:
        for commit in commits:
            self._balance.hear(commit)
        if (fetcher := self._unreached.pop(rank, None)) is not None:  # so it lives
            self._shunned_until[fetcher] = self._recorder.elapsed() + _SHUNNED_SECONDS
            self._complain(
                f"Worker {fetcher} could not get rows from worker {rank} at {self._row_servers[rank].endpoint}"
            )

    def balance(self, takers: Collection[int], now: float, revise: Revise) -> None:
        for taker in takers if self._shares_rows else ():
            may_take = taker in self._balance.running and not self._is_shunned(taker)
            if may_take and (move := self._balance.move_to(taker, now, self._can_serve)):
                self._move(move, revise)

    def rescue(self, rank: int, failed_fetch: FetchFailed, revise: Revise) -> None:
        """After a failed fetch the owner gets its windows back, except one that some shards already have."""
        if failed_fetch.revision != self._revisions[rank]:  # it has had another schedule since
            return
        owner, revision = failed_fetch.owner, next(self._numbers)
        position = self._position(rank, revision, revise, ahead=0)
        rest, is_there = self.schedule_table.rest(rank, position), owner in self._group.ready
        if (
            not is_there or failed_fetch.endpoint == self._row_servers[owner].endpoint
        ):  # else its successor is worth a try
            self._shunned_until[owner], self._unreached[owner] = self._recorder.elapsed() + _SHUNNED_SECONDS, rank
            if is_there and position > failed_fetch.position:
                self._group.failed("connection", f"Worker {rank} could not get rows from worker {owner}.")
            self.schedule_table.set_rest(rank, position, [span for span in rest if span.owner != owner])
            back = self._position(owner, revision, revise, self._ahead)
            returned = [span for span in rest if span.owner == owner]
            self.schedule_table.set_rest(owner, back, [*returned, *self.schedule_table.rest(owner, back)])
            self._send(owner, back, revision)
        self._send(rank, position, revision)

    def _move(self, move: Move, revise: Revise) -> None:
        revision, balance = next(self._numbers), self._balance
        at = {rank: self._position(rank, revision, revise, self._ahead) for rank in (move.giver, move.taker)}
        (early, late), (own, later) = (
            balance.parted(self.schedule_table.rest(*each), move.epoch) for each in at.items()
        )
        offered = balance.offered(early, move.epoch, lambda owner: owner == move.taker or self._can_serve(owner))
        stuck: list[WindowRange] = [span for span in early if span not in offered]
        kept, given = split(offered, length(offered) - move.windows)
        self.schedule_table.set_rest(move.giver, at[move.giver], [*stuck, *kept, *late])
        self.schedule_table.set_rest(move.taker, at[move.taker], [*own, *given, *later])
        for rank, position in at.items():
            self._send(rank, position, revision)

    def _position(self, rank: int, revision: int, revise: Revise, ahead: int) -> int:
        """The first position at which a worker's schedule may still change."""
        first, *others = revise(rank, revision)
        return min(max([first + ahead * (rank in self._balance.running), *others]), self.schedule_table.lengths[rank])

    def _send(self, rank: int, position: int, revision: int) -> None:
        if pace := self._balance.running.get(rank):
            if pace.position == position:  # it has been resting
                pace.heard = max(pace.heard, self._recorder.elapsed())
            self._group.launcher.send(rank, Reschedule(self._schedule(rank, position, revision)))

    def _schedule(self, rank: int, position: int, revision: int) -> Schedule:
        self._revisions[rank] = revision
        owners = {span.owner for span in self.schedule_table.schedules[rank]} - {rank}
        row_servers = {owner: self._row_servers[owner] for owner in owners}
        return Schedule(revision, position, self.schedule_table.rest(rank, position), row_servers)

    def _can_serve(self, owner: int) -> bool:
        if not self._row_servers[owner].endpoint:
            self._complain(f"Worker {owner} has no port to serve its rows on")
        return owner in self._group.ready and bool(self._row_servers[owner].endpoint) and not self._is_shunned(owner)

    def _is_shunned(self, rank: int) -> bool:
        return self._recorder.elapsed() < self._shunned_until.get(rank, -math.inf)

    def _complain(self, cause: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._recorder.event("no_sharing", _NO_SHARING.format(cause))
