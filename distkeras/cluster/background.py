"""Calls that run beside a worker, in threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Generic, TypeVar

from distkeras.transport.inbox import Interrupted

T = TypeVar("T")
_THREADS = 256  # they start as they are needed: one for a commit, and one for each further Redis server


@dataclass(frozen=True)
class Running(Generic[T]):
    """`workers.context.Pending`."""

    future: Future[T]
    cancelled: threading.Event
    untaken: set[Future]

    def result(self) -> T:
        try:
            return self.future.result()
        finally:
            self.untaken.discard(self.future)

    def cancel(self) -> None:
        self.cancelled.set()
        wait([self.future])
        self.untaken.discard(self.future)


class Background:
    def __init__(self) -> None:
        self._pool, self._own = ThreadPoolExecutor(_THREADS, "exchange"), threading.local()
        self._untaken: set[Future] = set()

    def is_at_rest(self) -> bool:
        """Raises what a call has failed with, since an idle worker may never ask for its result."""
        futures = list(self._untaken)
        for future in (finished := [future for future in futures if future.done()]):
            if error := future.exception():
                self._untaken.discard(future)
                raise error
        return len(finished) == len(futures)

    def start(self, call: Callable[[], T]) -> Running[T]:
        """It is cancelled with the call that starts it."""
        cancelled = threading.Event()
        flags = [*getattr(self._own, "flags", ()), cancelled]

        def run() -> T:
            self._own.flags = flags
            return call()

        self._untaken.add(future := self._pool.submit(run))
        return Running(future, cancelled, self._untaken)

    def check(self) -> None:
        """Raises in the thread of a call that has been cancelled."""
        if any(flag.is_set() for flag in getattr(self._own, "flags", ())):
            raise Interrupted

    def close(self) -> None:
        self._pool.shutdown()
