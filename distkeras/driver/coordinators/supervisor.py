"""Keeps the centre and the asynchronous workers going through any fault, and follows their commits in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from distkeras.driver.coordinators.backpressure import Backlog
from distkeras.driver.coordinators.dispatcher import Dispatcher
from distkeras.driver.coordinators.saved_rows import CentreRowSaver, SavedRows
from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.errors import LostError
from distkeras.history.commit_log import CommitLog
from distkeras.protocol.centre import CentreState, CommitRecord, CommitTotals, Stored, from_summary
from distkeras.protocol.commands import GiveSmallValues, GoBack, Start
from distkeras.protocol.reports import (
    AtSyncPoint,
    Commits,
    Cut,
    Event,
    FetchFailed,
    FromWorker,
    Lost,
    Ready,
    ShareDone,
    SmallValues,
    Tick,
    WarmedUp,
)
from distkeras.protocol.schedules import Schedule
from distkeras.protocol.snapshots import AsynchronousSnapshot, StreamState

Orders = Callable[[int, int, Schedule], Start]  # given a worker, its fencing token and its schedule
_FORGET_EVERY = 1024  # commits
_WENT_BACK = (
    "The central variable has lost commits: its server has come back from an old dump, or a replica has taken over."
)


class CommitStream:
    """Puts the reported commits in the order in which the first shard took them."""

    def __init__(self, state: StreamState) -> None:
        self.number, self.rows, self.last = state.number, state.rows, state.last
        self.rows_heard_of = state.rows  # also of the commits that have yet to be followed
        self._arrived: dict[int, CommitRecord] = {}
        self.windows_heard_of: dict[int, int] = {}  # each worker's last
        self._windows_followed: dict[int, int] = {}
        self.add(state.ahead)

    def is_ahead_of(self, first_shard: Stored) -> bool:
        """Whether that shard lacks a commit that was heard of. Others may have taken that commit's number since."""
        lacks_window = any(first_shard.windows.get(worker, 0) < last for worker, last in self.windows_heard_of.items())
        return lacks_window or first_shard.commits <= max(self._arrived, default=self.number - 1)

    def has_followed(self, first_shard: Stored) -> bool:
        """Whether that shard holds just the commits that have been followed."""
        has_windows = self._windows_followed.items() <= first_shard.windows.items()
        return has_windows and (first_shard.commits, first_shard.rows) == (self.number, self.rows)

    def lacks_next(self, first_shard: Stored) -> bool:
        """Whether that shard has the commit that is to be followed next, and it has not arrived."""
        return self.number < first_shard.commits and self.number not in self._arrived

    def add(self, commits: Iterable[CommitRecord]) -> None:
        for commit in commits:
            self.windows_heard_of[commit.worker] = max(commit.window, self.windows_heard_of.get(commit.worker, 0))
            if commit.number >= self.number:
                self.rows_heard_of += 0 if commit.number in self._arrived else commit.rows
                self._arrived[commit.number] = commit

    def fill_in(self, summaries: Mapping[int, bytes], workers: Collection[int]) -> None:
        """The centre's summaries stand in for the reports that these workers will never send."""
        self.add(commit for commit in self._unreported(summaries) if commit.worker in workers)

    def step(self) -> CommitRecord | None:
        """Make the next commit the `last`, if it has arrived."""
        if commit := self._arrived.pop(self.number, None):
            self.number, self.rows, self.last = self.number + 1, self.rows + commit.rows, commit
            if commit.window:
                self._windows_followed[commit.worker] = commit.window
        return commit

    def state(self, summaries: Mapping[int, bytes], before: int) -> StreamState:
        """The state from which a new stream knows all the commits whose numbers are below `before`."""
        known = [*self._arrived.values(), *self._unreported(summaries)]
        return StreamState(self.number, self.rows, self.last, [commit for commit in known if commit.number < before])

    def _unreported(self, summaries: Mapping[int, bytes]) -> list[CommitRecord]:
        return [from_summary(number, data) for number, data in summaries.items() if number not in self._arrived]


class Kept(NamedTuple):
    """All that a centre can be made again from."""

    snapshot: AsynchronousSnapshot
    rows: SavedRows
    logged: CommitTotals


