"""What a replica asks of a backend. The defaults suit one that runs code eagerly."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.resizing import Resizer
from distkeras.backends.protocols import Swap
from distkeras.data.binding import Batch, Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.steps import IdFinder, TableStep
from distkeras.model import internals
from distkeras.model.inputs.codes import tensor_dtype
from distkeras.model.inputs.nesting import nest
from distkeras.model.layout import FlatLayout
from distkeras.model.step import StepParts

Spec = tuple[Sequence[int | None], str]  # the shape and the type of an argument
Step = Callable[..., Any]  # from a batch's tensors to the mean loss so far
Piece = tuple[Any, Any]  # of a sparse gradient: the ids that one look-up took, and a row for each
HostFunction = Callable[..., Sequence[np.ndarray]]
DeviceFunction = Callable[..., Sequence[Any]]  # see `Engine.on_device`
Early = Callable[[Sequence[Any]], AbstractContextManager[Any]]  # see `Engine.early`
HUGE = 2**22  # values in a bucket, from which its memory matters more than another call of the host
is_hasty = ContextVar("is_hasty", default=False)  # see `Engine.hastily`


@dataclass(frozen=True)
class Touched:
    """Every variable that a function reads or writes."""

    kept: Sequence[Any]  # what it writes to these lasts
    others: Sequence[Any]  # it only reads these, or writes them before it reads them


class Compiled(Protocol):
    """A function from tensors to a list of tensors, that takes and returns NumPy arrays. Results may be read-only."""

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]: ...

    @property
    def waits_freely(self) -> bool:
        """Whether, as rehearsed, any number of calls can wait in `on_host` at once, each for its own state."""

    def rehearse(self, *arrays: np.ndarray) -> None:
        """See to it that the function's Python has run once. That may write its variables."""


class Repeated(Protocol):
    """A step that is taken on several batches in turn. It returns a flat vector and the loss.

    Its first argument has the type of that vector, and its last ones are the batch.
    """

    def __call__(self, rows: int, *arrays: np.ndarray) -> Sequence[Sequence[np.ndarray]]:
        """The results of a step on each `rows` of the batch's arrays, up to the first loss that is not finite."""

    @property
    def waits_freely(self) -> bool:
        """See `Compiled`."""

    def rehearse(self, *arrays: np.ndarray) -> None:
        """See `Compiled`."""


@dataclass(frozen=True)
class OneByOne:
    """Implements `Repeated` with a compiled call for each step."""

    once: Compiled
    batch_arrays: int

    def __call__(self, rows: int, *arrays: np.ndarray) -> list[list[np.ndarray]]:
        common, batches, found = arrays[: -self.batch_arrays], arrays[-self.batch_arrays :], []
        for start in range(0, len(batches[0]), rows):
            found.append(self.once(*common, *(array[start : start + rows] for array in batches)))
            if not math.isfinite(found[-1][-1]):
                break
        return found

    @property
    def waits_freely(self) -> bool:
        return self.once.waits_freely

    def rehearse(self, *arrays: np.ndarray) -> None:
        self.once.rehearse(*arrays)


