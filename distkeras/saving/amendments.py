"""What a `.keras` file loses of a model, found by loading one and comparing. It uses only public names of Keras."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import keras
import numpy as np

from distkeras.embeddings.versions import VersionWeight
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.saving.reads import attributes_of

_NOT_KEPT = {"name", "built", "compiled", "history", "optimizer", "loss", "stop_training"}
_OF_A_WEIGHT = ("constraint", "regularizer", "overwrite_with_gradient")


class LostStateError(ModelError):
    """A layer holds something that cannot be stored."""


class Amendments(TypedDict):
    """Each dict is keyed by the place of a layer or a weight in the model."""

    lora: dict[int, dict[str, Any]]  # the arguments of `enable_lora`, for a layer that is in no configuration
    layers: dict[int, dict[str, Any]]  # attributes that were changed, or set by a `compile` of the user's own
    weights: dict[int, dict[str, Any]]  # attributes
    values: dict[int, np.ndarray]  # Keras merges LoRA's factors into the kernel and zeroes them, so they never learn


def amendments(
    model: keras.Model, loaded: keras.Model, pickled: Callable[[Any], bytes], *, whole: bool = False
) -> Amendments:
    """Find the changes that make `loaded` the same as `model`.

    Args:
        whole: For a layer that code holds, whose outputs cannot be compared, as its inputs are unknown. Private
            attributes and tensors are kept too, and what cannot be kept is refused.
    """

    def changed(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in own.items():
            try:
                data = pickled(value)
            except ModelError:  # a lock, say, which its constructor makes anew
                continue
            is_new = name not in other or isinstance(value, keras.Optimizer)  # whose state is to follow
            if is_new or (value is not other[name] and not _has_metric(value) and data != pickled(other[name])):
                found[name] = value
        return found

    layers = internals.all_layers(model), internals.all_layers(loaded)
    lora = _by_place([{} if _lora(other) else _lora(own) for own, other in zip(*layers, strict=True)])
    enable_lora(loaded, lora)
    weights = weights_of(model), weights_of(loaded)
    if [weight.shape for weight in weights[0]] != [weight.shape for weight in weights[1]]:
        raise ValueError("it then has other weights")
    settings = [changed(_settings(a), _settings(b)) for a, b in zip(*layers, strict=True)]
    if whole:
        inner = {id(each) for layer in layers[0] if not _is_stock(type(layer)) for each in internals.all_layers(layer)}
        for found, own, other in zip(settings, *layers, strict=True):
            if id(own) in inner:  # the configuration of a user's layer does not hold that of the layers inside it
                found |= _further_changes(own, other, pickled)
    return {
        "lora": lora,
        "layers": _by_place(settings),
        "weights": _by_place([changed(_properties(a), _properties(b)) for a, b in zip(*weights, strict=True)]),
        "values": {
            place: np.asarray(own.numpy())
            for place, (own, other) in enumerate(zip(*weights, strict=True))
            if not isinstance(own, VersionWeight)  # it must name the table that the archive has
            and not np.array_equal(own.numpy(), other.numpy())
        },
    }


def enable_lora(model: keras.Model, arguments: Mapping[int, dict[str, Any]]) -> None:
    layers = internals.all_layers(model)
    for place, given in arguments.items():
        layers[place].enable_lora(**given)


def amend(model: keras.Model, changes: Amendments) -> None:
    """Apply all the changes but `lora`, which `enable_lora` must have applied first."""
    weights = weights_of(model)
    for things, attributes in ((internals.all_layers(model), changes["layers"]), (weights, changes["weights"])):
        for place, values in attributes.items():
            for name, value in values.items():
                with internals.unlocked(things[place]):
                    setattr(things[place], name, value)
    for place, value in changes["values"].items():
        weights[place].assign(value)


def weights_of(model: keras.Model) -> list[keras.Variable]:
    """Every weight once, in an order that does not depend on which are frozen."""
    found = {id(w): w for layer in internals.all_layers(model) for w in layer.weights}
    return list(found.values())


def _by_place(changes: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    return {place: change for place, change in enumerate(changes) if change}


def _lora(layer: keras.Layer) -> dict[str, Any]:
    if not getattr(layer, "lora_enabled", False):
        return {}
    alpha = getattr(layer, "lora_alpha", layer.lora_rank)  # early releases of Keras have only that default
    return {"rank": layer.lora_rank} | ({} if alpha == layer.lora_rank else {"lora_alpha": alpha})


def _properties(weight: keras.Variable) -> dict[str, Any]:
    return {name: getattr(weight, name) for name in _OF_A_WEIGHT}


def _settings(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that may be lost. A layer of Keras or keras-hub has all of its own in its configuration."""
    if _is_stock(type(layer)):
        return {}
    own = {name: value for name, value in _added(layer).items() if not name.startswith("_")}
    return {name: internals.untracked(value) for name, value in own.items() if _is_setting(value)}


