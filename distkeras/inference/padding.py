"""Takes the padding off outputs that have a value for each position of a column in `pad_values`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from distkeras.data.binding import Batch, Binding, taken
from distkeras.data.columns import ragged
from distkeras.data.columns.ragged import Values


class OutputPadding:
    """An axis of an output follows an axis of a column if it is as long, both in a batch and for a short row alone."""

    def __init__(
        self, columns: Mapping[str, Values], binding: Binding, predict: Callable[[Batch], list[np.ndarray]]
    ) -> None:
        self._columns, self._binding, self._predict = columns, binding, predict
        found = [ragged.shapes(values) for name, values in columns.items() if name in (binding.pad_values or {})]
        self._lengths = [lengths for shapes in found if shapes is not None for lengths in shapes.T]  # for each axis
        self._followers: dict[int, list[tuple[int, int]]] = {}  # by such an axis: the outputs, each with its own axis

    def removed(self, rows: np.ndarray, outputs: list[np.ndarray]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Split a batch's rows and outputs into parts, in each of which the outputs have the rows' own lengths."""
        cuts: dict[tuple[int, int], np.ndarray] = {}
        for index, lengths in enumerate(self._lengths):
            if np.ptp(lengths[rows]):
                if index not in self._followers:
                    self._followers[index] = self._following(lengths, rows, outputs)
                cuts |= dict.fromkeys(self._followers[index], lengths[rows])
        if not cuts:
            yield rows, outputs
            return
        by_row = np.stack(list(cuts.values()), axis=1)
        for own in np.unique(by_row, axis=0):
            chosen = (by_row == own).all(axis=1)
            parts = [output[chosen] for output in outputs]
            for (output, axis), length in zip(cuts, own, strict=True):
                parts[output] = parts[output][(slice(None),) * axis + (slice(length),)]
            yield rows[chosen], parts

    def _following(self, lengths: np.ndarray, rows: np.ndarray, outputs: list[np.ndarray]) -> list[tuple[int, int]]:
        longest = lengths[rows].max()
        axes = [(i, axis) for i, each in enumerate(outputs) for axis, n in enumerate(each.shape) if n == longest]
        if not (axes := [(output, axis) for output, axis in axes if axis]):
            return []
        shorter = rows[lengths[rows] < longest]
        row = shorter[lengths[shorter].argmax()]
        try:
            alone = self._predict(self._binding.bind(taken(self._columns, row.repeat(2)), training=False))
        except Exception:  # the model may take no row that is so short
            return []
        return [(output, axis) for output, axis in axes if alone[output].shape[axis] == max(lengths[row], 1) < longest]
