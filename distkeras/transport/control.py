"""The control link between the driver and each worker: commands go one way, and reports the other.

ZeroMQ hands a message over only when it has all of it in memory. So a large one goes as many small ones: first its
size, and then its parts, which the receiver spills to disk as they come.
"""

from __future__ import annotations

import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import Any, Generic

import zmq

from distkeras.arrays import Spool, has_spilled, packed, release_spilled, unpacked
from distkeras.errors import RunError
from distkeras.protocol import codec
from distkeras.protocol.codec import FRAME_BYTES
from distkeras.protocol.commands import Command, Dismiss, ToWorker
from distkeras.protocol.reports import FromWorker, Heartbeat, Report
from distkeras.transport.network import Network
from distkeras.transport.queues import Aborted, Dismissed, Inbox
from distkeras.transport.sockets import POLL_MS, Sockets

_SIZE, _PART = b"size", b"part"
_PART_BYTES = 2**20
_SENDING_MS = 10  # between releases, as a fast link reads much of a spilled array in `POLL_MS`


class DriverLink:
    """The driver's end. A routing id names one connection, so a peer that has reconnected counts as a new one."""

    def __init__(self, network: Network) -> None:
        self._sockets = Sockets(network)
        try:
            self._socket, port = self._sockets.listen(zmq.ROUTER, network.bind_host)
        except BaseException:
            self.close()
            raise
        self._socket.router_mandatory = True
        self._reports = _Decoder(FromWorker, "A worker")
        self.endpoint = f"tcp://{network.driver_host}:{port}"

    def send(self, routing_id: bytes, command: Command) -> bool:
        """Returns False if that connection has ended."""
        try:
            for frames in _encoded(ToWorker(command)):
                self._socket.send_multipart([routing_id, *frames], copy=False)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def receive(self, wait_ms: int = POLL_MS) -> tuple[bytes, FromWorker] | None:
        """The next report after its routing id, or None if there is none yet."""
        release_spilled()  # of what ZeroMQ has sent
        deadline = time.monotonic() + max(wait_ms, POLL_MS) / 1000
        while self._socket.poll(wait_ms):
            routing_id, *body = self._socket.recv_multipart(copy=False)
            if report := self._reports.add(body, routing_id.bytes):
                return routing_id.bytes, report
            if time.monotonic() > deadline:
                break
        return None

    def close(self) -> None:
        self._sockets.close()


class WorkerLink:
    """A worker's end. Its calls raise `Aborted` or `Dismissed` once the driver has said so, or is gone.

    It sends a `Heartbeat` every `heartbeat_seconds`: from a thread of its own, if the worker is busy elsewhere.
    """

    def __init__(self, network: Network, endpoint: str, rank: int, heartbeat_seconds: float = math.inf) -> None:
        self.while_idle: Callable[[], None] = lambda: None
        self._rank, self._inbox, self._heartbeat_seconds = rank, Inbox(), heartbeat_seconds
        self._lock = threading.RLock()  # a socket may be used by one thread at a time
        self._closed, self._worker = threading.Event(), threading.get_ident()
        self._sockets, self._commands = Sockets(network), _Decoder(ToWorker, "The driver")
        self._connection = self._sockets.connect(zmq.DEALER, endpoint)
        self._socket = self._connection.socket
        if not self._connection.made(int(network.timeout * 1000)):
            self.close()
            raise RunError(
                f"Worker {rank} could not reach the driver at {endpoint} in {network.timeout:g} s. Training "
                "needs executors to reach the process that calls `train`, which with Spark Connect is the client. "
                "Run it on the cluster's network, open the port, or set `ClusterOptions(driver_host=..., ports=...)`."
            )
        self._last_heartbeat = self.progressed_at = time.monotonic()
        self._leader = self  # whose progress counts as this worker's
        threading.Thread(target=self._keep_beating, name="distkeras-heartbeat", daemon=True).start()

    def send(self, report: Report, generation: int = 0) -> None:
        """Large arrays are not copied. Leave them as they are until the driver has replied."""
        with self._lock:
            for frames in _encoded(FromWorker(self._rank, generation, report)):
                self._connection.send(frames)

    def progressed(self) -> None:
        self._leader.progressed_at = time.monotonic()

    def progress_with(self, other: WorkerLink | None) -> None:
        """Share the progress of `other`, while the calling thread works for both. None ends that."""
        self.progressed_at = time.monotonic()
        self._leader, self._worker = other or self, threading.get_ident()

    def dismiss(self) -> None:
        """Make the worker's next call raise `Dismissed`. Another thread calls this."""
        with self._lock, suppress(Dismissed):
            self._inbox.add(Dismiss())

    def check(self) -> None:
        """Take in what has arrived, in the middle of a command. Any thread may, unless another is listening."""
        if self._lock.acquire(blocking=False):
            try:
                self._take_in(0)
                self._inbox.check()
            finally:
                self._lock.release()

    def poll(self) -> Command | None:
        with self._lock:
            self.check()
            return self._inbox.pop() if self._inbox else None

    def receive(self) -> Command:
        self.wait()
        with self._lock:
            return self._inbox.pop()

    def wait(self) -> None:
        """Wait for a command, for as long as the driver answers ZeroMQ's heartbeats."""
        while not self._inbox:
            self._take_in(POLL_MS)
            if not self._inbox:
                self.while_idle()

    def await_abort(self) -> None:
        """Stay until the driver ends the run: a worker that left sooner would look lost."""
        with suppress(Aborted):
            while True:
                self._take_in(POLL_MS)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._sockets.close()

    def _take_in(self, wait_ms: int) -> None:
        with self._lock:
            self._inbox.check_end()
            cut = self._connection.cut()
            if wait_ms and has_spilled():
                release_spilled()  # of what ZeroMQ has sent
                wait_ms = _SENDING_MS
            while self._socket.poll(wait_ms):
                wait_ms = 0
                if message := self._commands.add(self._socket.recv_multipart(copy=False)):
                    self._inbox.add(message.command)
                else:  # the parts of a large one may keep coming for long
                    self.progressed()
                    self._beat_if_due()
            if cut:
                raise Dismissed(f"The connection to the driver at {self._connection.endpoint} was lost.")
            self.progressed()
            self._beat_if_due()  # an idle worker would seldom leave the lock to the other thread

    def _keep_beating(self) -> None:
        while not self._closed.wait(min(self._heartbeat_seconds / 2, threading.TIMEOUT_MAX)):
            with self._lock:
                if not self._closed.is_set():
                    self._beat_if_due()

    def _beat_if_due(self) -> None:
        if (now := time.monotonic()) >= self._last_heartbeat + self._heartbeat_seconds:
            self._last_heartbeat = now
            self.send(Heartbeat(now - self._leader.progressed_at, stack_summary(self._worker)))