@dataclass(frozen=True)
class StepArrays:
    """An array of several steps' batches, for `OneByOne`, that is already cut into those."""

    parts: Sequence[Any]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: slice) -> Any:
        return self.parts[rows.start // len(self.parts[0])]


class BackwardPass(Protocol):
    """An eager backward pass that is about to run, and that completes each gradient once."""

    @property
    def reached(self) -> Sequence[bool]:
        """For each variable, whether it will get a gradient."""

    def followed(self, ready: Callable[[int, Sequence[Any]], None]) -> AbstractContextManager[None]:
        """Inside, the pass calls `ready(first, gradients)` when no gradient from place `first` on is still to come."""

    def check(self, gradients: Sequence[Any]) -> None:
        """After the pass: raise unless these are the gradients that it has announced."""


class Gate(Protocol):
    """Lets a compiled function wait without holding one of the backend's threads."""

    def wait(self, token: Any) -> Any:
        """Inside a compiled function: pass the token on once the call's gate is opened."""

    def closed(self) -> AbstractContextManager[Callable[[], None]]:
        """Give the next call a gate of its own. Yields what opens that gate once."""


class Engine(ABC):
    resizer: Resizer
    wide = "float32"  # the widest float that every device has
    has_slow_calls = False  # whether a compiled call costs more than a branch inside one
    branches_freely = False  # whether a weight may have a gradient for one batch, and none for another
    # From a loss and some variables to the pass that is about to run, or None if it cannot safely be followed.
    backward_pass: Callable[[Any, Sequence[Any]], BackwardPass | None] | None = None
    # Traces a step without running it, which makes the variables that it needs. None if the backend cannot.
    trace: Callable[[Callable[[Any], Any], Binding], Any] | None = None
    as_ragged: Callable[[Any, Any], Any] | None = None  # see `Binding`. None if the backend has no ragged tensors

    @abstractmethod
    def compiled(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, xla: bool, eager: bool
    ) -> Compiled:
        """Compile a function. `xla` counts only on a backend where that is a choice."""

    @abstractmethod
    def loop(self, step: Step, arguments: Sequence[Any], touched: Touched, *, stops: bool) -> tuple[Any, Any]:
        """Inside a compiled function: `step` on each batch of one of `pieces`. Returns their count and the last loss.

        If it `stops`, it does so at a loss that is not finite.
        """

    @abstractmethod
    def on_host(self, function: HostFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        """Inside a compiled function: call back into Python, in order. No gradient flows through the call.

        The function must not write to its arguments, nor to its results once it has returned them.
        """

    @abstractmethod
    def with_gradient(self, source: Any, value: Any, backward: Callable[[Any], Any]) -> Any:
        """Return `value`, whose gradient `backward` turns into that of `source`."""

    @abstractmethod
    def fixed_draws(self) -> AbstractContextManager[None]:
        """Inside, each of the backend's random functions gives `fixed_like` its result, in this context only."""

    @abstractmethod
    def eagerly(self, variables: Sequence[Any] = ()) -> AbstractContextManager[None]:
        """Inside, nothing is compiled or taken from a cache, and a step leaves no gradients on `variables`."""

    @abstractmethod
    def swap(self, variables: Sequence[Any]) -> Swap: ...

    @abstractmethod
    def tell_host(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        """Inside a compiled function: call `function` with the tensors as arrays, in order. It must not keep them."""

    @property
    def gpu(self) -> int | None:
        """CUDA's number for the GPU that holds the model. None on any other device."""
        return None

    def on_device(self, function: DeviceFunction, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        """Like `on_host`, but the function gets the backend's flat tensors where they are, and may return such.

        It may keep them until the step ends. In a place where that cannot be done, it gets NumPy arrays.
        """
        return self.on_host(function, tensors, results)

    def exported(self, tensor: Any) -> Any:
        """One of those tensors, as an object of the DLPack protocol."""
        return tensor

    def sent_ahead(self, array: np.ndarray, rows: int) -> Any:
        """Copy batches of `rows` to the device, in any thread. A `Repeated` takes the result in place of the array."""
        return array

    def await_told(self) -> None:  # noqa: B027
        """After a compiled function has returned: wait for the calls that `tell_host` has still to make."""

    def peek(self, function: Callable[..., None], tensors: Sequence[Any]) -> None:
        """Like `tell_host`, but in no certain order, and not at all in a place where Python cannot be called."""
        self.tell_host(function, tensors)

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that `jit_compile` is to leave alone, where a model's `call` calls it."""
        return function

    def gate(self) -> Gate | None:
        """A new gate, if `on_host` runs on threads of which the backend has few."""
        return None

    @contextmanager
    def hastily(self) -> Iterator[None]:
        """What is compiled inside runs only a few times, on one batch at a time, and is not worth optimising."""
        token = is_hasty.set(True)
        try:
            yield
        finally:
            is_hasty.reset(token)

    def pausing(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, *, eager: bool
    ) -> Compiled:
        """Like `compiled`, for a function that waits for other workers in `on_host`."""
        return self.compiled(function, specs, touched, xla=False, eager=eager)

    def repeated(
        self, step: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched, batch_arrays: int
    ) -> Repeated:
        """Like `pausing`, for a step that stays inside compiled code from batch to batch if the backend can."""
        return OneByOne(self.pausing(step, specs, touched, eager=False), batch_arrays)

    def early(self) -> Early:
        """Inside a compiled function, after a backward pass: returns what moves work into that pass.

        What is done inside `early(gradients)` runs as soon as those gradients exist, and before the pass goes on. It
        uses no later gradient, and ends with a call of `on_host`. By default nothing is moved.
        """
        return lambda _: nullcontext()

    @contextmanager
    def forgetting(self, weights: Sequence[keras.Variable]) -> Iterator[None]:
        """Inside a compiled function: undo what is written to these weights."""
        before: dict[int, tuple[keras.Variable, Any]] = {}

        def keep(weight: keras.Variable) -> None:
            before.setdefault(id(weight), (weight, self.snapshot(weight)))

        with internals.noticing_assignments(weights, keep):
            yield
        for weight, value in before.values():
            weight.assign(value)

    def snapshot(self, variable: keras.Variable) -> Any:
        """The variable's value, which no later write changes."""
        return keras.ops.copy(variable)

    def step(self, model: keras.Model, method: str, data: Any) -> Any:
        """Run `train_step`, `test_step` or `predict_step` on the model's variables."""
        return getattr(model, method)(data)

    def trial(self, model: keras.Model, method: str, data: Any, noted: Callable[[], Any] = tuple) -> tuple[Any, Any]:
        """Take a `step` that will not be repeated. Returns its result, and the values of the tensors from `noted`."""
        return self.step(model, method, data), noted()

    def once(self, model: keras.Model, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a part of the model that changes nothing, in the way that is quickest for one call."""
        return function(*arguments)

    def apply(self, optimizer: keras.Optimizer, gradients: list[Any], variables: list[Any]) -> None:
        optimizer.apply(gradients, variables)

    def pieces(self, model: keras.Model, chunk: Chunk) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Cut a chunk into calls of `loop`. Yields the number of rows and the arguments of each."""
        yield int(chunk.bounds[-1]), [chunk.bounds, *chunk.arrays]

    def padded(self, batch: Batch) -> Batch:
        """A batch to predict on, with more rows if that saves compiling."""
        return batch

    def nested(self, binding: Binding, batch: Sequence[Any]) -> Any:
        return nest(binding, batch)

    def prepare(self, model: keras.Model, parts: StepParts, binding: Binding) -> bool:
        """Fit a replica's own model to this machine. Returns whether its optimizers step in one pass already."""
        return False

    def is_eager(self, model: keras.Model) -> bool:
        """Whether `fit` would compile nothing."""
        return model.run_eagerly

    def jitted(self, step: Step) -> Step:
        """Compile one step, as `jit_compile=True` does."""
        return step

    def warm_up(self, loop: Callable[..., Any], binding: Binding) -> None:  # noqa: B027
        """Do what a loop's first call would, if that can be done without a step."""

    def assign(self, variable: keras.Variable, value: Any) -> None:
        """Assign a value that already has the variable's shape and type."""
        variable.assign(value)

    def join(self, layout: FlatLayout, tensors: Sequence[Any] | None = None) -> Any:
        """Inside a compiled function: the tensors, or by default the layout's variables, as one flat vector."""
        tensors = [variable.value for variable in layout.variables] if tensors is None else tensors
        parts = [ops.cast(ops.reshape(tensor, [-1]), layout.dtype) for tensor in tensors]
        return ops.concatenate(parts) if parts else ops.zeros([0], layout.dtype)

    def load(self, layout: FlatLayout, values: Any) -> None:
        """The reverse of `join`: write a flat vector into the layout's variables."""
        for variable, value in zip(layout.variables, unflattened(layout, values), strict=True):
            self.assign(variable, value)

    def load_copy(self, layout: FlatLayout, values: Any) -> None:
        """Like `load`, for a vector that its owner goes on using. No later step writes to its memory."""
        self.load(layout, values)

    def id_trace(self, step: TableStep) -> IdFinder | None:
        """What says from a trace which ids the step gives its tables. None if the model runs eagerly."""
        return None

    def rehearsing(self, model: keras.Model, seed: int, *, gradients: bool) -> AbstractContextManager[None]:
        """Inside, the model runs eagerly, and nothing lasts of what it does beside writing Keras's variables."""
        return self.eagerly()

    def taken_over(self, array: np.ndarray, *, keeps: bool = True) -> Any:
        """What to assign to a variable for an array that nothing else will use.

        If it `keeps` the array's memory, that may become the variable's. Else the backend's own is used.
        """
        return array

    def tensors(self, batch: Batch) -> list[Any]:
        """A batch for an eager call."""
        return [ops.convert_to_tensor(array) for array in batch]

    def sparse_parts(self, gradient: Any) -> tuple[Any, Any] | None:
        """The ids and the rows of a sparse gradient. None for a dense one."""
        return None

    def sparse_pieces(self, gradient: Any) -> list[Piece] | None:
        """Like `sparse_parts`, with the look-ups apart where they can be told apart."""
        return None

    def sparse(self, variable: Any, indices: Any, rows: Any) -> Any:
        """The reverse of `sparse_parts`."""
        raise NotImplementedError

    def detached(self, tensor: Any) -> Any:
        """The tensor, for use after a `trial`. None if it has no value there, like one inside a compiled loop."""
        return tensor

    def seed_process(self, seed: int) -> None:
        """Seed the global generators. `keras.utils.set_random_seed` would load TensorFlow."""
        random.seed(seed)
        np.random.seed(seed)

    def own_draws(self, seed: int) -> AbstractContextManager[Sequence[Any]]:
        """Inside, those of the backend's random functions that draw past Keras's generators depend on `seed`.

        What it yields is not empty at the end if a function that was compiled inside has kept that seed.
        """
        return nullcontext(())


def batch_specs(binding: Binding) -> list[Spec]:
    return [((None, *feed.shape), tensor_dtype(feed)) for feed in binding.feeds]


def unflattened(layout: FlatLayout, flat: Any) -> list[Any]:
    """Split a flat tensor into one for each variable. A part that starts at an aligned address is not copied."""
    return [shaped(flat[span], variable) for span, variable in zip(layout.spans, layout.variables, strict=True)]


def shaped(values: Any, variable: Any) -> Any:
    return ops.cast(ops.reshape(values, tuple(variable.shape)), variable.dtype)


def as_rows(values: Any, variable: Any) -> Any:
    """Shape flat values as some rows of an embedding."""
    return ops.cast(ops.reshape(values, [-1, *variable.shape[1:]]), variable.dtype)
