"""Keeps rows of unequal size end to end, and makes a rectangular array of them only as a batch.

Such a column is a flat array and a length for each row. Arrow arrays would take twice the memory while they are
joined. Checkpoints hold digests of these bytes.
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

from distkeras.arrays import aligned_copy, raw
from distkeras.data.columns.shapes import Shape, is_list

ENTRY = np.dtype([("index", "<i4"), ("value", "<f8")])  # of a sparse vector
_LARGEST_EXACT = 2**53
_PROTOCOL = 4  # fixed, for the digests


@dataclass(frozen=True)
class Packed:
    items: np.ndarray  # flat
    lengths: np.ndarray  # the number of items in each row
    expand: Callable[[Packed], np.ndarray]  # makes a batch of them, as the functions below do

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
Serialized = tuple[np.ndarray, np.ndarray]  # a column's bytes, and the length of each row


def expanded(values: Values) -> np.ndarray:
    return values.expand(values) if isinstance(values, Packed) else values


def of_bytes(rows: list[bytes], expand: Callable[[Packed], np.ndarray]) -> Packed:
    return Packed(np.frombuffer(b"".join(rows), np.uint8), np.array(list(map(len, rows)), np.int64), expand)


def padded(step: tuple[int, ...], rows: Packed) -> np.ndarray:
    """Expand sequences of steps of one shape, with zeros at the end up to the length of the longest."""
    width = max(int(rows.lengths.max(initial=0)), math.prod(step))
    result = np.zeros((len(rows), width), rows.items.dtype)
    result[np.arange(width) < rows.lengths[:, None]] = rows.items
    return result.reshape(len(rows), -1, *step)


def scattered(size: int, rows: Packed) -> np.ndarray:
    """Expand sparse vectors."""
    result = np.zeros((len(rows), size))
    result[np.repeat(np.arange(len(rows)), rows.lengths), rows.items["index"]] = rows.items["value"]
    return result


def as_bytes(rows: Packed) -> np.ndarray:
    data, ends = rows.items.tobytes(), np.cumsum(rows.lengths).tolist()
    return np.array([data[start:stop] for start, stop in pairwise([0, *ends])], object)


def as_text(rows: Packed) -> np.ndarray:
    return np.array([row.decode(errors="replace") for row in as_bytes(rows)], object)


def pack_nested(leaves: np.ndarray, lengths: Sequence[np.ndarray]) -> Packed:
    """Pack nested lists, given their lengths at each depth. Each row is padded to a shape of its own."""
    bounds, *starts = (np.concatenate([[0], np.cumsum(level)]) for level in lengths)
    rows = (_rectangle(leaves, lengths[1:], first, stop, starts) for first, stop in pairwise(bounds.tolist()))
    encoded = [(row.shape, row.ravel().tolist() if leaves.dtype.hasobject else row.tobytes()) for row in rows]
    return of_bytes(list(map(msgspec.msgpack.encode, encoded)), partial(_padded_nested, leaves.dtype, len(lengths)))


def shapes(rows: Packed) -> list[Shape]:
    """The shape of each row that `pack_nested` has packed."""
    return [msgspec.msgpack.decode(row, type=tuple[Shape, msgspec.Raw])[0] for row in as_bytes(rows)]


def _rectangle(
    leaves: np.ndarray, lengths: Sequence[np.ndarray], first: int, stop: int, starts: Sequence[np.ndarray]
) -> np.ndarray:
    """Pad one row, whose outermost items are those from `first` to `stop`."""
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
    row = blank(shape, leaves.dtype)
    row[present] = leaves[first:stop]
    return row


def _padded_nested(dtype: np.dtype, rank: int, rows: Packed) -> np.ndarray:
    """Each axis is filled at its end, with zeros or empty texts, to the length of the longest."""
    decoded = list(map(msgspec.msgpack.decode, as_bytes(rows)))
    result = blank([len(rows), *np.max([[1] * rank, *(shape for shape, _ in decoded)], axis=0)], dtype)
    for target, (shape, data) in zip(result, decoded, strict=True):
        values = np.array(data, object) if dtype.hasobject else np.frombuffer(data, dtype)
        target[tuple(map(slice, shape))] = values.reshape(shape)
    return result


def blank(shape: Sequence[int], dtype: np.dtype, value: float | str | None = None) -> np.ndarray:
    """An array of nothing but padding. Without a `value`, that is zero or the empty text."""
    return np.full(shape, ("" if dtype.hasobject else 0) if value is None else value, dtype)


def pack_raw(column: pa.Array) -> Packed:
    """Pack a column of any type, with its nulls, for `preprocess_cols`."""
    kind = column.type
    if pa.types.is_primitive(kind) and kind.bit_width >= 8:  # a null takes no room
        values = np.asarray(column.drop_null().view(pa.from_numpy_dtype(np.dtype(f"u{kind.bit_width // 8}"))))
        return Packed(values, np.asarray(column.is_valid()).astype(np.int64), partial(_of_fixed_width, kind))
    return of_bytes([pickle.dumps(row, _PROTOCOL) for row in column.to_pylist()], _Pickled(kind))


def _of_fixed_width(kind: pa.DataType, rows: Packed) -> np.ndarray:
    values = np.zeros(len(rows), rows.items.dtype)
    values[rows.lengths > 0] = rows.items
    return _to_numpy(pa.array(values, mask=rows.lengths == 0).view(kind))


@dataclass(frozen=True)
class _Pickled:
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


def serialized(rows: Values) -> Serialized:
    """A column for another worker. Pickled rows go as Arrow, so that nothing from a socket is unpickled."""
    if isinstance(rows, np.ndarray):
        return np.frombuffer(raw(rows), np.uint8), np.full(len(rows), rows[0].size)
    if isinstance(rows.expand, _Pickled):
        return np.frombuffer(pa.record_batch([rows.expand.column(rows)], ["rows"]).serialize(), np.uint8), rows.lengths
    return rows.items.view(np.uint8), rows.lengths


def deserialized(data: np.ndarray, lengths: np.ndarray, like: Values) -> np.ndarray:
    """Expand what another worker has `serialized`. `like` is any of this worker's own rows of that column."""
    data = aligned_copy(data)
    if isinstance(like, np.ndarray):
        return data.view(like.dtype).reshape(len(lengths), *like.shape[1:])
    if isinstance(like.expand, _Pickled):
        column = pa.ipc.read_record_batch(pa.py_buffer(data), pa.schema({"rows": like.expand.kind})).column(0)
        column.validate(full=True)
        return _to_numpy(column)
    return like.expand(Packed(data.view(like.items.dtype), lengths, like.expand))
