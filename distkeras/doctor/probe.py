"""The task that looks around an executor. What it sees goes back through Spark, even where its sockets fail."""

from __future__ import annotations

import os
import platform
import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import msgspec
import zmq
from pyspark import TaskContext

from distkeras import backends
from distkeras.centre.redis.address import RedisAddress
from distkeras.centre.redis.centre import try_out
from distkeras.errors import DistKerasError, LostError
from distkeras.spark.job.environment import peak_memory
from distkeras.spark.job.gpus import cards_of_executor, configure_backend
from distkeras.spark.session.base import Batches
from distkeras.transport.network import Network
from distkeras.transport.sealing import Envelope
from distkeras.transport.sockets import Sockets

CONNECT_SECONDS = 3.0
MEETING_SECONDS = 8.0  # for which the driver waits for the other tasks, once one has called in
_PEERS = "doctor"  # the link between tasks, which carries nothing. They open it before they have the secret


class Seen(msgspec.Struct):
    host: str
    versions: dict[str, str] = {}
    failure: str = ""  # of loading the backend
    memory: int = 0  # bytes that the machine or the container has; 0 if the system does not say
    resident: float = 0  # bytes that this process takes, with Keras loaded
    gpus_given: int = 0
    gpus_found: int = 0  # by the backend, once the task has taken its own
    gpus_there: int = 0  # of which the executor could take one
    endpoint: str = ""  # where it listened for its peers
    cannot_listen: str = ""
    reaches_driver: bool = False
    peers: dict[str, bool] = {}  # whether it reached each
    redis_failure: str = ""
    reaches_redis: bool | None = None  # None if it has not tried


def versions() -> dict[str, str]:
    """The versions of the modules that this process loads, which need not be the ones that pip lists."""
    modules = {"PySpark": "pyspark", "Keras": "keras", backends.in_use(): backends.in_use()}
    modules |= {"NumPy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow", "pyzmq": "zmq"}
    found = {name: str(import_module(each).__version__) for name, each in modules.items()}
    return {"Python": platform.python_version()} | found


@dataclass(frozen=True)
class Probe:
    network: Network
    driver: str  # its endpoint
    redis: Envelope[RedisAddress | None]

    def __call__(self, batches: Batches) -> bytes:
        seen = Seen(socket.gethostname(), memory=_memory())
        with closing(Sockets(self.network, 64)) as sockets:
            secret = self._meet(sockets, seen)
        if secret is not None and (redis := self.redis.open(self.network, secret)[1]):
            _try_redis(redis, seen)
        _load_backend(seen)
        return msgspec.msgpack.encode(seen)

    def _meet(self, sockets: Sockets, seen: Seen) -> str | None:
        """Tell the driver where this task listens, hear where the others do, and try them.

        Returns the secret that the driver has sent, or None if it was not heard.
        """
        try:
            advertised, own = self.network.worker_hosts()
            seen.endpoint = f"tcp://{advertised}:{sockets.listen(zmq.PULL, own, _PEERS)[1]}"
        except (DistKerasError, OSError) as error:
            seen.cannot_listen = str(error)
        driver = sockets.connect(zmq.DEALER, self.driver)
        seen.reaches_driver = driver.made(int(1000 * CONNECT_SECONDS))
        if not seen.reaches_driver:
            return None
        driver.socket.send_string(seen.endpoint)
        if not driver.socket.poll(int(1000 * (MEETING_SECONDS + 1))):
            return None
        secret, endpoints = map(bytes.decode, driver.socket.recv_multipart())
        others = [each for each in endpoints.split() if each != seen.endpoint]
        calls = [sockets.connect(zmq.PUSH, each, _PEERS) for each in others]
        deadline = time.monotonic() + CONNECT_SECONDS
        seen.peers = {each.endpoint: each.made(int(1000 * max(0, deadline - time.monotonic()))) for each in calls}
        time.sleep(max(0.0, deadline - time.monotonic()) if calls else 0)  # for the others' calls
        return secret


def _try_redis(redis: RedisAddress, seen: Seen) -> None:
    try:
        try_out(redis, f"The executor on {seen.host}")
        seen.reaches_redis = True
    except DistKerasError as error:
        seen.redis_failure, seen.reaches_redis = str(error), not isinstance(error, LostError)


def _load_backend(seen: Seen) -> None:
    context = TaskContext.get()
    given = context.resources().get("gpu") if context else None
    seen.gpus_given = len(given.addresses) if given else 0
    seen.gpus_there = len(cards_of_executor())
    try:
        configure_backend()
        seen.versions, seen.gpus_found = versions(), backends.load().gpus()
    except Exception as error:  # a broken installation may raise anything
        seen.failure = f"{type(error).__name__}: {error}"
    seen.resident = peak_memory()


def _memory() -> int:
    if not hasattr(os, "sysconf"):  # Windows
        return 0
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
