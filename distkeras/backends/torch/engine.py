"""Runs replicas on PyTorch, eagerly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import torch
from torch.nn import functional

from distkeras.backends.common.draws import are_fixed, fixed_like, replacing
from distkeras.backends.common.engine import Compiled, Engine, HostFunction, Spec, Step, Touched
from distkeras.backends.protocols import Swap
from distkeras.backends.torch.backward import hooked_pass
from distkeras.backends.torch.fused_adam import fuse
from distkeras.backends.torch.rows import ParameterResizer
from distkeras.backends.torch.shortcuts import shorten
from distkeras.data.binding import Batch, Binding
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inspection import patched
from distkeras.model.layout import FlatLayout
from distkeras.model.step import StepParts

_DRAWS = ["bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like"]
_DRAWS_IN_PLACE = ["bernoulli_", "exponential_", "normal_", "uniform_"]
_ATTENTION = "scaled_dot_product_attention"
_DROPOUTS = ["alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d"]
_SPREAD = 2654435761  # a generator takes 32 bits of its seed, so the states of two replicas must lie far apart

_outside: ContextVar[tuple[torch.Tensor, ...]] = ContextVar("outside", default=())  # generators' states before a step


class TorchEngine(Engine):
    resizer = ParameterResizer()
    branches_freely = True
    backward_pass = staticmethod(hooked_pass)

    def compiled(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, xla: bool, eager: bool
    ) -> Compiled:
        return _Function(function, keras.ops.zeros(()).device)

    def loop(self, step: Step, arguments: Sequence[Any], touched: Touched, *, stops: bool) -> tuple[Any, Any]:
        (bounds, *arrays), count, loss = arguments, 0, torch.zeros(())
        for start, stop in pairwise(bounds.tolist()):
            count, loss = count + 1, step(*(array[start:stop] for array in arrays))
            if stops and not math.isfinite(loss.item()):
                break
        return torch.tensor(count), loss

    def step(self, model: keras.Model, method: str, data: Any) -> Any:
        training = method == "train_step"
        if training:
            _check_optimizers(model)
        if model.training != training and not internals.is_stateless():
            model.train(training)
        drawing = nullcontext() if internals.is_stateless() else _drawing_from(internals.global_seed_state())
        # A backward pass may wait for peers. It must not hold the one thread that PyTorch has for each GPU meanwhile.
        with torch.set_grad_enabled(training), torch.autograd.set_multithreading_enabled(False), drawing:
            return getattr(model, method)(data)

    def prepare(self, model: keras.Model, parts: StepParts, binding: Binding) -> bool:
        if model.jit_compile:
            vars(model)["call"] = torch.compile(model.call)
        if model.run_eagerly:
            return False
        optimizers = [optimizer for optimizer, _ in parts.optimizers]
        shorten(model, optimizers)
        return fuse(*optimizers)

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function)

    def on_host(self, function: HostFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        with _restoring_generators() as generators:  # other workers of the process run meanwhile
            for generator, state in zip(generators, _outside.get(), strict=False):
                generator.set_state(state)  # or one of them would take this step's state for the caller's
            arrays = function(*map(_to_numpy, tensors))
        return [_shared(array, dtype).to(self._device) for array, (_, dtype) in zip(arrays, results, strict=True)]

    def on_device(
        self, function: Callable[..., Sequence[Any]], tensors: Sequence[Any], results: Sequence[Spec]
    ) -> list[Any]:
        found = function(*(tensor.detach().contiguous() for tensor in tensors))
        return [torch.as_tensor(each, device=self._device) for each in found]

    def sent_ahead(self, array: np.ndarray, rows: int) -> Any:
        if self._device.type != "cuda":
            return _to_tensor(array, self._device)
        with torch.cuda.stream(self._copy_stream):
            tensor = _to_tensor(array, self._device)
            self._copy_stream.synchronize()
        tensor.record_stream(torch.cuda.default_stream(self._device))
        return tensor

    @cached_property
    def gpu(self) -> int | None:
        return self._device.index if self._device.type == "cuda" else None

    @cached_property
    def _device(self) -> torch.device:
        return keras.ops.zeros(()).device

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def with_gradient(self, source: Any, value: Any, backward: Callable[[Any], Any]) -> Any:
        return _WithGradient.apply(source, value, backward)

    @contextmanager
    def fixed_draws(self) -> Iterator[None]:
        with (
            replacing(torch, _DRAWS, lambda draw, given: fixed_like(draw, given("low", 0))),
            replacing(torch.Tensor, _DRAWS_IN_PLACE, lambda draw, _: draw.copy_(fixed_like(draw))),
            patched(functional, _ATTENTION, partial(_without_dropout, getattr(functional, _ATTENTION))),
            replacing(functional, _DROPOUTS, lambda _, given: given("input", None)),
        ):
            yield

    def tell_host(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        function(*map(_to_numpy, tensors))

    @contextmanager
    def eagerly(self, variables: Sequence[Any] = ()) -> Iterator[None]:
        tensors = list(map(_tensor_of, variables))
        gradients = [tensor.grad for tensor in tensors]
        try:
            for tensor in tensors:
                tensor.grad = None
            yield
        finally:
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.grad = gradient

    @contextmanager
    def rehearsing(self, model: keras.Model, seed: int, *, gradients: bool) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]  # such as a module's running statistics
        with ExitStack() as stack:
            for generator in stack.enter_context(_restoring_generators()):
                generator.manual_seed(seed)
            stack.enter_context(self.eagerly(model.trainable_weights if gradients else ()))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if model.jit_compile:
                stack.enter_context(patched(model, "call", partial(type(model).call, model)))
            for buffer, value in buffers:
                stack.callback(buffer.data.copy_, value)
            yield

    def tensors(self, batch: Batch) -> list[Any]:
        return [_to_tensor(array, self._device) for array in batch]

    def swap(self, variables: Sequence[Any]) -> Swap:
        return _Swap(variables)

    def assign(self, variable: keras.Variable, value: Any) -> None:
        _tensor_of(variable).data.copy_(value.detach())

    def join(self, layout: FlatLayout, tensors: Sequence[Any] | None = None) -> Any:
        """Keras's operations cost ten times as much as PyTorch's, and here they would run in every step."""
        dtype = getattr(torch, layout.dtype)
        parts = [_tensor_of(each).reshape(-1) for each in (layout.variables if tensors is None else tensors)]
        parts = [part if part.dtype == dtype else part.to(dtype) for part in parts]
        if len(parts) == 1 and tensors is not None:  # a variable must be copied, as later steps write to it
            return parts[0]
        return torch.cat(parts) if parts else super().join(layout, [])

    def load(self, layout: FlatLayout, values: Any) -> None:
        parts = values.split_with_sizes([span.stop - span.start for span in layout.spans])
        for tensor, part in zip(map(_tensor_of, layout.variables), parts, strict=True):
            tensor.data.copy_(part.view_as(tensor))

    def detached(self, tensor: Any) -> Any:
        return tensor.detach().clone()  # a later layer may work in place

    def seed_process(self, seed: int) -> None:
        super().seed_process(seed)
        torch.manual_seed(seed)


@contextmanager
def _drawing_from(state: keras.Variable) -> Iterator[None]:
    """Seed PyTorch's own generators, which Keras's Dropout uses, from a `SeedGenerator`'s state that snapshots hold.

    The state advances only if something is drawn.
    """
    seed, count = state.value.tolist()
    with _restoring_generators() as generators, ExitStack() as stack:
        stack.callback(_outside.reset, _outside.set(tuple(each.get_state() for each in generators)))
        first = [generator.manual_seed((seed * _SPREAD + count) % 2**32).get_state() for generator in generators]
        yield
        if not all(torch.equal(each.get_state(), was) for each, was in zip(generators, first, strict=True)):
            state.assign_add(keras.ops.convert_to_tensor([0, 1], state.dtype))


@contextmanager
def _restoring_generators() -> Iterator[list[torch.Generator]]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _check_optimizers(model: keras.Model) -> None:
    for name, value in vars(model).items():
        if isinstance(value, torch.optim.Optimizer):
            raise ModelError(
                f"Attribute {name!r} of {type(model).__name__} is an optimizer of PyTorch's own, whose steps the "
                "workers cannot share. Use one of `keras.optimizers`, and call its `apply` in `train_step`."
            )


@dataclass(frozen=True)
class _Function:
    function: Callable[..., list[Any]]
    device: torch.device
    waits_freely = False

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad():
            return list(map(_to_numpy, self.function(*(_to_tensor(array, self.device) for array in arrays))))

    def rehearse(self, *arrays: np.ndarray) -> None:
        self(*arrays)


def _without_dropout(attend: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not are_fixed():
        return attend(*args, **kwargs)
    return (
        attend(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else attend(*args, **kwargs | {"dropout_p": 0.0})
    )


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, value: torch.Tensor, backward: Callable[[Any], Any]) -> torch.Tensor:
        context.turn = backward
        return value.clone()

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, None, None]:
        return context.turn(upstream), None, None


def _shared(array: np.ndarray, dtype: str) -> torch.Tensor:
    array = np.asarray(array, dtype)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _to_tensor(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(array, torch.Tensor):  # it was sent ahead
        return array
    if array.dtype in (np.float32, np.int32, np.int64):  # a copy, as a model may write to its input
        return torch.from_numpy(array.copy()).to(device)
    return keras.ops.convert_to_tensor(array.copy())


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _tensor_of(variable: Any) -> torch.Tensor:
    return variable.value if isinstance(variable, keras.Variable) else variable


class _Swap:
    def __init__(self, variables: Sequence[Any]) -> None:
        self._tensors = list(map(_tensor_of, variables))
        self.initial = [tensor.data.clone() for tensor in self._tensors]

    def __call__(self, values: list[Any]) -> list[Any]:
        old = [tensor.data for tensor in self._tensors]
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.data = value.clone() if values is self.initial else value  # it is written in place
        return old


ENGINE: Engine = TorchEngine()
