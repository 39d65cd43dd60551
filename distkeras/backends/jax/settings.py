"""JAX's settings that hold for a whole process, and change results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

_NAMES = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable")


def current() -> dict[str, Any]:
    return {name: getattr(jax.config, name) for name in _NAMES}


def adopt(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if getattr(jax.config, name) != value:
            jax.config.update(name, value)
