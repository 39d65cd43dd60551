"""The replica of AllReduce for a step that does more than take one gradient.

It runs the model's own `train_step`. Wherever that applies an optimizer, or takes statistics that are to be those of
the combined batch, the graph calls back into Python, and the workers exchange their parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.arrays import Merge
from distkeras.backends.protocols import Peers, Steps
from distkeras.backends.tensorflow import flat
from distkeras.backends.tensorflow.compiled import Compiled, eagerly
from distkeras.backends.tensorflow.losses import LossTerms
from distkeras.backends.tensorflow.replica import GraphReplica
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.inspection import overrides
from distkeras.model.layout import FlatLayout
from distkeras.model.readiness import synchronized_layers
from distkeras.model.step import OwnStep, StepParts


class SteppingGraphReplica(GraphReplica):
    """`protocols.SteppingReplica`.

    A worker's loss is a mean over its own rows, so its gradient counts by its share of all rows. That factor comes
    after the backward pass, except in Keras's own step: there it comes first, because float8 records the size of the
    gradients on their way.
    """

    _peers: Peers

    def __init__(self, model: keras.Model, parts: StepParts, binding: Binding, own: OwnStep, *, eager: bool) -> None:
        super().__init__(model, parts, binding)
        parts.build_optimizers()
        self._stand_in, self._terms = own.stand_in, LossTerms(model)
        self._eager = eager
        self._share = tf.Variable(1.0, trainable=False, dtype=tf.float64)
        self._scales_first = not overrides(model, "train_step")
        self._failure: BaseException | None = None
        self._written: dict[Merge, list[Any]] = {}
        for place, how in sorted(own.merges.items()):
            self._written.setdefault(how, []).append(self.layout.writable[place])
        for number, optimizer in enumerate(self.layout.optimizers, 1):
            apply = partial(self._apply, number, optimizer.apply, internals.built_for(optimizer))
            vars(optimizer)["apply"] = tf.autograph.experimental.do_not_convert(apply)
            vars(optimizer)["scale_loss"] = partial(self._scaled_loss, optimizer.scale_loss)
        for layer in synchronized_layers(model):
            internals.set_moments(layer, self._moments)
        step = self._step("train_step", xla=False)

        def run(weights: tf.Tensor, share: tf.Tensor, *batch: tf.Tensor) -> list[tf.Tensor]:
            self._share.assign(share)
            self._begin(weights)
            before = {how: _joined(variables) for how, variables in self._written.items()}
            with self._terms.weighted(self._share, partial(self._merge, 0, "sum")):
                loss = step(*batch)
            for how, variables in self._written.items():
                self._merge_written(how, variables, before[how])
            return [flat.join(self.layout.trainable), flat.join(self.layout.metrics), loss]

        specs = [self._weights_spec, tf.TensorSpec([1], tf.float64), *self._batch_specs]
        self._run = Compiled(lambda w, share, *batch: run(w, share[0], *batch), specs, eager=eager or model.run_eagerly)
        self.warnings = self._terms.warnings() if self._scales_first else []

    def step(self, weights: np.ndarray, batch: Batch | None, peers: Peers) -> Steps:
        self._peers, self._failure = peers, None
        try:
            with ExitStack() as stack:
                if self._eager:  # also in what the user has marked for compiling
                    stack.enter_context(eagerly())
                    stack.enter_context(internals.eager_float8(self.model))
                weights, metrics, loss = self._run(weights, np.array([peers.share]), *(batch or self._stand_in))
        except Exception:
            if self._failure is None:
                raise
        if self._failure is not None:
            raise self._failure
        return Steps(weights, metrics, float(loss), 1) if batch else Steps(weights, np.zeros_like(metrics), 0.0, 1)

    def _with_peers(self, exchange: Callable[[Peers, np.ndarray], np.ndarray], values: tf.Tensor) -> tf.Tensor:
        """Such calls run in the order in which they are traced. TensorFlow would turn their errors into its own."""

        def call(array: np.ndarray) -> np.ndarray:
            try:
                return exchange(self._peers, array.reshape(-1))
            except BaseException as error:
                self._failure = error
                raise

        if tf.executing_eagerly():
            return tf.constant(call(np.asarray(values)))
        return tf.numpy_function(call, [values], values.dtype)

    def _merge(self, site: int, how: Merge, values: tf.Tensor) -> tf.Tensor:
        merged = self._with_peers(lambda peers, array: peers.merge(site, how, array), values)
        return tf.ensure_shape(tf.reshape(merged, tf.shape(values)), values.shape)

    def _gathered(self, site: int, values: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(self._with_peers(lambda peers, array: peers.gather(site, array), values), [None])

    def _scaled_loss(self, scale: Callable[[Any], Any], loss: Any) -> Any:
        return scale(loss * tf.cast(self._share, loss.dtype) if self._scales_first else loss)

    def _apply(self, site: int, apply: Any, known: list[Any], gradients: Any, variables: Any = None) -> Any:
        variables, combined = known if variables is None else list(variables), list(gradients)
        factor = 1.0 if self._scales_first else self._share
        dense: dict[Merge, list[int]] = {"sum": [], "max": []}
        for index, (gradient, variable) in enumerate(zip(combined, variables, strict=True)):
            if isinstance(gradient, tf.IndexedSlices):
                indices = self._gathered(site, tf.cast(gradient.indices, tf.int64))
                values = self._gathered(site, _wide(gradient.values) * tf.cast(factor, _wide(gradient.values).dtype))
                rows = tf.cast(tf.reshape(values, [-1, *variable.shape[1:]]), gradient.dtype)
                combined[index] = tf.IndexedSlices(rows, indices, tf.constant(list(variable.shape), tf.int64))
            elif gradient is not None:  # a float8 layer's are new values of its state
                dense["max" if getattr(variable, "overwrite_with_gradient", False) else "sum"].append(index)
        for how, indices in dense.items():
            if indices:
                layout = FlatLayout([variables[index] for index in indices])
                values = flat.join(layout, [combined[index] for index in indices])
                values = values * tf.cast(factor, values.dtype) if how == "sum" else values
                for index, part in zip(indices, flat.split(layout, self._merge(site, how, values)), strict=True):
                    combined[index] = part
        return apply(combined, variables)

    def _moments(self, inputs: tf.Tensor, mask: Any, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor]:
        counted = tf.ones_like(inputs) if mask is None else tf.cast(mask[..., None], inputs.dtype) + 0 * inputs

        def total(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(values * counted, axes, keepdims=True)

        sums, counts = tf.unstack(self._total(tf.stack([total(inputs), total(1.0)])))
        mean = tf.math.divide_no_nan(sums, counts)
        variance = tf.math.divide_no_nan(self._total(total(tf.square(inputs - tf.stop_gradient(mean)))), counts)
        return tf.squeeze(mean, axes), tf.squeeze(variance, axes)

    def _total(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over the workers. Each worker's loss depends on it, so all their gradients flow back."""

        @tf.custom_gradient
        def total(own: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return self._merge(0, "sum", own), backward

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return self._total(upstream * share) * tf.math.divide_no_nan(tf.ones_like(share), share)

        # It is read out here, or `custom_gradient` would want a gradient for it.
        share = tf.cast(1.0 if self._scales_first else self._share, values.dtype)
        return total(values)

    def _merge_written(self, how: Merge, variables: Sequence[Any], before: tf.Tensor) -> None:
        now = _joined(variables)
        merged = before + self._merge(0, how, now - before) if how == "sum" else self._merge(0, how, now)
        for variable, value in zip(
            variables, tf.split(merged, [v.shape.num_elements() for v in variables]), strict=True
        ):
            value = value if tf.as_dtype(variable.dtype).is_floating else tf.round(value)
            variable.assign(tf.cast(tf.reshape(value, variable.shape), variable.dtype))


def _joined(variables: Sequence[Any]) -> tf.Tensor:
    return tf.concat([tf.cast(tf.reshape(variable, [-1]), tf.float64) for variable in variables], 0)


def _wide(values: tf.Tensor) -> tf.Tensor:
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
