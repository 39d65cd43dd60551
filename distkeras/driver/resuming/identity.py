"""Describes a model, its optimizers and its loss as plain data, so that another run's checkpoint is recognised."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import keras
import numpy as np

from distkeras.checkpoints.format import Checkpoint
from distkeras.driver.resuming.values import is_array
from distkeras.model import internals
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array, distinct
from distkeras.replication.closures import enclosed

_WITHOUT_EFFECT = (keras.layers.InputLayer, keras.Model)
_NO_ARGUMENTS = ("name", "dtype")  # among the attributes of a loss
_KEYS = {
    "use_ema": "average/",
    "loss scaling": "dynamic_scale#",
    "gradient_accumulation_steps": "gradient_accumulator/",
}


def architecture(layout: ModelLayout) -> dict[str, Any]:
    """Identifies a model. Its configuration would not do: names differ between processes, and keys between releases."""
    layers = named_layers(layout.model)
    weights = layout.trainable.variables, layout.moving.variables, layout.counters
    return {
        "layers": [[type(layer).__name__, _name(getattr(layer, "activation", None))] for layer in layers],
        "shapes": [[list(weight.shape) for weight in part] for part in weights],
    }


def named_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers that `architecture` lists."""
    return [layer for layer in internals.all_layers(model) if not isinstance(layer, _WITHOUT_EFFECT)]


def table_layers(layout: ModelLayout) -> list[int]:
    """The place among those of each table's layer."""
    places = {id(layer): place for place, layer in enumerate(named_layers(layout.model))}
    return [places[id(layer)] for layer in layout.table_layers]


def frozen_weights(layout: ModelLayout) -> list[list[Any]]:
    """The place among the model's weights, and the shape, of each that is frozen."""
    frozen = set(map(id, layout.frozen))
    return [[place, list(each.shape)] for place, each in enumerate(all_weights(layout.model)) if id(each) in frozen]


def all_weights(model: keras.Model) -> list[keras.Variable]:
    """Unlike that of `model.weights`, this order does not depend on which layers are frozen."""
    return distinct(weight for layer in internals.all_layers(model) for weight in internals.own_weights(layer))


def optimizer_names(*optimizers: keras.Optimizer) -> list[str]:
    return [type(leaf).__name__ for leaf in leaf_optimizers(*optimizers)]


def loss_names(model: keras.Model) -> list[str]:
    return list(map(_name, _losses(model)))


def details(layout: ModelLayout, class_weight: Mapping[int, float] | None) -> dict[str, Any]:
    """What checkpoints hold beside their `identity`, from version 5 on."""
    weights = internals.compile_arguments(layout.model).get("loss_weights")
    return {
        "frozen weights": frozen_weights(layout),
        "optimizers": optimizer_names(*layout.optimizers),
        "optimizer's options": _options(layout.optimizers),
        "loss's arguments": list(map(_arguments, _losses(layout.model))),
        "loss_weights": list(map(_plain, keras.tree.flatten(weights))),
        "class weights": sorted([int(label), float(weight)] for label, weight in (class_weight or {}).items()),
    }


def difference(found: Checkpoint, layout: ModelLayout, own: dict[str, Any]) -> str | None:
    """How the checkpoint's `details` differ from the run's `own`, if they do. Older ones show some by their state."""
    stored = found.details
    if how := difference_of_options(found, layout.optimizers):
        return how
    held = [value.shape for value in found.model.counters[len(layout.counters) :]]
    if (held or stored) and held != [tuple(variable.shape) for variable in layout.parts.held]:
        return "its model or its loss holds other variables, beside the weights"
    if not stored:
        return None
    if stored["frozen weights"] != own["frozen weights"]:
        return "other layers were frozen, or their weights had other shapes"
    for name in ("optimizers", "loss_weights", "class weights"):
        if stored[name] != own[name]:
            return f"its {name} differ ({stored[name]}, not {own[name]})"
    for before, now in zip(stored["loss's arguments"], own["loss's arguments"], strict=True):
        for name in sorted(before.keys() & now.keys()):  # a release of Keras may add one
            if before[name] != now[name]:
                return f"its loss had {name}={before[name]}, not {now[name]}"
    return None


def difference_of_options(found: Checkpoint, optimizers: Sequence[keras.Optimizer]) -> str | None:
    """These options give the optimizer's state another meaning, or add state that cannot begin at zero."""
    own = _options(optimizers)
    keys = [*found.model.optimizer, *(key for each in found.snapshot.workers if each for key in each.optimizer)]
    shown = [name for name, start in _KEYS.items() if any(key.rpartition(":")[2].startswith(start) for key in keys)]
    stored = found.details.get("optimizer's options", shown if keys else own)
    changed = [f"{'had' if name in stored else 'did not have'} {name}" for name in sorted({*stored} ^ {*own})]
    return f"its optimizer {' and '.join(changed)}" if changed else None


def _options(optimizers: Sequence[keras.Optimizer]) -> list[str]:
    leaves = leaf_optimizers(*optimizers)
    names = [name for name in _KEYS if any(getattr(leaf, name, None) for leaf in leaves)]
    return [*names, "loss scaling"] if any(hasattr(each, "inner_optimizer") for each in optimizers) else names


def _losses(model: keras.Model) -> list[Any]:
    return keras.tree.flatten(internals.compile_arguments(model).get("loss"))


def _arguments(loss: Any) -> dict[str, str]:
    """The numbers, arrays and texts that a loss was made with."""
    found: Mapping[str, Any] = {}
    if isinstance(loss, keras.Loss):  # its configuration may lack some, as Huber's lacks `delta`
        groups = [value if isinstance(value, dict) else {name: value} for name, value in vars(loss).items()]
        found = {str(name).lstrip("_"): value for group in groups for name, value in group.items()}
    elif isinstance(loss, partial):
        found = {f"argument {place + 1}": value for place, value in enumerate(loss.args)} | loss.keywords
    elif isinstance(loss, FunctionType):
        found = dict(zip([*loss.__code__.co_freevars, "defaults", "keyword defaults"], enclosed(loss), strict=False))
    return {name: text for name, value in found.items() if name not in _NO_ARGUMENTS and (text := _plain(value))}


def _plain(value: Any) -> str | None:
    """A value as JSON, or None if it is no plain data."""

    def listed(array: Any) -> Any:
        if not (is_array(array) or isinstance(array, np.generic)):
            raise TypeError
        return as_array(array).tolist()

    try:
        return json.dumps(value, default=listed)
    except (TypeError, ValueError):
        return None


def _name(thing: Any) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)
