"""A connection to one Redis primary, wherever it moves. Errors say who could not reach what, and never the password.

Commands and replies of Redis (RESP2) on a socket that redis-py has opened.

redis-py copies a value twice on its way out and three times on its way in, which takes longer than all the rest of a
commit. Here a shard goes from its array to the socket, and back into an array.
"""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from distkeras.arrays import aligned_empty
from distkeras.centre.redis.internals import socket_of
from distkeras.errors import LostError, RunError

Call = Sequence[Any]  # a command's words: text, numbers, bytes, or a list of byte views that make one value
_LARGE = 2**14  # bytes from which a value is read into an array
T = TypeVar("T")
Node = tuple[str, int]  # a host and a port
_CONNECT_SECONDS = 5.0
_FULL = "The server is full: raise its `maxmemory`, or list more servers in `redis_url`."
_NO_PRIMARY = "Name a primary in `redis_url`. If a fail-over takes longer, raise `ClusterOptions(timeout=...)`."
_BUSY = "If that is to be expected, raise `ClusterOptions(timeout=...)`."
_PASSING = {  # refusals that a well-run server gives for a while, and what to do if they last
    "OOM": _FULL,
    "NOREPLICAS": "Bring its replicas back, or lower its `min-replicas-to-write`.",
    **dict.fromkeys(["READONLY", "UNBLOCKED", "MASTERDOWN", "CLUSTERDOWN", "MOVED"], _NO_PRIMARY),
    **dict.fromkeys(["BUSY", "LOADING", "ASK", "TRYAGAIN"], _BUSY),
}
_CODE = re.compile(rf"(?:^|: +-?|of: )({'|'.join(_PASSING)}) ")  # a script or a transaction may quote it


class Refusal(Exception):
    """An error that the server has answered with."""


class Wire:
    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._reader = connected, connected.makefile("rb")

    def ask(self, calls: Sequence[Call]) -> list[Any]:
        """All in one round trip. Raises the first refusal, or OSError. A long value comes as an array of bytes."""
        text = bytearray()
        for call in calls:
            text += b"*%d\r\n" % len(call)
            for word in call:
                if isinstance(word, list):
                    self._send([text + b"$%d\r\n" % sum(map(len, word)), *word])
                    text = bytearray(b"\r\n")
                else:
                    data = word if isinstance(word, bytes) else str(word).encode()
                    text += b"$%d\r\n%b\r\n" % (len(data), data)
        self._send([text])
        refusals: list[str] = []
        replies = [self._reply(refusals) for _ in calls]
        if refusals:
            raise Refusal(refusals[0])
        return replies

    def close(self) -> None:
        self._reader.close()

    def _send(self, pieces: Sequence[Any]) -> None:
        for piece in pieces:
            self._socket.sendall(piece)

    def _reply(self, refusals: list[str]) -> Any:
        line = self._reader.readline(_LARGE)
        if not line.endswith(b"\r\n") or line[:1] not in b"+-:*$":
            raise ConnectionError("the connection was closed")
        kind, rest = line[:1], line[1:-2]
        if kind == b"-":
            refusals.append(rest.decode(errors="replace"))
        if kind in b"+-":
            return rest
        number = int(rest)
        if kind == b":":
            return number
        if number < 0:
            return None
        return [self._reply(refusals) for _ in range(number)] if kind == b"*" else self._value(number)

    def _value(self, length: int) -> bytes | np.ndarray:
        value: Any = aligned_empty((length,), np.uint8) if length >= _LARGE else bytearray(length)
        if self._reader.readinto(value) != length or self._reader.read(2) != b"\r\n":
            raise ConnectionError("the connection was closed")
        return value if length >= _LARGE else bytes(value)


def address_of(url: str) -> str:
    """The URL without its user, password and options. Raises ValueError if it is not a Redis URL."""
    try:
        parts = urlsplit(url)
        located = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
        cut_short = "@" in parts.path + parts.fragment + parts.query.partition("=")[0]  # by a sign in the password
        if parts.scheme in ("redis", "rediss", "unix") and located and not cut_short:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass  # its message may quote a piece of the password
    raise ValueError(
        "`redis_url` must look like redis://:password@host:6379/0, rediss://host:6380 or "
        "unix:///path/redis.sock, with special characters in the password percent-encoded."
    )


