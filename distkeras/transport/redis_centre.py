"""The central variable in Redis: shards over one or more servers, each changed under a fenced lease."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from distkeras.errors import LostError, RunError
from distkeras.protocol.centre import CentreState, Shard, Stored
from distkeras.protocol.framing import raw
from distkeras.transport import redis_scripts as scripts
from distkeras.transport.centre import Centre, Window
from distkeras.transport.redis_client import RedisClient

T = TypeVar("T")
_WINDOW = b"window:"
_WAKE_SECONDS = 0.2  # a queued worker asks again this often, in case the lease has run out


@dataclass(frozen=True)
class RedisAddress:
    """Where one run's central variable is."""

    urls: Sequence[str] = field(repr=False)
    prefix: str  # of every key of the run
    workers: int
    timeout: float
    lease: float = 5.0  # seconds for which a worker that dies during a commit holds the others up
    lifetime: int = 600  # seconds for which keys outlive a driver that was killed
    certificate: str = field(default="", repr=False)

    def connect(self, who: str, check: Callable[[], None]) -> list[RedisClient]:
        return [RedisClient(url, who, self.timeout, check, self.certificate) for url in self.urls]

    def probe(self) -> None:
        """Raise now, before any work is done, if the driver cannot use a server."""
        for client in self.connect("The driver", lambda: None):
            with closing(client):
                client.refuse_cluster()


