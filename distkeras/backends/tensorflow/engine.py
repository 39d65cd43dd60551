"""Runs replicas as TensorFlow graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.backends.common.engine import Compiled, Engine, RowWise, Spec, Step, Total, Touched
from distkeras.backends.protocols import Swap
from distkeras.backends.tensorflow import compiled, embeddings
from distkeras.backends.tensorflow.fused_adam import fuse
from distkeras.backends.tensorflow.sync_batch_norm import Moments
from distkeras.data.binding import Binding
from distkeras.model import internals
from distkeras.model.checks import synchronized_layers
from distkeras.model.step import StepParts


class GraphEngine(Engine):
    wide = "float64"
    trace = staticmethod(compiled.trace)
    as_ragged = staticmethod(compiled.as_ragged)

    def compiled(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, xla: bool, eager: bool
    ) -> Compiled:
        return compiled.Compiled(function, specs, xla=xla, eager=eager)

    def loop(self, step: Step, arguments: Sequence[Any], touched: Touched, *, stops: bool) -> tuple[Any, Any]:
        bounds, *arrays = arguments

        def goes_on(index: tf.Tensor, loss: tf.Tensor) -> tf.Tensor:
            more = index < tf.size(bounds) - 1
            return more & tf.math.is_finite(loss) if stops else more

        def body(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            start, stop = bounds[index], bounds[index + 1]
            return index + 1, step(*(array[start:stop] for array in arrays))

        return tf.while_loop(goes_on, body, (tf.constant(0), tf.constant(0.0)), parallel_iterations=1)

    def on_host(self, function: Callable[[np.ndarray], np.ndarray], values: Any) -> Any:
        if tf.executing_eagerly():
            return tf.constant(function(np.asarray(values)))
        return tf.ensure_shape(tf.numpy_function(function, [values], values.dtype), [None])

    def eagerly(self, variables: Sequence[Any] = ()) -> AbstractContextManager[None]:
        return compiled.eagerly()

    def swap(self, variables: Sequence[Any]) -> Swap:
        return _Swap(variables)

    def tell_host(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        if tf.executing_eagerly():
            function(*(tensor.numpy() for tensor in tensors))
            return
        # A graph orders its loops, branches and inner functions only by the variables that they have in common.
        with tf.control_dependencies([self._order.assign(0.0)]):
            called = tf.numpy_function(lambda *arrays: function(*arrays) or True, list(tensors), tf.bool)
        with tf.control_dependencies([called]):
            self._order.assign(0.0)

    @cached_property
    def _order(self) -> tf.Variable:
        with tf.init_scope():
            return tf.Variable(0.0, trainable=False)

    def snapshot(self, variable: keras.Variable) -> Any:
        with tf.init_scope():  # the write may be in a branch
            return tf.constant(variable.numpy())

    def nested(self, binding: Binding, batch: Sequence[Any]) -> Any:
        return compiled.nested(binding, batch)

    def prepare(self, model: keras.Model, parts: StepParts, binding: Binding) -> bool:
        if parts.auto_jit and model.jit_compile != internals.automatic_jit(model):
            model.jit_compile = not model.jit_compile and _suits_xla(model, parts, binding)
        if parts.metric_rules.replays:  # XLA cannot call back into Python
            model.jit_compile = False
        return not model.run_eagerly and fuse(*(optimizer for optimizer, _ in parts.optimizers))

    def jitted(self, step: Step) -> Step:
        return tf.function(lambda *batch: step(*batch), autograph=False, jit_compile=True)

    def warm_up(self, loop: Compiled, weights: Sequence[np.ndarray], binding: Binding) -> None:
        """TensorFlow optimises a graph at its first call."""
        nothing = [np.zeros((0, *(n or 1 for n in feed.shape)), feed.numpy_dtype) for feed in binding.feeds]
        loop(*weights, np.zeros(1, np.int32), *nothing)

    def synchronize(self, model: keras.Model, total: Total, fraction: Callable[[], Any]) -> None:
        for layer in synchronized_layers(model):
            internals.set_moments(layer, Moments(total, fraction))

    def assign(self, variable: keras.Variable, value: Any) -> None:
        variable.value.assign(value, read_value=False)

    def row_obstacles(self, model: keras.Model, layers: Sequence[Any], binding: Binding) -> list[str | None]:
        return list(map(embeddings.IdTrace(model, layers, binding).obstacle, range(len(layers))))

    def row_wise(self, model: keras.Model, layers: Sequence[Any], binding: Binding) -> RowWise:
        return embeddings.RowWise(model, layers, binding)

    def sparse_parts(self, gradient: Any) -> tuple[Any, Any] | None:
        return (gradient.indices, gradient.values) if isinstance(gradient, tf.IndexedSlices) else None

    def sparse(self, variable: Any, indices: Any, rows: Any) -> Any:
        return tf.IndexedSlices(rows, indices, tf.constant(list(variable.shape), tf.int64))

    def seed_process(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)


def _suits_xla(model: keras.Model, parts: StepParts, binding: Binding) -> bool:
    """On a driver without a GPU, "auto" looks the same as a False that was given because XLA refuses the model."""
    step = tf.function(
        lambda *batch: model.test_step(compiled.nested(binding, batch)), autograph=False, jit_compile=True
    )
    try:
        step.experimental_get_compiler_ir(*map(tf.constant, parts.example))("hlo")
    except Exception:  # the user's code may raise anything
        return False
    return True


class _Swap:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        values = [each if isinstance(each, tf.Variable) else each.value for each in variables]

        def swap(*new: tf.Tensor) -> list[tf.Tensor]:
            old = [value.read_value() for value in values]
            for value, tensor in zip(values, new, strict=True):
                value.assign(tensor, read_value=False)
            return old

        self._swap = compiled.Compiled(swap, [(v.shape, v.dtype) for v in values]).on_tensors
        self.initial = [value.read_value() for value in values]

    def __call__(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._swap(values) if values else []


ENGINE: Engine = GraphEngine()
