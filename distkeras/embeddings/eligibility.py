"""Which embeddings can be trained a row at a time, as far as the layer and the optimizer tell."""

from __future__ import annotations

import keras
import numpy as np

from distkeras.model import internals
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.internals import decay_exclusions
from distkeras.model.optimizers.traits import is_stock_element_wise, leaf_optimizers, stock_name

_WHOLE_TABLE_OPTIONS = (
    "clipnorm",
    "global_clipnorm",
    "clipvalue",
    "use_ema",
    "gradient_accumulation_steps",
    "loss_scale_factor",
)


def embedding_layers(layout: ModelLayout) -> dict[int, keras.layers.Embedding | KeyedLayer]:
    """The model's embedding layers, keyed by the place of their weights among the trainable ones."""
    places = {id(variable): place for place, variable in enumerate(layout.trainable.variables)}
    layers = internals.all_layers(layout.model)
    found = {
        places[id(weight)]: layer
        for layer in layers
        if isinstance(layer, keras.layers.Embedding | KeyedLayer)
        for weight in internals.own_weights(layer)
        if id(weight) in places
        and (isinstance(layer, KeyedLayer) or tuple(weight.shape) == (layer.input_dim, layer.output_dim))
    }
    return dict(sorted(found.items()))


def layer_obstacle(layer: keras.layers.Embedding, dtype: str) -> str | None:
    """What in the layer keeps it from being a table, if anything. `dtype` is that of the flat weights."""
    if type(layer).call is not keras.layers.Embedding.call or layer.lora_enabled:
        return "the layer has a `call` of its own"
    if layer.embeddings.regularizer:
        return "its regularizer moves every row (an `activity_regularizer` does not)"
    if layer.embeddings.constraint:
        return "its constraint is applied to every row"
    return None if layer.embeddings.dtype == dtype else f"it is {layer.embeddings.dtype} among weights of {dtype}"


def optimizer_obstacle(optimizer: keras.Optimizer, table: keras.Variable, *, lazy: bool) -> str | None:
    """Why the optimizer cannot step single rows, if it cannot. If `lazy`, it may skip rows that were not looked up."""
    if not is_stock_element_wise(optimizer):
        return f"{type(optimizer).__name__} has no form for single rows"
    for option in _WHOLE_TABLE_OPTIONS:
        if getattr(optimizer, option):
            return f"the optimizer's `{option}` takes the whole table"
    is_still = stock_name(optimizer) == "Adagrad" or (stock_name(optimizer) == "SGD" and not optimizer.momentum)
    if lazy or (is_still and not (optimizer.weight_decay and not decay_exclusions(optimizer, [table]))):
        return None
    mover = "weight decay" if is_still else "momentum" if stock_name(optimizer) == "SGD" else stock_name(optimizer)
    return f"{mover} also moves the rows that were not looked up (`sparse_updates=True` leaves those alone)"


def row_form_obstacle(optimizer: keras.Optimizer) -> str | None:
    """Why the optimizer cannot step just the rows that a step looks up, if it cannot."""
    for leaf in leaf_optimizers(optimizer):
        for option in ("use_ema", "gradient_accumulation_steps"):
            if getattr(leaf, option):
                return f"the optimizer's `{option}` takes the whole table"
        if not (is_stock_element_wise(leaf) or _steps_rows_apart(leaf)):
            return f"{type(leaf).__name__} has no form for single rows"
    return None


def _steps_rows_apart(optimizer: keras.Optimizer) -> bool:
    """Try whether some rows end up the same by themselves as among others, and whether all state is by row."""
    values, results = np.random.default_rng(0).normal(size=(3, 7, 4)).astype(np.float32), []
    config = optimizer.get_config() | {"learning_rate": 0.1} | dict.fromkeys(["clipnorm", "global_clipnorm"])
    for rows in (3, 7):
        own, weight = type(optimizer).from_config(config), keras.Variable(values[0, :rows], name="embeddings")
        for gradient in values[1:, :rows]:
            own.apply([keras.ops.convert_to_tensor(gradient)], [weight])
        if any(tuple(each.shape) not in ((), (rows, 4)) for each in own.variables):
            return False
        results.append(weight.numpy()[:3])
    return np.allclose(results[0], results[1], rtol=1e-5, atol=1e-6)
