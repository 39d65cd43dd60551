"""How the processes of one run find and recognise each other."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field

import zmq

from distkeras.errors import RunError


@dataclass(frozen=True)
class Network:
    driver_host: str  # as the workers reach it
    bind_host: str  # as the driver listens on it
    ports: range | None
    timeout: float
    secret: bytes = field(repr=False)
    encrypted: bool = False
    interface: str | None = None
    worker_host: str | None = None  # may name environment variables of the executor
    reserved: tuple[str, int] | None = None  # the host and port of a private Redis, which restarts there if it dies

    def worker_hosts(self) -> tuple[str, str]:
        """Where its peers reach this worker, and where it listens for them."""
        own = address_of_interface(self.interface) if self.interface else address_towards(self.driver_host)
        advertised = os.path.expandvars(self.worker_host or own)
        if "$" in advertised or not advertised:
            raise RunError(
                f"`ClusterOptions(worker_host={self.worker_host!r})` names a variable that is not set on "
                f"{socket.gethostname()}. Set it in the environment of every executor."
            )
        return advertised, advertised if is_own(advertised) else own


def is_own(host: str) -> bool:
    """Whether this machine can listen on `host`. It cannot on the far end of a tunnel or of a forwarded port."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.bind((host, 0))
        return True
    return False


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]


def address_of_interface(name: str) -> str:
    known = [each for _, each in socket.if_nameindex()]
    if name in known:
        with zmq.Context() as context, context.socket(zmq.PULL) as probe, suppress(zmq.ZMQError):
            probe.bind(f"tcp://{name}:0")
            return probe.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://").rpartition(":")[0]
    raise RunError(
        f"{socket.gethostname()} has no IPv4 address on an interface {name!r}. Its interfaces are "
        f"{', '.join(known)}. Check `ClusterOptions(interface=...)`."
    )
