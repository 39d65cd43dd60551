"""A client of one Redis primary, wherever it moves. Errors say who could not reach what, and never a password.

It uses redis-py's connections, and not its clients: those send a command again after a time-out, which a commit must
do only under a new lease.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import redis

from distkeras.centre.redis import internals
from distkeras.centre.redis.sentinels import Sentinels
from distkeras.centre.redis.url import Node, parse
from distkeras.errors import LostError, RunError

T = TypeVar("T")
Call = Sequence[Any]  # a command's words: text, numbers, bytes, or views of bytes
_CONNECT_SECONDS = 5.0
_SENTINEL_SECONDS = 1.0  # between questions to the Sentinels. A primary that they have replaced may still take writes
_READ_BYTES = 2**20  # at a time; with redis-py's default, a large reply takes a tenth longer
_LONG_WORD = 2**13  # bytes
_NO_PRIMARY = "Name a primary in `redis_url`. If a fail-over takes longer, raise `ClusterOptions(timeout=...)`."
_BUSY = "If that is to be expected, raise `ClusterOptions(timeout=...)`."
_REMEDIES = {  # for refusals that a well-run server gives for a while, in case they last
    "OOM": "The server is full: raise its `maxmemory`, or list more servers in `redis_url`. Without `redis_url`, it "
    "may take only the memory that the driver's machine can spare. A `DynamicEmbedding` needs less with a higher "
    "`min_count`.",
    "NOREPLICAS": "Bring its replicas back, or lower its `min-replicas-to-write`.",
    "MISCONF": 'The server cannot save to its disk. Its log says why. A run needs no saving: set `save ""` and '
    "`appendonly no`, if nothing else on it does.",
    **dict.fromkeys(["READONLY", "UNBLOCKED", "MASTERDOWN", "CLUSTERDOWN", "MOVED"], _NO_PRIMARY),
    **dict.fromkeys(["BUSY", "LOADING", "ASK", "TRYAGAIN"], _BUSY),
}
_CODE = re.compile(rf"(?:^|: +-?|of: )({'|'.join(_REMEDIES)}) ")  # a script or a transaction may quote it
_FORBIDDEN = re.compile("NOPERM|unknown (redis )?command|ACL failure|user executing the script", re.IGNORECASE)
PERMISSIONS = "~distkeras:* +@read +@write +@scripting +@transaction +@connection +time"
_BAD_CERTIFICATE = "CERTIFICATE_VERIFY_FAILED"
_CERTIFICATE_REMEDY = (
    "The certificate must be for the address that the server is announced by, or for a host in `redis_url`. If it is "
    "from an authority of your own, add `?ssl_ca_certs=/path/ca.pem`, with a file that the executors have too."
)


class Packed(NamedTuple):
    """A call whose last `length` words are in the protocol's form already."""

    first: Call
    length: int
    rest: bytes | memoryview


def address_of(url: str) -> str:
    """The URL without its user, passwords and options. Raises ValueError if it is not a Redis URL."""
    return parse(url).address