class RedisCentre(Centre):
    """Applies each window to each shard exactly once, whatever is dropped or repeated on the way.

    `check` is called during long waits, and may raise.
    """

    def __init__(
        self, address: RedisAddress, shards: Sequence[Shard], who: str, check: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(shards)
        self._address, self._who, self._check = address, who, check
        self._lease = address.lease
        self._clients = address.connect(who, check)

    def read(self, index: int) -> Stored:
        def fetch() -> list[Any]:
            pipeline = self._client(index).redis.pipeline()
            pipeline.get(self._key(index, "value"))
            pipeline.hgetall(self._key(index, "meta"))
            return pipeline.execute()

        value, meta = self._client(index).attempt(fetch)
        windows = {int(name[len(_WINDOW) :]): int(last) for name, last in meta.items() if name.startswith(_WINDOW)}
        return replace(self._stored(index, value, meta.get(b"commits"), meta.get(b"rows")), windows=windows)

    def commit(self, index: int, window: Window, change: Callable[[Stored], tuple[np.ndarray, T]]) -> T | None:
        # If the reply to a write is lost, the next `_acquire` either finds the window applied or fences
        # that write off for good. So what was applied is always what `change` returned last.
        client, result = self._client(index), None

        def try_once() -> bool:
            nonlocal result
            lease = self._acquire(index, window)
            if lease is None:
                return True
            lease_number, *counts = lease
            if self.gives_windows:
                values, result = change(self.read(index))
            else:
                values, result = change(self._stored(index, client.redis.get(self._key(index, "value")), *counts))
            return self._store(index, window, lease_number, values)

        while not client.attempt(try_once):
            self._lease *= 2  # too short for this link or this rule: do not send the shard in vain again
        return result

    def tick(self, worker: int, clock: int | None) -> int:
        call = self._call(scripts.TICK, 0, [self._key("clocks")], worker, self.token, "" if clock is None else clock)
        return self._run(0, call)

    def leave(self, worker: int) -> None:
        client = self._client(0)
        client.attempt(lambda: client.redis.zrem(self._key("clocks"), worker))

    def fence(self, worker: int, token: int) -> int:
        return min(
            self._run(i, self._call(scripts.FENCE, i, [self._key(i, "value"), self._key("clocks")], worker, token))
            for i in range(len(self.shards))
        )

    def summaries(self, first: int) -> dict[int, bytes]:
        client = self._client(0)
        found: Any = client.attempt(
            lambda: client.redis.zrangebyscore(self._key("summaries"), first, "+inf", withscores=True)
        )
        return {int(number): summary for summary, number in found}

    def forget(self, first: int) -> None:
        client = self._client(0)
        client.attempt(lambda: client.redis.zremrangebyscore(self._key("summaries"), "-inf", first - 1))

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def create(self, index: int, stored: Stored) -> None:
        """Store a shard, in place of whatever is there."""

        def store() -> None:
            meta, lifetime = self._key(index, "meta"), self._address.lifetime
            windows: dict[Any, int] = {_WINDOW + b"%d" % worker: last for worker, last in stored.windows.items()}
            pipeline = self._client(index).redis.pipeline()
            pipeline.delete(
                meta, self._key(index, "queue"), *([] if index else map(self._key, ("clocks", "summaries")))
            )
            pipeline.set(self._key(index, "value"), raw(stored.values), ex=lifetime)
            pipeline.hset(meta, mapping={b"commits": stored.commits, b"rows": stored.rows, **windows})
            pipeline.expire(meta, lifetime)
            pipeline.execute()

        self._client(index).attempt(store)

    def for_every_key(self, command: str, *arguments: Any) -> None:
        """Run a command on each key that the run can have. A server that is down is passed over."""
        keys = [self._key(i, name) for i in range(len(self.shards)) for name in ("meta", "value", "queue")]
        keys += [
            self._key("clocks"),
            self._key("summaries"),
            *(self._key("wake", w) for w in range(self._address.workers)),
        ]
        for client in self._clients:
            with suppress(RunError):
                client.attempt(partial(_pipelined, client, command, keys, arguments), patience=1.0)

    def _acquire(self, index: int, window: Window) -> list[Any] | None:
        """Wait for the lease: (lease_number, commits, rows), or None if the shard already has this window."""
        server = self._client(index).redis
        deadline = time.monotonic() + self._address.timeout + self._address.workers * self._lease
        while (asked := time.monotonic()) < deadline:
            call = self._call(scripts.ACQUIRE, index, [], window.worker, self.token, window.number)
            status, *lease = self._checked(index, server.eval(*call))
            if status != scripts.QUEUED:
                return lease or None
            if not server.blpop([self._key("wake", window.worker)], _WAKE_SECONDS):
                self._check()
            self.queued_seconds += time.monotonic() - asked
        raise RunError(
            f"{self._who} waited too long for its turn at shard {index} on {self._client(index).address}. "
            "Raise `communication_window`, or list more servers in `redis_url`."
        )

    def _store(self, index: int, window: Window, lease_number: int, values: np.ndarray) -> bool:
        """False if the lease had gone to another worker."""
        keys = [self._key(index, "staged"), self._key(index, "value"), self._key("summaries")]
        arguments = [window.number, lease_number, window.rows, b"" if index else window.summary]
        pipeline = self._client(index).redis.pipeline()
        pipeline.set(keys[0], raw(values), ex=self._address.lifetime)
        pipeline.eval(*self._call(scripts.STORE, index, keys, window.worker, self.token, *arguments))
        pipeline.delete(keys[0])
        self.bytes_out += values.nbytes
        return self._checked(index, pipeline.execute()[1]) == [scripts.APPLIED]

    def _call(self, script: str, index: int, keys: list[str], worker: int, token: int, *more: Any) -> list[Any]:
        """The arguments of EVAL, with the keys and the arguments that all the scripts begin with."""
        keys = [self._key(index, "meta"), self._key(index, "queue"), *keys]
        common = [worker, token, int(self._lease * 1000), self._address.lifetime, self._key("wake", "")]
        return [script, len(keys), *keys, *common, *more]

    def _run(self, index: int, call: list[Any]) -> int:
        client = self._client(index)
        return int(self._checked(index, client.attempt(lambda: client.redis.eval(*call)))[1])

    def _checked(self, index: int, reply: Any) -> list[Any]:
        if reply[0] == scripts.REPLACED:
            raise LostError(f"{self._who} has been replaced, and may commit no more.")
        if reply[0] in (scripts.GONE, scripts.BEHIND):
            raise self._lost(index, "is gone" if reply[0] == scripts.GONE else "has lost commits")
        return reply

    def _stored(self, index: int, value: Any, commits: Any, rows: Any) -> Stored:
        shard = self.shards[index]
        if value is None or commits is None:
            raise self._lost(index, "is gone")
        if len(value) != shard.nbytes:
            raise self._lost(index, f"has {len(value)} bytes instead of {shard.nbytes}")
        self.bytes_in += len(value)
        return Stored(np.frombuffer(value, shard.dtype).reshape(shard.shape), int(commits), int(rows))

    def _client(self, index: int) -> RedisClient:
        return self._clients[index % len(self._clients)]

    def _key(self, *names: object) -> str:
        return ":".join(map(str, (self._address.prefix, *names)))

    def _lost(self, index: int, how: str) -> LostError:
        return LostError(
            f"{self._who} found that shard {index} of the central variable {how} on "
            f"{self._client(index).address}. The server evicted it, was restarted, or another client changed "
            "it. Give the server more memory, and `maxmemory-policy noeviction`."
        )


def _pipelined(client: RedisClient, command: str, keys: Sequence[str], arguments: Sequence[Any]) -> None:
    pipeline = client.redis.pipeline()
    for key in keys:
        pipeline.execute_command(command, key, *arguments)
    pipeline.execute()


@contextmanager
def hosted(
    address: RedisAddress, state: CentreState, check: Callable[[], None] = lambda: None
) -> Iterator[RedisCentre]:
    """The driver's part: create the keys, keep them from expiring, and remove them at the end."""
    with ExitStack() as stack:
        centre = stack.enter_context(closing(RedisCentre(address, state.shards, "The driver", check)))
        stack.callback(centre.for_every_key, "DEL")
        for index, contents in enumerate(state.stored):
            centre.create(index, contents)
        ended = threading.Event()
        stack.callback(ended.set)

        def keep_alive() -> None:
            while not ended.wait(address.lifetime / 4):
                centre.for_every_key("EXPIRE", address.lifetime)

        threading.Thread(target=keep_alive, name="distkeras-keys", daemon=True).start()
        yield centre
