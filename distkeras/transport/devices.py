"""Moves slices from GPU to GPU, where all workers can. They agree on that anew in each generation."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np

from distkeras.arrays import slices
from distkeras.errors import LostError
from distkeras.transport.collectives import Exchange
from distkeras.transport.network import Network

T = TypeVar("T")
_WATCH_SECONDS = 0.25
_SPIN_SECONDS = 0.01  # a sleep takes longer than most transfers, so a wait begins without
_SLEEP_SECONDS = 0.0005
_TRIAL = 2**16  # values for each peer in the first transfer, which makes NCCL connect to it
# NCCL would listen on the host's network. These keep all of it on loopback, and its status service off.
_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_COMM_ID": None,
}
_first_use: dict[str, bool] = {}  # in this process, which Spark may reuse. NCCL keeps to its first interface


class Device(Protocol):
    """The backend's flat tensors on a worker's GPU."""

    @property
    def gpu(self) -> int: ...
    def dtype(self, tensor: Any) -> str: ...

    def zeros(self, size: int, dtype: str) -> Any:
        """A tensor that shares its memory with no other, so that a transfer may write to it."""

    def from_host(self, array: np.ndarray) -> Any: ...
    def to_host(self, tensor: Any) -> np.ndarray: ...

    def exported(self, tensor: Any) -> Any:
        """The tensor's memory, as an object of the DLPack protocol."""

    def summed(self, tensor: Any, parts: int) -> Any:
        """Cut the tensor into equal parts, and add those up from the first to the last."""

    def cut(self, tensor: Any, span: slice, room: int) -> Any:
        """A part of the tensor, padded with zeros to `room` values."""


class Communicator(Protocol):
    """One worker's end of a group of devices. It serves for one generation, and any call may raise anything."""

    name: str
    card: str  # is the same for two workers only if they have the same GPU

    def new_id(self) -> bytes:
        """What all workers need to `join` a new group."""

    def join(self, group: bytes, rank: int, workers: int) -> None: ...

    def is_ready(self) -> bool:
        """Whether the last `join` or `start` has taken effect. Nothing but `abort` may be called until then."""

    def start(self, source: Any, sent: Sequence[slice], target: Any, received: Sequence[slice]) -> None:
        """Send `source[sent[i]]` to worker `i`, and put what that sends in `target[received[i]]`. Both are DLPack's."""

    def mark(self) -> Callable[[], bool]:
        """Returns what says whether all that has been started so far is over."""

    def abort(self) -> None:
        """End what is under way, and free everything."""


def has_nccl() -> bool:
    return find_spec("nccl") is not None


def open_communicator(gpu: int) -> Communicator:
    from distkeras.transport.nccl import Nccl

    return Nccl(gpu)


