"""Hashes that tell whether rows are the same as before. Checkpoints hold them, so they must never change."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from distkeras.data.assignment import xxhash64
from distkeras.data.packed import Packed, Values


def row_hashes(columns: Iterable[Values]) -> np.ndarray:
    """64 bits for each row. They guard against mistakes, not against forgery."""
    return xxhash64(*map(_column_hashes, columns))


def total(hashes: np.ndarray) -> int:
    """The same in any order."""
    return int(hashes.view(np.uint64).sum())


def _column_hashes(values: Values) -> np.ndarray:
    if isinstance(values, Packed):
        data = np.ascontiguousarray(values.items).view(np.uint8).data
        ends = (np.cumsum(values.lengths) * values.items.itemsize).tolist()
        return np.array([zlib.crc32(data[start:stop]) for start, stop in pairwise([0, *ends])], np.int64)
    rows = np.ascontiguousarray(values).reshape(len(values), -1)
    words = rows.view(f"u{min(rows.itemsize, 4)}")
    return np.einsum("ij,j->i", words, _factors(words.shape[1]), dtype=np.uint64).view(np.int64)


@lru_cache(16)
def _factors(count: int) -> np.ndarray:
    return xxhash64(np.arange(count)).view(np.uint64) | np.uint64(1)