class RedisClient:
    """A client of one primary. It connects at once, so that a wrong address or password is a quick error.

    `check` is called between tries, and may raise. `certificate` is a private server's own. `nodes` are other servers
    of the same Redis Cluster, which know where a hash slot has gone. If the server `fails_over`, the first connection
    waits for that as later ones do.
    """

    def __init__(
        self,
        url: str,
        who: str,
        timeout: float,
        check: Callable[[], None],
        certificate: str = "",
        nodes: Sequence[Node] = (),
        fails_over: bool = False,
    ) -> None:
        self._url, self._who, self._timeout, self._check = parse(url), who, timeout, check
        self.address = self._url.address
        connecting = min(timeout / 4 if fails_over else timeout, _CONNECT_SECONDS)
        pinned: dict[str, Any] = {"ssl_ca_data": certificate} if certificate else {}
        self._options = {"socket_connect_timeout": connecting, "socket_timeout": connecting, **pinned}
        self._options.update(self._url.options)
        self._nodes: list[Node | None] = [None, *nodes]  # None is the URL's own; the first is in use
        self._moved: dict[int, Node] = {}  # the shards whose hash slots are on another server
        self._shard = 0
        self._connections: dict[Node | None, Any] = {}
        self._sentinels = Sentinels(self._url, timeout) if self._url.sentinels else None
        self._sentinels_due = 0.0
        try:
            with suppress(_NotReady):  # it is there, and may be ready by the time that it is needed
                self.attempt(lambda: self.ask(["PING"]), patience=timeout if fails_over else 1.0)
        except BaseException:
            self.close()
            raise

    def at(self, shard: int) -> RedisClient:
        """Turn to a shard, and return this client. Each shard has a hash slot, which a cluster may move on its own."""
        self._shard = shard
        return self

    def doubt_primary(self) -> None:
        """Ask the Sentinels, if there are any, before the next attempt."""
        self._sentinels_due = 0.0

    def ask(self, *calls: Call, few_words: bool = False) -> list[Any]:
        """Send the calls once, in one round trip, and raise the first refusal. Use it inside `attempt`.

        Replies that have `few_words`, however long, are quicker to read without redis-py.
        """
        if (connection := self._connections.get(self.server)) is None:
            connection = self._connections[self.server] = self._connect()
        try:
            connection.send_packed_command(_packed(calls), check_health=False)
            if few_words:
                replies = internals.read_replies(connection, len(calls))
            else:
                replies = [_parsed_reply(connection) for _ in calls]
        except BaseException:  # the rest of this reply would pass for the next
            self._hang_up()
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
        self._hang_up()
        self.ask(probe)
        return None

    def run(self, *calls: Call, few_words: bool = False) -> list[Any]:
        """Send idempotent calls until the server has taken them."""
        return self.attempt(lambda: self.ask(*calls, few_words=few_words))

    def attempt(self, action: Callable[[], T], patience: float | None = None) -> T:
        """Run an idempotent action, again and again for `patience` seconds while the server is away or not ready.

        The client changes servers only between tries, so a lease is never used on another server than gave it.
        """
        deadline, pause = time.monotonic() + (self._timeout if patience is None else patience), 0.001
        failure: RunError | None = None
        while True:
            try:
                self._follow_sentinels()
                return action()
            except _NoPrimary as error:
                failure = LostError(str(error))
            except redis.AuthenticationError as error:
                raise self._error(RunError, "was refused by", error, "Check the password in `redis_url`.") from None
            except (redis.ResponseError, redis.BusyLoadingError) as error:
                refusal = self._refused(error)
                if failure is None or not isinstance(error, redis.exceptions.MovedError):  # which is never the cause
                    failure = refusal
            except (OSError, redis.RedisError) as error:
                failure = self._unreached(error)
            self._check()
            if time.monotonic() > deadline:
                raise failure
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def node(self, host: bytes | str, port: int | str) -> Node:
        """The address of a server that this one has named. No name means this one's own host."""
        name = host.decode() if isinstance(host, bytes) else host
        own = self.server[0] if self.server else self._url.hosts[0]
        return own if name in (None, "", "?") else name, int(port)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].disconnect()
        if self._sentinels:
            self._sentinels.close()

    @property
    def server(self) -> Node | None:
        """The server that is in use for the present shard. None is the URL's own."""
        return self._moved.get(self._shard, self._nodes[0])

    def _follow_sentinels(self) -> None:
        """While no Sentinel answers, the primary that they named last stays in use."""
        if not self._sentinels or time.monotonic() < self._sentinels_due:
            return
        if (primary := self._sentinels.primary()) and primary != self.server:
            self._hang_up()
            self._nodes = [primary]
        if self.server is None:
            causes = (f"At {host}:{port}: {text}" for (host, port), text in self._sentinels.failures.items())
            raise _NoPrimary(
                f"{self._who} found no Sentinel of {self.address} that names a primary. {' '.join(causes)}"
            )
        self._sentinels_due = time.monotonic() + _SENTINEL_SECONDS

    def _connect(self, **given: Any) -> Any:
        options = self._options | dict(zip(("host", "port"), self.server or (), strict=False)) | given
        make = self._dial(options)
        options |= {"socket_timeout": self._timeout / 2, "socket_read_size": _READ_BYTES}
        return make(**options)

    def _dial(self, options: dict[str, Any]) -> Callable[..., Any]:
        """Try the server with a short time-out, to find a silent one quickly. Returns the way to connect to it.

        A cluster or a Sentinel may announce a server by its address, while its certificate is for the URL's name.
        """
        ways = [self._url.connection_class]
        if self.server:
            ways += [partial(internals.NamedConnection, name) for name in self._url.hosts]
        errors = []
        for make in ways:
            trial = make(**options)
            try:
                trial.connect()
                return make
            except redis.ConnectionError as error:
                if _BAD_CERTIFICATE not in str(error):
                    raise
                errors.append(error)
            finally:
                trial.disconnect()
        raise errors[0]

    def _hang_up(self) -> None:
        if connection := self._connections.pop(self.server, None):
            connection.disconnect()

    def _unreached(self, error: Exception) -> RunError:
        """Raise if trying again cannot help. Otherwise turn to another server, and return the error, should it last."""
        if _BAD_CERTIFICATE in str(error):
            raise self._error(RunError, "cannot trust", error, _CERTIFICATE_REMEDY) from None
        remedy = "The driver and every executor must be able to reach it."
        if self._sentinels:
            remedy += " If the Sentinels need longer to promote a replica, raise `ClusterOptions(timeout=...)`."
        failure = self._error(LostError, "could not reach", error, remedy)
        self._leave_for(None)
        return failure

    def _refused(self, error: Exception) -> RunError:
        """Raise if the refusal is final. Otherwise turn to the primary, and return the error to raise if it lasts."""
        text = internals.reply_of(error)
        if not (found := _CODE.search(text)):
            raise self._error(RunError, "was refused by", text, self._remedy_for(text)) from None
        failure = self._error(_NotReady, "could not write to", text, _REMEDIES[found[1]])
        if found[1] == "MOVED":
            self._moved[self._shard] = self.node(*text.split()[-1].rsplit(":", 1))
        elif _REMEDIES[found[1]] is _NO_PRIMARY:
            role, *more = self._role()
            self._leave_for(self.node(*more[:2]) if role == b"slave" and not self._sentinels else None)
        return failure

    def _remedy_for(self, refusal: str) -> str:
        if not _FORBIDDEN.search(refusal):
            return "Check `redis_url`, and that the server is Redis 6.2 or later, or Valkey."
        role, *more = self._role()
        if role != b"sentinel":
            return f"It must allow Lua scripts, reads and writes. A user needs `{PERMISSIONS}`."
        parts, service = urlsplit(self.address), more[0][0].decode() if more[0] else "<service>"
        wanted = f"{parts.scheme}+sentinel://{parts.netloc}/{service}"
        return f"That is a Sentinel, which stores no data. To use its primary, give `redis_url` as {wanted}."

    def _role(self) -> list[Any]:
        with suppress(OSError, redis.RedisError):
            connection = self._connect(db=0)  # a Sentinel knows no SELECT
            try:
                connection.send_command("ROLE")
                return connection.read_response()
            finally:
                connection.disconnect()
        return [b"unknown"]

    def _leave_for(self, primary: Node | None) -> None:
        """Leave this server for `primary`, or else for the next. A name or a proxy may lead elsewhere by now."""
        left = self.server
        self._hang_up()
        self.doubt_primary()
        self._moved = {shard: node for shard, node in self._moved.items() if node != left}
        if primary:
            self._nodes = [primary, *(each for each in self._nodes if each != primary)]
        elif left == self._nodes[0]:
            self._nodes = [*self._nodes[1:], self._nodes[0]]

    def _error(self, kind: type[RunError], verb: str, cause: object, remedy: str) -> RunError:
        where = f"{self.address} (its server {self.server[0]}:{self.server[1]})" if self.server else self.address
        return kind(f"{self._who} {verb} Redis at {where}: {self._url.quote(cause)}. {remedy}")


def _parsed_reply(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as refusal:
        return refusal


def _packed(calls: Sequence[Call]) -> list[bytes | memoryview]:
    """The calls in Redis's protocol. redis-py's packers would copy each shard, or take several times as long."""
    pieces: list[bytes | memoryview] = []
    short: list[bytes | memoryview] = []

    def add(data: bytes | memoryview) -> None:
        if len(data) < _LONG_WORD:
            short.append(data)
        else:
            pieces.extend([b"".join(short), data] if short else [data])
            short.clear()

    for call in calls:
        words, length, rest = call if isinstance(call, Packed) else (call, 0, b"")
        short.append(b"*%d\r\n" % (len(words) + length))
        for word in words:
            data = word if isinstance(word, bytes | memoryview) else str(word).encode()
            short.append(b"$%d\r\n" % len(data))
            add(data)
            short.append(b"\r\n")
        add(rest)
    return [*pieces, b"".join(short)]


class _NotReady(RunError):
    """The server still refuses, for a reason that usually passes."""


class _NoPrimary(Exception):
    """No Sentinel has named a primary yet."""
