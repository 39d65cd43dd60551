"""Runs replicas as TensorFlow graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distkeras.arrays import ALIGNMENT
from distkeras.backends.common.draws import fixed_like, replacing
from distkeras.backends.common.engine import (
    HUGE,
    Compiled,
    DeviceFunction,
    Early,
    Engine,
    Gate,
    HostFunction,
    Piece,
    Repeated,
    Spec,
    Step,
    Touched,
    is_hasty,
    shaped,
)
from distkeras.backends.protocols import Swap
from distkeras.backends.tensorflow import compiled, embeddings, ordering, states
from distkeras.backends.tensorflow.fused_adam import fuse
from distkeras.backends.tensorflow.internals import RANDOM_MODULES, is_inside_xla, seeding_operations
from distkeras.backends.tensorflow.rows import OpenResizer
from distkeras.data.binding import Binding
from distkeras.embeddings.steps import IdFinder, TableStep
from distkeras.model import internals
from distkeras.model.layout import FlatLayout
from distkeras.model.step import StepParts

_DRAWS = re.compile("uniform|normal|gamma(?!_grad)|multinomial|binomial|poisson")


class GraphEngine(Engine):
    resizer = OpenResizer()
    wide = "float64"
    has_slow_calls = True
    trace = staticmethod(compiled.trace)
    as_ragged = staticmethod(compiled.as_ragged)

    def compiled(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, xla: bool, eager: bool
    ) -> Compiled:
        return compiled.Compiled(function, specs, xla=xla, eager=eager)

    def repeated(
        self, step: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, batch_arrays: int
    ) -> Repeated:
        if is_hasty.get():
            return super().repeated(step, specs, touched, batch_arrays)
        return compiled.Loop(step, specs, batch_arrays)

    def early(self) -> Early:
        return super().early() if tf.executing_eagerly() or is_hasty.get() else ordering.Early()

    def loop(self, step: Step, arguments: Sequence[Any], touched: Touched, *, stops: bool) -> tuple[Any, Any]:
        bounds, *arrays = arguments
        if is_hasty.get():
            return tf.constant(1), step(*arrays)

        def goes_on(index: tf.Tensor, loss: tf.Tensor) -> tf.Tensor:
            more = index < tf.size(bounds) - 1
            return more & tf.math.is_finite(loss) if stops else more

        def body(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            start, stop = bounds[index], bounds[index + 1]
            return index + 1, step(*(array[start:stop] for array in arrays))

        return tf.while_loop(goes_on, body, (tf.constant(0), tf.constant(0.0)), parallel_iterations=1)

    def on_host(self, function: HostFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        if tf.executing_eagerly():
            returned = function(*(np.asarray(tensor) for tensor in tensors))
            return [tf.constant(array, dtype) for array, (_, dtype) in zip(returned, results, strict=True)]
        return self._in_order(tf.numpy_function, function, tensors, results)

    @cached_property
    def gpu(self) -> int | None:
        return 0 if tf.test.is_built_with_cuda() and tf.config.list_logical_devices("GPU") else None

    def on_device(self, function: DeviceFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        with tf.device(self._place):
            if tf.executing_eagerly():
                return list(map(tf.convert_to_tensor, function(*map(tf.stop_gradient, tensors))))
            return self._in_order(tf.py_function, function, tensors, results)

    def exported(self, tensor: Any) -> Any:
        return compiled.Exported(tensor)

    def sent_ahead(self, array: np.ndarray, rows: int) -> Any:
        if array.dtype == object:  # texts have no place on a GPU
            return array
        tensor = compiled.to_tensor(array)
        with tf.device(self._place):
            return tf.identity(tensor)

    @cached_property
    def _place(self) -> str:
        return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"

    def _in_order(
        self, calling: Callable[..., Any], function: DeviceFunction, tensors: Sequence[Any], results: Sequence[Spec]
    ) -> list[Any]:
        dtypes = [tf.bool, *(tf.as_dtype(dtype) for _, dtype in results)]
        # A graph orders its loops, branches and inner functions only by the variables that they have in common.
        with tf.control_dependencies([self._order.assign(0.0, read_value=False)]):
            arguments = list(map(tf.stop_gradient, tensors))
            called, *found = tf.nest.flatten(calling(lambda *all: [True, *function(*all)], arguments, dtypes))
        with tf.control_dependencies([called]):
            self._order.assign(0.0, read_value=False)
        for tensor, (shape, _) in zip(found, results, strict=True):
            tensor.set_shape(shape)
        return found

    def with_gradient(self, source: Any, value: Any, backward: Callable[[Any], Any]) -> Any:
        def forward(_: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return tf.identity(value), lambda upstream: backward(tf.convert_to_tensor(upstream))

        return tf.custom_gradient(forward)(source)

    @contextmanager
    def fixed_draws(self) -> Iterator[None]:
        """All of TensorFlow's random functions are made of a few operations."""
        with ExitStack() as stack:
            for module in RANDOM_MODULES:
                names = [name for name in vars(module) if _DRAWS.search(name) and "fallback" not in name]
                stack.enter_context(replacing(module, names, lambda draw, given: fixed_like(draw, given("minval", 0))))
            yield

    def peek(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        if not is_inside_xla():
            self.tell_host(function, tensors)

    def gate(self) -> Gate:
        return states.Gate()

    @contextmanager
    def hastily(self) -> Iterator[None]:
        before = tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            with super().hastily():
                yield
        finally:
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})

    def eagerly(self, variables: Sequence[Any] = ()) -> AbstractContextManager[None]:
        return compiled.eagerly()

    def swap(self, variables: Sequence[Any]) -> Swap:
        return states.Swap(variables)

    def tell_host(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        def tell(*arrays: np.ndarray) -> list[np.ndarray]:
            function(*arrays)
            return []

        self.on_host(tell, tensors, [])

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
        """XLA is never switched on: on a driver without a GPU, Keras keeps the same for "auto" as for False."""
        if parts.auto_jit and not internals.automatic_jit(model):
            model.jit_compile = False
        if parts.metric_rules.replays:  # XLA cannot call back into Python
            model.jit_compile = False
        return not model.run_eagerly and fuse(*(optimizer for optimizer, _ in parts.optimizers))

    def jitted(self, step: Step) -> Step:
        return tf.function(lambda *batch: step(*batch), autograph=False, jit_compile=True)

    def warm_up(self, loop: Callable[..., Any], binding: Binding) -> None:
        """TensorFlow optimises a graph at its first call."""
        if is_hasty.get():
            return
        nothing = [np.zeros((0, *(n or 1 for n in feed.shape)), feed.numpy_dtype) for feed in binding.feeds]
        loop(np.zeros(1, np.int32), *nothing)

    def assign(self, variable: keras.Variable, value: Any) -> None:
        (variable if isinstance(variable, tf.Variable) else variable.value).assign(value, read_value=False)

    def load(self, layout: FlatLayout, values: Any) -> None:
        """The next call of the host waits for a huge write. A graph would else hold all old and new weights at once."""
        super().load(layout, values)
        if layout.size >= HUGE and not tf.executing_eagerly():
            with tf.control_dependencies(tf.compat.v1.get_default_graph().get_operations()[-1:]):
                self._order.assign(0.0, read_value=False)

    def load_copy(self, layout: FlatLayout, values: Any) -> None:
        """A slice at an aligned address shares the vector's memory, and the last one left would be written in place."""
        for variable, span in zip(layout.variables, layout.spans, strict=True):
            is_shared = span.start * np.dtype(layout.dtype).itemsize % ALIGNMENT == 0
            self.assign(variable, shaped(tf.raw_ops.DeepCopy(x=values[span]) if is_shared else values[span], variable))

    def taken_over(self, array: np.ndarray, *, keeps: bool = True) -> Any:
        tensor = compiled.taken_over(array)
        return tensor if keeps else tf.raw_ops.DeepCopy(x=tensor)

    def id_trace(self, step: TableStep) -> IdFinder | None:
        return None if self.is_eager(step.model) else embeddings.IdTrace(step)

    def sparse_parts(self, gradient: Any) -> tuple[Any, Any] | None:
        return (gradient.indices, gradient.values) if isinstance(gradient, tf.IndexedSlices) else None

    def sparse_pieces(self, gradient: Any) -> list[Piece] | None:
        """They come in the order in which their ids were computed. The tape's order changes with other operations."""
        if not isinstance(gradient, tf.IndexedSlices):
            return None
        if len(pieces := _pieces(gradient.indices, gradient.values)) > 1:
            order = {operation: place for place, operation in enumerate(gradient.indices.graph.get_operations())}
            pieces.sort(key=lambda piece: order[_source(piece[0])])
        return pieces

    def sparse(self, variable: Any, indices: Any, rows: Any) -> Any:
        is_open = None in tuple(variable.shape)  # a table's number of rows is that of the call
        shape = tf.shape(variable.value, tf.int64) if is_open else tf.constant(list(variable.shape), tf.int64)
        return tf.IndexedSlices(rows, indices, shape)

    def seed_process(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)

    def own_draws(self, seed: int) -> AbstractContextManager[Sequence[Any]]:
        return seeding_operations(seed)


def _pieces(ids: tf.Tensor, rows: tf.Tensor) -> list[Piece]:
    """The gradients of a variable's look-ups are joined end to end. Only a graph shows where."""
    if tf.executing_eagerly() or not ids.op.type == rows.op.type == "ConcatV2":
        return [(ids, rows)]
    parts = list(ids.op.inputs[:-1]), list(rows.op.inputs[:-1])
    return [piece for pair in zip(*parts, strict=True) for piece in _pieces(*pair)]


def _source(ids: tf.Tensor) -> tf.Operation:
    while ids.op.type in ("Cast", "Reshape"):
        ids = ids.op.inputs[0]
    return ids.op


ENGINE: Engine = GraphEngine()
