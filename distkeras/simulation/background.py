"""A call that runs beside a simulated worker."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from greenlet import getcurrent

from distkeras.simulation.link import SimulatedLink
from distkeras.simulation.scheduler import Scheduler

T = TypeVar("T")


class SimulatedPending(Generic[T]):
    """`workers.context.Pending`."""

    def __init__(self, call: Callable[[], T], scheduler: Scheduler, link: SimulatedLink) -> None:
        self._call, self._scheduler, self._link = call, scheduler, link
        self._outcome: Future[T] = Future()
        self._waiters: list[Any] = []
        self._process = scheduler.spawn(self._run, scheduler.now)

    def result(self) -> T:
        self._join()
        return self._outcome.result()

    def cancel(self) -> None:
        if not self._outcome.done() and not self._scheduler.is_closed:
            self._link.cancelled.add(self._process)
            self._link.wake()
            self._join()

    def _join(self) -> None:
        while not self._outcome.done():
            self._scheduler.wait(self._waiters)

    def _run(self) -> None:
        try:
            self._outcome.set_result(self._call())
        except Exception as error:
            self._outcome.set_exception(error)
        self._link.cancelled.discard(getcurrent())
        self._scheduler.notify(self._waiters)
