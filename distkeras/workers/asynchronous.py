"""The worker of the asynchronous trainers: a window of local steps, a commit, and again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.backends.protocols import LocalReplica
from distkeras.protocol.centre import CommitRecord, summary
from distkeras.protocol.commands import Allow, Command, GiveState, Question, Restore, Start
from distkeras.protocol.reports import AtMark, Commits, Given, Reply, ShareDone, WarmedUp
from distkeras.protocol.snapshots import Arrays, WorkerState
from distkeras.staleness import Commit, Rule
from distkeras.transport.centre import Centre
from distkeras.workers.commits import Committer, NotFinite
from distkeras.workers.context import WorkerContext
from distkeras.workers.worker import Worker

_LONGEST_PAUSE = 0.02  # seconds between looks at the clocks, while held back by `max_staleness`


@dataclass(frozen=True)
class AsynchronousScheme:
    rule: Rule
    window: int
    max_staleness: int | None
    warmup_steps: int
    ramp: int = 0  # if set, a worker's windows grow from 1 step to `window`, by one step after this many commits
    adapt_optimizer: Callable[[Any], Any] | None = None
    combines = False

    def steps_in(self, number: int) -> int:
        """The length of a worker's window, given how many it has committed."""
        return min(self.window, 1 + number // self.ramp) if self.ramp else self.window

    def steps_the_model(self, workers: int) -> bool:
        """Only if a lone worker's commit puts the centre where that worker is. The rule is tried on one."""
        start, end = np.ones(1, np.float32), np.full(1, 1.5, np.float32)
        kinds = self.rule.centre_state, self.rule.worker_state
        shared, own = ({name: np.zeros_like(start) for name in names} for names in kinds)
        commit = Commit(centre=start, start=start, end=end, window=self.window, centre_state=shared, worker_state=own)
        return workers == 1 and np.allclose(self.rule.apply(commit).centre, end)

    def worker(self, context: WorkerContext) -> AsynchronousWorker:
        return AsynchronousWorker(context, self)


class AsynchronousWorker(Worker[LocalReplica]):
    """Trains from its `Start` to the end of its share, and obeys the driver between windows."""

    advice = (
        "Lower the learning rate or `communication_window`, use fewer workers, set `max_staleness` or "
        "`warmup_steps`, or choose a trainer that allows for staleness, such as Forecast or ADAG."
    )
    _committer: Committer
    _orders: Start

    def __init__(self, context: WorkerContext, scheme: AsynchronousScheme) -> None:
        super().__init__(context, context.replicas.local())
        self._scheme = scheme
        self._centre: Centre | None = None
        self._rule_state: Arrays = {}
        self._unreported: list[CommitRecord] = []
        self._origin = 0.0
        self._next_mark = 0
        self._allowed_rows = math.inf

    def traffic(self) -> tuple[int, int]:
        return (self._centre.bytes_in, self._centre.bytes_out) if self._centre else (0, 0)

    def obey(self, command: Command) -> None:
        match command:
            case Start():
                self._train(command)
            case Allow():
                self._allowed_rows = command.rows
            case _:
                super().obey(command)

    def answer(self, question: Question) -> Reply:
        return Given(own=self.own_state()) if isinstance(question, GiveState) else super().answer(question)

    def restore(self, command: Restore) -> None:
        super().restore(command)
        if command.counts:
            self.steps_taken, self.rows_trained = command.counts

    def own_state(self) -> WorkerState:
        rule = {name: values.copy() for name, values in self._rule_state.items()}
        return replace(super().own_state(), optimizer=self.replica.optimizer_state(), rule=rule)

    def restore_own(self, own: WorkerState) -> None:
        super().restore_own(own)
        self._rule_state = {name: values.copy() for name, values in own.rule.items()}

    def _train(self, orders: Start) -> None:
        """From the first window that has not reached every shard."""
        self._orders, self._origin = orders, self.environment.now() - orders.seconds
        self._unreported, self._next_mark = [], 0
        self._centre = centre = self._centre or self.environment.open_centre(orders.shards)
        centre.token, centre.gives_windows = orders.token, orders.checkpoints
        warming = bool(orders.warmup_steps) and self.rank == 0
        windows = self._windows(orders.epochs, orders.warmup_steps * warming)
        self._skip(islice(windows, orders.committed))
        like, scheme = {"trainable": self.weights, "moving": self.replica.moving()}, self._scheme
        self._committer = Committer(centre, like, scheme.rule, self.rank, self.assignment.workers, scheme.window)
        self._rule_state = self._committer.go_on(orders.committed, self._rule_state)
        clock = centre.tick(self.rank, None)
        self._pull(centre)
        self.replica.set_moving(self._committer.start["moving"])
        for window, alone in windows:
            if warming and not alone:
                self._end_warm_up()
                warming = False
            lead = self._await_turn(centre, clock)
            self._train_window(window, alone, lead)
            self._book_communication(centre)
            clock += 1
        if warming:
            self._end_warm_up()
        self._report()
        centre.leave(self.rank)
        self.report(ShareDone(self.steps_taken, self.rows_trained))

    def _windows(self, epochs: Sequence[int], warmup_steps: int) -> Iterator[tuple[list[np.ndarray], bool]]:
        """The batches of each window, and whether it belongs to the warm-up. Every attempt gets the same."""
        number = 0
        for first, last in pairwise(epochs):
            batches = chain.from_iterable(map(self.training.batches, range(first, last)))
            for part, alone in ((islice(batches, warmup_steps * (first == epochs[0])), True), (batches, False)):
                while window := list(islice(part, self._scheme.steps_in(number))):
                    number += 1
                    yield window, alone

    def _skip(self, windows: Iterator[tuple[list[np.ndarray], bool]]) -> None:
        counted, self.steps_taken, self.rows_trained = self.steps_taken, 0, 0
        for window, _ in windows:
            self.steps_taken += len(window)
            self.rows_trained += sum(map(len, window))
        if self.steps_taken != counted:
            self.replica.skip_steps(self.steps_taken - counted)

    def _end_warm_up(self) -> None:
        self._report()
        self.report(WarmedUp())

    def _await_turn(self, centre: Centre, clock: int) -> int:
        """Wait while more than `max_staleness` windows ahead of the slowest worker. Returns the lead."""
        bound, pause = self._scheme.max_staleness, 0.0
        while True:
            self._heed_the_driver()
            lead = clock - centre.tick(self.rank, clock)
            self.lap("communication")
            if bound is None or lead <= bound:
                break
            self._report()
            pause = min(max(2 * pause, 0.001), _LONGEST_PAUSE)
            self.environment.sleep(pause)
            self.lap("waiting")
        if pause:
            self._pull(centre)  # take in what was waited for
        return lead

    def _heed_the_driver(self) -> None:
        """Obey what has come, and wait if the driver is too far behind. So do the others, so no pull is needed."""
        while True:
            if command := self.link.poll():
                self.obey(command)
            elif self._committer.rows_seen >= self._allowed_rows:
                self._report()
                self.link.wait()
                self.lap("waiting")
            else:
                return

    def _pull(self, centre: Centre) -> None:
        self._committer.pull()
        self._book_communication(centre)

    def _train_window(self, batches: list[np.ndarray], alone: bool, lead: int) -> None:
        committer, marks, rows = self._committer, self._orders.marks, sum(map(len, batches))
        weights, metrics, loss = self.train_locally(committer.start["trainable"], batches)
        window = committer.windows + 1
        end = {"trainable": weights, "moving": self.replica.moving()}
        brief = summary(self.rank, window, rows, lead, committer.pulled_at, loss, self._elapsed(), metrics)
        try:
            receipt = committer.commit(end, rows, brief, alone=alone)
        except NotFinite:
            raise self.diverged("The weights stopped being finite") from None
        if receipt is None:  # the first shard had this window from an earlier attempt, and the driver knows of it
            return
        staleness = receipt.staleness_steps, receipt.staleness_distance, receipt.scale
        record = CommitRecord(receipt.number, self.rank, rows, loss, metrics, self._elapsed(), lead, *staleness, window)
        self._unreported.append(record)
        before, after = receipt.rows_before, receipt.rows_before + rows
        if marks.next_after(before) <= after:  # the driver wants to see the centre as it is now
            ends_epoch = before // marks.epoch_rows != after // marks.epoch_rows
            centre = committer.last_seen(whole=ends_epoch and self._orders.checkpoints)
            self.report(AtMark(centre, self.replica.counters(), self.replica.optimizer_state() if ends_epoch else {}))
        if after >= self._next_mark or self.report_is_due():  # the driver needs every commit up to a mark
            self._next_mark = marks.next_after(after)
            self._report()

    def _elapsed(self) -> float:
        return self.environment.now() - self._origin

    def _book_communication(self, centre: Centre) -> None:
        self.seconds["communication"] += self.lap() - centre.queued_seconds
        self.seconds["waiting"] += centre.queued_seconds
        centre.queued_seconds = 0.0

    def _report(self) -> None:
        if self._unreported:
            self.report(Commits(self._unreported))
            self._unreported = []
