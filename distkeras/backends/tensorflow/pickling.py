"""TensorFlow's objects in a pickled model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.arrays import in_memory
from distkeras.backends.protocols import Objects
from distkeras.backends.tensorflow import internals, saved_models
from distkeras.backends.tensorflow.compiled import taken_over


class GraphObjects(Objects):
    def is_variable(self, thing: Any) -> bool:
        return isinstance(thing, keras.Variable | tf.Variable)

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        if isinstance(thing, tf.Variable):
            return _variable, (*_value(thing), thing.trainable, thing.name.rpartition(":")[0].rpartition("/")[2])
        if isinstance(thing, tf.Tensor):  # a symbolic one is left over from a trace
            return (type(None), ()) if tf.is_symbolic_tensor(thing) else (_tensor, _value(thing))
        if isinstance(thing, tf.lookup.StaticHashTable):
            return _static_table, (*thing.export(), internals.default_of(thing))
        if isinstance(thing, tf.lookup.experimental.MutableHashTable):
            return _mutable_table, (*thing.export(), internals.default_of(thing))
        if isinstance(thing, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        return saved_models.reduce(thing) if saved_models.is_loaded(thing) else internals.reduce(thing)

    def attributes_to_send(self, thing: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        return saved_models.with_references(internals.untracked(attributes))

    def exported(self, layer: keras.Layer) -> dict[str, bytes]:
        loaded = filter(saved_models.is_loaded, vars(layer).values())
        return {name: bytes(data) for each in loaded for name, data in saved_models.files_of(each).items()}

    def revive(self, thing: Any) -> None:
        internals.track_again(thing)

    def aliases(self, variable: Any) -> list[Any]:
        own = variable.value if isinstance(variable, keras.Variable) else variable
        return [own, own.handle] if isinstance(own, tf.Variable) else []

    def noticing(self, notice: Callable[[Any], None]) -> AbstractContextManager[Any]:
        return internals.noticing_handles(notice)

    def call_untraced(self, function: Callable[[], None]) -> None:
        with tf.init_scope():
            function()


def _value(tensor: Any) -> tuple[np.ndarray, tf.DType]:
    """The value as plain bits, which pickle keeps out of its stream whatever the type."""
    value = tf.convert_to_tensor(tensor) if tensor.dtype == tf.float32 else tensor.numpy()  # which copies
    array = np.asarray(value, object if tensor.dtype == tf.string else None)
    return array if array.dtype == object else array.view(f"V{array.itemsize}"), tensor.dtype


def _tensor(bits: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    return tf.constant(bits if bits.dtype == object else bits.view(dtype.as_numpy_dtype), dtype)


def _variable(bits: np.ndarray, dtype: tf.DType, trainable: bool, name: str) -> tf.Variable:
    value = taken_over(in_memory(bits.view("float32"), "float32")) if dtype == tf.float32 else _tensor(bits, dtype)
    return tf.Variable(value, trainable=trainable, name=name or None)


def _static_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> tf.lookup.StaticHashTable:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


OBJECTS: Objects = GraphObjects()
