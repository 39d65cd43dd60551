"""What `DynamicEmbedding` and `export` need, and Keras has no public way to do."""

from __future__ import annotations

from typing import Any

import keras

from distkeras.model.internals import all_layers
from distkeras.model.keyed import KeyedLayer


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

    def has_table(model: keras.Model) -> bool:
        return any(isinstance(layer, KeyedLayer) for layer in all_layers(model))

    def copied_state(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        state = get_state(model, *args, **kwargs)
        return keras.tree.map_structure(keras.ops.copy, state) if has_table(model) else state

    def purge_others(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        if not has_table(model):
            purge(model, *args, **kwargs)

    keras.Model._get_jax_state, keras.Model._purge_model_variables = copied_state, purge_others
