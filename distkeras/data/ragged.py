"""Rows that have a shape of their own: arrays with several open axes, and arrays of text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import msgspec
import numpy as np

from distkeras.data import packed
from distkeras.data.packed import Packed
from distkeras.data.shapes import Shape


def pack(rows: Sequence[np.ndarray], dtype: np.dtype, rank: int) -> Packed:
    encoded = [(row.shape, row.ravel().tolist() if dtype.hasobject else row.tobytes()) for row in rows]
    return packed.of_bytes(list(map(msgspec.msgpack.encode, encoded)), partial(_padded, dtype, rank))


def shapes(rows: Packed) -> list[Shape]:
    return [msgspec.msgpack.decode(row, type=tuple[Shape, msgspec.Raw])[0] for row in packed.as_bytes(rows)]


def split(leaves: np.ndarray, lengths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The rows of nested lists, given the lengths of the lists at each depth. A row's own lists are padded alike."""
    bounds, *starts = (np.concatenate([[0], np.cumsum(level)]) for level in lengths)
    return [_rectangle(leaves, lengths[1:], first, stop, starts) for first, stop in pairwise(bounds.tolist())]


def _rectangle(
    leaves: np.ndarray, lengths: Sequence[np.ndarray], first: int, stop: int, starts: Sequence[np.ndarray]
) -> np.ndarray:
    """Of the items from `first` to `stop` at the top of `lengths`."""
    shape, levels = [stop - first], []
    for level, offsets in zip(lengths, starts, strict=True):
        levels.append(level[first:stop])
        shape.append(int(levels[-1].max(initial=0)))
        first, stop = offsets[first], offsets[stop]
    if math.prod(shape) == stop - first:
        return leaves[first:stop].reshape(shape)
    present = np.ones(shape[0], bool)
    for level, width in zip(levels, shape[1:], strict=True):
        counts = np.zeros(present.shape, np.int64)
        counts[present] = level
        present = np.arange(width) < counts[..., None]
    row = _blank(shape, leaves.dtype)
    row[present] = leaves[first:stop]
    return row


def _padded(dtype: np.dtype, rank: int, rows: Packed) -> np.ndarray:
    """Each axis is filled at its end, with zeros or empty texts, to the length of the longest."""
    decoded = list(map(msgspec.msgpack.decode, packed.as_bytes(rows)))
    result = _blank([len(rows), *np.max([[1] * rank, *(shape for shape, _ in decoded)], axis=0)], dtype)
    for target, (shape, data) in zip(result, decoded, strict=True):
        values = np.array(data, object) if dtype.hasobject else np.frombuffer(data, dtype)
        target[tuple(map(slice, shape))] = values.reshape(shape)
    return result


def _blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, "" if dtype.hasobject else 0, dtype)
