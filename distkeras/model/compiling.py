"""Checks that a model is one that can be run, and gathers what to compile it with."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import keras

from distkeras import checks
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inspection import overrides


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
