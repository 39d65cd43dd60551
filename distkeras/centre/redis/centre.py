"""The central variable in Redis: shards over one or more servers, each changed under a fenced lease."""

from __future__ import annotations

import dataclasses
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from distkeras.centre.base import Centre, Change, Standing, Window
from distkeras.centre.redis import scripts
from distkeras.centre.redis.address import RedisAddress
from distkeras.centre.redis.connection import Call, RedisClient
from distkeras.errors import LostError, RunError
from distkeras.protocol.centre import CentreState, Shard, Stored

T = TypeVar("T")
_WINDOW = b"window:"
_WAKE_SECONDS = 0.2  # a queued worker asks again this often, in case the lease has run out
_TIDYING_SECONDS = 10.0  # for which a server that is away or not ready may keep a run from ending
_stamps = count(1)  # for all centres, so that one that is made again has higher stamps than the last


class RedisCentre(Centre):
    """Applies each window to each shard exactly once, whatever is dropped or repeated on the way.

    A replica that takes over may lack the last writes. The window numbers show a lost commit, and the stamps show a
    lost write of the driver's: a token, a revision, or a whole centre. `check` is called in long waits, and may raise.
    """

    def __init__(
        self, address: RedisAddress, shards: Sequence[Shard], who: str, check: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(shards, len(address.servers))
        self._address, self._who, self._check, self._key = address, who, check, cache(address.key)
        self._keys = [[self._key(index, name) for name in scripts.KEYS] for index in range(len(shards))]
        self._lease = address.lease
        self._stamps = [0] * len(shards)  # the last that this connection has given each shard
        self._clients = address.connect(who, check)

    def read(self, index: int) -> Stored:
        calls = _transaction(["GET", self._key(index, "value")], ["HGETALL", self._key(index, "meta")])
        value, fields = self._client(index).run(*calls)[-1]
        meta = dict(zip(fields[::2], fields[1::2], strict=True))
        stored = self._stored(index, value, meta.get(b"commits"), meta.get(b"rows"))
        if int(meta[b"stamp"]) < self._stamps[index]:
            raise self._lost(index, "has lost commits")
        return replace(stored, windows=_windows(fields))

    def commit(self, index: int, window: Window, change: Change[T]) -> T | None:
        # If the reply to a write is lost, the next `_acquire` either finds the window applied or fences
        # that write off for good. So what was applied is always what `change` returned last.
        result = None

        def try_once() -> bool:
            nonlocal result
            if (lease := self._acquire(index, window)) is None:
                return True
            values, result = change(lease[1])
            return self._store(index, window, lease[0], values)

        while not self._client(index).attempt(try_once):
            self._lease *= 2  # too short for this link or this rule: do not send the shard in vain again
        return result

    def tick(self, worker: int, clock: int | None) -> Standing:
        if clock is None:
            self._doubt_primaries()
        return Standing(*self._run(scripts.TICK, 0, worker, self.token, "" if clock is None else clock))

    def leave(self, worker: int) -> None:
        self._client(0).run(["ZREM", self._key(0, "clocks"), worker])

    def fence(self, worker: int, token: int) -> int:
        self._doubt_primaries()
        return min(self._run_stamped(scripts.FENCE, index, worker, token)[0] for index in range(len(self.shards)))

    def revise(self, worker: int, revision: int) -> list[int]:
        windows = self._run_stamped(scripts.REVISE, 0, worker, 0, revision)
        for index in range(1, len(self.shards)):
            (last,) = self._client(index).run(["HGET", self._key(index, "meta"), f"window:{worker}"])
            windows.append(int(last or 0))
        return windows

    def summaries(self, first: int) -> dict[int, bytes]:
        (found,) = self._client(0).run(["ZRANGEBYSCORE", self._key(0, "summaries"), first, "+inf", "WITHSCORES"])
        return {int(number): summary for summary, number in zip(found[::2], found[1::2], strict=True)}

    def forget(self, first: int) -> None:
        self._client(0).run(["ZREMRANGEBYSCORE", self._key(0, "summaries"), "-inf", first - 1])

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def create(self, index: int, stored: Stored) -> None:
        """Store a shard, in place of whatever is there."""
        meta, lifetime = self._key(index, "meta"), self._address.lifetime
        windows = [word for worker, last in stored.windows.items() for word in (f"window:{worker}", last)]
        value = self.shards[index].encoded(stored.values)
        self._stamps[index] = next(_stamps)
        calls = _transaction(
            ["DEL", *self._keys[index]],
            ["SET", self._key(index, "value"), value, "EX", lifetime],
            ["HSET", meta, "commits", stored.commits, "rows", stored.rows, "stamp", self._stamps[index], *windows],
            ["EXPIRE", meta, lifetime],
        )
        self._client(index).run(*calls)

    def renew(self) -> None:
        """Put off the keys' expiry. The wake-up lists are left out: the loss of one costs a moment's wait."""
        lifetime = self._address.lifetime
        self._on_each_server(lambda i: [["EXPIRE", key, lifetime] for key in self._keys[i]])

    def remove(self) -> None:
        def deletion(index: int) -> list[Call]:
            wakes = [key for worker in range(self._address.workers) for key in self._wakes(index, worker)]
            return [["DEL", *self._keys[index], *wakes]]

        self._on_each_server(deletion)

    def _on_each_server(self, calls_for: Callable[[int], list[Call]]) -> None:
        """Send the calls for each shard to its server. A server that stays away is passed over."""
        deadline = time.monotonic() + min(self._address.timeout, _TIDYING_SECONDS)
        for server in range(self.servers):
            with suppress(RunError):
                for index in range(server, len(self.shards), self.servers):
                    client, patience = self._client(index), max(deadline - time.monotonic(), 1.0)
                    client.attempt(partial(client.ask, *calls_for(index)), patience)

    def _doubt_primaries(self) -> None:
        """After a fault, the driver and the workers must all start again on the same servers."""
        for client in self._clients:
            client.doubt_primary()

    def _acquire(self, index: int, window: Window) -> tuple[int, Stored] | None:
        """Wait for the lease: its number and the shard, or None if the shard already has this window."""
        client, (meta, _, value, staged, *_) = self._client(index), self._keys[index]
        deadline = time.monotonic() + self._address.timeout + self._address.workers * self._lease
        while (asked := time.monotonic()) < deadline:
            calls = _transaction(
                self._call(scripts.ACQUIRE, index, window.worker, self.token, window.number),
                ["GET", value],
                ["EVAL", scripts.UNHIDE, 2, value, staged],
                *([["HGETALL", meta]] if self.gives_windows else []),
            )
            reply, fetched, _, *fields = client.ask(*calls)[-1]
            status, *lease = self._checked(index, reply)
            if status == scripts.APPLIED:
                return None
            if status == scripts.GRANTED:
                stored = self._stored(index, fetched, *lease[1:])
                return lease[0], replace(stored, windows=_windows(*fields)) if fields else stored
            if not client.ask(["BLPOP", self._wakes(index, lease[0])[lease[1]], _WAKE_SECONDS])[0]:
                self._check()
            self.note_queueing(time.monotonic() - asked)
        raise RunError(
            f"{self._who} waited too long for its turn at shard {index} on {client.address}. "
            "Raise `communication_window`, or list more servers in `redis_url`."
        )

    def _store(self, index: int, window: Window, lease_number: int, values: np.ndarray) -> bool:
        """Write the shard and give up the lease. Returns False if the lease had gone to another worker."""
        staged, shard = self._key(index, "staged"), self.shards[index]
        of_first = ("", "") if index else (window.summary, "" if window.clock is None else window.clock)
        arguments = window.number, lease_number, window.rows, *of_first
        self.note_traffic(sent=shard.nbytes)
        calls = _transaction(
            ["SET", staged, shard.encoded(values), "EX", self._address.lifetime],
            self._call(scripts.STORE, index, window.worker, self.token, *arguments),
            ["DEL", staged],
        )
        reply = self._client(index).ask(*calls)[-1][1]
        status, *standing = self._checked(index, reply)
        if standing:
            self.standing = Standing(*standing)
        return status == scripts.APPLIED

    def _call(self, script: str, index: int, worker: int, token: int, *more: Any) -> Call:
        """The call of a script, with the keys and the arguments that all the scripts begin with."""
        keys = self._keys[index] + self._wakes(index, worker)
        return ["EVAL", script, len(keys), *keys, worker, token, int(self._lease * 1000), self._address.lifetime, *more]

    def _run(self, script: str, index: int, *arguments: Any) -> list[int]:
        return self._checked(index, self._client(index).run(self._call(script, index, *arguments))[0])[1:]

    def _run_stamped(self, script: str, index: int, worker: int, token: int, *more: int) -> list[int]:
        stamp = next(_stamps)
        reply = self._run(script, index, worker, token, self._stamps[index], stamp, *more)
        self._stamps[index] = stamp
        return reply

    def _checked(self, index: int, reply: Any) -> list[Any]:
        if reply[0] == scripts.REPLACED:
            raise LostError(f"{self._who} has been replaced, and may commit no more.")
        if reply[0] in (scripts.GONE, scripts.BEHIND):
            raise self._lost(index, "is gone" if reply[0] == scripts.GONE else "has lost commits")
        return reply

    def _stored(self, index: int, value: Any, commits: Any, rows: Any) -> Stored:
        shard, size = self.shards[index], self.shards[index].nbytes
        if value is None or commits is None:
            raise self._lost(index, "is gone")
        if len(value) != size:
            raise self._lost(index, f"has {len(value)} bytes instead of {size}")
        self.note_traffic(received=size)
        return Stored(shard.decoded(value), int(commits), int(rows))

    def _client(self, index: int) -> RedisClient:
        return self._clients[index % self.servers].at(index)

    def _wakes(self, index: int, worker: int) -> list[str]:
        return [self._key(index, f"wake:{worker}:{parity}") for parity in range(2)]

    def _lost(self, index: int, how: str) -> LostError:
        return LostError(
            f"{self._who} found that shard {index} of the central variable {how} on "
            f"{self._client(index).address}. The server evicted it, was restarted or replaced by a replica, or another "
            "client changed it. If it is short of memory, give it more, and `maxmemory-policy noeviction`."
        )


def _transaction(*calls: Call) -> list[Call]:
    """The `calls` as a transaction. Its last reply lists all of theirs."""
    return [["MULTI"], *calls, ["EXEC"]]


def _windows(fields: Sequence[bytes]) -> dict[int, int]:
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {int(name[len(_WINDOW) :]): int(last) for name, last in pairs if name.startswith(_WINDOW)}


@contextmanager
def hosted(
    address: RedisAddress, state: CentreState, check: Callable[[], None] = lambda: None
) -> Iterator[RedisCentre]:
    """The driver's part: create the keys, keep them from expiring, and remove them at the end."""
    with ExitStack() as stack:
        connect = partial(RedisCentre, address, state.shards, "The driver", check)
        centre, ended = stack.enter_context(closing(connect())), threading.Event()
        stack.callback(centre.remove)
        for index, contents in enumerate(state.stored):
            centre.create(index, contents)
        stack.callback(ended.set)

        def keep_alive(own: RedisCentre) -> None:
            with closing(own):
                while not ended.wait(address.lifetime / 4):
                    own.renew()

        threading.Thread(target=keep_alive, args=[connect()], name="distkeras-keys", daemon=True).start()
        yield centre


def try_out(address: RedisAddress, who: str) -> None:
    """Commit to a tiny centre on each of the servers, and remove it. Raises if one of them cannot serve a run."""
    address = dataclasses.replace(address, prefix=f"{address.prefix}:{secrets.token_hex(8)}", workers=1)
    shards = [Shard("trainable", 0, 1, 1, "float32")] * len(address.servers)
    with closing(RedisCentre(address, shards, who)) as centre:
        try:
            for index, shard in enumerate(shards):
                centre.create(index, Stored(np.zeros(shard.shape, shard.dtype), 0, 0))
                centre.commit(index, Window(0, 1, 1, b"trial", 1), lambda stored: (stored.values, None))
                centre.read(index)
            centre.fence(0, 1)
        finally:
            centre.remove()
