"""What `DynamicEmbedding` and `export` need, and Keras has no public way to do."""

from __future__ import annotations

from typing import Any

import keras
from keras.src import backend

from distkeras.model.inputs.codes import has_keyed_layers, needs_codes, trying


def become(layer: keras.Layer, other: keras.Layer) -> None:
    """Turn a layer into another in place, so that every graph, list and closure that has it has the other."""
    other._inbound_nodes[:0] = layer._inbound_nodes
    object.__setattr__(layer, "__class__", type(other))
    object.__setattr__(layer, "__dict__", vars(other))


def keep_weights_after_errors() -> None:
    """On JAX, Keras takes a model's weights from it during `fit`, `evaluate` and `predict`, and an error loses them.

    A table refuses `fit` and some ids on purpose. So a model that has one keeps its weights, and Keras gets copies.
    """
    if keras.config.backend() != "jax":
        return
    get_state, purge = keras.Model._get_jax_state, keras.Model._purge_model_variables

    def copied_state(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        state = get_state(model, *args, **kwargs)
        return keras.tree.map_structure(keras.ops.copy, state) if has_keyed_layers(model) else state

    def purge_others(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        if not has_keyed_layers(model):
            purge(model, *args, **kwargs)

    keras.Model._get_jax_state, keras.Model._purge_model_variables = copied_state, purge_others


def infer_shapes_from_codes() -> None:
    """Keras finds what a layer of the user's puts out by calling it, which needs tensors for its inputs.

    Where the backend has none for strings, a layer that holds a table is given codes, as it will be in a run.
    """
    if not needs_codes("string"):
        return
    infer = backend.compute_output_spec

    def is_text(given: Any) -> bool:
        return isinstance(given, keras.KerasTensor) and given.dtype == "string"

    def coded(given: Any) -> Any:
        return keras.KerasTensor(given.shape, "int32") if is_text(given) else given

    def inferred(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer, has_texts = getattr(function, "__self__", None), any(map(is_text, keras.tree.flatten([args, kwargs])))
        if not (has_texts and isinstance(layer, keras.Layer) and has_keyed_layers(layer)):
            return infer(function, *args, **kwargs)
        args, kwargs = keras.tree.map_structure(coded, (args, kwargs))
        with trying():
            return infer(function, *args, **kwargs)

    backend.compute_output_spec = inferred
