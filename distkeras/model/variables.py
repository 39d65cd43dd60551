"""Variables of Keras, and a backend's own that a model holds, such as the buffers of a PyTorch module."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

_LARGE = 2**14  # values


def as_array(value: Any) -> np.ndarray:
    """The current value of a tensor or a variable. One that names a table keeps its class, and so that table."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    return np.asanyarray(value.numpy() if isinstance(value, keras.Variable) else keras.ops.convert_to_numpy(value))


def as_view(value: Any) -> np.ndarray:
    """Like `as_array`, but the result may be read-only. Later writes to a variable do not change it.

    A large value is not copied on TensorFlow and JAX, which never write to memory that something else refers to.
    """
    is_plain = isinstance(value, keras.Variable) or (keras.ops.is_tensor(value) and not hasattr(value, "assign"))
    is_large = is_plain and dtype_of(value) == "float32" and math.prod(n or 0 for n in value.shape) >= _LARGE
    if is_large and keras.config.backend() != "torch":
        return np.asarray(keras.ops.stop_gradient(keras.ops.convert_to_tensor(value)))
    return as_array(value)


def assign(variable: Any, value: np.ndarray) -> None:
    if hasattr(variable, "assign"):
        variable.assign(value)
    else:
        variable.data.copy_(keras.ops.convert_to_tensor(np.array(value)))


def distinct(variables: Iterable[Any]) -> list[Any]:
    """Each variable once, in order. They are told apart by identity, since `==` compares their values."""
    return list({id(variable): variable for variable in variables}.values())


def name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or getattr(variable, "name", None) or f"tensor {tuple(variable.shape)}"


def dtype_of(tensor: Any) -> str:
    """The name of a tensor's or a variable's type, the same on every backend."""
    return str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch.")


def is_seed(variable: Any) -> bool:
    return isinstance(variable, keras.Variable) and "seed_generator" in variable.name
