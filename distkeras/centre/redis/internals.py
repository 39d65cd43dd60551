"""What is needed of redis-py beyond its documented interface."""

from __future__ import annotations

from typing import Any, BinaryIO

import redis
from redis.connection import DefaultParser

_CODES = {kind: code for code, kind in DefaultParser.EXCEPTION_CLASSES.items() if isinstance(kind, type)}
_CLOSED = "Connection closed by server."


def reply_of(error: Exception) -> str:
    """The server's own words. redis-py takes some codes out of the message, and gives each a class instead."""
    return f"{_CODES.get(type(error), '')} {error}".lstrip()


def read_replies(connection: Any, count: int) -> list[Any]:
    """Read all the replies that are due straight from the socket. redis-py's parsers would copy a shard twice more."""
    with connection._sock.makefile("rb") as stream:
        return [read_reply(stream) for _ in range(count)]


def read_reply(stream: BinaryIO) -> Any:
    """The next reply in version 2 of Redis's protocol, as redis-py gives it. A refusal is returned, and not raised."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise redis.ConnectionError(_CLOSED)
    kind, rest = line[:1], line[1:-2]
    if kind == b"+":
        return rest
    if kind == b"-":
        return DefaultParser.parse_error(rest.decode(errors="replace"))
    if kind not in b":*$" or not rest.removeprefix(b"-").isdigit():
        raise redis.InvalidResponse(f"Protocol error: {line[:40]!r}")
    number = int(rest)
    if kind == b":":
        return number
    if number < 0:
        return None
    if kind == b"*":
        return [read_reply(stream) for _ in range(number)]
    value = stream.read(number)
    if stream.read(2) != b"\r\n":
        raise redis.ConnectionError(_CLOSED)
    return value


class NamedConnection(redis.SSLConnection):
    """Connects to `host`, and checks that its certificate is for `certified_name`."""

    def __init__(self, certified_name: str, **options: Any) -> None:
        super().__init__(**options)
        self.certified_name = certified_name

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        host, self.host = self.host, self.certified_name
        try:
            return super()._wrap_socket_with_ssl(sock)
        finally:
            self.host = host
