"""Very large arrays that the driver only keeps, in temporary files. They have no name, so they go with the array."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distkeras.arrays import raw

STOW_FROM = 2**27  # bytes
_mapped, _lock = weakref.WeakSet[mmap.mmap](), threading.Lock()


def stowed(pieces: Sequence[Any]) -> Any:
    """Buffers end to end, as a read-only one. It is in memory if it is small, or would take half the free disk."""
    size = sum(memoryview(piece).nbytes for piece in pieces)
    with suppress(OSError):
        if STOW_FROM <= size <= shutil.disk_usage(tempfile.gettempdir()).free // 2:
            with tempfile.TemporaryFile(prefix="distkeras-") as file:
                for piece in pieces:
                    file.write(piece)
                    let_go()
                file.flush()
                with _lock:
                    _mapped.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                return mapped
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Flat ones, `stowed`."""
    return np.frombuffer(stowed(list(map(raw, arrays))), arrays[0].dtype)


def let_go() -> None:
    """What has been read of stowed buffers leaves memory again. They stay readable."""
    with _lock:
        for mapped in _mapped:
            mapped.madvise(mmap.MADV_DONTNEED)
