"""Lets simulated workers take turns with one replica."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from distkeras.backends.tensorflow.compiled import Compiled


class GraphSwap:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        values = [each if isinstance(each, tf.Variable) else each.value for each in variables]

        def swap(*new: tf.Tensor) -> list[tf.Tensor]:
            old = [value.read_value() for value in values]
            for value, tensor in zip(values, new, strict=True):
                value.assign(tensor, read_value=False)
            return old

        self._swap = Compiled(swap, [tf.TensorSpec(v.shape, v.dtype) for v in values]).on_tensors
        self.initial = [value.read_value() for value in values]

    def __call__(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._swap(values) if values else []
