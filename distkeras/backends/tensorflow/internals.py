"""Every use of TensorFlow beyond its public interface, so that a new TensorFlow release has one file to break."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf


def flat_caller(graph: tf.types.experimental.ConcreteFunction) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """Matching arguments to a signature on every call costs as much as a small model's step. This does not."""
    captured = graph.captured_inputs
    return lambda tensors: graph._call_flat(tensors, captured)


def to_numpy(tensor: tf.Tensor) -> np.ndarray:
    """A read-only view. It stays as it is, because TensorFlow never writes to a buffer that is shared."""
    view = tensor._numpy()  # `numpy()` copies
    return view if isinstance(view, np.ndarray) else np.asarray(view)
