"""The replica of AllReduce: gradients in one compiled call, the optimizer in another."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.arrays import slices
from distkeras.backends.protocols import Gradient, Portion
from distkeras.backends.tensorflow import flat
from distkeras.backends.tensorflow.compiled import Compiled, nested
from distkeras.backends.tensorflow.internals import to_numpy
from distkeras.backends.tensorflow.losses import LossTerms
from distkeras.backends.tensorflow.replica import GraphReplica, refuse_write
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.layout import FlatLayout, write_variables
from distkeras.model.optimizers import is_element_wise, state_variables
from distkeras.model.step import StepParts

_FUSE_FROM = 50_000  # weights in a slice; XLA's one pass over them then repays its compile time


class GradientGraphReplica(GraphReplica):
    """`protocols.GradientReplica`."""

    def __init__(self, model: keras.Model, parts: StepParts, binding: Binding, workers: int) -> None:
        super().__init__(model, parts, binding)
        self._workers, self.optimizer = workers, model.optimizer
        self.terms = LossTerms(model)
        if workers > 1:
            self._measure = Compiled(lambda *batch: [self.terms.measure(nested(binding, batch))], self._batch_specs)
        weights, dtype = model.trainable_weights, self.layout.trainable.dtype
        self.sliced = is_element_wise(self.optimizer, weights)
        if not self.sliced:
            self.optimizer.build(weights)  # before tracing, which reads its loss scale
        self._dense: list[keras.Variable] = list(weights)  # by the kind of their gradient; tracing sorts them
        self._sparse: list[keras.Variable] = []
        specs = [self._weights_spec, tf.TensorSpec([None], tf.float64), *self._batch_specs]
        self._gradient = Compiled(self._gradient_graph, specs, xla=model.jit_compile)
        self._dense_layout, self.measures = FlatLayout(self._dense, dtype), self.terms.need_measuring
        self.warnings = self.terms.warnings() if workers > 1 else []
        if self.sliced and len(self._dense) < len(weights):
            self.sliced = False
            self.optimizer.build(weights)
        elif self.sliced:
            length = slices(self.layout.trainable.size, workers)[0].stop
            self._slice = keras.Variable("zeros", shape=(length,), dtype=weights[0].dtype, name="slice")
            self.optimizer.build([self._slice])

    def divisors(self, batch: Batch | None) -> np.ndarray:
        return self._measure(*batch)[0] if batch else np.zeros(len(self.terms.divisors))

    def gradient(self, weights: np.ndarray, batch: Batch, portion: Portion) -> tuple[Gradient, np.ndarray, float]:
        factors = self.terms.factors(portion.rows, portion.divisors, portion.all_divisors)
        metrics, loss, *gradient = self._gradient(weights, np.append(factors, portion.rows), *batch)
        return gradient, metrics, float(loss)

    def no_gradient(self) -> Gradient:
        return [np.zeros([length or 0 for length in spec.shape], spec.dtype.name) for spec in self._gradient_specs()]

    def apply(self, weights: np.ndarray, gradient: Gradient) -> np.ndarray:
        return (self._apply_slice if self.sliced else self._apply_whole)(weights, *gradient)[0]

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        own = slices(self.layout.trainable.size, self._workers)[rank]
        state = {key: to_numpy(variable.value.read_value()) for key, variable in self._slice_variables().items()}
        return {key: value[: own.stop - own.start] if key.endswith("/") else value for key, value in state.items()}

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        layout, variables = self.layout.trainable, self._slice_variables()
        own, values = slices(layout.size, self._workers)[rank], dict(state)
        for key in variables:
            if f"{key}0" in state:
                whole = layout.join([state[f"{key}{i}"] for i in range(len(layout.variables))])
                values[key] = self._padded(whole[own])
        write_variables(variables, values)

    def _slice_variables(self) -> dict[str, keras.Variable]:
        variables = state_variables(self.optimizer, [self._slice])
        return {key.replace("/0", "/"): variable for key, variable in variables.items()}

    def _padded(self, part: np.ndarray) -> np.ndarray:
        # Slices of one length need one graph, which the simulator shares among all its workers.
        missing = self._slice.shape[0] - len(part)
        return np.concatenate([part, np.zeros(missing, part.dtype)]) if missing else part

    def _gradient_graph(self, weights: tf.Tensor, factors: tf.Tensor, *batch: tf.Tensor) -> list[tf.Tensor]:
        model, variables = self.model, self.layout.trainable.variables
        self._begin(weights)
        x, y, weight = keras.utils.unpack_x_y_sample_weight(nested(self.binding, batch))
        unwritten = internals.noticing_assignments([*variables, *self.layout.frozen], refuse_write)
        with tf.GradientTape() as tape, self.terms.scaled(factors), unwritten:
            prediction = internals.forward(model, x, True)
            loss = internals.total_loss(model, x, y, prediction, weight, True)
            objective = self.optimizer.scale_loss(loss * tf.cast(factors[-1], loss.dtype))
        gradients = tape.gradient(objective, [variable.value for variable in variables])
        internals.loss_tracker(model).update_state(loss, sample_weight=tf.shape(batch[0])[0])
        model.compute_metrics(x, y, prediction, sample_weight=weight)
        return [flat.join(self.layout.metrics), tf.reduce_mean(loss), *self._packed(gradients)]

    def _packed(self, gradients: list[Any]) -> list[tf.Tensor]:
        pairs = list(zip(gradients, self.layout.trainable.variables, strict=True))
        dense = [(g, v) for g, v in pairs if isinstance(g, tf.Tensor)]
        sparse = [(g, v) for g, v in pairs if isinstance(g, tf.IndexedSlices)]
        self._dense, self._sparse = [v for _, v in dense], [v for _, v in sparse]
        dtype = self.layout.trainable.dtype
        rows = [(tf.cast(g.indices, tf.int64), tf.cast(tf.reshape(g.values, [-1]), dtype)) for g, _ in sparse]
        return [flat.join(FlatLayout(self._dense, dtype), [g for g, _ in dense]), *chain(*rows)]

    def _gradient_specs(self) -> list[tf.TensorSpec]:
        dtype = self.layout.trainable.dtype
        sparse = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], dtype)] * len(self._sparse)
        return [tf.TensorSpec([self._dense_layout.size], dtype), *sparse]

    @cached_property
    def _apply_whole(self) -> Compiled:
        layout = self.layout.trainable

        def apply(weights: tf.Tensor, dense: tf.Tensor, *sparse: tf.Tensor) -> list[tf.Tensor]:
            flat.assign(layout, weights)
            gradients = dict(zip(map(id, self._dense), flat.split(self._dense_layout, dense), strict=True))
            for variable, indices, values in zip(self._sparse, sparse[::2], sparse[1::2], strict=True):
                rows = tf.cast(tf.reshape(values, [-1, *variable.shape[1:]]), variable.dtype)
                gradients[id(variable)] = tf.IndexedSlices(rows, indices, tf.constant(list(variable.shape), tf.int64))
            self.optimizer.apply([gradients.get(id(variable)) for variable in layout.variables], layout.variables)
            return [flat.join(layout)]

        return Compiled(apply, [self._weights_spec, *self._gradient_specs()])

    @cached_property
    def _apply_slice(self) -> Compiled:
        variable, dtype = self._slice, self.layout.trainable.dtype

        def apply(weights: tf.Tensor, gradient: tf.Tensor) -> list[tf.Tensor]:
            variable.assign(tf.cast(weights, variable.dtype))
            self.optimizer.apply([tf.cast(gradient, variable.dtype)], [variable])
            return [tf.cast(variable.value.read_value(), dtype)]

        xla = not self.fused and variable.shape[0] >= _FUSE_FROM
        return Compiled(apply, [tf.TensorSpec(variable.shape, dtype)] * 2, xla=xla)