class CentreSupervisor:
    """Starts every worker alike: its earlier processes are fenced off, and the centre says where it goes on.

    If the centre is lost, it is made again from what is `kept`, and all the workers are started again.
    """

    def __init__(
        self,
        group: WorkerGroup,
        log: CommitLog,
        backlog: Backlog,
        dispatcher: Dispatcher,
        kept: Kept,
        orders: Orders,
        saver: CentreRowSaver,
        gain: float,
    ) -> None:
        self._saver, self.kept, self.gain = saver, kept, gain
        self.rebuilds = 0
        self._heard_of, self._is_quiet = 0, False  # the rows at the last tick, and whether those were no news
        self._dispatcher, self._schedule_table = dispatcher, dispatcher.schedule_table
        self._rebuilt_at = -1  # the commits of the snapshot that the centre was last made again from
        self._group, self._log, self._backlog, self._orders = group, log, backlog, orders
        self._tokens = count(1)
        self._started: set[int] = set()
        self._resting: dict[int, ShareDone] = {}
        try:
            self._create_centre()
        except LostError as error:
            self._rebuild(error)

    @property
    def snapshot(self) -> AsynchronousSnapshot:
        return self.kept.snapshot

    @property
    def rows(self) -> SavedRows:
        return self.kept.rows

    @property
    def done(self) -> dict[int, ShareDone]:
        """The workers that are at the end of their present schedules."""
        lengths = self._schedule_table.lengths
        return {rank: done for rank, done in self._resting.items() if done.windows == lengths[rank]}

    def is_current(self, centre: CentreState) -> bool:
        """Whether `centre` holds just the commits that have been followed, and agrees with the schedules."""
        fits_schedules = centre.commits > self._rebuilt_at or centre is self.snapshot.centre
        return fits_schedules and self.stream.has_followed(centre.stored[0])

    def handle(self, event: Event) -> None:
        match event:
            case FromWorker(report=Commits() as report):
                self.stream.add(report.commits)
                self._dispatcher.hear(event.rank, report.commits)
                self.balance([event.rank, *self.done], report.commits[-1].seconds)
            case FromWorker(report=FetchFailed() as failed_fetch):
                self._mending(lambda: self._dispatcher.rescue(event.rank, failed_fetch, self._revise))
            case FromWorker(report=AtSyncPoint() as sync_point):
                self._backlog.add(sync_point)
            case FromWorker(report=ShareDone() as done):
                self._resting[event.rank] = done
            case FromWorker(report=WarmedUp()):
                self._may_start = range(self._group.size)
                self._mending(self._start_workers)
            case FromWorker(report=Ready() as ready):
                self._dispatcher.welcome(event.rank, ready)
                self._mending(self._start_workers)
            case FromWorker(report=Cut()):
                self._group.regroup()
                self._mending(lambda: self._stop(list(self._group.ready)))
                self._mending(self._start_workers)
            case Lost(ranks=ranks):
                self._mending(lambda: self._stop(ranks))
            case Tick():  # which also shows that the server is there
                self._is_quiet, self._heard_of = self._heard_of == self.stream.rows_heard_of, self.stream.rows_heard_of
                self._forget()

    def balance(self, takers: Collection[int], now: float) -> None:
        if len(self._may_start) > 1:
            self._mending(lambda: self._dispatcher.balance(takers, now, self._revise))

    def follow(self, stops_at: float = math.inf) -> None:
        """Take the next commit, or else an event. The workers wait once the centre has had `stops_at` rows."""
        if commit := self.stream.step():
            if not self._schedule_table.agrees_with(commit):
                return self._rebuild(LostError(_WENT_BACK))
            self._log.add(commit)
            self._backlog.discard(commit.number - 1)  # which is still there if its sync point was passed before a fault
            if self.stream.number % _FORGET_EVERY == 0:
                self._forget()
        elif len(self.done) == self._group.size:
            self._rebuild(LostError(_WENT_BACK))
        elif self._is_quiet and stops_at < math.inf:
            self._is_quiet = False
            self._mending(lambda: self._check_not_stuck(stops_at))
        else:
            self._group.listen()

    def read(self) -> CentreState:
        while True:
            try:
                return self._read()
            except LostError as error:
                self._rebuild(error)

    def await_rest(self) -> None:
        """Return once each worker has been between two windows, and has reported all its commits."""
        self._group.ask(GiveSmallValues([], []), SmallValues, everyone=False)

    def save_rows(self) -> SavedRows | None:
        """The tables as they are now. None if the centre was found lost, and has gone back to the snapshot."""
        try:
            return self._saver.save(self._centre)
        except LostError as error:
            self._rebuild(error)
            return None

    def take_snapshot(self) -> None:
        self._mending(lambda: self._keep(self._read()))

    def go_back(self, command: GoBack) -> None:
        """Undo all that came after what is `kept`. That is no failure."""
        self._mending(lambda: self._begin_again(command))

    def finish(self, rows: int) -> None:
        """Wait until every shard has had all the rows. The snapshot then holds the final centre."""
        while True:
            if self.stream.rows < rows:
                self.follow()
            elif len(self.done) < self._group.size:
                self._group.listen()
            else:
                try:
                    return self._keep(self._read(), rows)
                except LostError as error:
                    self._rebuild(error)

    def _read(self) -> CentreState:
        return CentreState(self._centre.shards, [self._centre.read(i) for i in range(len(self._centre.shards))])

    def _keep(self, centre: CentreState, rows: int | None = None) -> None:
        """The snapshot becomes that centre, with the tables as they are now. Each shard must have had the `rows`."""
        self._check_not_behind(centre.stored[0])
        stream = self.stream.state(self._centre.summaries(self.stream.number), centre.commits)
        saved = self._saver.save(self._centre)
        centre = saved.within(centre)
        lacks_commits = stream.number + len(stream.ahead) < centre.commits
        if lacks_commits or (rows is not None and any(stored.rows != rows for stored in centre.stored)):
            raise LostError(_WENT_BACK)
        self.kept = Kept(replace(self.snapshot, centre=centre, stream=stream), saved, self._log.totals())

    def _check_not_behind(self, first_shard: Stored) -> None:
        if self.stream.is_ahead_of(first_shard):
            raise LostError(_WENT_BACK)

    def _check_not_stuck(self, stops_at: float) -> None:
        """Workers that wait for the driver cannot notice that the centre has gone back, so it has to look itself."""
        self._check_not_behind(first_shard := self._centre.read(0))
        if first_shard.rows >= stops_at:
            generation = self._group.generation
            self.await_rest()
            if self._group.generation == generation and self.stream.lacks_next(first_shard):
                raise LostError(_WENT_BACK)

    def _revise(self, rank: int, revision: int) -> list[int]:
        """The worker's windows in each shard, and in the snapshot too: Redis may have lost commits unnoticed."""
        kept = (stored.windows.get(rank, 0) for stored in self.snapshot.centre.stored)
        return [*self._centre.revise(rank, revision), *kept]

    def _forget(self) -> None:
        self._mending(lambda: self._centre.forget(self.stream.number))

    def _start_workers(self) -> None:
        """Start each worker that is ready, as far as the warm-up allows."""
        for rank in sorted(self._group.ready.keys() - self._started):
            if rank in self._may_start:
                token = next(self._tokens)
                if (position := self._centre.fence(rank, token)) < self.stream.windows_heard_of.get(rank, 0):
                    self._check_not_behind(self._centre.read(0))  # else its last window reached only some shards
                schedule = self._dispatcher.start(rank, position)
                self._group.launcher.send(rank, replace(self._orders(rank, token, schedule), gain=self.gain))
                self._started.add(rank)

    def _stop(self, ranks: list[int]) -> None:
        """Make sure that these workers commit no more, and learn of what they did not report."""
        self._started.difference_update(ranks)
        self._dispatcher.stop(ranks)
        for rank in ranks:
            self._resting.pop(rank, None)
            self._centre.fence(rank, next(self._tokens))
        self._check_not_behind(self._centre.read(0))
        self.stream.fill_in(self._centre.summaries(self.stream.number), ranks)

    def _mending(self, action: Callable[[], None]) -> None:
        """If `action` finds the centre lost, rebuild it. That restarts all workers, so `action` is not repeated."""
        try:
            action()
        except LostError as error:
            self._rebuild(error)

    def _rebuild(self, error: LostError) -> None:
        while True:
            self.has_centre = False
            self._group.failed("centre", str(error))
            try:
                self._begin_again()
                break
            except LostError as again:
                error = again
        self._group.recovered(f"The central variable went back to commit {self.snapshot.centre.commits}.")

    def _begin_again(self, command: GoBack | None = None) -> None:
        self.has_centre, self.rebuilds = False, self.rebuilds + 1
        self._group.regroup()
        if command:
            self._group.broadcast(command)
        self._log.rewind(self.kept.logged)
        self._rebuilt_at = self.snapshot.centre.commits
        self._backlog.keep_only(range(self.snapshot.centre.commits))
        self._create_centre()

    def _create_centre(self) -> None:
        self.made_from = self.snapshot.centre.stored[0].commits, self.snapshot.centre.stored[0].rows
        self._centre = self._group.launcher.create_centre(self.snapshot.centre)
        self._saver.fill(self._centre, self.rows)
        self.stream, self.has_centre = CommitStream(self.snapshot.stream), True
        self._started, self._resting = set(), {}
        self._dispatcher.stop(range(self._group.size))
        self._may_start = range(1 if self.snapshot.warmup_steps else self._group.size)
        self._start_workers()
