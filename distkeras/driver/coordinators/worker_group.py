"""The workers as a coordinator deals with them: who is there, what they were asked, and what has been lost."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from distkeras.driver.launcher import Launcher
from distkeras.driver.reporting.progress import logger
from distkeras.errors import DataError, RunError, error_from
from distkeras.protocol.commands import Ask, Command, Finish, Question, Regroup
from distkeras.protocol.reports import Answer, Cut, Event, Failed, Finished, FromWorker, Lost, Ready, Reply, Stalled
from distkeras.workers.plan import Plan

_FREE_LOSSES = 2  # of one worker in one recovery: Spark's first re-run dies too if its shuffle files are gone
R = TypeVar("R", bound=Reply)


class Failures:
    """Counts faults against `max_failures`.

    One fault has many signs: a dead executor takes its workers, their connections and often the job. So all
    that goes wrong until the run has recovered counts once, unless it keeps happening.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._count = limit, 0
        self._signs: Counter[int | str] = Counter()

    def add(self, what: int | str, text: str) -> None:
        """`what` was lost: a worker's rank, "connection", "centre" or "job"."""
        first = not self._signs
        if what == "job":
            self._signs = Counter({what: self._signs[what]})
        self._signs[what] += 1
        self._count += first or self._signs[what] > (_FREE_LOSSES if isinstance(what, int) else 1)
        if self._count > self._limit:
            raise RunError(f"The run gave up at failure {self._count}, as `max_failures` is {self._limit}. {text}")

    def end_recovery(self) -> bool:
        """Whether there was anything to recover from."""
        signs, self._signs = self._signs, Counter()
        return bool(signs)


class Stalls:
    """Warns of workers that make no progress. They may only be slow, so it replaces them only after `deadline`."""

    def __init__(self, launcher: Launcher, deadline: float | None) -> None:
        self._launcher, self._deadline = launcher, deadline
        self._told: defaultdict[int, float] = defaultdict(float)  # each worker's longest stall that was warned of

    def forget(self, rank: int) -> None:
        """Call this when a worker is ready, so that a slow start does not put off the warning of a hang."""
        self._told.pop(rank, None)

    def handle(self, stall: Stalled) -> None:
        how = f"has made no progress for {stall.seconds:.0f} s {stall.where}"
        if self._deadline is not None and stall.seconds >= self._deadline:
            self._launcher.replace(stall.ranks, f"{how}, and `stall_timeout` is {self._deadline:g} s")
        elif any(stall.seconds >= 2 * self._told[rank] for rank in stall.ranks):
            self._told.update(dict.fromkeys(stall.ranks, stall.seconds))
            one, *more = stall.ranks
            who = f"workers {stall.ranks}, each of which" if more else f"worker {one}, which"
            text = f"The run is waiting for {who} {how}."
            if self._deadline is None:
                text += " It may just be slow. To give it a deadline, set `ClusterOptions(stall_timeout=...)`."
            logger.warning(text)
            warnings.warn(text, stacklevel=2)


@dataclass
class _Asked:
    ask: Ask
    replies: dict[int, Reply] = field(default_factory=dict)


