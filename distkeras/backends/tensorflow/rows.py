"""A table's variables leave their number of rows open, so one graph serves all calls."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from distkeras.backends.common.resizing import Resizer
from distkeras.backends.tensorflow.internals import give_identity
from distkeras.model.internals import replace_storage


class OpenResizer(Resizer):
    def prepare(self, model: keras.Model, variable: keras.Variable) -> None:
        old = variable.value
        new = tf.Variable(old, old.trainable, shape=[None, old.shape[1]])
        give_identity(old, new)
        replace_storage(variable, new)
        model.jit_compile = False  # XLA would compile anew for each number of rows

    def storage(self, layer: keras.Layer, variable: keras.Variable, rows: Any) -> Any:
        variable.value.assign(rows, read_value=False)
        return variable.value

    def search(self, keys: Any, ids: Any) -> Any:
        if keys.dtype != tf.string:
            return tf.searchsorted(keys, ids)
        last = tf.size(keys) - 1  # the last key is no id, and may equal one
        return tf.minimum(tf.unique(tf.concat([keys[:-1], ids], 0)).idx[last:], last)

    def take(self, tensor: Any, places: Any) -> Any:
        return tf.gather(tf.convert_to_tensor(tensor), places)
