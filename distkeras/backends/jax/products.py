"""Rewrites the products of a few rows and a large matrix, which XLA computes slowly on a CPU.

XLA first copies the right operand into an order of its own. For a worker's small batch, that can take as long as the
product. With the rows transposed, the large matrix is copied piece by piece, or not at all.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import lax

_FEW_ROWS, _LARGE = 128, 2**19  # the second counts the matrix's values
_PLAIN, _TRANSPOSED = (((1,), (0,)), ((), ())), (((1,), (1,)), ((), ()))  # how the matrix is multiplied


def quicker(equation: Any) -> Any:
    """The equation, or one that gives the same result but for rounding."""
    if equation.primitive.name != "dot_general" or jax.default_backend() != "cpu":
        return equation
    rows, matrix, result = operands = [each.aval for each in (*equation.invars, *equation.outvars)]
    way = {_PLAIN: _times, _TRANSPOSED: _times_transposed}.get(equation.params["dimension_numbers"])
    if not way or equation.params["precision"] or any(each.ndim != 2 or each.dtype != np.float32 for each in operands):
        return equation
    if result.shape[0] > _FEW_ROWS or matrix.size < _LARGE:
        return equation
    with jax.disable_jit(False):
        [call] = jax.make_jaxpr(jax.jit(way))(rows, matrix).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _times(rows: Any, matrix: Any) -> Any:
    return lax.dot_general(lax.optimization_barrier(rows.T), matrix, (((0,), (0,)), ((), ())))


def _times_transposed(rows: Any, matrix: Any) -> Any:
    return lax.optimization_barrier(lax.dot_general(matrix, rows, _TRANSPOSED)).T
