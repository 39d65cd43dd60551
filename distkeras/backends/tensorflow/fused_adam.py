"""Adam's step as one TensorFlow kernel. Keras takes a dozen passes over the weights for it."""

from __future__ import annotations

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from distkeras.model.optimizers.internals import adam_moments
from distkeras.model.optimizers.traits import plain_adams


def fuse(*optimizers: keras.Optimizer) -> bool:
    """Change a worker's own optimizers in place, where they are plain Adam or AdamW. Returns whether any is."""
    adams = plain_adams(*optimizers)
    for adam in adams:
        adam.update_step = partial(_update_step, adam)
    return bool(adams)


def _update_step(adam: keras.optimizers.Adam, gradient: Any, variable: Any, learning_rate: Any) -> None:
    is_plain = isinstance(gradient, tf.Tensor) and isinstance(variable, tf.Variable)
    if not is_plain or variable.dtype not in (tf.float32, tf.float64):
        type(adam).update_step(adam, gradient, variable, learning_rate)
        return
    cast = partial(keras.ops.cast, dtype=variable.dtype.name)
    step, (first, second) = cast(adam.iterations + 1), adam_moments(adam, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=first.value.handle,
        v=second.value.handle,
        beta1_power=cast(adam.beta_1) ** step,
        beta2_power=cast(adam.beta_2) ** step,
        lr=cast(learning_rate),
        beta1=cast(adam.beta_1),
        beta2=cast(adam.beta_2),
        epsilon=cast(adam.epsilon),
        grad=cast(gradient),
    )
