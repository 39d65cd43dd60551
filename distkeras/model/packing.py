"""Packs a model so that this process or another can make an independent copy of it.

Saved Spark ML stages hold packed models, so a change to the recipe needs a new version in `ml.storage`.
"""

from __future__ import annotations

import io
import json
import tempfile
import threading
import types
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import keras
import numpy as np
from pyspark import cloudpickle

from distkeras.errors import ModelError
from distkeras.model import internals, optimizers
from distkeras.model.inspection import is_from_keras, named_objects
from distkeras.model.layout import read_variables, write_variables
from distkeras.model.moved import unpickled

_lock = threading.RLock()  # names of functions and Keras's registry are changed for a moment; folds run in threads


@dataclass(frozen=True)
class PackedModel:
    archive: bytes  # a `.keras` file: the layers, weights and vocabularies. Holds no code.
    recipe: bytes  # a pickled `_Recipe`. Holds code, so it travels with the Spark task, never over a socket.


class _Recipe(TypedDict):
    """What the archive leaves out."""

    objects: dict[str, Any]
    compile_arguments: dict[str, Any]  # empty for a model that is not compiled
    layers_trainable: list[bool]
    weights: list[tuple[str, bool]]  # path, trainable
    decay_exclusions: list[optimizers.Exclusions]
    optimizer_state: dict[str, np.ndarray]  # empty for a fresh optimizer


def pack(
    model: keras.Model,
    arguments: dict[str, Any],
    custom_objects: Mapping[str, Any] | None,
    optimizer_state: dict[str, np.ndarray] | None = None,
) -> PackedModel:
    """Pack `model` as if it were compiled with `arguments`."""
    archive, objects = _save(internals.uncompiled_view(model))
    optimizer, weights = arguments.get("optimizer"), _weights(model)
    recipe: _Recipe = {
        "objects": {**objects, **(custom_objects or {})},
        "compile_arguments": arguments,
        "layers_trainable": [layer.trainable for layer in internals.all_layers(model)],
        "weights": [(weight.path, weight.trainable) for weight in weights],
        "decay_exclusions": optimizers.decay_exclusions(optimizer, weights) if optimizer else [],
        "optimizer_state": optimizer_state or {},
    }
    return PackedModel(archive, pickled(recipe))


def pack_with_state(model: keras.Model, custom_objects: Mapping[str, Any] | None) -> PackedModel:
    """Pack a model as it is, with its optimizer's state."""
    arguments, state = internals.compile_arguments(model), None
    if (optimizer := arguments.get("optimizer")) and optimizer.built:
        state = read_variables(optimizers.state_variables(optimizer, model.trainable_weights))
    return pack(model, arguments, custom_objects, state)


def unpack(packed: PackedModel, adapt: Callable[[Any], Any] | None = None) -> keras.Model:
    """A new model. `adapt` may change or replace its optimizer."""
    try:
        recipe: _Recipe = unpickled(packed.recipe)
        with tempfile.TemporaryDirectory() as folder, _preferring(recipe["objects"]):
            path = Path(folder, "model.keras")
            path.write_bytes(packed.archive)
            model = keras.saving.load_model(path, custom_objects=recipe["objects"], compile=False)
        for layer, trainable in zip(internals.all_layers(model), recipe["layers_trainable"], strict=True):
            internals.set_layer_trainable(layer, trainable)
        for weight, (name, trainable) in zip(_weights(model), recipe["weights"], strict=True):
            internals.set_path(weight, name)
            weight.trainable = trainable
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"The model cannot be rebuilt from its configuration: {error}\nCheck `get_config` in its own "
            "classes, and pass any class or function that is not found in `custom_objects`."
        ) from error
    arguments = recipe["compile_arguments"]
    if arguments.get("optimizer"):
        arguments["optimizer"] = adapt(arguments["optimizer"]) if adapt else arguments["optimizer"]
        optimizers.set_decay_exclusions(arguments["optimizer"], _weights(model), recipe["decay_exclusions"])
    if arguments:
        internals.compile_plainly(model, arguments)
    if recipe["optimizer_state"]:
        model.optimizer.build(model.trainable_weights)
        write_variables(optimizers.state_variables(model.optimizer, model.trainable_weights), recipe["optimizer_state"])
    return model


def pickled(thing: Any) -> bytes:
    """With the user's code by value where it cannot be imported, and Keras's objects by their configuration."""
    buffer = io.BytesIO()
    try:
        with _lock:
            _Pickler(buffer).dump(thing)
    except Exception as error:
        raise ModelError(
            f"The model, `preprocess`, `augment` or the rule cannot be sent to the workers: {error}\nThey must not "
            "refer to the SparkSession, a DataFrame, a lock or an open file. Metrics and schedules need a `get_config`."
        ) from error
    return buffer.getvalue()


def from_config(config: Any, objects: dict[str, Any]) -> Any:
    """Stored pickles call this by name, so it must stay where it is."""
    with _preferring(objects):
        return keras.saving.deserialize_keras_object(config, objects)


def _save(model: keras.Model) -> tuple[bytes, dict[str, Any]]:
    """The archive, and the user's classes and functions that it names."""
    try:
        with _lock, named_objects(model) as objects, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
            path = Path(folder, "model.keras")
            keras.saving.save_model(model, path)
            with zipfile.ZipFile(path) as members:
                config = members.read("config.json").decode()
            return path.read_bytes(), {name: thing for name, thing in objects.items() if json.dumps(name) in config}
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ModelError(f"The model cannot be saved: {error}\nIts own layers need a working `get_config`.") from error


@contextmanager
def _preferring(objects: Mapping[str, Any]) -> Iterator[None]:
    """Keras would take a registered class of the same name instead, which may be a later definition."""
    registry = keras.saving.get_custom_objects()
    with _lock:
        shadowed = {name: registry[name] for name in objects if name in registry}
        registry.update({name: objects[name] for name in shadowed})
        try:
            yield
        finally:
            registry.update(shadowed)


def _weights(model: keras.Model) -> list[keras.Variable]:
    """Every weight once, in an order that does not depend on which are frozen."""
    found = {id(w): w for layer in internals.all_layers(model) for w in layer.weights}
    return list(found.values())


class _Pickler(cloudpickle.Pickler):
    """Keras pickles its objects as archives, which hides their classes from cloudpickle. This does not."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, keras.Loss) and not is_from_keras(type(obj)):  # many have no `get_config`
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, keras.callbacks.Callback):  # without the model of its last run
            return object.__new__, (type(obj),), {**vars(obj), "_model": None}
        is_stock_loss = isinstance(obj, types.FunctionType) and getattr(keras.losses, obj.__name__, None) is obj
        if is_stock_loss or isinstance(obj, keras.Loss | keras.Metric | keras.Optimizer):
            with named_objects(obj) as objects:
                config = keras.saving.serialize_keras_object(obj)
            return from_config, (config, objects)
        return super().reducer_override(obj)