class RedisClient:
    """Connects at once, so that a wrong address or password is a quick error.

    `check` is called between tries, and may raise. `certificate` is a private server's own. `nodes` are other servers
    of the same Redis Cluster, which know where a slot has gone. A client of a cluster serves one slot.
    """

    def __init__(
        self,
        url: str,
        who: str,
        timeout: float,
        check: Callable[[], None],
        certificate: str = "",
        nodes: Sequence[Node] = (),
    ) -> None:
        self.address, self._who, self._timeout, self._check = address_of(url), who, timeout, check
        pinned: dict[str, Any] = {"ssl_ca_data": certificate} if certificate else {}
        self._pool = redis.ConnectionPool.from_url(
            url,
            protocol=2,
            socket_connect_timeout=min(timeout / 4 if nodes else timeout, _CONNECT_SECONDS),
            socket_timeout=min(timeout, _CONNECT_SECONDS),
            retry=Retry(NoBackoff(), 0),  # only `attempt` repeats commands, and only idempotent ones
            **pinned,
        )
        self._nodes: list[Node | None] = [None, *nodes]  # None is the URL's own; the first is in use
        self._wire: Wire | None = None
        with suppress(_Lasting):  # it is there, and may be ready by the time that it is needed
            self.attempt(lambda: self.ask(["PING"]), patience=timeout if nodes else 1.0)

    def ask(self, *calls: Call) -> list[Any]:
        """One try, for use inside `attempt`."""
        if self._wire is None:
            where = dict(zip(("host", "port"), self._nodes[0] or (), strict=False))
            self._connection = self._pool.connection_class(**self._pool.connection_kwargs | where)
            connected = socket_of(self._connection)
            connected.settimeout(self._timeout / 2)
            self._wire = Wire(connected)
        try:
            return self._wire.ask(calls)
        except Refusal:
            raise
        except BaseException:  # the rest of this reply would pass for the next
            self.close()
            raise

    def run(self, *calls: Call) -> list[Any]:
        return self.attempt(lambda: self.ask(*calls))

    def attempt(self, action: Callable[[], T], patience: float | None = None) -> T:
        """Run an idempotent action, again and again for `patience` seconds while the server is away or not ready."""
        deadline, pause = time.monotonic() + (self._timeout if patience is None else patience), 0.001
        while True:
            try:
                return action()
            except redis.AuthenticationError as error:
                raise self._error(RunError, "was refused by", error, "Check the password in `redis_url`.") from None
            except (Refusal, redis.ResponseError) as error:
                failure = self._refused(error)
            except (OSError, redis.RedisError) as error:
                remedy = "The driver and every executor must be able to reach it."
                failure = self._error(LostError, "could not reach", error, remedy)
                self._go_to(self._nodes[1 % len(self._nodes)])
            self._check()
            if time.monotonic() > deadline:
                raise failure
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def node(self, host: bytes | str, port: int | str) -> Node:
        """A server that does not know its own name gives none."""
        name = host.decode() if isinstance(host, bytes) else host
        own = self._nodes[0][0] if self._nodes[0] else self._pool.connection_kwargs.get("host", "localhost")
        return own if name in (None, "", "?") else name, int(port)

    def close(self) -> None:
        if self._wire:
            self._wire.close()
            self._connection.disconnect()
        self._wire = None

    def _refused(self, error: Exception) -> RunError:
        """Raises, unless the refusal may pass."""
        if not (found := _CODE.search(str(error))):
            remedy = "Check the password in `redis_url`." if "NOAUTH" in str(error) else "It must allow Lua scripts."
            raise self._error(RunError, "was refused by", error, remedy) from None
        if found[1] == "MOVED":
            self._go_to(self.node(*str(error).split()[-1].rsplit(":", 1)))
        elif _PASSING[found[1]] is _NO_PRIMARY:
            self._go_to(self._primary() or self._nodes[1 % len(self._nodes)])
        return self._error(_Lasting, "could not write to", error, _PASSING[found[1]])

    def _primary(self) -> Node | None:
        """That of a server that has become a replica."""
        with suppress(Refusal, OSError, redis.RedisError):
            role, *more = self.ask(["ROLE"])[0]
            return self.node(*more[:2]) if role == b"slave" else None
        return None

    def _go_to(self, node: Node | None) -> None:
        """Always on a new connection: a name or a proxy may lead elsewhere by now."""
        self.close()
        left = [each for each in (*self._nodes[1:], self._nodes[0]) if each != node]
        self._nodes = [node, *left]

    def _error(self, kind: type[RunError], verb: str, cause: object, remedy: str) -> RunError:
        return kind(f"{self._who} {verb} Redis at {self.address}: {str(cause).rstrip('.')}. {remedy}")


class _Lasting(RunError):
    """A refusal that should have passed has not."""
