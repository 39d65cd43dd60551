"""Makes the two batches of a proof from a few real rows, so that they show as much as they can."""

from __future__ import annotations

from dataclasses import dataclass

import keras
import numpy as np

from distkeras.data.binding import Batch, Binding

FEWEST_ROWS = 5


@dataclass(frozen=True)
class Batches:
    owners: np.ndarray  # the worker, 0 or 1, of each row
    varied: Batch  # the workers' rows are as unlike as can be
    repeated: Batch  # other rows, of which one is on both workers, and twice on one
    has_one_label: bool  # whether all those rows have the same label

    @classmethod
    def of(cls, rows: Batch, binding: Binding, size: int) -> Batches:
        """The first of the `rows` count most. The workers' parts are unequal, so that a mean of means shows."""
        if binding.rows:
            owners = np.arange(2 * binding.rows) % 2
        else:
            owners = np.resize([0, 1, 0, 1, 1], max(size, FEWEST_ROWS))
            if 2 * owners.sum() == len(owners):
                owners[-1] = 1
        first, second = np.arange(2 * len(owners)).reshape(2, -1) % len(rows[0])
        second[[1 % len(owners), -1]] = second[0]
        labels = [rows[feed] for feed in keras.tree.flatten(binding.y) if feed is not None]
        keys = [*(_sums(each[first]) for each in labels), *(_sums(each[first] == 0) for each in rows)]
        varied = np.empty_like(first)
        varied[np.argsort(owners, kind="stable")] = first[np.lexsort(keys)]  # zeros may be padding
        has_one_label = any((each[[*first, *second]] == each[0]).all() for each in labels)
        return cls(owners, [array[varied] for array in rows], [array[second] for array in rows], has_one_label)


def _sums(array: np.ndarray) -> np.ndarray:
    return np.zeros(len(array)) if array.dtype == object else array.reshape(len(array), -1).sum(axis=1, dtype=float)
