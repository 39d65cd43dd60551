"""A synchronized BatchNormalization's mean and variance, over the rows of all workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from distkeras.backends.common.engine import Total


@dataclass(frozen=True)
class Moments:
    total: Total
    fraction: Callable[[], Any]  # by which this worker's gradients are yet to be multiplied

    def __call__(self, inputs: tf.Tensor, mask: Any, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor]:
        counted = tf.ones_like(inputs) if mask is None else tf.cast(mask[..., None], inputs.dtype) + 0 * inputs

        def total(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(values * counted, axes, keepdims=True)

        sums, counts = tf.unstack(self._total(tf.stack([total(inputs), total(1.0)])))
        mean = tf.math.divide_no_nan(sums, counts)
        variance = tf.math.divide_no_nan(self._total(total(tf.square(inputs - tf.stop_gradient(mean)))), counts)
        return tf.squeeze(mean, axes), tf.squeeze(variance, axes)

    def _total(self, values: tf.Tensor) -> tf.Tensor:
        """Sum over the workers. Every worker's loss depends on that sum, so all their gradients flow back."""

        @tf.custom_gradient
        def total(own: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return self.total(own), backward

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return self._total(upstream * fraction) * tf.math.divide_no_nan(tf.ones_like(fraction), fraction)

        fraction = tf.cast(self.fraction(), values.dtype)  # read here, or `custom_gradient` would want its gradient
        return total(values)
