"""Variables of Keras, and a backend's own that a model holds, such as the buffers of a PyTorch module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np


def as_array(value: Any) -> np.ndarray:
    """The current value of a tensor or a variable. One that names a table keeps its class, and so that table."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    return np.asanyarray(value.numpy() if isinstance(value, keras.Variable) else keras.ops.convert_to_numpy(value))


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
