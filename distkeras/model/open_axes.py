"""A subclassed model does not say which axes may have any length, nor does a loss. They are tried."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import combinations, islice

import keras
import numpy as np

from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.batches import as_tensors

Axis = tuple[int, int]  # a slot, and an axis of its rows
_TRIES = 16


def free_axes(model: keras.Model, binding: Binding, batch: Batch, candidates: Iterable[Axis]) -> list[Axis]:
    """Those that may have another length. Equally long ones may have to change together, as tokens and a mask do."""
    by_length = defaultdict(list)
    for slot, axis in candidates:
        by_length[batch[slot].shape[1 + axis]].append((slot, axis))
    free: list[Axis] = []
    for length, axes in by_length.items():
        subsets = (subset for size in range(len(axes), 0, -1) for subset in combinations(axes, size))
        for subset in islice(subsets, _TRIES):
            others = [other for other in (2 * length, length // 2) if other > 1]  # 1 would be broadcast
            if any(_runs(model, binding, batch, subset, other) for other in others):
                free += subset
                break
    return free


def opened(binding: Binding, axes: Collection[Axis]) -> Binding:
    slots = [
        replace(slot, shape=tuple(None if (index, axis) in axes else n for axis, n in enumerate(slot.shape)))
        for index, slot in enumerate(binding.slots)
    ]
    if binding.class_weight:
        slots[-1] = replace(slots[-1], shape=slots[binding.y].shape[: len(slots[-1].shape)])
    return replace(binding, slots=tuple(slots))


def _runs(model: keras.Model, binding: Binding, batch: Batch, axes: Collection[Axis], length: int) -> bool:
    resized = [array[:2] for array in batch]
    for slot, axis in axes:
        resized[slot] = resized[slot].take(np.arange(length), 1 + axis, mode="wrap")
    x, y, weight = keras.utils.unpack_x_y_sample_weight(as_tensors(binding, resized))
    try:
        outputs = internals.forward(model, x, False)
        if y is not None:
            internals.total_loss(model, x, y, outputs, None if binding.class_weight else weight, False)
    except Exception:
        return False
    # A label that has a value for each of the output's must change with it, although a loss would broadcast it.
    sizes = {
        math.prod(shape[1:]) for output in keras.tree.flatten(outputs) if len(shape := getattr(output, "shape", ()))
    }
    return all(slot in keras.tree.flatten(binding.x) or batch[slot][0].size not in sizes for slot, _ in axes)
