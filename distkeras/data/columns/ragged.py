"""Rows of unequal size, end to end. They become a rectangular array only as a batch.

Rows that have a shape of their own: arrays with several open axes, and arrays of text.

Columns of any type, nulls and all, for `preprocess_cols`. A batch of one becomes NumPy as Arrow converts it.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkeras.data.columns.shapes import Shape, is_list

ENTRY = np.dtype([("index", "<i4"), ("value", "<f8")])  # of a sparse vector
_LARGEST_EXACT = 2**53
_PROTOCOL = 4  # fixed, because checkpoints hold digests of the rows


@dataclass(frozen=True)
class Packed:
    items: np.ndarray  # flat
    lengths: np.ndarray  # the number of items in each row
    expand: Callable[[Packed], np.ndarray]  # such as the functions below

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> Packed:
        starts, lengths = self._starts[rows], self.lengths[rows]
        if lengths.sum() > 64 * len(lengths):  # long rows: an index for every item would outweigh them
            parts = [self.items[start : start + length] for start, length in zip(starts, lengths, strict=True)]
            return Packed(np.concatenate(parts), lengths, self.expand)
        ends = np.cumsum(lengths)
        positions = np.arange(lengths.sum()) + np.repeat(starts - (ends - lengths), lengths)
        return Packed(self.items[positions], lengths, self.expand)


Values = np.ndarray | Packed


def expanded(values: Values) -> np.ndarray:
    return values.expand(values) if isinstance(values, Packed) else values


def of_array(values: np.ndarray) -> Packed:
    return Packed(values.reshape(-1), np.full(len(values), values[0].size), partial(reshaped, values.shape[1:]))


def of_bytes(rows: list[bytes], expand: Callable[[Packed], np.ndarray]) -> Packed:
    return Packed(np.frombuffer(b"".join(rows), np.uint8), np.array(list(map(len, rows)), np.int64), expand)


def reshaped(shape: tuple[int, ...], rows: Packed) -> np.ndarray:
    """Rows that all have one shape."""
    return rows.items.reshape(len(rows), *shape)


def padded(step: tuple[int, ...], rows: Packed) -> np.ndarray:
    """Sequences of steps of one shape, filled with zeros at the end to the length of the longest."""
    width = max(int(rows.lengths.max(initial=0)), math.prod(step))
    result = np.zeros((len(rows), width), rows.items.dtype)
    result[np.arange(width) < rows.lengths[:, None]] = rows.items
    return result.reshape(len(rows), -1, *step)


def scattered(size: int, rows: Packed) -> np.ndarray:
    """Sparse vectors."""
    result = np.zeros((len(rows), size))
    result[np.repeat(np.arange(len(rows)), rows.lengths), rows.items["index"]] = rows.items["value"]
    return result


def as_bytes(rows: Packed) -> np.ndarray:
    data, ends = rows.items.tobytes(), np.cumsum(rows.lengths).tolist()
    return np.array([data[start:stop] for start, stop in pairwise([0, *ends])], object)


def as_text(rows: Packed) -> np.ndarray:
    return np.array([row.decode(errors="replace") for row in as_bytes(rows)], object)


def pack(rows: Sequence[np.ndarray], dtype: np.dtype, rank: int) -> Packed:
    encoded = [(row.shape, row.ravel().tolist() if dtype.hasobject else row.tobytes()) for row in rows]
    return of_bytes(list(map(msgspec.msgpack.encode, encoded)), partial(_padded, dtype, rank))


def shapes(rows: Packed) -> list[Shape]:
    return [msgspec.msgpack.decode(row, type=tuple[Shape, msgspec.Raw])[0] for row in as_bytes(rows)]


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
    decoded = list(map(msgspec.msgpack.decode, as_bytes(rows)))
    result = _blank([len(rows), *np.max([[1] * rank, *(shape for shape, _ in decoded)], axis=0)], dtype)
    for target, (shape, data) in zip(result, decoded, strict=True):
        values = np.array(data, object) if dtype.hasobject else np.frombuffer(data, dtype)
        target[tuple(map(slice, shape))] = values.reshape(shape)
    return result


def _blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, "" if dtype.hasobject else 0, dtype)


def pack_raw(column: pa.Array) -> Packed:
    kind = column.type
    if pa.types.is_primitive(kind) and kind.bit_width >= 8:  # a null takes no room
        values = np.asarray(column.drop_null().view(pa.from_numpy_dtype(np.dtype(f"u{kind.bit_width // 8}"))))
        return Packed(values, np.asarray(column.is_valid()).astype(np.int64), partial(_of_fixed_width, kind))
    return of_bytes([pickle.dumps(row, _PROTOCOL) for row in column.to_pylist()], Objects(kind))


def _of_fixed_width(kind: pa.DataType, rows: Packed) -> np.ndarray:
    values = np.zeros(len(rows), rows.items.dtype)
    values[rows.lengths > 0] = rows.items
    return _to_numpy(pa.array(values, mask=rows.lengths == 0).view(kind))


@dataclass(frozen=True)
class Objects:
    """Expands rows that this process has pickled."""

    kind: pa.DataType

    def __call__(self, rows: Packed) -> np.ndarray:
        return _to_numpy(self.column(rows))

    def column(self, rows: Packed) -> pa.Array:
        return pa.array(list(map(pickle.loads, as_bytes(rows))), self.kind)


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Lists of one length are stacked, and ids that a float would round are left as Python's integers."""
    if is_list(column.type) and not column.null_count and len(pc.unique(pc.list_value_length(column))) == 1:
        items = _to_numpy(column.flatten())
        return items.reshape(len(column), len(items) // len(column), *items.shape[1:])
    values = column.to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_integer(column.type) and column.null_count and (np.abs(values) >= _LARGEST_EXACT).any():
        return np.array(column.to_pylist(), object)
    return values
