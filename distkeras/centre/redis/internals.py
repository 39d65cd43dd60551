"""What is needed of redis-py beyond its documented interface."""

from __future__ import annotations

from typing import Any, BinaryIO

import redis
from redis.connection import DefaultParser

_CODES = {kind: code for code, kind in DefaultParser.EXCEPTION_CLASSES.items() if isinstance(kind, type)}


def reply_of(error: Exception) -> str:
    """The server's own words. redis-py takes some codes out of the message, and gives each a class instead."""
    return f"{_CODES.get(type(error), '')} {error}".lstrip()


def refusal(reply: str) -> Exception:
    """The error that redis-py makes of a server's words."""
    return DefaultParser.parse_error(reply)


def stream_of(connection: Any) -> BinaryIO:
    """What the server sends next, past redis-py's parser. Close it after the last reply that is due."""
    return connection._sock.makefile("rb")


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
