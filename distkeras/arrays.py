"""Flat NumPy buffers: aligned so that a backend can read them in place, sliced, rounded, and spilled to disk."""

from __future__ import annotations

import io
import math
import mmap
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on a buffer that is aligned to less
_GRAIN = 16  # slices start at multiples of this many values, which keeps them aligned
_DRAWS = 2**16
SPILL_FROM = 2**24  # bytes
_PART_BYTES = 2**22  # of a spilled buffer, that a pass over it holds in memory

Merge = Literal["mean", "sum", "max", "min"]  # how the workers' arrays become one
Moment = Literal["sum", "square", "absolute"]  # see `embeddings.gradients`
_mapped, _lock = weakref.WeakSet[mmap.mmap](), threading.Lock()


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, at an address that is a multiple of `ALIGNMENT`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + size].view(dtype).reshape(shape)


def aligned_zeros(length: int, dtype: DTypeLike) -> np.ndarray:
    zeros = aligned_empty((length,), dtype)
    zeros[:] = 0
    return zeros


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def raw(array: np.ndarray) -> memoryview:
    """An array's bytes. A view of wider items would be sent with its length in items, and cut."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@lru_cache(64)
def slices(size: int, workers: int) -> Sequence[slice]:
    """The part of a flat vector that each worker owns. The last ones may be shorter, or empty."""
    length = -(-size // (workers * _GRAIN)) * _GRAIN
    return [slice(min(i * length, size), min((i + 1) * length, size)) for i in range(workers)]


def all_finite(array: np.ndarray) -> bool:
    """Whether a flat array is free of NaN and infinity; one fast pass in the usual case."""
    with np.errstate(over="ignore", invalid="ignore"):
        return all(np.isfinite(np.dot(part, part)) or np.isfinite(part).all() for part in in_parts(array))


def coarsen(values: np.ndarray, key: int) -> None:
    """Round flat float32 to bfloat16 in place, up or down by a chance that keeps the mean. `key` chooses the draws.

    Rounding to the nearest would lose every small change, such as a momentum's slow decay.
    """
    bits = values.view(np.uint32)
    for start in range(0, len(bits), _DRAWS):
        part, first = bits[start : start + _DRAWS], (key * 40503 + start // _DRAWS * 9973) % _DRAWS
        part += _draws()[first : first + len(part)]
        part &= 0xFFFF0000


@cache
def _draws() -> np.ndarray:
    return np.tile(np.random.default_rng(0).permutation(_DRAWS).astype(np.uint32), 2)


class Spool:
    """Collects `size` bytes in a temporary file, which has no name and so goes with the result.

    They stay in memory if they are few, if they would take half the free disk, or if the file cannot be written.
    """

    def __init__(self, size: int) -> None:
        self.size, self.written = size, 0
        self._file: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            if SPILL_FROM <= size <= shutil.disk_usage(tempfile.gettempdir()).free // 2:
                self._file = tempfile.TemporaryFile(buffering=0, prefix="distkeras-")  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def write(self, data: Any) -> None:
        for part in in_parts(np.frombuffer(data, np.uint8)):
            while len(part):
                try:
                    count = self._file.write(part.data)
                except OSError:
                    self._move_to_memory()
                else:
                    self.written, part = self.written + count, part[count:]

    def result(self) -> Any:
        """The bytes, as a read-only buffer. Call it once."""
        try:
            if not isinstance(self._file, io.BytesIO):
                with suppress(OSError), _lock:
                    _mapped.add(mapped := mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
                    return mapped
            self._file.seek(0)
            return self._file.read()
        finally:
            self._close()

    def _move_to_memory(self) -> None:
        self._file.seek(0)
        self._file = io.BytesIO(self._file.read())
        self._file.seek(self.written)
        self._close()


def spilled(pieces: Iterable[Any], size: int | None = None) -> Any:
    """Buffers end to end, in a `Spool`. Given their `size` in bytes, it holds only one of them at a time."""
    if size is None:
        pieces = list(pieces)
        size = sum(memoryview(piece).nbytes for piece in pieces)
    if size < SPILL_FROM:
        return b"".join(pieces)
    spool = Spool(size)
    for piece in pieces:
        spool.write(piece)
        release_spilled()
    return spool.result()


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Flat arrays end to end, in a read-only one that is spilled if it is large."""
    return np.frombuffer(spilled(map(raw, arrays)), arrays[0].dtype)


def packed(buffers: Sequence[Any]) -> list[Any]:
    """The pieces of one buffer that has all of these, each aligned, after their number and their lengths."""
    lengths = [memoryview(buffer).nbytes for buffer in buffers]
    head = np.array([len(buffers), *lengths], "<u8").tobytes()
    sized = zip([head, *buffers], [len(head), *lengths], strict=True)
    return [piece for buffer, length in sized for piece in (buffer, bytes(-length % ALIGNMENT))]


def unpacked(buffer: Any) -> list[memoryview]:
    """The reverse of `packed`, as views of the joined pieces. Raises ValueError for any other bytes."""
    data = memoryview(buffer)
    count = int.from_bytes(data[:8], "little")
    lengths = [8 + 8 * count, *np.frombuffer(data[8 : 8 + 8 * count], "<u8").tolist()]
    starts = list(accumulate((length + -length % ALIGNMENT for length in lengths), initial=0))
    if starts[-1] != len(data):
        raise ValueError("Malformed buffers.")
    return [data[start : start + length] for start, length in zip(starts[1:], lengths[1:], strict=False)]


def in_parts(flat: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a flat array a part at a time. If it is spilled, each part leaves memory before the next is read."""
    length = _PART_BYTES // flat.itemsize
    for start in range(0, len(flat), length):
        yield flat[start : start + length]
        if len(flat) > length:
            release_spilled()


def in_memory(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """An aligned copy of that type. A spilled array is not held in memory beside it."""
    copy, done = aligned_empty((array.size,), dtype), 0
    for part in in_parts(array.reshape(-1)):
        copy[done : done + len(part)] = part
        done += len(part)
    release_spilled()
    return copy.reshape(array.shape)


def has_spilled() -> bool:
    return bool(_mapped)


def release_spilled() -> None:
    """Let what has been read of spilled buffers leave memory again. They stay readable. Windows has no such call."""
    if not hasattr(mmap, "MADV_DONTNEED"):
        return
    with _lock:
        for mapped in _mapped:
            mapped.madvise(mmap.MADV_DONTNEED)
