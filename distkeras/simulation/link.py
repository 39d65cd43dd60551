"""The control link in virtual time, on which messages take none."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from greenlet import getcurrent

from distkeras.protocol.commands import Command
from distkeras.protocol.reports import Answer, FromWorker, Report
from distkeras.simulation.fabric import Moment, Passing
from distkeras.simulation.scheduler import Scheduler
from distkeras.transport.inbox import Inbox, Interrupted


class SimulatedLink:
    """`workers.context.Link`."""

    def __init__(self, rank: int, scheduler: Scheduler, hear: Callable[[FromWorker], None], passing: Passing) -> None:
        self._rank, self._scheduler, self._hear, self._passing = rank, scheduler, hear, passing
        self._arrived: deque[Command] = deque()
        self._inbox = Inbox()
        self._waiters: list[Any] = []
        self.cancelled: set[Any] = set()  # greenlets in the background that are to end

    def deliver(self, command: Command) -> None:
        """For the driver."""
        self._arrived.append(command)
        self.wake()

    def wake(self) -> None:
        self._scheduler.notify(self._waiters)

    def doze(self) -> None:
        """Until a command comes, or `wake` is called."""
        self._scheduler.wait(self._waiters)

    def send(self, report: Report, generation: int) -> None:
        self._passing(Moment.REPORT)
        sent = deepcopy(report) if isinstance(report, Answer) else report  # which may hold the live weights
        self._hear(FromWorker(self._rank, generation, sent))

    def receive(self) -> Command:
        self.wait()
        return self._inbox.pop()

    def wait(self) -> None:
        while not self._take_in():
            self.doze()

    def poll(self) -> Command | None:
        self.check()
        return self._inbox.pop() if self._inbox else None

    def check(self) -> None:
        if getcurrent() in self.cancelled:
            raise Interrupted
        self._take_in().check()

    def progressed(self) -> None:
        pass

    def _take_in(self) -> Inbox:
        self._inbox.check_end()
        while self._arrived:
            self._inbox.add(self._arrived.popleft())
        return self._inbox
