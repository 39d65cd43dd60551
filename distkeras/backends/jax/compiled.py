"""Compiles a function that reads and writes Keras variables, which JAX wants as arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distkeras.backends.common.engine import Touched, is_hasty
from distkeras.backends.jax.internals import set_values, values_of
from distkeras.errors import DataError
from distkeras.model.variables import distinct

HASTY = {"xla_backend_optimization_level": 0}


class Compiled:
    """Implements `engine.Compiled`. It compiles for each shape of its arguments, and updates variables in place."""

    waits_freely = False

    def __init__(self, function: Callable[..., list[Any]], touched: Touched, *, eager: bool) -> None:
        self._kept = distinct(touched.kept)
        self._others = distinct([*self._kept, *touched.others])[len(self._kept) :]

        def pure(kept: list[Any], others: list[Any], arguments: list[Any]) -> tuple[list[Any], list[Any]]:
            with holding([*self._kept, *self._others], [*kept, *others]):
                return function(*map(jnp.asarray, arguments)), values_of(self._kept)

        self._pure, self._eager, self._options = pure, eager, HASTY if is_hasty.get() else None
        self._call = pure if eager else jax.jit(pure, donate_argnums=0, compiler_options=self._options)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        results, kept = self._call(*self._arguments(arrays))
        set_values(self._kept, kept)
        return list(map(np.asarray, results))

    def rehearse(self, *arrays: np.ndarray) -> None:
        if self._eager:
            self(*arrays)
        else:
            jax.eval_shape(self._pure, *self._arguments(arrays))

    def _arguments(self, arrays: Sequence[np.ndarray]) -> tuple[list[Any], list[Any], list[np.ndarray]]:
        return values_of(self._kept), values_of(self._others), list(map(narrowed, arrays))


@contextmanager
def holding(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    """Give the variables those values for a while. Unlike a stateless scope, this reaches into a step's own scopes."""
    before = values_of(variables)
    set_values(variables, values)
    try:
        yield
    finally:
        set_values(variables, before)


def narrowed(array: np.ndarray) -> np.ndarray:
    """JAX would cut long integers to 32 bits without a word, and so turn one id into another."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or jax.config.jax_enable_x64:
        return array
    narrow = array.astype(f"{array.dtype.kind}4")
    if (changed := narrow != array).any():
        raise DataError(
            f"The data holds {array[changed][0]}, but JAX's integers have 32 bits. Map such numbers to smaller ones, "
            'or call `jax.config.update("jax_enable_x64", True)` before you build the model.'
        )
    return narrow
