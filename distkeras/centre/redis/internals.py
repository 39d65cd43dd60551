"""The one private name of redis-py that is used."""

from __future__ import annotations

import socket
from typing import Any


def socket_of(connection: Any) -> socket.socket:
    """Connected, encrypted and logged in."""
    connection.connect()
    return connection._sock
