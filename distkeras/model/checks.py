"""Checks that a model and its layers can be run on workers, and compiles it with a trainer's arguments."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from distkeras import checks
from distkeras.data.partitioning import RowAssignment
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inspection import overrides
from distkeras.model.preprocessing.internals import lacks_vocabulary

_layers = keras.layers
_ADAPT = "Call `adapt` first: `distkeras.adapt({column: layer}, dataframe)` computes it in Spark."


def check_model(model: Any) -> None:
    from_keras_2 = any(c.__module__.startswith(("tf_keras", "tensorflow.python.keras")) for c in type(model).__mro__)
    if from_keras_2 or not keras.__version__.startswith("3."):
        raise ModelError("This is a Keras 2 model. Build it with Keras 3 (`import keras`).")
    checks.instance("keras_model", model, keras.Model, "a `keras.Model`")
    if keras.config.backend() not in ("tensorflow", "jax", "torch"):
        raise ModelError(
            f"Keras is using {keras.config.backend()}, which cannot train. "
            "Set KERAS_BACKEND to tensorflow, jax or torch before importing Keras."
        )


def given_arguments(model: keras.Model, optimizer: Any, **given: Any) -> dict[str, Any]:
    """Those arguments of `compile` that are not None, which take the place of the model's own."""
    arguments = {name: value for name, value in given.items() if value is not None}
    if optimizer is not None:
        optimizer = keras.optimizers.get(optimizer)
        if model.dtype_policy.name == "mixed_float16" and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        arguments["optimizer"] = optimizer
    elif not model.compiled or (model.optimizer is None and not overrides(model, "train_step")):
        raise ValueError("The model has no optimizer. Compile it first, or pass `worker_optimizer` and `loss`.")
    return arguments


def needs_own_compile(model: keras.Model, given: Mapping[str, Any]) -> bool:
    """Only a `compile` of the user's own knows where its step looks for a loss."""
    return overrides(model, "compile") and bool(given.keys() - {"optimizer"} or not model.compiled)


def recompile(model: keras.Model, given: Mapping[str, Any]) -> None:
    arguments = internals.compile_arguments(model) | dict(given)
    if needs_own_compile(model, given):
        declared = inspect.signature(model.compile).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
        try:
            model.compile(**{k: v for k, v in arguments.items() if k in given or k in declared or takes_any})
        except TypeError as error:
            raise ModelError(
                f"{type(model).__name__} has a `compile` of its own, which does not take {list(given)}: {error}\n"
                "Compile the model yourself, and give the trainer neither `loss`, `metrics` nor `loss_weights`."
            ) from error
    elif given:
        internals.compile_plainly(model, arguments)


def check_adapted(model: keras.Model) -> None:
    """Keras runs a Normalization that is not adapted, and some of its applications hold one. So that only warns."""
    for layer in internals.all_layers(model):
        named = f"Layer {layer.name!r}, a {type(layer).__name__},"
        if isinstance(layer, _layers.Discretization) and layer.bin_boundaries is None:
            raise ModelError(f"{named} has no bins. {_ADAPT}")
        if lacks_vocabulary(layer):
            raise ModelError(f"{named} has no vocabulary. {_ADAPT}")
        if isinstance(layer, _layers.Normalization) and layer.input_mean is None and not _has_moments(layer):
            warnings.warn(f"{named} has no mean and variance, so it changes nothing. {_ADAPT}", stacklevel=2)


def _has_moments(layer: keras.layers.Normalization) -> bool:
    return layer.built and bool(np.any(layer.adapt_mean.numpy() != 0) or np.any(layer.adapt_variance.numpy() != 1))


def stateful_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(model) if getattr(layer, "stateful", False) is True]


def check_stateless(model: keras.Model, assignment: RowAssignment | None = None) -> None:
    """A stateful layer takes each batch for the sequel of the last. Only a lone worker in training can give it that."""
    rest = assignment and (assignment.epoch_rows % assignment.batch_size or assignment.validation_rows)
    if assignment and assignment.workers == 1 and not rest:
        return
    if layers := stateful_layers(model):
        remedy = (
            "or train with one worker, no validation and only full batches" if assignment else "and load the weights"
        )
        raise ModelError(
            f"Layer {layers[0].name!r} is stateful: it carries each row's state over to the next batch, but Spark "
            f"keeps no order of batches. Build the model with `stateful=False` for whole sequences, {remedy}."
        )


def synchronized_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    found = [layer for layer in internals.all_layers(model) if isinstance(layer, _layers.BatchNormalization)]
    return [layer for layer in found if layer.synchronized and layer.trainable]
