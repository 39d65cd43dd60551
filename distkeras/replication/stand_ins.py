"""What a model that is sent has in place of a plain `Embedding` that is a table: its first few rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

from distkeras.embeddings.steps import ids_as_read
from distkeras.model.inspection import patched
from distkeras.model.keyed import STAND_IN_ROWS, is_trial
from distkeras.model.variables import as_array
from distkeras.replication import internals
from distkeras.replication.pickling import Changes


def changes_for(layers: Sequence[keras.layers.Embedding]) -> Changes:
    """The attributes that make copies of those layers small, for `pickling.dump`. Their `input_dim` stays."""
    changes: list[tuple[Any, dict[str, Any]]] = []
    for layer in layers:
        small = keras.Variable(_first_rows(layer), dtype=layer.embeddings.dtype, name=layer.embeddings.name)
        changes += [(layer, {"call": partial(_folded, layer)}), (layer.embeddings, internals.value_attributes(small))]
    return changes


@contextmanager
def folding(layers: Sequence[keras.layers.Embedding]) -> Iterator[None]:
    """Inside, those whole layers give what their small copies give, and a step does not touch their weights."""
    with ExitStack() as stack:
        for layer in layers:
            rows = ops.convert_to_tensor(_first_rows(layer))
            stack.enter_context(patched(layer, "call", partial(_folded, layer, rows=rows)))
        yield


def _first_rows(layer: keras.layers.Embedding) -> Any:
    """The last of them is never looked up. So its gradient shows whether a step moves such rows."""
    first = as_array(layer.embeddings.value[: STAND_IN_ROWS + 1])
    return first.take(range(STAND_IN_ROWS + 1), 0, mode="wrap")


def _folded(layer: keras.layers.Embedding, inputs: Any, rows: Any = None) -> Any:
    assert is_trial.get(), f"Layer {layer.name!r} has only a stand-in for its table."
    places = ops.mod(ids_as_read(layer, inputs), STAND_IN_ROWS)
    return ops.cast(ops.take(layer.embeddings if rows is None else rows, places, axis=0), layer.compute_dtype)
