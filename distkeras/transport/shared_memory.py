"""Slices between workers on one Linux host: through shared memory, announced on a pipe.

Each worker writes to its own memory only, so one that has been replaced can spoil nothing. The memory and the pipe have
no name in any file system, so they go with their process. A neighbour opens them through /proc, which the kernel allows
to the same user alone.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import select
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from distkeras.arrays import ALIGNMENT

# Generation, round, sender; where the slice is, and its length. A pipe never splits one.
_NOTICE = struct.Struct("!IQIQQ")
_SPIN_SECONDS = 0.002  # before a wait sleeps: waking an idle core costs a small model a fifth of its step
_MFD_CLOEXEC = 1
Key = tuple[int, ...]


class Neighbour:
    """Another worker's memory and pipe."""

    def __init__(self, address: str) -> None:
        """Raises OSError or ValueError unless that worker is a process beside this one."""
        token, pid, memory, pipe = address.split("/")
        if not os.readlink(f"/proc/{int(pid)}/fd/{int(memory)}").startswith(f"/memfd:distkeras-{token}"):
            raise ValueError("Another process has that number here.")
        self._memory = open(f"/proc/{pid}/fd/{memory}", "r+b", buffering=0)  # noqa: SIM115
        self._pipe = open(f"/proc/{pid}/fd/{int(pipe)}", "r+b", buffering=0)  # noqa: SIM115
        self._bytes = np.empty(0, np.uint8)

    def notify(self, notice: bytes) -> None:
        self._pipe.write(notice)  # it is at most two rounds behind, so the pipe is never full

    def view(self, start: int, length: int) -> np.ndarray:
        if start + length > len(self._bytes):
            self._bytes = _mapped(self._memory.fileno())
        return self._bytes[start : start + length]

    def close(self) -> None:
        self._memory.close()
        self._pipe.close()


class Neighbourhood:
    """This worker's memory and pipe. Its `address` is empty where the system has no such memory."""

    def __init__(self) -> None:
        self.address, self._descriptors = "", []
        with suppress(AttributeError, OSError):
            token = secrets.token_hex(8)
            self._memory = _new_memory(f"distkeras-{token}")
            self._descriptors = [self._memory, *os.pipe()]
            self._pipe = self._descriptors[1]
            self._poller = select.poll()
            self._poller.register(self._pipe, select.POLLIN)
            self.address = f"{token}/{os.getpid()}/{self._memory}/{self._pipe}"
        self._bytes = np.empty(0, np.uint8)
        self._regions, self._parity = [range(0), range(0)], 0

    def send(self, key: Key, parts: Mapping[Neighbour, np.ndarray]) -> None:
        """Rounds alternate between two regions: a neighbour is done with one round before it sends the next."""
        distinct = {id(part): part for part in parts.values()}
        lengths = {name: -(-part.nbytes // ALIGNMENT) * ALIGNMENT for name, part in distinct.items()}
        self._parity = 1 - self._parity
        start, starts = self._region(self._parity, sum(lengths.values())), {}
        for name, part in distinct.items():
            self._bytes[start : start + part.nbytes].view(part.dtype)[:] = part
            starts[name], start = start, start + lengths[name]
        for neighbour, part in parts.items():
            neighbour.notify(_NOTICE.pack(*key, starts[id(part)], part.nbytes))

    def notices(self, wait_ms: int) -> dict[Key, tuple[int, int]]:
        sleep_from = time.monotonic() + _SPIN_SECONDS
        while not self._poller.poll(0) and time.monotonic() < sleep_from:
            os.sched_yield()
        if not self._poller.poll(wait_ms):
            return {}
        return {each[:3]: each[3:] for each in _NOTICE.iter_unpack(os.read(self._pipe, 64 * _NOTICE.size))}

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _region(self, parity: int, length: int) -> int:
        if length > len(self._regions[parity]):  # a new one at the end; only the pages that are written to take memory
            self._regions[parity] = range(len(self._bytes), len(self._bytes) + 2 * length)
            os.ftruncate(self._memory, self._regions[parity].stop)
            self._bytes = _mapped(self._memory)
        return self._regions[parity].start


def _new_memory(name: str) -> int:
    """Call the C library's `memfd_create`. Python has its own only if it was built on a recent one, unlike conda's."""
    if sys.platform != "linux":
        raise OSError("Only Linux has such memory.")
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mapped(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
