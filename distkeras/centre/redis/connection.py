"""A connection to one Redis primary, wherever it moves. Errors say who could not reach what, and never the password.

It uses redis-py's connections, and not its clients: those send a command again after a time-out, which a commit must
do only under a new lease.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.connection import DefaultParser, PythonRespSerializer

from distkeras.errors import LostError, RunError

T = TypeVar("T")
Call = Sequence[Any]  # a command's words: text, numbers, bytes, or views of bytes
Node = tuple[str, int]  # a host and a port
_CONNECT_SECONDS = 5.0
_READ_BYTES = 2**20  # at a time; with redis-py's default, a large commit takes a tenth longer
_NO_PRIMARY = "Name a primary in `redis_url`. If a fail-over takes longer, raise `ClusterOptions(timeout=...)`."
_BUSY = "If that is to be expected, raise `ClusterOptions(timeout=...)`."
_REMEDIES = {  # for refusals that a well-run server gives for a while, in case they last
    "OOM": "The server is full: raise its `maxmemory`, or list more servers in `redis_url`.",
    "NOREPLICAS": "Bring its replicas back, or lower its `min-replicas-to-write`.",
    **dict.fromkeys(["READONLY", "UNBLOCKED", "MASTERDOWN", "CLUSTERDOWN", "MOVED"], _NO_PRIMARY),
    **dict.fromkeys(["BUSY", "LOADING", "ASK", "TRYAGAIN"], _BUSY),
}
_CODE = re.compile(rf"(?:^|: +-?|of: )({'|'.join(_REMEDIES)}) ")  # a script or a transaction may quote it
# redis-py takes some codes out of the message, and gives each a class instead.
_CODES = {kind: code for code, kind in DefaultParser.EXCEPTION_CLASSES.items() if isinstance(kind, type)}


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
    """A client of one primary. It connects at once, so that a wrong address or password is a quick error.

    `check` is called between tries, and may raise. `certificate` is a private server's own. `nodes` are other servers
    of the same Redis Cluster, which know where a hash slot has gone. A client of a cluster serves one hash slot.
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
        connecting = min(timeout / 4 if nodes else timeout, _CONNECT_SECONDS)
        self._pool = redis.ConnectionPool.from_url(
            url, protocol=2, socket_connect_timeout=connecting, socket_timeout=min(timeout, _CONNECT_SECONDS), **pinned
        )
        self._nodes: list[Node | None] = [None, *nodes]  # None is the URL's own; the first is in use
        self._connection: Any = None
        with suppress(_NotReady):  # it is there, and may be ready by the time that it is needed
            self.attempt(lambda: self.ask(["PING"]), patience=timeout if nodes else 1.0)

    def ask(self, *calls: Call) -> list[Any]:
        """Send the calls once, in one round trip, and raise the first refusal. Use it inside `attempt`."""
        connection = self._connection = self._connection or self._connect()
        replies = []
        try:
            connection.send_packed_command(connection.pack_commands(calls), check_health=False)
            for _ in calls:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as refusal:
                    replies.append(refusal)
        except BaseException:  # the rest of this reply would pass for the next
            self.close()
            raise
        for reply in replies:
            for part in reply if isinstance(reply, list) else [reply]:  # a transaction lists its commands' refusals
                if isinstance(part, redis.RedisError):
                    raise part
        return replies

    def ask_if_allowed(self, probe: Call, *calls: Call) -> list[Any] | None:
        """Like `ask`, but None if the server rejects the calls or hangs up on them, while it answers `probe`."""
        self.ask(probe)
        try:
            return self.ask(*calls)
        except (redis.ResponseError, redis.ConnectionError) as error:
            if type(error) not in (redis.ResponseError, redis.ConnectionError) or _CODE.search(str(error)):
                raise
        self.close()
        self.ask(probe)
        return None

    def run(self, *calls: Call) -> list[Any]:
        """Send idempotent calls until the server has taken them."""
        return self.attempt(lambda: self.ask(*calls))

    def attempt(self, action: Callable[[], T], patience: float | None = None) -> T:
        """Run an idempotent action, again and again for `patience` seconds while the server is away or not ready."""
        deadline, pause = time.monotonic() + (self._timeout if patience is None else patience), 0.001
        while True:
            try:
                return action()
            except redis.AuthenticationError as error:
                raise self._error(RunError, "was refused by", error, "Check the password in `redis_url`.") from None
            except (redis.ResponseError, redis.BusyLoadingError) as error:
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
        """The address of a server that this one has named. No name means this one's own host."""
        name = host.decode() if isinstance(host, bytes) else host
        own = self._nodes[0][0] if self._nodes[0] else self._pool.connection_kwargs.get("host", "localhost")
        return own if name in (None, "", "?") else name, int(port)

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
        self._connection = None

    def _connect(self) -> Any:
        options = self._pool.connection_kwargs | dict(zip(("host", "port"), self._nodes[0] or (), strict=False))
        # A connection keeps its time-out. So one with a short time-out goes first, and finds a silent server quickly.
        trial = self._pool.connection_class(**options)
        trial.connect()
        trial.disconnect()
        packer = PythonRespSerializer(2**13, self._pool.get_encoder().encode)  # hiredis's would copy each shard
        options |= {"socket_timeout": self._timeout / 2, "socket_read_size": _READ_BYTES, "decode_responses": False}
        return self._pool.connection_class(**options, command_packer=packer)

    def _refused(self, error: Exception) -> RunError:
        """Raise if the refusal is final. Otherwise turn to the primary, and return the error to raise if it lasts."""
        text = f"{_CODES.get(type(error), '')} {error}".lstrip()
        if not (found := _CODE.search(text)):
            raise self._error(RunError, "was refused by", text, "It must allow Lua scripts.") from None
        if found[1] == "MOVED":
            self._go_to(self.node(*text.split()[-1].rsplit(":", 1)))
        elif _REMEDIES[found[1]] is _NO_PRIMARY:
            self._go_to(self._primary() or self._nodes[1 % len(self._nodes)])
        return self._error(_NotReady, "could not write to", text, _REMEDIES[found[1]])

    def _primary(self) -> Node | None:
        """The primary of this server, if it has become a replica."""
        with suppress(OSError, redis.RedisError):
            role, *more = self.ask(["ROLE"])[0]
            return self.node(*more[:2]) if role == b"slave" else None
        return None

    def _go_to(self, node: Node | None) -> None:
        """Use that server from now on, over a new connection: a name or a proxy may lead elsewhere by now."""
        self.close()
        left = [each for each in (*self._nodes[1:], self._nodes[0]) if each != node]
        self._nodes = [node, *left]

    def _error(self, kind: type[RunError], verb: str, cause: object, remedy: str) -> RunError:
        text = str(cause).rstrip(".")
        if password := self._pool.connection_kwargs.get("password"):
            text = text.replace(password, "***")  # a server that does not know AUTH quotes its argument
        return kind(f"{self._who} {verb} Redis at {self.address}: {text}. {remedy}")


class _NotReady(RunError):
    """The server still refuses, for a reason that usually passes."""
