"""Reads the replies that hold a shard. redis-py's parsers would copy it twice more on its way from the socket."""

from __future__ import annotations

from typing import Any, BinaryIO

import redis

from distkeras.centre.redis import internals

_CLOSED = "Connection closed by server."


def read_reply(stream: BinaryIO) -> Any:
    """The next reply in version 2 of Redis's protocol, as redis-py gives it. A refusal is returned, and not raised."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise redis.ConnectionError(_CLOSED)
    kind, rest = line[:1], line[1:-2]
    if kind == b"+":
        return rest
    if kind == b"-":
        return internals.refusal(rest.decode(errors="replace"))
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
