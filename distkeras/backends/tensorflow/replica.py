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
from distkeras.backends.tensorflow.compiled import Compiled, batch_specs, nested
from distkeras.backends.tensorflow.fusing import fuse
from distkeras.data.assignment import derive_seed
from distkeras.data.binding import Binding
from distkeras.data.shares import Chunk
from distkeras.errors import ModelError
from distkeras.model import internals, optimizers
from distkeras.model.inspection import overrides
from distkeras.model.layout import ModelLayout, read_variables, write_variables
from distkeras.model.step import StepParts


class GraphReplica:
    """`protocols.Replica`."""

    def __init__(self, model: keras.Model, parts: StepParts, binding: Binding) -> None:
        self.model, self.binding, self.layout = model, binding, ModelLayout(model, parts)
        self.fused = not model.run_eagerly and fuse(*self.layout.optimizers)
        self.warnings: list[str] = []
        self.metrics_size = self.layout.metrics.size
        weights = {id(weight) for weight in model.weights}
        self._seeds = [v for v in model.variables if id(v) not in weights and "seed_generator" in v.name]
        self._own = [*self.layout.moving.variables, *self.layout.counters, *self._seeds]
        self._seeds += parts.seeds
        self._others = [*parts.held, *parts.seeds]
        self._weights_spec = tf.TensorSpec([self.layout.trainable.size], self.layout.trainable.dtype)
        self._batch_specs = batch_specs(binding)

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        return [*self._own, *self._others], [v for optimizer in self.layout.optimizers for v in optimizer.variables]

    def own_values(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self._own_variables()]

    def set_own_values(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._own_variables(), values, strict=False):  # a checkpoint may lack the last
            variable.assign(value)

    def _own_variables(self) -> list[Any]:
        return [*self._own, internals.global_seed_state(), *self._others]

    def reseed(self, seed: int, rank: int) -> None:
        for index, variable in enumerate(self._seeds):
            variable.assign(np.array([derive_seed(seed, rank, index), 0]))

    def moving(self) -> np.ndarray:
        return self.layout.moving.read()

    def set_moving(self, values: np.ndarray) -> None:
        self.layout.moving.write(values)

    def set_learning_rates(self, rates: Sequence[float | None]) -> None:
        optimizers.set_learning_rates(self.layout.optimizers, rates)

    def counters(self) -> list[np.ndarray]:
        return self.layout.read_counters()

    def set_counters(self, values: Sequence[np.ndarray]) -> None:
        self.layout.write_counters(values)

    def set_held(self, values: Mapping[int, np.ndarray]) -> None:
        for place, value in values.items():
            self.layout.parts.held[place].assign(value)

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
        step = self._step(method, xla=self.model.jit_compile)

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

    def _step(self, method: str, *, xla: bool) -> Callable[..., tf.Tensor]:
        """One step, which returns the mean loss so far."""
        tracker = internals.loss_tracker(self.model)
        frozen = self.layout.frozen if method == "train_step" else []

        def step(*batch: tf.Tensor) -> tf.Tensor:
            before, rows = tf.convert_to_tensor(tracker.count), tf.shape(batch[0])[0]
            with internals.noticing_assignments(frozen, refuse_write):
                logs = getattr(self.model, method)(nested(self.binding, batch))
            logs = logs if isinstance(logs, Mapping) else {}
            for mean in self.layout.parts.logged:
                if mean.name in logs:
                    mean.update_state(_mean(logs[mean.name]), rows)
            if "loss" not in logs:  # zero, unless a loss by another name is not finite
                return 0 * sum((_mean(logs[name]) for name in logs if "loss" in name), tf.constant(0.0))
            loss = _mean(logs["loss"])
            if overrides(self.model, method):  # it may report a loss without tracking it
                tracker.update_state(loss, tf.where(before == tracker.count.value, rows, 0))
                if any(metric is tracker for metric in self.model.metrics):
                    return tf.cast(tracker.result(), tf.float32)
            return loss

        return tf.function(step, autograph=False, jit_compile=True) if xla else step

    def _begin(self, weights: Any) -> None:
        """Open a compiled call."""
        flat.assign(self.layout.trainable, weights)
        self.model.reset_metrics()
        for mean in self.layout.parts.logged:
            mean.reset_state()


class LocalGraphReplica(GraphReplica):
    """`protocols.LocalReplica`."""

    def __init__(self, model: keras.Model, parts: StepParts, binding: Binding) -> None:
        super().__init__(model, parts, binding)
        parts.build_optimizers()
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
            if key.rpartition(":")[2].startswith("iteration#"):
                variable.assign(max(int(variable.numpy()) + steps, 0))


def refuse_write(weight: keras.Variable) -> None:
    raise ModelError(
        f"The model may write its weight {weight.path!r}, but did not do so in a first step, so the run is not set up "
        "to follow that. Write it in every step, if only with its own value, or keep it in a layer of your own as a "
        "weight that is not trainable."
    )


def _mean(value: Any) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(value, tf.float32))
