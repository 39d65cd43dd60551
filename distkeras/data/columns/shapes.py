"""The shape of a row, and the shapes that it can take."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Shape = tuple[int, ...]
OpenShape = tuple[int | None, ...]  # None stands for any length
Ranges = tuple[tuple[int | None, int | None], ...]  # each axis's least and greatest length. None without any list
SPARSE = 0  # the `type` field of a Spark ML vector


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def depth(kind: pa.DataType) -> int:
    return 1 + depth(kind.value_type) if is_list(kind) else 0


def leaves(column: pa.Array) -> pa.Array:
    return leaves(column.flatten()) if is_list(column.type) else column


def length_ranges(column: pa.Array) -> Ranges:
    if not is_list(column.type):
        return ()
    least, most = pc.min_max(pc.list_value_length(column)).as_py().values()
    return (least, most), *length_ranges(column.flatten())


def extent(ranges: Ranges) -> OpenShape:
    """The length of the lists at each depth; None where they differ."""
    return tuple(least if least == most else None for least, most in ranges)


def vector_sizes(column: pa.StructArray) -> np.ndarray:
    kind, size, _, values = column.flatten()
    return pc.if_else(pc.equal(kind, SPARSE), size, pc.list_value_length(values)).fill_null(0).to_numpy()


def row_shape(column: pa.Array, row: int) -> Shape | None:
    """The shape of one row, going by the first element at each depth; None if it is null."""
    value = column[row]
    if pa.types.is_struct(column.type) and value.is_valid:
        return (int(vector_sizes(column.slice(row, 1))[0]),)
    shape = []
    while value.is_valid and is_list(value.type):
        shape.append(len(value))
        if not len(value):
            break
        value = value[0]
    return tuple(shape) if value.is_valid else None


def fit_shape(found: Shape, wanted: OpenShape) -> Shape | None:
    """The shape that rows of shape `found` take in a tensor of shape `wanted`; None if they do not fit.

    Flat rows fold into any shape of their size, and any row flattens. Axes are never swapped or regrouped:
    (3, 32, 32) does not fit (32, 32, 3).
    """
    if 0 in found:
        return None
    for padded in (found, (*found, 1)):
        if len(padded) == len(wanted) and all(w in (f, None) for f, w in zip(padded, wanted, strict=True)):
            return padded
    known = math.prod(length for length in wanted if length is not None)
    free, remainder = divmod(math.prod(found), known)
    if remainder or wanted.count(None) > 1 or (None not in wanted and free != 1):
        return None
    shape = tuple(free if length is None else length for length in wanted)
    axes_found, axes = ([length for length in s if length != 1] for s in (found, shape))
    return shape if len(axes_found) <= 1 or len(axes) <= 1 or axes_found == axes else None
