"""Prediction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras
import tensorflow as tf

from distkeras.backends.protocols import Outputs
from distkeras.backends.tensorflow.compiled import Compiled, batch_specs, nested
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals


class Forward:
    def __init__(self, models: Sequence[keras.Model], binding: Binding) -> None:
        self._names: dict[str, int] = {}

        def forward(*batch: tf.Tensor) -> list[tf.Tensor]:
            with _forgetting([weight for model in models for weight in model.weights]):
                results = [model.predict_step(nested(binding, batch)) for model in models]
            paths = [path for path, _ in keras.tree.flatten_with_path(results[0])]
            self._names = {path[0]: index for index, path in enumerate(paths) if path and isinstance(path[0], str)}
            by_output = zip(*map(keras.tree.flatten, results), strict=True)
            return [_of_ensemble([tf.convert_to_tensor(each) for each in members]) for members in by_output]

        self._compiled = Compiled(forward, batch_specs(binding), eager=models[0].run_eagerly)

    def __call__(self, batch: Batch) -> Outputs:
        outputs = self._compiled(*batch)
        return {**dict(enumerate(outputs)), **{name: outputs[index] for name, index in self._names.items()}}


@contextmanager
def _forgetting(weights: Sequence[keras.Variable]) -> Iterator[None]:
    """What a layer writes is put back, or a prediction would depend on the batches that its process has had."""
    before: dict[int, tuple[keras.Variable, tf.Tensor]] = {}

    def keep(weight: keras.Variable) -> None:
        with tf.init_scope():
            before.setdefault(id(weight), (weight, tf.constant(weight.numpy())))

    with internals.noticing_assignments(weights, keep):
        yield
    for weight, value in before.values():
        weight.assign(value)


def _of_ensemble(members: Sequence[tf.Tensor]) -> tf.Tensor:
    """The mean of floats, of at least 32 bits. Of anything else, the commonest value, or the first among equals."""
    if members[0].dtype.is_floating:
        dtype = tf.float64 if members[0].dtype == tf.float64 else tf.float32
        return tf.add_n([tf.cast(each, dtype) for each in members]) / len(members)
    if len(members) == 1:
        return members[0]
    values = tf.stack(members, -1)
    votes = tf.reduce_sum(tf.cast(values[..., None] == values[..., None, :], tf.int32), -1)
    return tf.gather(values, tf.argmax(votes, -1), batch_dims=values.shape.rank - 1)
