"""Takes one training step of a model to see what it computes, and leaves the model as it was."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.arrays import SPILL_FROM, all_finite, in_parts
from distkeras.embeddings.steps import keeping_counts
from distkeras.model import internals
from distkeras.model.inspection import patched
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.variables import as_view, assign
from distkeras.seeding import seeded

_SKETCH = 16381  # sums that are kept of a gradient. As a prime, it does not line up with the rows of a weight


@dataclass
class Observation:
    outputs: dict[int, list[Any]] = field(default_factory=dict)  # by a layer's place, in the order in which they end
    loss: Any = 0.0
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # with their variables
    written: dict[int, np.ndarray] = field(default_factory=dict)  # new values, by a variable's place

    def tensors(self) -> tuple[list[Any], ...]:
        return list(self.outputs.values()), [each for each, _ in self.gradients]

    def settle(self, values: tuple[list[Any], ...], *, sketches: bool) -> None:
        """Replace the `tensors`, which may have been only traced, by their values."""
        outputs, gradients = values
        self.outputs = dict(zip(self.outputs, outputs, strict=True))
        gradients = list(map(_sketch, gradients)) if sketches else gradients
        self.gradients = list(zip(gradients, (variable for _, variable in self.gradients), strict=True))


@dataclass(frozen=True)
class Subject:
    model: keras.Model
    optimizers: Sequence[tuple[keras.Optimizer, list[Any]]]  # with their variables
    variables: Sequence[Any]  # all that the step could write
    tables: Sequence[Any] = ()  # the weights whose gradients are left out

    def observe(self, data: Any, *, sketches: bool = True) -> Observation:
        """Take the step. The optimizers do not apply its gradients. Of a large one, it keeps a sketch by default."""
        seen, engine, tables = Observation(), backends.load().engine, set(map(id, self.tables))

        def apply(gradients: list[Any], variables: list[Any]) -> None:
            pairs = zip(gradients, variables, strict=True)
            seen.gradients += [
                (gradient, variable)
                for gradient, variable in pairs
                if gradient is not None and id(variable) not in tables
            ]

        with ExitStack() as stack:
            stack.enter_context(seeded(0))
            stack.enter_context(engine.eagerly(self.variables))
            stack.enter_context(internals.eager_float8(self.model))
            stack.enter_context(keeping_counts(self.model))
            seen.written = stack.enter_context(undoing(self.variables))
            for optimizer, known in self.optimizers:
                stack.enter_context(intercepted(optimizer, known, apply))
                stack.enter_context(patched(optimizer, "scale_loss", lambda loss: loss))
            for place, layer in enumerate(internals.all_layers(self.model)):
                stack.enter_context(patched(layer, "call", partial(_call, layer.call, seen, place)))
            self.model.reset_metrics()
            logs, values = engine.trial(self.model, "train_step", data, seen.tensors)
            seen.settle(values, sketches=sketches)
            seen.loss = logs.get("loss", 0.0) if isinstance(logs, dict) else 0.0
        return seen


@contextmanager
def undoing(variables: Sequence[Any]) -> Iterator[dict[int, np.ndarray]]:
    """Undo writes to the variables, then fill the yielded dict with them by place. The global random state is last."""
    variables = [*variables, internals.global_seed_state()]
    before = list(map(as_view, variables))
    written: dict[int, np.ndarray] = {}
    assigned: set[int] = set()
    try:
        with internals.noticing_assignments(variables, lambda variable: assigned.add(id(variable))):
            yield written
    finally:
        for place, (variable, value) in enumerate(zip(variables, before, strict=True)):
            if not is_identical(now := as_view(variable), value) or id(variable) in assigned:
                written[place] = now
                assign(variable, value)


def is_identical(this: Any, that: Any) -> bool:
    is_large = isinstance(this, np.ndarray) and isinstance(that, np.ndarray) and this.nbytes >= SPILL_FROM
    if is_large and (this.shape, this.dtype) == (that.shape, that.dtype):
        return all(map(_are_equal, in_parts(this.reshape(-1)), in_parts(that.reshape(-1))))
    return _are_equal(this, that)


def _are_equal(this: Any, that: Any) -> bool:
    return np.array_equal(this, that) or np.asarray(this).tobytes() == np.asarray(that).tobytes()  # NaN


def _sketch(gradient: Any) -> Any:
    """Fold a large gradient into few sums. The check holds several steps', each as large as the model.

    Every value counts, and the random signs keep the norm of a gradient, and of the difference between two.
    """
    if backends.load().engine.sparse_parts(gradient) or math.prod(gradient.shape) <= 4 * _SKETCH:
        return gradient
    values = as_view(gradient).reshape(-1)
    values = values.astype(np.float64 if values.itemsize == 8 else np.float32, copy=False)
    values = values if all_finite(values) else np.nan_to_num(values, posinf=0, neginf=0)
    folds, rest = divmod(len(values), _SKETCH)
    signs = np.random.default_rng(0).choice([-1, 1], folds).astype(values.dtype)
    return np.concatenate([signs @ values[rest:].reshape(folds, _SKETCH), values[:rest]])


def _call(call: Callable[..., Any], seen: Observation, place: int, /, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    tensors = [_detached(each) for each in keras.tree.flatten(result) if keras.ops.is_tensor(each)]
    seen.outputs.setdefault(place, [each for each in tensors if each is not None])
    return result


def _detached(tensor: Any) -> Any:
    return None if tensor is None else backends.load().engine.detached(tensor)
