"""JAX's objects in a pickled model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from distkeras.backends.protocols import Objects


class JaxObjects(Objects):
    def is_variable(self, thing: Any) -> bool:
        return isinstance(thing, keras.Variable)

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        if isinstance(thing, jax.core.Tracer):  # left over from a trace
            return type(None), ()
        if isinstance(thing, jax.Array) and not jnp.issubdtype(thing.dtype, jax.dtypes.prng_key):
            array = np.asarray(thing)  # as plain bits, which pickle keeps out of its stream whatever the type
            return _array, (array.view(f"V{array.itemsize}"), array.dtype.name)
        return None

    def call_untraced(self, function: Callable[[], None]) -> None:
        with jax.core.eval_context():
            function()


def _array(bits: np.ndarray, dtype: str) -> jax.Array:
    return jnp.array(bits.view(dtype))


OBJECTS: Objects = JaxObjects()
