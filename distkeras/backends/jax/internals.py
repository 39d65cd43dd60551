"""Every use of JAX, and of Keras on JAX, beyond their public interfaces."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import xla_bridge


def started_devices() -> list[Any]:
    """Asking JAX for its devices would start them."""
    return jax.devices() if xla_bridge.backends_are_initialized() else []


def concrete(value: Any) -> Any:
    """The array behind a value that is being differentiated. None for one that is only traced."""
    return value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value


def values_of(variables: Sequence[Any]) -> list[Any]:
    """Whatever scope is open."""
    return [variable._value for variable in variables]


def set_values(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Without a check, and also to values that are being traced."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def without_sharding(model: Any) -> AbstractContextManager[None]:
    """In early releases of Keras, a step ends with a method that needs what only `fit` records."""

    def unchanged(
        trainable_variables: Any = None,
        non_trainable_variables: Any = None,
        optimizer_variables: Any = None,
        metrics_variables: Any = None,
    ) -> tuple[Any, ...]:
        return trainable_variables, non_trainable_variables, optimizer_variables, metrics_variables

    from distkeras.model.inspection import patched

    return patched(model, "_enforce_jax_state_sharding", unchanged)
