"""How Keras's objects, and cloudpickle's reductions, are laid out inside. It holds between equal versions only."""

from __future__ import annotations

import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import keras

from distkeras.model.keras_names import check_keras

check_keras()

from keras.src.models.model import inject_functional_model_class
from keras.src.ops.function import Function, make_node_key
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend
from pyspark.cloudpickle import Pickler

cloudpickle = sys.modules[Pickler.__module__]  # which Spark 3.5 has under another name

# Keras would pickle most of these by their configuration. The others refer to each other in long chains.
HOLLOW = (KerasSaveable, keras.Operation, keras.Variable, Node, tracking.Tracker, DynamicBackend)
_CONTAINERS: dict[type, Any] = {
    getattr(tracking, f"Tracked{name}"): plain
    for name, plain in {"List": list, "Set": set, "Dict": dict, "OrderedDict": OrderedDict}.items()
    if hasattr(tracking, f"Tracked{name}")
}
_OF_THE_LAST_FIT = {"history", "_eval_epoch_iterator"}
_COMPILED_FUNCTIONS = {"train_function", "test_function", "predict_function"}
_FORMER_KEY = "_distkeras_former_key"
_sent_from_here: WeakSet[type] = WeakSet()


def reduce_container(thing: Any) -> tuple[Any, ...] | None:
    """Keras's own lists, sets and dicts are filled without their methods, which would track the items again."""
    if (plain := _CONTAINERS.get(type(thing))) is None:
        return None
    items = [list(thing), list(thing.values())] if isinstance(thing, dict) else list(thing)
    return _empty, (plain, type(thing)), (items, thing.tracker), None, None, _fill


def _empty(plain: Any, kind: type) -> Any:
    return plain.__new__(kind)


def _fill(container: Any, state: tuple[Any, Any]) -> None:
    (items, container.tracker), plain = state, _CONTAINERS[type(container)]
    if isinstance(container, dict):
        for key, value in zip(*items, strict=True):
            plain.__setitem__(container, key, value)
    else:
        plain.__init__(container, items)


def attributes_to_send(thing: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is cached, and what is keyed by identity. `revive` makes that anew."""
    if isinstance(thing, keras.Model):
        attributes = {k: v for k, v in attributes.items() if k not in _OF_THE_LAST_FIT}
        attributes |= dict.fromkeys(_COMPILED_FUNCTIONS & attributes.keys())
    if isinstance(thing, keras.Layer):
        attributes |= {"_losses": [], "_losses_override": [], "_loss_ids": set()}
    if isinstance(thing, keras.Operation):
        attributes["_outbound_nodes"] = []  # they lead to every other model that uses the layer
    if isinstance(thing, keras.Variable):
        attributes[_FORMER_KEY] = _key(thing)
    return _unbuilt(thing, attributes) if isinstance(thing, keras.Optimizer) else attributes


def _unbuilt(optimizer: keras.Optimizer, attributes: dict[str, Any]) -> dict[str, Any]:
    """An optimizer travels as it was before `build`. Its state follows as arrays, where it is wanted."""
    first = [v for v in optimizer._variables if v is optimizer._iterations or v is optimizer._learning_rate]
    kept = first if optimizer.built else list(optimizer._variables)
    dropped = set(map(id, optimizer._variables)) - set(map(id, kept))
    for name, value in attributes.items():
        if isinstance(value, list | tuple | dict | set):
            plain: Any = next(kind for kind in (list, tuple, dict, set) if isinstance(value, kind))
            has_state = not dropped.isdisjoint(map(id, _leaves(value)))
            attributes[name] = plain() if has_state else plain(value) if hasattr(value, "tracker") else value
    emptied: dict[str, Any] = {
        "_trainable_variables": [],
        "_trainable_variables_indices": {},
        "_exclude_from_weight_decay_cache": {},
    }
    return attributes | emptied | {"built": False, "_variables": kept, "_tracker": tracking.Tracker({})}


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict | set):
        return [value]
    return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(each)]


def _key(variable: Any) -> Any:
    """What an optimizer knows a variable by."""
    return keras.Optimizer._var_key(None, variable)


def revive(things: Sequence[Any], in_backend: Callable[[Any], None]) -> None:
    """Remake what `attributes_to_send` left out. Call this once all the things have their attributes."""
    for thing in things:
        if isinstance(thing, keras.Model) and "_nodes_by_depth" in vars(thing) and not isinstance(thing, Function):
            inject_functional_model_class(type(thing))  # a subclass that is given inputs and outputs changes its bases
        if isinstance(thing, tracking.Tracker):
            _count_again(thing)
        elif isinstance(thing, Function):
            nodes = [node for level in thing._nodes_by_depth.values() for node in level]
            vars(thing)["_nodes"] = {make_node_key(n.operation, n.operation._inbound_nodes.index(n)) for n in nodes}
    keys = {vars(thing).pop(_FORMER_KEY): _key(thing) for thing in things if isinstance(thing, keras.Variable)}
    for thing in things:
        with tracking.DotNotTrackScope():  # Keras would take up what a layer keeps from it on purpose
            in_backend(thing)  # which may replace an optimizer's list of variables
        if isinstance(thing, keras.Optimizer):
            _revive_optimizer(thing, keys)


def _revive_optimizer(optimizer: keras.Optimizer, keys: Mapping[Any, Any]) -> None:
    tracker = tracking.Tracker({"variables": (lambda x: isinstance(x, keras.Variable), optimizer._variables)})
    _count_again(tracker)
    excluded = {keys[key] for key in getattr(optimizer, "_exclude_from_weight_decay", ()) if key in keys}
    vars(optimizer).update(_tracker=tracker, _exclude_from_weight_decay=excluded)
    optimizer._iterations.assign(0)


def _count_again(tracker: tracking.Tracker) -> None:
    tracker.stored_ids = {name: set(map(id, stored)) for name, (_, stored) in tracker.config.items()}


def storage_of(variable: keras.Variable) -> Any:
    """The backend's own variable."""
    return variable._value


def value_attributes(variable: keras.Variable) -> dict[str, Any]:
    """The attributes in which a variable differs from one that has another number of rows."""
    return {"_value": variable._value, "_shape": variable._shape}


def storage_in(attributes: Mapping[str, Any]) -> Any:
    """Like `storage_of`, for a variable's attributes. None for those of any other object."""
    return attributes.get("_value")


def reduce_function(pickler: Pickler, function: types.FunctionType) -> tuple[Any, ...]:
    """Pickle a function by value, even if it could be imported."""
    return pickler._dynamic_function_reduce(function)


def reduce_as_new_class(kind: type) -> tuple[Any, ...]:
    """Pickle a class by value, as a new one. cloudpickle would overwrite one that the process already has."""
    make, (*arguments, _, extra), *rest = cloudpickle._dynamic_class_reduce(kind)
    return make, (*arguments, None, extra), *rest


def sparing_the_original(kind: type, reduced: Any) -> Any:
    """Change cloudpickle's reduction of a class so that loading it in this process leaves the class alone."""
    if not isinstance(reduced, tuple) or reduced[-1] is not cloudpickle._class_setstate:
        return reduced
    _sent_from_here.add(kind)
    return *reduced[:-1], _set_class_state


def _set_class_state(kind: type, state: Any) -> None:
    if kind not in _sent_from_here:
        cloudpickle._class_setstate(kind, state)
