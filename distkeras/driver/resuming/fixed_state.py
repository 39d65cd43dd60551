"""The part of a model that training leaves alone, and that a script may draw or adapt differently in each process.

That is its frozen weights, its vocabularies, what `adapt` has computed, and the numbers in the user's own layers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from inspect import isfunction, unwrap
from typing import Any

import keras
import numpy as np

from distkeras.arrays import raw
from distkeras.checkpoints.format import FixedState
from distkeras.driver.resuming import values
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.preprocessing.internals import set_vocabulary, vocabulary_of
from distkeras.model.variables import as_array, name_of
from distkeras.replication.closures import is_users, uses_of

_VOCABULARY = "its vocabulary"  # in place of the name of an attribute
_OF_KERAS = {"input_names", "output_names", "steps_per_execution", "loss"}  # which a model of the user's may read
_ADAPTED = {  # the attributes of Keras's own layers that come from data
    keras.layers.Normalization: ("mean", "variance", "input_mean", "input_variance"),
    keras.layers.Discretization: ("bin_boundaries",),
    keras.layers.Rescaling: ("scale", "offset"),
}


class Misfit(Exception):
    """A stored value has no place in the model. The argument says how."""


def read(layout: ModelLayout) -> FixedState | None:
    """None if the model has no such state."""
    frozen = [as_array(weight) for weight in _frozen(layout)]
    layers = {place: values.as_bytes(own) for place, layer in _layers(layout) if (own := values_of(layer))}
    return FixedState(frozen, layers) if frozen or layers else None


def digest(state: FixedState | None) -> str:
    total = hashlib.sha256()
    for array in (*state.frozen, *state.layers.values()) if state else ():
        total.update(raw(array))
    return total.hexdigest()


def write(layout: ModelLayout, state: FixedState) -> list[str]:
    """Give the model that state. Returns the names of the weights and the layers that had other values."""
    changed, layers = [], dict(_layers(layout))
    for weight, value in zip(_frozen(layout), state.frozen, strict=True):
        if not np.array_equal(as_array(weight), value):
            weight.assign(value)
            changed.append(name_of(weight))
    for place, stored in state.layers.items():
        if place not in layers:
            raise Misfit("the model had more layers")
        if not np.array_equal(values.as_bytes(values_of(layers[place])), stored):
            _set_values(layers[place], values.from_bytes(stored))
            changed.append(_name(layers[place]))
    return changed


def refresh(layout: ModelLayout) -> list[str]:
    """A Normalization computes with a copy of its weights. Returns the names of those whose copy was out of date."""
    changed = []
    for _, layer in _layers(layout):
        if isinstance(layer, keras.layers.Normalization):
            before = values.as_bytes(values_of(layer))
            layer.finalize_state()
            if not np.array_equal(before, values.as_bytes(values_of(layer))):
                changed.append(layer.name)
    return changed


def values_of(layer: Any) -> dict[str, Any]:
    """What a layer or a PyTorch module computes with beside its weights. Each value is as `values.described` has it."""
    if (vocabulary := vocabulary_of(layer)) is not None:
        return {_VOCABULARY: values.described(vocabulary)}
    adapted = [name for kind, names in _ADAPTED.items() if isinstance(layer, kind) for name in names]
    own, found = _names_in_own_code(type(layer)), {}
    for name, value in sorted(vars(layer).items()):
        is_array = values.is_array(value) and not is_from_keras(type(layer))
        is_own = name in own and not isinstance(value, str | bytes | bool | None) and not _names_layers(value, layer)
        if (name in adapted or is_array or is_own) and values.is_plain(described := values.described(value)):
            found[name] = described
    return found


def _frozen(layout: ModelLayout) -> list[keras.Variable]:
    """The weights of a `DynamicEmbedding` only stand for its table, which every checkpoint has."""
    keyed = [layer for layer in internals.all_layers(layout.model) if isinstance(layer, KeyedLayer)]
    stand_ins = {id(weight) for layer in keyed for weight in internals.own_weights(layer)}
    return [weight for weight in layout.frozen if id(weight) not in stand_ins]


def _names_in_own_code(kind: type) -> set[str]:
    methods = [each for base in kind.__mro__ if is_users(base.__module__) for each in vars(base).values()]
    return {name for each in methods if isfunction(each) for name in uses_of(unwrap(each).__code__).names} - _OF_KERAS


def _names_layers(value: Any, layer: Any) -> bool:
    """Keras numbers the names of layers by how many the process has made, so stored ones would name nothing."""
    if not isinstance(value, list | tuple | set | dict) or not isinstance(layer, keras.Layer):
        return False
    names = {each.name for each in internals.all_layers(layer)}
    return any(each in names for each in values.leaves(values.described(value)) if isinstance(each, str))


def _set_values(layer: Any, stored: dict[str, Any]) -> None:
    own = vars(layer)
    for name, value in ((name, values.rebuilt(each)) for name, each in stored.items()):
        if name == _VOCABULARY:
            try:
                set_vocabulary(layer, *value)
            except (RuntimeError, ValueError) as error:
                sizes = f"{len(value[0])} tokens, which do not fit in place of {layer.vocabulary_size()}"
                raise Misfit(f"layer {layer.name!r} had {sizes}") from error
        elif not values.is_array(value) or getattr(own.get(name), "shape", None) == value.shape:
            own[name] = value
        elif isinstance(value, np.ndarray):  # a tensor of another shape is one that a call has left behind
            raise Misfit(f"layer {_name(layer)!r} had an array `{name}` of shape {value.shape}")


def _layers(layout: ModelLayout) -> Iterator[tuple[int, Any]]:
    """The layers and then PyTorch's modules, numbered without those that only hold layers or stand for an input."""
    layers, empty = internals.all_layers(layout.model), keras.Model | keras.layers.InputLayer
    wrappers = [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
    layers = [layer for layer in layers if not (isinstance(layer, empty) and is_from_keras(type(layer)))]
    return enumerate([*layers, *(module for wrapper in wrappers for module in wrapper.module.modules())])


def _name(layer: Any) -> str:
    return getattr(layer, "name", type(layer).__name__)