def host_identity() -> str:
    """Is the same for two processes only if they have the same loopback interface, which a host's name is not."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")


class DeviceExchange:
    """Like `Exchange`, for the backend's tensors. All workers make the same calls in the same order.

    Values are only moved, and the backend adds them up in the order of the workers. So a seed repeats, and the bits
    are those of the way through the host.
    """

    def __init__(self, exchange: Exchange, network: Network, check: Callable[[], None]) -> None:
        self._exchange, self._network, self._check = exchange, network, check
        self._group: _Group | None = None

    @property
    def library(self) -> str | None:
        """The name of what carries the tensors. None if they must go through the host."""
        return self._group.communicator.name if self._group else None

    def connect(self, device: Device | None, obstacle: str = "") -> str:
        """Form a new group, once the `Exchange` is connected. Returns why there is none, the same on all workers.

        A worker that has no `device` gives the `obstacle`.
        """
        self.close()
        with self._exchange.uncounted(), ExitStack() as settings, ExitStack() as undo:
            undo.callback(self.close)  # while the settings still hold, as NCCL may yet be reading them
            try:
                cards, hosts = zip(*self._agreed(partial(self._open, device, obstacle)), strict=True)
                leaves = len(set(hosts)) > 1
                self._agreed(partial(self._check_allowed, cards, leaves))
                settings.enter_context(_environment(self._between_hosts() if leaves else _ON_LOOPBACK))
                self._form()
            except _Obstacle as found:
                return str(found)
            undo.pop_all()
        return ""

    def reduce_scatter(self, vector: Any) -> Callable[[], Any]:
        """Send each slice to its owner. Returns what waits for this worker's sum, which is padded to the longest."""
        assert self._group is not None
        device, workers = self._group.device, self._exchange.workers
        parts = slices(len(vector), workers)
        own, room = parts[self._exchange.rank], parts[0].stop
        places = [slice(peer * room, peer * room + own.stop - own.start) for peer in range(workers)]
        arrival = self._transfer(vector, parts, room * workers, places)
        return lambda: device.summed(arrival(), workers)

    def all_gather(self, own: Any, size: int) -> Callable[[], Any]:
        """Send this worker's slice to all. Returns what waits for the whole vector. Until then, leave `own` alone."""
        parts = slices(size, self._exchange.workers)
        part = parts[self._exchange.rank]
        return self._transfer(own, [slice(0, part.stop - part.start)] * len(parts), size, parts)

    def close(self) -> None:
        """Abort what is under way. The group cannot be used again."""
        if group := self._group:
            self._group = None
            group.abort(self._network.timeout)

    def _transfer(self, source: Any, sent: Sequence[slice], size: int, received: Sequence[slice]) -> Callable[[], Any]:
        group, exchange = self._group, self._exchange
        assert group is not None
        dtype = group.device.dtype(source)
        transfer = group.start(source, sent, group.device.zeros(size, dtype), received)
        self._await(group, group.is_ready)
        exchange.bytes_out += _bytes_of_others(sent, exchange.rank, dtype)
        exchange.bytes_in += _bytes_of_others(received, exchange.rank, dtype)
        return partial(self._arrived, group, transfer)

    def _arrived(self, group: _Group, transfer: _Transfer) -> Any:
        """A slow peer may take any time. So the workers first meet on the host, and only the rest has a time limit."""
        if not transfer.is_begun_by_all:
            self._exchange.all_to_all([np.zeros(0, np.uint8)] * self._exchange.workers)
            for each in group.under_way:
                each.is_begun_by_all = True
        self._await(group, partial(group.has_ended, transfer))
        group.call(group.under_way.remove, transfer)
        return transfer.target

    def _await(self, group: _Group, condition: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not group.call(condition):
            if (waited := time.monotonic() - began) > self._network.timeout:
                group.abort(self._network.timeout)
                raise LostError(
                    f"Worker {self._exchange.rank} waited {waited:.0f} s for a transfer between GPUs. If the link is "
                    "that slow, raise `ClusterOptions(timeout=...)`."
                )
            if waited > _SPIN_SECONDS:
                time.sleep(_SLEEP_SECONDS)

    def _agreed(self, step: Callable[[], T]) -> list[T]:
        """Take a step of the set-up on every worker, and return all results. If it fails on one, all raise."""
        try:
            outcome: tuple[str, T | None] = "", step()
        except (_Obstacle, LostError) as error:
            outcome = str(error), None
        message = np.frombuffer(msgspec.msgpack.encode(outcome), np.uint8)
        arrived = self._exchange.all_to_all([message] * self._exchange.workers)
        obstacles, results = zip(*(msgspec.msgpack.decode(each.tobytes()) for each in arrived), strict=True)
        if obstacle := next(filter(None, obstacles), None):
            raise _Obstacle(obstacle)
        return list(results)

    def _open(self, device: Device | None, obstacle: str) -> tuple[str, str]:
        if device is None:
            raise _Obstacle(obstacle)
        try:
            host, communicator = host_identity(), open_communicator(device.gpu)
        except Exception as error:
            raise _Obstacle(f"NCCL could not be loaded: {error}") from None
        self._group = _Group(communicator, device, self._check)
        return communicator.card, host

    def _check_allowed(self, cards: Sequence[str], leaves: bool) -> None:
        if len(set(cards)) < len(cards):
            raise _Obstacle("Two workers share a GPU.")
        if leaves and self._network.encrypted:  # as every run between hosts is, unless `encrypt=False` was given
            raise _Obstacle("NCCL is not encrypted. Between hosts it needs `ClusterOptions(encrypt=False)`.")
        if leaves and self._network.ports:
            raise _Obstacle("Between hosts, NCCL cannot keep to `ClusterOptions(ports=...)`.")
        if _first_use.setdefault("leaves the host", leaves) != leaves:
            raise _Obstacle("NCCL has listened on another interface before. Set `spark.python.worker.reuse=false`.")

    def _between_hosts(self) -> dict[str, str]:
        interface = self._network.interface
        return {"NCCL_SOCKET_IFNAME": f"={interface}"} if interface and "NCCL_SOCKET_IFNAME" not in os.environ else {}

    def _form(self) -> None:
        """Join a group and try it out. NCCL connects only at the first transfer, and on some machines that hangs."""
        group, rank, workers = self._group, self._exchange.rank, self._exchange.workers
        assert group is not None
        communicator, device, deadline = group.communicator, group.device, time.monotonic() + self._network.timeout

        def holds(condition: Callable[[], bool]) -> bool:
            if time.monotonic() > deadline:
                raise _Obstacle(f"NCCL was not set up within {self._network.timeout:g} s.")
            return group.call(condition)

        def await_all(condition: Callable[[], bool]) -> None:
            while not all(self._agreed(partial(holds, condition))):
                time.sleep(_SPIN_SECONDS)

        def try_out() -> None:
            group.start(device.from_host(sent), parts, device.zeros(len(sent), "float32"), parts)

        def compare() -> None:
            if not np.array_equal(device.to_host(trial.target), expected):
                raise _Obstacle("NCCL's first transfer arrived with other values than were sent.")

        pairs = np.arange(1, workers**2 + 1, dtype="float32").reshape(workers, workers)  # by sender and receiver
        sent, expected = (np.repeat(each, _TRIAL) for each in (pairs[rank], pairs[:, rank]))
        parts = slices(len(sent), workers)
        [identity, *_] = self._agreed(lambda: b"" if rank else group.call(communicator.new_id))
        self._agreed(partial(group.call, communicator.join, identity, rank, workers))
        await_all(group.is_ready)
        self._agreed(try_out)
        [trial] = group.under_way
        await_all(partial(group.has_ended, trial))
        self._agreed(compare)
        group.call(group.under_way.clear)


class _Obstacle(Exception):
    """Says why the workers go through the host."""


@dataclass(eq=False)
class _Transfer:
    source: Any  # which is kept, so that the backend does not reuse its memory
    target: Any
    is_done: Callable[[], bool] | None = None  # from when the communicator is ready
    is_begun_by_all: bool = False


class _Group:
    """A communicator, and a thread that aborts it when the worker is to drop its work.

    The worker cannot always do that itself. A transfer with a lost peer never ends, and the backend may be waiting for
    the whole device, as it does to free memory.
    """

    def __init__(self, communicator: Communicator, device: Device, check: Callable[[], None]) -> None:
        self.communicator, self.device, self._check = communicator, device, check
        self.under_way: list[_Transfer] = []
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._reason: Exception = LostError("The transfers between GPUs were aborted.")
        self._thread = threading.Thread(target=self._watch, name="distkeras-devices", daemon=True)
        self._thread.start()

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call the communicator, unless that is being aborted."""
        with self._lock:
            if self._ended.is_set():
                raise self._reason
            try:
                return method(*arguments)
            except Exception as error:
                raise LostError(f"NCCL failed: {error}") from error

    def start(self, source: Any, sent: Sequence[slice], target: Any, received: Sequence[slice]) -> _Transfer:
        def begin() -> None:
            self.under_way.append(transfer)
            self.communicator.start(self.device.exported(source), sent, self.device.exported(target), received)

        transfer = _Transfer(source, target)
        self.call(begin)
        return transfer

    def is_ready(self) -> bool:
        """Call this through `call`. It marks the end of the last transfer as soon as that can be done."""
        if not self.communicator.is_ready():
            return False
        if self.under_way and self.under_way[-1].is_done is None:
            self.under_way[-1].is_done = self.communicator.mark()
        return True

    def has_ended(self, transfer: _Transfer) -> bool:
        """Call this through `call`. It also raises an error that has come up meanwhile."""
        return self.is_ready() and transfer.is_done is not None and transfer.is_done()

    def abort(self, timeout: float) -> None:
        self._ended.set()
        self._thread.join(timeout)

    def _watch(self) -> None:
        try:
            while not self._ended.wait(_WATCH_SECONDS):
                # The check counts as progress, so it is made only while this worker's transfers wait for another's.
                if not self.call(lambda: all(map(self.has_ended, self.under_way))):
                    self._check()
        except Exception as error:
            self._reason = error
        with self._lock:
            self._ended.set()
        with suppress(Exception):
            self.communicator.abort()
        self.under_way = []


def _bytes_of_others(spans: Sequence[slice], rank: int, dtype: str) -> int:
    return sum(span.stop - span.start for peer, span in enumerate(spans) if peer != rank) * np.dtype(dtype).itemsize


@contextmanager
def _environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Spark reuses the process, so a later job of the user's must find its own settings. None unsets a variable."""

    def put(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in settings}
    put(settings)
    try:
        yield
    finally:
        put(before)