class WorkerGroup:
    """A new *generation* begins whenever the workers are told to drop their work. Older reports are ignored.

    `handle` is given every event but answers and stalls. `record` is given the kind and the text of each fault.
    """

    def __init__(
        self,
        launcher: Launcher,
        max_failures: int,
        stall_timeout: float | None,
        handle: Callable[[Event], None],
        record: Callable[[str, str], None],
    ) -> None:
        self.launcher, self.size, self._handle, self._record = launcher, launcher.workers, handle, record
        self._failures, self._stalls = Failures(max_failures), Stalls(launcher, stall_timeout)
        self.generation = 0
        self.ready: dict[int, Ready] = {}  # the workers that have their rows
        self._first_ready: dict[int, Ready] = {}
        self._numbers = count()
        self._asked: _Asked | None = None

    @property
    def is_whole(self) -> bool:
        return len(self.ready) == self.size

    @property
    def question(self) -> Question | None:
        """The question whose answers are awaited."""
        return self._asked.ask.question if self._asked else None

    def broadcast(self, command: Command) -> None:
        for rank in sorted(self.ready):
            self.launcher.send(rank, command)

    def ask(self, question: Question, kind: type[R], *, everyone: bool = True) -> dict[int, R]:
        """The workers' replies, in their order. Unless `everyone` is needed, absent workers are not waited for."""
        self._asked = asked = _Asked(Ask(next(self._numbers), question))
        try:
            self.broadcast(asked.ask)
            while not asked.replies.keys() >= (set(range(self.size)) if everyone else self.ready.keys()):
                self.listen()
        finally:
            self._asked = None
        in_order = sorted(asked.replies.items())
        replies: dict[int, R] = {rank: reply for rank, reply in in_order if isinstance(reply, kind)}
        if len(replies) < len(asked.replies):
            raise RunError(f"A worker answered {type(question).__name__} with something other than {kind.__name__}.")
        return replies

    def await_everyone(self) -> list[Ready]:
        while not self.is_whole:
            self.listen()
        return [self.ready[rank] for rank in range(self.size)]

    def relaunch(self, plan: Plan, text: str) -> None:
        """Before training, start the workers again with a plan that routes more rows, and wait for them."""
        self.launcher.relaunch(plan, text)
        while self._first_ready:  # until the driver has heard that the old ones are gone
            self.listen()
        self.await_everyone()

    def finish(self) -> dict[int, Finished]:
        """Get the last report of each worker that is left. The driver has the model, so a loss no longer matters."""
        return self.ask(Finish(), Finished, everyone=False)

    def listen(self) -> None:
        """Take in one event."""
        match event := self.launcher.receive():
            case FromWorker(report=Failed() as failure):
                raise error_from(f"Worker {event.rank}", failure.error, failure.text)
            case FromWorker(report=Ready()) if isinstance(self.question, Finish):
                pass  # it has done nothing to report
            case FromWorker(report=Ready() as ready):
                self._welcome(event.rank, ready)
                self._pass_on(event)
                self._ask_again(event.rank)
            case FromWorker() if event.generation != self.generation:
                pass
            case FromWorker(report=Answer() as answer):
                if self._asked and answer.question == self._asked.ask.number:
                    self._asked.replies[event.rank] = answer.reply
            case FromWorker(report=Cut() as cut):
                self.failed("connection", cut.text)
                self._pass_on(event)
            case Lost():
                for rank in event.ranks:
                    self.ready.pop(rank, None)
                if event.what == "more_rows":
                    self._first_ready.clear()
                self.failed(event.what, event.text)
                self._pass_on(event)
            case Stalled():
                self._stalls.handle(event)
            case _:
                self._pass_on(event)

    def regroup(self) -> None:
        self.generation += 1
        self.broadcast(Regroup(self.generation))
        for rank in sorted(self.ready):
            self._ask_again(rank)

    def failed(self, what: int | str, text: str) -> None:
        if what == "resize" or what == "more_rows":
            return self._record(what, text)
        self._record(f"lost_{'worker' if isinstance(what, int) else what}", text)
        if not isinstance(self.question, Finish):
            self._failures.add(what, text)

    def end_recoveries(self) -> None:
        """From now on any fault raises."""
        self._failures = Failures(0)

    def recovered(self, text: str) -> None:
        if self._failures.end_recovery():
            self._record("recovery", text)

    def _pass_on(self, event: Event) -> None:
        if not isinstance(self.question, Finish):
            self._handle(event)

    def _welcome(self, rank: int, ready: Ready) -> None:
        first = self._first_ready.setdefault(rank, ready)
        if (first.training, first.validation) != (ready.training, ready.validation):
            raise DataError(
                f"Worker {rank} was run again after a fault, and was given other rows than before, so the DataFrame's "
                "source is not deterministic. Write it to a table or checkpoint it, and train on that."
            )
        self.ready[rank] = ready
        self._stalls.forget(rank)
        self.launcher.send(rank, Regroup(self.generation))

    def _ask_again(self, rank: int) -> None:
        if self._asked and rank not in self._asked.replies:
            self.launcher.send(rank, self._asked.ask)
