"""What a Spark task gives its worker: the clock, the transports, and threads for calls that run beside it."""

from __future__ import annotations

import math
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from distkeras.centre.base import Centre
from distkeras.centre.redis.address import RedisAddress
from distkeras.centre.redis.centre import RedisCentre
from distkeras.protocol.centre import Shard
from distkeras.transport.collectives import Exchange, SocketExchange
from distkeras.transport.control import WorkerLink
from distkeras.transport.devices import DeviceExchange
from distkeras.transport.network import Network
from distkeras.transport.queues import Interrupted
from distkeras.work_stealing.row_server import RowServer, Serve, SocketRowServer

T = TypeVar("T")
_THREADS = 256  # they start as they are needed: one for a commit, and one for each further Redis server


@dataclass(frozen=True)
class Running(Generic[T]):
    """A call in a background thread. It implements `workers.context.Pending`."""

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
        """Start a call. If a background call starts it, cancelling that one cancels this one too."""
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


def peak_memory() -> float:
    """The most bytes that this process has held in memory, or NaN on Windows. Only Linux can reset it between runs."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class TaskEnvironment:
    """`WorkerEnvironment` for a real process. What it opens is closed by `stack`."""

    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)
    peak_memory = staticmethod(peak_memory)

    def __init__(
        self, stack: ExitStack, link: WorkerLink, network: Network, redis: RedisAddress | None, rank: int
    ) -> None:
        self._stack, self.link, self._network, self._redis, self._rank = stack, link, network, redis, rank
        self.host, self._background = socket.gethostname(), stack.enter_context(closing(Background()))
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak of an earlier run

    def open_exchange(self, workers: int) -> Exchange:
        exchange = SocketExchange(self._rank, workers, self._network, self._check)
        self.link.while_idle = lambda: exchange.check_peers() if self._background.is_at_rest() else None
        return self._stack.enter_context(closing(exchange))

    def open_devices(self, exchange: Exchange) -> DeviceExchange:
        return self._stack.enter_context(closing(DeviceExchange(exchange, self._network, self._check)))

    def open_centre(self, shards: Sequence[Shard]) -> Centre:
        assert self._redis is not None
        who = f"Worker {self._rank} on {self.host}"
        return self._stack.enter_context(closing(RedisCentre(self._redis, shards, who, self._check)))

    def open_row_server(self, workers: int, serve: Serve) -> RowServer:
        return self._stack.enter_context(closing(SocketRowServer(self._network, workers, serve, self._check)))

    def start(self, call: Callable[[], T]) -> Running[T]:
        return self._background.start(call)

    def _check(self) -> None:
        self._background.check()
        self.link.check()
