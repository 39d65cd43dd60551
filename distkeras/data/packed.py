"""Rows of unequal size, end to end. They become a rectangular array only as a batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

ENTRY = np.dtype([("index", "<i4"), ("value", "<f8")])  # of a sparse vector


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
