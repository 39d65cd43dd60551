"""Virtual time. Each worker is a greenlet, so its code blocks as it does on Spark, and only one runs at once."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import count

from greenlet import getcurrent, greenlet

from distkeras.errors import RunError


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self._driver = getcurrent()
        self._due: list[tuple[float, int, greenlet]] = []
        self._order = count()  # ties go to whoever asked first
        self._processes: dict[greenlet, None] = {}
        self.is_closed = False

    def spawn(self, function: Callable[[], None], at: float) -> greenlet:
        process = greenlet(function, self._driver)
        self._processes[process] = None
        self._wake(process, at)
        return process

    def step(self) -> None:
        """Run the next process until it waits. What it raises comes out here."""
        if not self._due:
            raise RunError("The simulation cannot go on: every worker is waiting for another.")
        self.now, _, process = heapq.heappop(self._due)
        process.switch()
        if process.dead:
            del self._processes[process]

    def run_for(self, seconds: float) -> None:
        """Let that much time pass. This is the driver's `sleep`."""
        until = self.now + seconds
        while self._due and self._due[0][0] <= until:
            self.step()
        self.now = until

    def sleep(self, seconds: float) -> None:
        self._wake(getcurrent(), self.now + seconds)
        self._driver.switch()

    def wait(self, waiters: list[greenlet]) -> None:
        """Wait until `notify` is called with the same list."""
        waiters.append(getcurrent())
        self._driver.switch()

    def notify(self, waiters: list[greenlet]) -> None:
        for process in waiters:
            self._wake(process, self.now)
        waiters.clear()

    def close(self) -> None:
        self.is_closed = True
        for process in list(self._processes):
            process.throw()

    def _wake(self, process: greenlet, at: float) -> None:
        heapq.heappush(self._due, (at, next(self._order), process))
