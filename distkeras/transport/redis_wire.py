"""Commands and replies of Redis (RESP2) on a socket that redis-py has opened.

redis-py copies a value twice on its way out and three times on its way in, which takes longer than all the rest of a
commit. Here a shard goes from its array to the socket, and back into an array.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from distkeras.arrays import aligned_empty

Call = Sequence[Any]  # a command's words: text, numbers, bytes, or a list of byte views that make one value
_LARGE = 2**14  # bytes from which a value is read into an array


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