def _further_changes(own: keras.Layer, other: keras.Layer, pickled: Callable[[Any], bytes]) -> dict[str, Any]:
    """The attributes that `other` lacks or has otherwise, private ones and tensors among them."""

    def stored(value: Any) -> bytes | None:
        with suppress(ModelError):
            if all(_is_setting(part) or keras.ops.is_tensor(part) for part in keras.tree.flatten(value)):
                return pickled(value)
        return None

    def outline(value: Any) -> list[Any]:
        return [stored(part) or (type(part), getattr(part, "__name__", None)) for part in keras.tree.flatten(value)]

    def refusal(what: str) -> LostStateError:
        return LostStateError(
            f"The predictor cannot be saved: its code holds the layer {own.name!r}, whose {what} would be another "
            "after loading. Make that in the layer's `__init__` or `build`, from what its `get_config` returns."
        )

    if type(own) is not type(other):
        raise refusal("class")
    found, theirs = {}, _state(other)
    for name, value in _state(own).items():
        if (data := stored(value)) is None:
            if name not in theirs or outline(value) != outline(theirs[name]):
                raise refusal(f"attribute `{name}`")
        elif name not in theirs or (data != stored(theirs[name]) and not _has_metric(value)):
            found[name] = value
    return found


def _state(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that the user's code has set, and those of Keras's own that are public and plain data."""
    of_keras = _named_by_keras(type(layer))

    def is_wanted(name: str, value: Any) -> bool:
        if name in of_keras or _is_stock(type(layer)):
            is_data = (bool, int, float, str, np.ndarray, np.generic, type(None))
            return not name.startswith("_") and all(isinstance(part, is_data) for part in keras.tree.flatten(value))
        return not name.startswith("_self_")  # TensorFlow's bookkeeping

    return {name: internals.untracked(value) for name, value in _added(layer).items() if is_wanted(name, value)}


def _named_by_keras(kind: type) -> set[str]:
    members = [member for base in kind.__mro__ if _is_stock(base) for member in vars(base).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return set[str]().union(*(attributes_of(each.__code__) for each in functions if inspect.isfunction(each)))


def _added(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that not every layer has."""
    inherited = vars(keras.Model() if isinstance(layer, keras.Model) else keras.Layer()).keys() | _NOT_KEPT
    return {name: value for name, value in vars(layer).items() if name not in inherited}


def _is_stock(kind: type) -> bool:
    return is_from_keras(kind) or kind.__module__.startswith("keras_hub.")


def _has_metric(value: Any) -> bool:
    """A layer would track another one beside that which its constructor has made."""
    return any(isinstance(part, keras.Metric) for part in keras.tree.flatten(value))


def _is_setting(value: Any) -> bool:
    parts = keras.tree.flatten(value)
    is_state = (keras.Layer, keras.Variable, keras.KerasTensor, keras.Operation, keras.random.SeedGenerator)
    return not any(
        isinstance(part, is_state) or keras.ops.is_tensor(part) or hasattr(part, "__self__") for part in parts
    )
