"""A batch as Keras takes it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import keras

from distkeras.data.binding import Batch, Binding
from distkeras.model.inputs.codes import for_trial, tensor_dtype


def nest(binding: Binding, tensors: Sequence[Any]) -> Any:
    """`x`, `(x, y)` or `(x, y, sample_weight)`, as `train_step` takes it."""
    tensors = [
        keras.ops.one_hot(tensor, feed.one_hot, dtype="float32") if feed.one_hot else tensor
        for tensor, feed in zip(tensors, binding.feeds, strict=True)
    ]
    for presence, feed in zip(tensors, binding.feeds, strict=True):
        if feed.presence_of is not None and binding.as_ragged and not isinstance(presence, keras.KerasTensor):
            tensors[feed.presence_of] = binding.as_ragged(tensors[feed.presence_of], presence)
    parts = [_replace_leaves(part, tensors) for part in (binding.x, binding.y, binding.weight)]
    return keras.utils.pack_x_y_sample_weight(*parts)


def as_tensors(binding: Binding, batch: Batch) -> Any:
    """Nest a batch for a trial outside any compiled function."""
    return nest(binding, [keras.ops.convert_to_tensor(array) for array in for_trial(binding, batch)])


def as_symbols(binding: Binding) -> Any:
    """Nest symbolic tensors that have the feeds' shapes and types."""
    return nest(binding, [keras.KerasTensor((binding.rows, *feed.shape), tensor_dtype(feed)) for feed in binding.feeds])


def _replace_leaves(structure: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, dict):
        kind = OrderedDict if isinstance(structure, OrderedDict) else dict  # Keras flattens only a plain one sorted
        return kind((key, _replace_leaves(value, leaves)) for key, value in structure.items())
    if isinstance(structure, list | tuple):
        make = getattr(structure, "_make", type(structure))  # a named tuple takes its fields one by one
        return make(_replace_leaves(value, leaves) for value in structure)
    return None if structure is None else leaves[structure]
