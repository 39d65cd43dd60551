"""Where a worker keeps the rows of one column: in memory or, past its budget, on local disk."""

from __future__ import annotations

import math
import os
import tempfile
from contextlib import suppress
from typing import IO, Any, Protocol

import numpy as np

from distkeras.arrays import aligned_empty
from distkeras.data import packed
from distkeras.data.packed import Packed, Values
from distkeras.errors import RunError


class Space:
    """The memory that one worker's rows may take, and the folder for those that do not fit."""

    def __init__(self, budget: float = math.inf, folder: str | None = None) -> None:
        self.free = budget
        self.folder = folder or os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or tempfile.gettempdir()
        self._files: list[IO[bytes]] = []

    def reserve(self, size: int) -> bool:
        fits = size <= self.free
        self.free -= size * fits
        return fits

    def write(self, file: IO[bytes] | None, data: Any) -> IO[bytes]:
        """Append to a spill file, or to a new one. It has no name, so it goes when the process does."""
        try:
            if file is None:
                file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
                self._files.append(file)
            file.write(data)
            file.flush()
        except OSError as error:
            raise RunError(
                f"A worker's rows exceed its memory budget, and cannot be spilled to {self.folder}: {error.strerror}. "
                "Free disk space, use more workers, or set `ClusterOptions(memory_budget=..., spill_dir=...)`."
            ) from error
        return file

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # a write that failed is tried again here
                file.close()


class Store(Protocol):
    def put(self, positions: np.ndarray, values: Any) -> None: ...
    def take(self, positions: np.ndarray) -> np.ndarray: ...

    def packed(self, positions: np.ndarray) -> Packed:
        """The same rows, before they become one array."""


def store_for(first: Values, rows: int, space: Space) -> Store:
    """Room for `rows` rows like those of `first`."""
    if isinstance(first, np.ndarray) and space.reserve(rows * first[0].nbytes):
        return _ArrayStore(np.empty((rows, *first.shape[1:]), first.dtype))
    return _HeapStore(rows, space, on_disk=isinstance(first, np.ndarray))


class _ArrayStore:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def put(self, positions: np.ndarray, values: np.ndarray) -> None:
        self._array[positions] = values

    def take(self, positions: np.ndarray) -> np.ndarray:
        out = aligned_empty((len(positions), *self._array.shape[1:]), self._array.dtype)
        return self._array.take(positions, 0, out, "clip")

    def packed(self, positions: np.ndarray) -> Packed:
        return packed.of_array(self.take(positions))


class _HeapStore:
    """Rows in their order of arrival, with an index. Any can be read back alone, so spilling changes no shuffle.

    The file is read, not mapped: mapped pages would count towards the limit of the executor's container.
    """

    def __init__(self, rows: int, space: Space, *, on_disk: bool) -> None:
        self._space = space
        self._starts, self._lengths = np.zeros(rows, np.int64), np.zeros(rows, np.int64)  # in items
        self._end = 0
        self._memory = bytearray()
        self._file = space.write(None, b"") if on_disk else None

    def put(self, positions: np.ndarray, values: Values) -> None:
        if isinstance(values, np.ndarray):
            values = packed.of_array(values)
        self._dtype, self._expand = values.items.dtype, values.expand
        self._starts[positions] = self._end + np.cumsum(values.lengths) - values.lengths
        self._lengths[positions] = values.lengths
        self._end += len(values.items)
        data = np.ascontiguousarray(values.items).view(np.uint8).data
        if self._file is None and self._space.reserve(len(data)):
            self._memory += data
            return
        if self._file is None:
            self._file = self._space.write(None, self._memory)
            self._space.free += len(self._memory)
            self._memory = bytearray()
        self._space.write(self._file, data)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self._expand(self.packed(positions))

    def packed(self, positions: np.ndarray) -> Packed:
        lengths, size = self._lengths[positions], self._dtype.itemsize
        items = aligned_empty((int(lengths.sum()),), self._dtype)
        out, memory, filled = items.view(np.uint8).data, memoryview(self._memory), 0
        for start, length in zip((self._starts[positions] * size).tolist(), (lengths * size).tolist(), strict=True):
            row, filled = out[filled : filled + length], filled + length
            if self._file is None:
                row[:] = memory[start : start + length]
            elif os.preadv(self._file.fileno(), [row], start) != length:
                raise RunError(f"A worker's spill file in {self._space.folder} is shorter than what was written to it.")
        return Packed(items, lengths, self._expand)
