"""Flat NumPy buffers that a backend can read in place, and their slices."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on a buffer that is aligned to less
_GRAIN = 16  # slices start at multiples of this many values, which keeps them aligned


Merge = Literal["mean", "sum", "max", "min"]  # how the workers' arrays become one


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


def slices(size: int, workers: int) -> list[slice]:
    """The part of a flat vector that each worker owns. The last ones may be shorter, or empty."""
    length = -(-size // (workers * _GRAIN)) * _GRAIN
    return [slice(min(i * length, size), min((i + 1) * length, size)) for i in range(workers)]


def all_finite(array: np.ndarray) -> bool:
    """Whether a flat array is free of NaN and infinity; one fast pass in the usual case."""
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.dot(array, array)) or np.isfinite(array).all())