def _encoded(message: codec.Message) -> Iterator[list[Any]]:
    """Yield the frames of each of the messages that ZeroMQ is to send for this one."""
    frames = codec.encode(message, cuts=False)
    if sum(map(len, frames)) <= FRAME_BYTES:
        yield frames
        return
    pieces = [memoryview(piece) for piece in packed(frames)]
    yield [_SIZE, sum(map(len, pieces)).to_bytes(8)]
    for piece in pieces:
        for start in range(0, len(piece), _PART_BYTES):
            yield [_PART, piece[start : start + _PART_BYTES]]


class _Decoder(Generic[codec.M]):
    """The reverse of `_encoded`. Strangers are never heard, so a malformed message is an error."""

    def __init__(self, kind: type[codec.M], sender: str) -> None:
        self._kind, self._sender = kind, sender
        self._spools: dict[bytes, Spool] = {}  # by connection

    def add(self, frames: Sequence[Any], connection: bytes = b"") -> codec.M | None:
        """Take in one of ZeroMQ's messages. Returns ours, if that is now whole."""
        try:
            whole = self._whole(frames, connection)
            return None if whole is None else codec.decode(whole, self._kind)
        except ValueError as error:
            raise RunError(
                f"{self._sender} sent a message that this release of distkeras does not understand: {error}. "
                "Install the same release on the driver and the executors, or none on the executors."
            ) from None

    def _whole(self, frames: Sequence[Any], connection: bytes) -> Sequence[Any] | None:
        if len(frames) != 2 or (label := frames[0].buffer) not in (_SIZE, _PART):
            return frames
        if label == _SIZE:
            self._spools[connection] = Spool(int.from_bytes(frames[1].bytes))
        elif spool := self._spools.get(connection):  # else the message began on a connection that has ended
            spool.write(frames[1])
            if spool.written >= spool.size:
                with suppress(OSError, AttributeError):  # glibc would keep the parts' memory for ZeroMQ's thread alone
                    ctypes.CDLL(None).malloc_trim(0)
                return unpacked(self._spools.pop(connection).result())
        return None


def stack_summary(worker: int) -> str:
    """Say which code the thread with that id is in. Other threads count too: a backend calls Python from its own."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("distkeras")}
    frames = sys._current_frames()  # noqa: SLF001, as it is documented
    others = (frame for ident, frame in frames.items() if ident != worker and ident not in ours)
    return "; another thread is in ".join(", called by ".join(_places(f)) for f in (frames[worker], *others))


def _places(innermost: FrameType) -> Iterator[str]:
    """The three innermost calls, and the last one on the way into the user's code or a library."""
    stack = [frame for frame, _ in walk_stack(innermost)]
    ours = (depth for depth, frame in enumerate(stack) if frame.f_globals.get("__name__", "").startswith("distkeras."))
    foreign = next(ours, len(stack))
    for depth, frame in enumerate(stack[: foreign + 1]):
        if depth < 3 or (depth >= foreign - 1 and foreign < len(stack)):
            yield f"`{frame.f_code.co_name}` ({frame.f_code.co_filename}:{frame.f_lineno})"
