"""Takes one training step of a model to see what it computes, and leaves the model as it was."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.model import internals
from distkeras.model.inspection import overrides, patched
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.variables import as_array, assign
from distkeras.seeding import seeded

_SAMPLE = 2**20  # values of a gradient that are kept


@dataclass
class Observation:
    outputs: dict[int, list[Any]] = field(default_factory=dict)  # by a layer's place, in the order in which they end
    losses: list[tuple[keras.Loss, tuple[Any, ...]]] = field(default_factory=list)  # compiled ones, with arguments
    loss: Any = 0.0
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # with their variables
    written: dict[int, np.ndarray] = field(default_factory=dict)  # new values, by a variable's place

    def tensors(self) -> tuple[list[Any], ...]:
        return list(self.outputs.values()), [each for _, each in self.losses], [each for each, _ in self.gradients]

    def settle(self, values: tuple[list[Any], ...]) -> None:
        """Replace the `tensors`, which may have been only traced, by their values."""
        outputs, arguments, gradients = values
        self.outputs = dict(zip(self.outputs, outputs, strict=True))
        self.losses = list(zip((loss for loss, _ in self.losses), arguments, strict=True))
        self.gradients = list(zip(map(_sample, gradients), (variable for _, variable in self.gradients), strict=True))


@dataclass(frozen=True)
class Subject:
    model: keras.Model
    optimizers: Sequence[tuple[keras.Optimizer, list[Any]]]  # with their variables
    variables: Sequence[Any]  # all that the step could write

    def observe(self, data: Any, calmed: Collection[int] | None = None) -> Observation:
        """Take the step. The optimizers are given the gradients, but do not apply them.

        With `calmed`, the layers at those places run as in inference, and each compiled loss is a plain mean.
        """
        seen, engine = Observation(), backends.load().engine

        def apply(gradients: list[Any], variables: list[Any]) -> None:
            pairs = zip(gradients, variables, strict=True)
            seen.gradients += [(gradient, variable) for gradient, variable in pairs if gradient is not None]

        with ExitStack() as stack:
            stack.enter_context(seeded(0))
            stack.enter_context(engine.eagerly(self.variables))
            stack.enter_context(internals.eager_float8(self.model))
            seen.written = stack.enter_context(undoing(self.variables))
            for optimizer, known in self.optimizers:
                stack.enter_context(intercepted(optimizer, known, apply))
                stack.enter_context(patched(optimizer, "scale_loss", lambda loss: loss))
            for place, layer in enumerate(internals.all_layers(self.model)):
                is_calmed = place in (calmed or ()) and internals.takes_training(layer)
                stack.enter_context(patched(layer, "call", partial(_call, layer.call, seen, place, is_calmed)))
            if calmed is not None:
                stack.enter_context(internals.intercepted_losses(self.model, partial(_plain_mean, seen)))
                stack.enter_context(internals.dividing_activity(self.model, len))
            self.model.reset_metrics()
            logs, values = engine.trial(self.model, "train_step", data, seen.tensors)
            seen.settle(values)
            seen.loss = logs.get("loss", 0.0) if isinstance(logs, dict) else 0.0
        return seen


@contextmanager
def undoing(variables: Sequence[Any]) -> Iterator[dict[int, np.ndarray]]:
    """Undo writes to the variables, then fill the yielded dict with them by place. The global random state is last."""
    variables = [*variables, internals.global_seed_state()]
    before = list(map(as_array, variables))
    written: dict[int, np.ndarray] = {}
    assigned: set[int] = set()
    try:
        with internals.noticing_assignments(variables, lambda variable: assigned.add(id(variable))):
            yield written
    finally:
        for place, (variable, value) in enumerate(zip(variables, before, strict=True)):
            if not is_identical(now := as_array(variable), value) or id(variable) in assigned:
                written[place] = now
                assign(variable, value)


def is_identical(this: Any, that: Any) -> bool:
    return np.array_equal(this, that) or np.asarray(this).tobytes() == np.asarray(that).tobytes()  # NaN


def _sample(gradient: Any) -> Any:
    """Keep only some values of a large gradient. The check holds several steps', each as large as the model."""
    if backends.load().engine.sparse_parts(gradient) or (size := math.prod(gradient.shape)) <= _SAMPLE:
        return gradient
    return as_array(gradient).reshape(-1)[np.random.default_rng(0).integers(size, size=_SAMPLE)]


def _call(call: Callable[..., Any], seen: Observation, place: int, calmed: bool, /, *args: Any, **kwargs: Any) -> Any:
    if calmed and ("training" in kwargs or len(args) == 1):
        kwargs["training"] = False
    result = call(*args, **kwargs)
    tensors = [_detached(each) for each in keras.tree.flatten(result) if keras.ops.is_tensor(each)]
    seen.outputs.setdefault(place, [each for each in tensors if each is not None])
    return result


def _detached(tensor: Any) -> Any:
    return None if tensor is None else backends.load().engine.detached(tensor)


def unreduced(loss: keras.Loss, y_true: Any, y_pred: Any, weight: Any) -> Any:
    if overrides(loss, "__call__"):
        return loss(y_true, y_pred, weight)
    return loss.call(*keras.tree.map_structure(lambda each: keras.ops.cast(each, loss.dtype), (y_true, y_pred)))


def _plain_mean(seen: Observation, index: int, loss: keras.Loss, *arguments: Any) -> Any:
    seen.losses.append((loss, keras.tree.map_structure(_detached, arguments)))
    return keras.ops.mean(unreduced(loss, *arguments))
