"""The driver's side of a run's Redis: it finds the user's servers or starts a private one, and owns the keys."""

from __future__ import annotations

import math
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from distkeras.centre.base import Centre
from distkeras.centre.redis.address import RedisAddress, servers_behind
from distkeras.centre.redis.centre import hosted, try_out
from distkeras.centre.redis.connection import address_of
from distkeras.centre.redis.server import PrivateRedis
from distkeras.embeddings.room import free_memory
from distkeras.errors import RunError
from distkeras.protocol.centre import CentreState, row_shards
from distkeras.transport.network import Network

_PRIVATE_VALUE_BYTES = 2**29
_RESERVE_BYTES = 2**30  # that a private server leaves free on its machine, or half of what was free at first
_LIMIT_SECONDS = 0.5


class RedisHost:
    """With no `urls`, it starts a private server. Closing `stack` removes the keys, and ends that server."""

    def __init__(self, stack: ExitStack, network: Network, urls: Sequence[str], workers: int) -> None:
        plain = [url for url in map(address_of, urls) if url.startswith(("redis:", "redis+sentinel:"))]
        if plain and network.encrypted_on_request:
            raise RunError(
                f"The run is to be encrypted, as `ClusterOptions(encrypt=True)` asks, but {plain[0]} is not. Use a "
                "rediss:// URL or the private server. To keep that server, leave `encrypt` out or pass `encrypt=False`."
            )
        self._server = server = None if urls else stack.enter_context(closing(PrivateRedis(network)))
        self.reserved = server.endpoint if server else None
        certificate, prefix = server.certificate if server else "", f"distkeras:{secrets.token_hex(8)}"
        found = (servers_behind(url, network.timeout, certificate) for url in ([server.url] if server else urls))
        servers = [each for behind in found for each in behind]
        self.address = RedisAddress(servers, prefix, workers, network.timeout, certificate=certificate)
        if urls:  # so that a server on which no run can train fails before any job
            try_out(self.address, "The driver")
        self._keys = stack.enter_context(ExitStack())
        self._used = False

    def value_limit(self, wanted: int) -> int:
        return min(wanted, _PRIVATE_VALUE_BYTES) if self._server else self.address.value_limit(wanted)

    def create_centre(self, state: CentreState) -> Centre:
        """Replace any earlier centre. The new one does not know the workers' earlier fencing tokens."""
        if self._used and self._server:
            self._server.restart()
        self._used = True
        self._keys.close()
        check = self._server.check if self._server else lambda: None
        centre = self._keys.enter_context(hosted(self.address, state, check))
        if self._server and row_shards(state.shards) and free_memory() < math.inf:
            self._keys.enter_context(_limiting_memory(self.address))
        return centre


@contextmanager
def _limiting_memory(address: RedisAddress) -> Iterator[None]:
    """Keep a private server's `maxmemory` at what its machine can spare, which other processes change.

    Tables that grow too large then end the run with an error, where the system would kill whatever it chose.
    """
    (client,), ended = address.connect("The driver"), threading.Event()
    reserve = min(_RESERVE_BYTES, free_memory() // 2)

    def set_limit() -> None:
        used = int(re.findall(rb"used_memory:(\d+)", client.ask(["INFO", "memory"])[0])[0])
        client.ask(["CONFIG", "SET", "maxmemory", max(int(used + free_memory() - reserve), 1)])

    def follow() -> None:
        with closing(client):
            while not ended.wait(_LIMIT_SECONDS):
                with suppress(RunError):  # the run itself notices a server that is away
                    client.attempt(set_limit, patience=0)

    client.attempt(set_limit)
    threading.Thread(target=follow, name="distkeras-memory", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
