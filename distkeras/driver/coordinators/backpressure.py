"""Bounds the models that wait for a driver that lags behind its asynchronous workers.

Each sync point that the workers pass sends the driver a model. `Backpressure` keeps those few, except while a worker is
absent: the driver cannot validate without its rows, and the others must not stop for it. `Backlog` then spills them to
disk, and past a limit drops them.
"""

from __future__ import annotations

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO

from distkeras.protocol import codec
from distkeras.protocol.reports import AtSyncPoint

_MODELS_BYTES = 2**26
_SYNC_POINTS = 2, 256  # at least, and at most
_COMMITS = 100_000  # whose records may wait, where sync points are far apart
MEMORY_BYTES, DISK_BYTES = 2**27, 2**33
_ALWAYS_IN_MEMORY = 2  # however large


class Backpressure:
    """Keeps the limit `rows`: no worker begins a window once the centre has had that many.

    Batch hooks, which fire every `hook_rows`, read and steer the run as it is. So the workers then stay close.
    """

    def __init__(
        self,
        position: int,
        sync_rows: int,
        model_bytes: int,
        workers: int,
        window_rows: int,
        hook_rows: int | None = None,
    ) -> None:
        sync_points = min(max(_MODELS_BYTES // model_bytes, _SYNC_POINTS[0]), _SYNC_POINTS[1])
        ahead = min(sync_points * sync_rows, _COMMITS * window_rows)
        if hook_rows:
            ahead = min(ahead, 2 * max(hook_rows, workers * window_rows))
        self.span = ahead + 2 * workers * window_rows
        self.rows = position + self.span

    def move(self, position: int, heard_of: int) -> bool:
        """Raise the limit, given the rows that the driver has followed and heard of. Returns whether it has risen.

        It does not rise while the driver is far behind. The workers then stop, and answer questions at once rather
        than once a window, so the driver catches up in one go.
        """
        is_near, is_worth_telling = heard_of - position <= self.span // 2, position + self.span * 3 // 4 >= self.rows
        if is_near and is_worth_telling:
            self.rows = position + self.span
        return is_near and is_worth_telling


class Missing(Enum):
    UNREPORTED = auto()  # its worker was lost first
    DROPPED = auto()


@dataclass(frozen=True)
class _OnDisk:
    start: int
    lengths: list[int]  # of its frames


class Backlog:
    """The models that wait, by the number of the commit that passed their sync point."""

    def __init__(self, model_bytes: int) -> None:
        self._room = max(_ALWAYS_IN_MEMORY, MEMORY_BYTES // model_bytes)
        self._in_memory: dict[int, AtSyncPoint] = {}
        self._elsewhere: dict[int, _OnDisk | Missing] = {}
        self._file: IO[bytes] | None = None

    def add(self, sync_point: AtSyncPoint) -> None:
        if len(self._in_memory) < self._room:
            self._in_memory[sync_point.centre.commits - 1] = sync_point
        else:
            self._elsewhere[sync_point.centre.commits - 1] = self._spill(sync_point)

    def take(self, number: int) -> AtSyncPoint | Missing:
        found = self._in_memory.pop(number, None) or self._elsewhere.pop(number, Missing.UNREPORTED)
        if isinstance(found, _OnDisk):
            assert self._file is not None
            self._file.seek(found.start)
            found = codec.decode([self._file.read(length) for length in found.lengths], AtSyncPoint)
        if not self._elsewhere:
            self._close_file()
        return found

    def discard(self, number: int) -> None:
        self._in_memory.pop(number, None)
        self._elsewhere.pop(number, None)

    def keep_only(self, numbers: range) -> None:
        self._in_memory = {number: sync_point for number, sync_point in self._in_memory.items() if number in numbers}
        self._elsewhere = {number: place for number, place in self._elsewhere.items() if number in numbers}

    def close(self) -> None:
        self.keep_only(range(0))
        self._close_file()

    def _close_file(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk refuses what was left in the buffer again
                self._file.close()
        self._file = None

    def _spill(self, sync_point: AtSyncPoint) -> _OnDisk | Missing:
        frames = codec.encode(sync_point)
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(prefix="distkeras-")  # noqa: SIM115
            start, lengths = self._file.seek(0, 2), list(map(len, frames))
            if start + sum(lengths) <= min(DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free):
                self._file.writelines(frames)
                self._file.flush()
                return _OnDisk(start, lengths)
        return Missing.DROPPED
