"""Columns of any type, nulls and all, for `preprocess_cols`. A batch of one becomes NumPy as Arrow converts it."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkeras.data import packed
from distkeras.data.packed import Packed
from distkeras.data.shapes import is_list

_LARGEST_EXACT = 2**53
_PROTOCOL = 4  # fixed, because checkpoints hold digests of the rows


def pack(column: pa.Array) -> Packed:
    kind = column.type
    if pa.types.is_primitive(kind) and kind.bit_width >= 8:  # a null takes no room
        values = np.asarray(column.drop_null().view(pa.from_numpy_dtype(np.dtype(f"u{kind.bit_width // 8}"))))
        return Packed(values, np.asarray(column.is_valid()).astype(np.int64), partial(_of_fixed_width, kind))
    return packed.of_bytes([pickle.dumps(row, _PROTOCOL) for row in column.to_pylist()], Objects(kind))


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
        return pa.array(list(map(pickle.loads, packed.as_bytes(rows))), self.kind)


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Lists of one length are stacked, and ids that a float would round are left as Python's integers."""
    if is_list(column.type) and not column.null_count and len(pc.unique(pc.list_value_length(column))) == 1:
        items = _to_numpy(column.flatten())
        return items.reshape(len(column), len(items) // len(column), *items.shape[1:])
    values = column.to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_integer(column.type) and column.null_count and (np.abs(values) >= _LARGEST_EXACT).any():
        return np.array(column.to_pylist(), object)
    return values
