"""A worker's copy of the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.backends.protocols import Steps
from distkeras.backends.tensorflow import flat
from distkeras.backends.tensorflow.compiled import Compiled, batch_specs
from distkeras.backends.tensorflow.fusing import fuse
from distkeras.data.assignment import derive_seed
from distkeras.data.binding import Binding
from distkeras.data.shares import Chunk
from distkeras.model import internals, optimizers
from distkeras.model.batches import example_batch, nest
from distkeras.model.inspection import overrides
from distkeras.model.layout import ModelLayout, read_variables, write_variables


class GraphReplica:
    """`protocols.Replica`."""

    def __init__(self, model: keras.Model, binding: Binding) -> None:
        internals.build_for(model, example_batch(binding))
        self.model, self.binding, self.layout = model, binding, ModelLayout(model)
        self.optimizer = model.optimizer
        self.fused = not model.run_eagerly and fuse(self.optimizer)
        self.warnings: list[str] = []
        self.metrics_size = self.layout.metrics.size
        weights = {id(weight) for weight in model.weights}
        self._seeds = [v for v in model.variables if id(v) not in weights and "seed_generator" in v.name]
        self._own = [*self.layout.moving.variables, *self.layout.counters, *self._seeds]
        self._weights_spec = tf.TensorSpec([self.layout.trainable.size], self.layout.trainable.dtype)
        self._batch_specs = batch_specs(binding)

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        return self._own, self.optimizer.variables

    def own_values(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in (*self._own, internals.global_seed_state())]

    def set_own_values(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip((*self._own, internals.global_seed_state()), values, strict=True):
            variable.assign(value)

    def reseed(self, seed: int, rank: int) -> None:
        for index, variable in enumerate(self._seeds):
            variable.assign(np.array([derive_seed(seed, rank, index), 0]))

    def moving(self) -> np.ndarray:
        return self.layout.moving.read()

    def set_moving(self, values: np.ndarray) -> None:
        self.layout.moving.write(values)

    def set_learning_rates(self, rates: Sequence[float | None]) -> None:
        optimizers.set_learning_rates(self.optimizer, rates)

    def counters(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self.layout.counters]

    def set_counters(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.layout.counters, values, strict=True):
            variable.assign(value)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return read_variables(self.layout.optimizer_variables())

    def set_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None:
        write_variables(self.layout.optimizer_variables(), state)

    def evaluate(self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk]) -> np.ndarray:
        own, totals = self.moving(), np.zeros(self.layout.metrics.size)
        self.set_moving(moving)
        for chunk in chunks:
            totals += self._evaluate(weights, chunk.bounds, *chunk.arrays)[0]
        self.set_moving(own)
        return totals

    @cached_property
    def _evaluate(self) -> Compiled:
        return self._loop("test_step", training=False)

    def _loop(self, method: str, *, training: bool) -> Compiled:
        """Compile `model.<method>` over all the batches of a chunk."""
        step = self._step(method)

        def loop(weights: tf.Tensor, bounds: tf.Tensor, *arrays: tf.Tensor) -> list[tf.Tensor]:
            def goes_on(index: tf.Tensor, loss: tf.Tensor) -> tf.Tensor:
                more = index < tf.size(bounds) - 1
                return more & tf.math.is_finite(loss) if training else more

            def body(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                start, stop = bounds[index], bounds[index + 1]
                return index + 1, step(*(array[start:stop] for array in arrays))

            self._begin(weights)
            count, loss = tf.while_loop(goes_on, body, (tf.constant(0), tf.constant(0.0)), parallel_iterations=1)
            metrics = flat.join(self.layout.metrics)
            return [flat.join(self.layout.trainable), metrics, loss, count] if training else [metrics]

        specs = [self._weights_spec, tf.TensorSpec([None], tf.int32), *self._batch_specs]
        return Compiled(loop, specs, eager=self.model.run_eagerly)

    def _step(self, method: str) -> Callable[..., tf.Tensor]:
        """One step, which returns the mean loss so far."""
        tracker = internals.loss_tracker(self.model)

        def step(*batch: tf.Tensor) -> tf.Tensor:
            before = tf.convert_to_tensor(tracker.count)
            logs = getattr(self.model, method)(nest(self.binding, batch))
            if not isinstance(logs, Mapping) or "loss" not in logs:
                return tf.constant(0.0)
            loss = tf.cast(tf.reduce_mean(logs["loss"]), tf.float32)
            if overrides(self.model, method):  # it may report a loss without tracking it
                tracker.update_state(loss, tf.where(before == tracker.count.value, tf.shape(batch[0])[0], 0))
                if any(metric is tracker for metric in self.model.metrics):
                    return tf.cast(tracker.result(), tf.float32)
            return loss

        return tf.function(step, autograph=False, jit_compile=True) if self.model.jit_compile else step

    def _begin(self, weights: Any) -> None:
        """Open a compiled call."""
        flat.assign(self.layout.trainable, weights)
        self.model.reset_metrics()


class LocalGraphReplica(GraphReplica):
    """`protocols.LocalReplica`."""

    def __init__(self, model: keras.Model, binding: Binding) -> None:
        super().__init__(model, binding)
        self.optimizer.build(model.trainable_weights)
        self._train = self._loop("train_step", training=True)
        # TensorFlow optimises a graph at its first call. Make that a call of no steps, before the clock starts.
        nothing = [np.zeros((0, *(n or 1 for n in slot.shape)), slot.numpy_dtype) for slot in binding.slots]
        self._train(self.layout.trainable.read(), np.zeros(1, np.int32), *nothing)

    def train(self, weights: np.ndarray, chunk: Chunk) -> Steps:
        """All the steps of a chunk in one compiled call."""
        weights, metrics, loss, count = self._train(weights, chunk.bounds, *chunk.arrays)
        return Steps(weights, metrics, float(loss), int(count))

    def skip_steps(self, steps: int) -> None:
        for key, variable in self.layout.optimizer_variables().items():
            if key.startswith("iteration#"):
                variable.assign(max(int(variable.numpy()) + steps, 0))
