"""ZeroMQ sockets that admit only those who know the run's secret, and notice a peer that has gone silent."""

from __future__ import annotations

import hashlib
import hmac
import socket
import threading
from contextlib import closing, suppress

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from distkeras.errors import RunError
from distkeras.protocol.codec import FRAME_BYTES
from distkeras.transport.network import Network

POLL_MS = 100  # no call blocks for longer, so that interrupts and failures are noticed
_CIPHER_BYTES = 64  # that encryption adds to a frame, at most


class Sockets:
    """Opens sockets, and closes them together.

    The secret is checked in ZeroMQ's handshake, so none of a stranger's messages is ever queued. It is the
    password of the PLAIN mechanism or, with encryption, the origin of both of CURVE's key pairs.
    """

    def __init__(self, network: Network, most: int = 0) -> None:
        if network.encrypted and not zmq.has("curve"):
            raise RunError(
                f"The run is to be encrypted, but pyzmq on {socket.gethostname()} was built without CURVE. Install "
                "its wheel from PyPI, or pass `ClusterOptions(encrypt=False)`."
            )
        self._network = network
        self._opened: list[zmq.Socket | Connection] = []
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8 * most + 32)

    def listen(self, kind: int, host: str) -> tuple[zmq.Socket, int]:
        """Listen on a free port, and return the socket and the port. Call it once."""
        listener, credential = self._open(kind), self._network.secret
        self._opened.append(listener)
        listener.zap_domain = b"distkeras"
        if self._network.encrypted:
            listener.curve_server, listener.curve_secretkey = True, self._key("server")
            credential = z85.decode(zmq.curve_public(self._key("client")))
        else:
            listener.plain_server = True
        gate = self._context.socket(zmq.REP)
        gate.linger = 0
        gate.bind("inproc://zeromq.zap.01")
        threading.Thread(target=_keep_gate, args=(gate, credential), name="distkeras-gate", daemon=True).start()
        return listener, _bind(listener, host, self._network)

    def connect(self, kind: int, endpoint: str) -> Connection:
        opened = self._open(kind)
        if self._network.encrypted:
            key = self._key("client")
            opened.curve_secretkey, opened.curve_publickey = key, zmq.curve_public(key)
            opened.curve_serverkey = zmq.curve_public(self._key("server"))
        else:
            opened.plain_username, opened.plain_password = b"distkeras", self._network.secret
        connection = Connection(opened, endpoint)
        self._opened.append(connection)
        opened.connect(endpoint)
        return connection

    def close(self) -> None:
        for each in self._opened:
            each.close()
        self._context.term()  # which also ends the gate's thread

    def _open(self, kind: int) -> zmq.Socket:
        """A socket that never blocks a sender. ZeroMQ's own thread answers heartbeats, even in a slow step."""
        opened, milliseconds = self._context.socket(kind), int(self._network.timeout * 1000)
        opened.linger = opened.sndhwm = opened.rcvhwm = 0
        opened.heartbeat_ivl = milliseconds // 4
        opened.heartbeat_timeout = opened.handshake_ivl = milliseconds
        opened.maxmsgsize = FRAME_BYTES + _CIPHER_BYTES
        opened.copy_threshold = 2**20  # below this, copying costs less than tracking the buffer
        return opened

    def _key(self, role: str) -> bytes:
        return z85.encode(hmac.digest(self._network.secret, role.encode(), hashlib.sha256))


def _keep_gate(gate: zmq.Socket, credential: bytes) -> None:
    """Answer ZeroMQ's question about each new peer (its RFC 27)."""
    with closing(gate), suppress(zmq.ContextTerminated):
        while True:
            version, request, *_, offered = gate.recv_multipart()
            status = b"200" if hmac.compare_digest(offered, credential) else b"400"
            gate.send_multipart([version, request, status, b"", b"", b""])


def _bind(listener: zmq.Socket, host: str, network: Network) -> int:
    ports = network.ports
    failure: Exception | None = None
    for port in ports or [0]:
        try:
            if (address := socket.gethostbyname(host), port) == network.reserved:
                raise OSError("the last one is kept for the run's private Redis")
            listener.bind(f"tcp://{address}:{port}")
        except (zmq.ZMQError, OSError) as error:
            failure = error
        else:
            return int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    raise RunError(
        f"Cannot listen on {host}, {f'ports {ports[0]} to {ports[-1]}' if ports else 'any port'}: {failure}. "
        "Check `ClusterOptions(driver_host=..., ports=...)`."
    )


class Connection:
    """An outgoing socket that knows whether it has connected, and whether it has been cut since."""

    def __init__(self, opened: zmq.Socket, endpoint: str) -> None:
        self.socket, self.endpoint = opened, endpoint
        self._events = opened.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._made = self._cut = False

    def made(self, wait_ms: int = 0) -> bool:
        self._update(0 if self._made else wait_ms)
        return self._made

    def cut(self) -> bool:
        self._update(0)
        return self._cut

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()  # first: an event with nobody to take it would block ZeroMQ's thread
            self._events.close(0)
            self.socket.close()

    def _update(self, wait_ms: int) -> None:
        while self._events.poll(wait_ms):
            wait_ms = 0
            if recv_monitor_message(self._events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._made = True
            else:
                self._cut = self._made
