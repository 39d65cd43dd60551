"""Finds the values from `preprocess` that an `Embedding` takes as its ids, so that they can be checked beforehand.

`adapt` cannot tell which model a lookup in `preprocess` feeds, so that lookup may outgrow the `Embedding`. For an id
that is too large, JAX then gives NaN, and TensorFlow on a GPU gives zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from distkeras.data.binding import Batch, Binding, IdLimit
from distkeras.model import internals
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import patched_class
from distkeras.model.variables import as_array

_ROWS = 4
_SPREAD = 2**20  # of the marks, at least, so that a model does not compute one from another by chance
_OWN_CALL = keras.layers.Embedding.call
_noted: ContextVar[list[tuple[keras.Layer, np.ndarray]] | None] = ContextVar("noted", default=None)


def with_id_limits(binding: Binding, model: keras.Model, example: Callable[[], Batch]) -> Binding:
    """Call the model on *marks*, which are too large for every `Embedding`, and see which arrive there unchanged.

    A model that clips, folds or hashes its ids lets none through, and so gets no limit.
    """
    sizes = [layer.input_dim for layer in internals.all_layers(model) if isinstance(layer, keras.layers.Embedding)]
    if binding.preprocess is None or not sizes:
        return binding
    batch, feeds = [array.take(np.arange(_ROWS), 0, mode="wrap") for array in example()], list(binding.feeds)
    if not all(layer.built for layer in internals.all_layers(model)):  # or its weights would be made on the CPU
        _call(model, binding, batch)
    marked = [at for at in keras.tree.flatten(binding.x) if at is not None and feeds[at].dtype.endswith(("32", "64"))]
    counts = [batch[at].size for at in marked]
    marks = max(sizes) + np.random.default_rng(0).choice(max(_SPREAD, 16 * sum(counts)), sum(counts), replace=False)
    for at, own in zip(marked, np.split(marks, np.cumsum(counts)), strict=False):
        batch[at] = own.reshape(batch[at].shape).astype(batch[at].dtype)
    for layer, ids in _look_ups(model, binding, batch):
        for at in marked:
            arrive, feed = np.isin(batch[at], ids).all(axis=0).reshape(-1), feeds[at]
            if arrive.any() and (arrive.all() or None not in feed.shape):
                places = None if arrive.all() else tuple(np.flatnonzero(arrive).tolist())
                feeds[at] = replace(feed, id_limits=(*feed.id_limits, IdLimit(layer.name, layer.input_dim, places)))
    return replace(binding, feeds=tuple(feeds))


def _look_ups(model: keras.Model, binding: Binding, batch: Batch) -> list[tuple[keras.Layer, np.ndarray]]:
    """Each call of an `Embedding`, with its ids, up to any error that the marks cause elsewhere."""
    noted: list[tuple[keras.Layer, np.ndarray]] = []
    token = _noted.set(noted)
    # On a GPU, an index that is out of range would end PyTorch's use of that GPU for good.
    with patched_class(keras.layers.Embedding, "call", _noting_call), keras.device("cpu:0"):
        _call(model, binding, batch)
    _noted.reset(token)
    return noted


def _call(model: keras.Model, binding: Binding, batch: Batch) -> None:
    with suppress(Exception):
        internals.forward(model, keras.utils.unpack_x_y_sample_weight(as_tensors(binding, batch))[0], False)


def _noting_call(self: keras.Layer, inputs: Any) -> Any:
    if (noted := _noted.get()) is not None:  # another thread may be using the model
        noted.append((self, as_array(getattr(inputs, "flat_values", inputs))))
        inputs = inputs * 0
    return _OWN_CALL(self, inputs)
