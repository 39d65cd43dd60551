"""The mean and the variance, for Normalization."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from distkeras.adapting.values import numbers_of
from distkeras.data.columns.shapes import OpenShape, Shape, depth, fit_shape, leaves, row_shape
from distkeras.errors import DataError

Moments = tuple[int, np.ndarray, np.ndarray]  # count, mean, sum of squared deviations


@dataclass(frozen=True)
class MomentsOf:
    """For one layer, in the tasks."""

    name: str
    shape: OpenShape  # of a row
    kept: tuple[int, ...]  # the axes of a row that have statistics of their own

    def __call__(self, column: pa.Array) -> Moments | None:
        first = min(self.kept, default=len(self.shape))
        tail: Shape = tuple(length or 0 for length in self.shape[first:])
        if not self.kept:
            column = leaves(column)
        elif depth(column.type) == len(self.shape):  # the axes before the kept ones may have any length
            for _ in range(first):
                column = column.flatten()
        if not len(column):
            return None
        found = row_shape(column, 0) or ()
        if depth(column.type) == len(tail):
            found = tuple(
                wanted if first + i in self.kept else n for i, (n, wanted) in enumerate(zip(found, tail, strict=False))
            )
        elif fit_shape(found, self.shape) is None:
            raise DataError(f"Column {self.name} has rows of shape {found}, but its layer was built for {self.shape}.")
        values = numbers_of(column, self.name, found).astype(np.float64)
        values = values if depth(column.type) == len(tail) else values.reshape(-1, *tail)
        axes = (0, *(1 + i for i in range(len(tail)) if first + i not in self.kept))
        count = math.prod(values.shape[axis] for axis in axes)
        return count, values.mean(axes).ravel(), values.var(axes).ravel() * count


def combined(parts: Iterable[Moments]) -> Moments:
    """Chan, Golub and LeVeque's update, which stays exact where the mean dwarfs the spread."""

    def pair(this: Moments, that: Moments) -> Moments:
        count, gap = this[0] + that[0], that[1] - this[1]
        return count, this[1] + gap * (that[0] / count), this[2] + that[2] + gap**2 * (this[0] * that[0] / count)

    return reduce(pair, parts)


def set_moments(layer: Any, moments: Moments) -> None:
    count, mean, squares = moments
    layer.adapt_mean.assign(mean.reshape(layer.adapt_mean.shape))
    layer.adapt_variance.assign((squares / count).reshape(layer.adapt_mean.shape))
    layer.finalize_state()
