"""Runs replicas as JAX computations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import groupby, islice
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import io_callback

from distkeras.arrays import aligned_empty
from distkeras.backends.common.draws import fixed_like, replacing
from distkeras.backends.common.engine import (
    Compiled,
    DeviceFunction,
    Early,
    Engine,
    HostFunction,
    Spec,
    Step,
    StepArrays,
    Touched,
    is_hasty,
)
from distkeras.backends.jax import compiled, embeddings, internals, pausing
from distkeras.backends.jax.compiled import holding, narrowed
from distkeras.backends.jax.cutting import HostCall
from distkeras.backends.jax.internals import set_values, values_of
from distkeras.backends.jax.rows import RoundingResizer
from distkeras.backends.protocols import Swap
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.steps import IdFinder, TableStep
from distkeras.model.inspection import overrides
from distkeras.model.internals import is_stateless
from distkeras.model.variables import distinct

_PIECE_BYTES, _PIECE_STEPS = 4 * 2**20, 128
_DRAWS = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "exponential",
    "gamma",
    "gumbel",
    "normal",
    "randint",
    "truncated_normal",
    "uniform",
]
_SMALL = 12_000  # values, which have less than 100 kB in any type of up to 64 bits
_anchors = ContextVar[Sequence[Any]]("anchors", default=())  # see `HostCall`


class JaxEngine(Engine):
    resizer = RoundingResizer()

    @property
    def gpu(self) -> int | None:
        return 0 if jax.default_backend() == "gpu" else None

    def compiled(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, xla: bool, eager: bool
    ) -> Compiled:
        return compiled.Compiled(function, touched, eager=eager)

    def pausing(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, eager: bool
    ) -> Compiled:
        return compiled.Compiled(function, touched, eager=True) if eager else pausing.Pausing(function, touched)

    def pieces(self, model: keras.Model, chunk: Chunk) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Batches of one size, stacked in arrays with room for a fixed number, so that one program serves all.

        On a CPU, XLA has its fast convolutions only outside a loop. A model that may have any gets room for one.
        """
        arrays, start = list(map(narrowed, chunk.arrays)), 0
        has_kernels = jax.default_backend() == "cpu" and any(len(weight.shape) > 2 for weight in model.weights)
        most = 1 if has_kernels or is_hasty.get() else _PIECE_STEPS
        row_bytes = sum(array[:1].nbytes for array in arrays)
        for rows, alike in groupby(np.diff(chunk.bounds).tolist()):
            room, batches = min(max(_PIECE_BYTES // max(rows * row_bytes, 1), 1), most), len(list(alike))
            for first in range(0, batches, room):
                count = min(room, batches - first)
                stacks = [_stacked(array[start : start + count * rows], rows, room) for array in arrays]
                start += count * rows
                yield count * rows, [np.array(count, np.int32), *stacks]

    def loop(self, step: Step, arguments: Sequence[Any], touched: Touched, *, stops: bool) -> tuple[Any, Any]:
        (count, *stacks), variables = arguments, distinct([*touched.kept, *touched.others])

        def goes_on(state: tuple[Any, ...]) -> Any:
            return (state[0] < count) & (jnp.isfinite(state[1]) | (not stops))

        def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
            index, _, values = state
            with holding(variables, values):
                return index + 1, step(*(stack[index] for stack in stacks)), values_of(variables)

        state: tuple[Any, ...] = jnp.int32(0), jnp.float32(0), values_of(variables)
        if len(stacks[0]) == 1:
            state = body(state)
        elif isinstance(count, jax.core.Tracer):
            state = jax.lax.while_loop(goes_on, body, state)
        else:
            while goes_on(state):
                state = body(state)
        set_values(variables, state[2])
        return state[0], state[1]

    def step(self, model: keras.Model, method: str, data: Any) -> Any:
        return _stateful(model, method, lambda state: getattr(model, method)(state, data))

    def trial(self, model: keras.Model, method: str, data: Any, noted: Callable[[], Any] = tuple) -> tuple[Any, Any]:
        """JAX would compile each operation apart, which takes many times as long as compiling the step."""

        def pure(state: Any, data: Any) -> tuple[Any, Any]:
            # A step of the user's own may be jitted, and must not keep this trace.
            with jax.disable_jit(overrides(model, method) or self.is_eager(model)), internals.outermost():
                logs, state = getattr(model, method)(state, data)
                return (logs, noted()), state

        return _stateful(model, method, lambda state: self._unoptimised(model, pure, state, data))

    def once(self, model: keras.Model, function: Callable[..., Any], *arguments: Any) -> Any:
        with keras.StatelessScope():
            return self._unoptimised(model, lambda *traced: function(*traced), *arguments)

    def _unoptimised(self, model: keras.Model, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.is_eager(model):
            return function(*arguments)
        with jax.disable_jit(False):
            return jax.jit(function, compiler_options=compiled.HASTY)(*arguments)

    def apply(self, optimizer: keras.Optimizer, gradients: list[Any], variables: list[Any]) -> None:
        """Loss scaling assigns in a branch, which only the stateless way can compile."""
        weights, state = optimizer.stateless_apply(values_of(optimizer.variables), gradients, values_of(variables))
        set_values([*variables, *optimizer.variables], [*weights, *state])

    def on_host(self, function: HostFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        return _calling(function, tensors, results, on_device=False)

    def on_device(self, function: DeviceFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        return _calling(function, tensors, results, on_device=True)

    def sent_ahead(self, array: np.ndarray, rows: int) -> Any:
        return StepArrays(jax.device_put(np.split(narrowed(array), range(rows, len(array), rows))))

    def early(self) -> Early:
        return _anchored

    def with_gradient(self, source: Any, value: Any, backward: Callable[[Any], Any]) -> Any:
        replaced = jax.custom_vjp(lambda _, value: value)
        replaced.defvjp(lambda _, value: (value, None), lambda _, upstream: (backward(upstream), None))
        return replaced(source, value)

    def fixed_draws(self) -> AbstractContextManager[None]:
        return replacing(
            jax.random, _DRAWS, lambda draw, given: fixed_like(draw, given("minval", 0), given("maxval", 1))
        )

    def peek(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        joining, pieces = _in_small_pieces(function, tensors)
        jax.debug.callback(joining, *pieces)

    def tell_host(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        concrete = list(map(internals.concrete, [jnp.add(0, 0), *tensors]))  # the first is traced if anything is
        if all(each is not None for each in concrete):
            function(*map(np.asarray, concrete[1:]))
        else:
            joining, pieces = _in_small_pieces(function, list(map(jax.lax.stop_gradient, tensors)))
            io_callback(joining, None, *pieces, ordered=True)

    def await_told(self) -> None:
        jax.effects_barrier()

    def eagerly(self, variables: Sequence[Any] = ()) -> AbstractContextManager[None]:
        return jax.disable_jit()

    def rehearsing(self, model: keras.Model, seed: int, *, gradients: bool) -> AbstractContextManager[None]:
        """A step may have left NumPy arrays in the variables, which a layer's eager code does not expect."""
        set_values(model.variables, list(map(jnp.asarray, values_of(model.variables))))
        return self.eagerly()

    def swap(self, variables: Sequence[Any]) -> Swap:
        return _Swap(variables)

    @contextmanager
    def forgetting(self, weights: Sequence[keras.Variable]) -> Iterator[None]:
        yield  # a compiled function keeps only what it is told to

    def padded(self, batch: Batch) -> Batch:
        rows = len(batch[0])
        size = 1 << (rows - 1).bit_length()
        return batch if size == rows else [array.take(range(size), 0, mode="wrap") for array in batch]

    def is_eager(self, model: keras.Model) -> bool:
        return model.run_eagerly or not model.jit_compile

    def id_trace(self, step: TableStep) -> IdFinder | None:
        return None if self.is_eager(step.model) else embeddings.IdTrace(self, step)

    def tensors(self, batch: Batch) -> list[Any]:
        return [jnp.asarray(narrowed(array)) for array in batch]

    def detached(self, tensor: Any) -> Any:
        return internals.outside(tensor)


def _calling(function: DeviceFunction, tensors: Sequence[Any], results: Sequence[Spec], *, on_device: bool) -> Any:
    shapes = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in results]
    concrete = list(map(internals.concrete, [jnp.add(0, 0), *tensors]))  # the first is traced if anything is
    if all(each is not None for each in concrete):
        return list(map(jnp.array, HostCall(function, shapes, on_device=on_device)(*concrete[1:])))
    tensors = [each if internals.is_outside(each) else jax.lax.stop_gradient(each) for each in tensors]
    if not internals.is_outermost():  # then it stays a callback
        function, tensors = _in_small_pieces(function, tensors)
        return io_callback(HostCall(function, shapes), shapes, *tensors, ordered=True)
    call = HostCall(function, shapes, len(anchors := _anchors.get()), on_device)
    return io_callback(call, shapes, *anchors, *tensors, ordered=True)


@contextmanager
def _anchored(gradients: Sequence[Any]) -> Iterator[None]:
    token = _anchors.set(list(filter(internals.is_outside, gradients)))
    try:
        yield
    finally:
        _anchors.reset(token)


def _stateful(model: keras.Model, method: str, step: Callable[[Any], tuple[Any, Any]]) -> Any:
    """Give a step the values of the model's variables, and the variables those that it returns."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if method == "train_step":
        groups.append(model.optimizer.variables if model.optimizer else [])
    if method != "predict_step":
        groups.append(model.metrics_variables)
    before = tuple(map(values_of, groups))
    with internals.without_sharding(model):
        result, after = step(tuple(map(list, before)))
    if method == "predict_step":
        groups, before, after = groups[1:], before[1:], [after]
    if is_stateless():
        return result
    for variables, old, new in zip(groups, before, after, strict=True):
        for variable, was, value in zip(variables, old, new, strict=False):  # a step may build a metric
            if value is not was:  # else it may have been assigned to
                set_values([variable], [value])
    return result


def _in_small_pieces(function: Callable[..., Any], tensors: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Cut a callback's arguments up. Returns a callback that joins them again, and the pieces.

    JAX copies an argument of 100 kB or more in the background, on the threads that also run callbacks. A callback that
    waits for that copy may hold the last of them, and then waits for ever.
    """
    if any(jax.export.is_symbolic_dim(each.size) for each in tensors):  # Keras only works out shapes
        return function, list(tensors)
    cut = [jnp.split(jnp.ravel(each), list(range(_SMALL, each.size, _SMALL))) for each in tensors]
    layouts = [(each.shape, len(pieces)) for each, pieces in zip(tensors, cut, strict=True)]

    def joining(*pieces: Any) -> Any:
        rest = map(np.asarray, pieces)
        return function(*(np.concatenate(list(islice(rest, count))).reshape(shape) for shape, count in layouts))

    return joining, [piece for pieces in cut for piece in pieces]


def _stacked(array: np.ndarray, rows: int, room: int) -> np.ndarray:
    """Stack batches of `rows` in an array with room for more. The rest of it is never read."""
    stack = aligned_empty((room * rows, *array.shape[1:]), array.dtype)
    stack[: len(array)] = array
    return stack.reshape(room, rows, *array.shape[1:])


class _Swap:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = list(variables)
        self.initial = list(map(jnp.copy, values_of(variables)))

    def __call__(self, values: list[Any]) -> list[Any]:
        old = values_of(self._variables)
        set_values(self._variables, list(map(jnp.copy, values)) if values is self.initial else values)  # it is used up
        return old


ENGINE: Engine = JaxEngine()
