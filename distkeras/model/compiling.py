"""Checks that a model is one that can be run, and gathers what to compile it with."""

from __future__ import annotations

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
    if keras.config.backend() != "tensorflow":
        raise ModelError(
            f"Keras is using {keras.config.backend()}, but distkeras needs its TensorFlow backend. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def compile_arguments(model: keras.Model, optimizer: Any, **given: Any) -> dict[str, Any]:
    """The model's own, with those that are not None in their place."""
    if overrides(model, "compile"):
        raise ModelError(
            f"{type(model).__name__} has a `compile` of its own, whose arguments cannot be sent to the "
            "workers. Pass them to its constructor instead."
        )
    arguments = internals.compile_arguments(model) | {k: v for k, v in given.items() if v is not None}
    if optimizer is not None:
        optimizer = keras.optimizers.get(optimizer)
        if model.dtype_policy.name == "mixed_float16" and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        arguments["optimizer"] = optimizer
    if arguments.get("optimizer") is None:
        raise ValueError("The model has no optimizer. Compile it first, or pass `worker_optimizer` and `loss`.")
    return arguments
