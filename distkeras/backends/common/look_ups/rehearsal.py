"""Finds a step's ids where the backend does not trace, by going through the step eagerly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.look_ups.structure import has_own_code
from distkeras.data.binding import Batch
from distkeras.embeddings.steps import AS_A_WHOLE, NOT_KNOWN, Given, IdFinder, TableStep, keeping_counts
from distkeras.model import internals
from distkeras.model.inputs.nesting import nest
from distkeras.model.inspection import overrides, patched
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array, assign, dtype_of, is_seed
from distkeras.seeding import seeded

Watched = tuple[Given, list[np.ndarray], list[np.ndarray]]
_LARGE = 1024.0
_TRIES = 12  # with other weights, draws and counts of steps


def id_finder(engine: Engine, step: TableStep) -> IdFinder:
    return engine.id_trace(step) or Rehearsal(engine, step)


class Rehearsal:
    """Implements `IdFinder` for a model that runs eagerly. Of Keras's own step it runs only the forward pass."""

    def __init__(self, engine: Engine, step: TableStep) -> None:
        self._engine, self._step = engine, step
        self._is_fixed = not has_own_code(step.model)  # Keras's layers do not branch on values
        self._calls: dict[Any, int] = {}  # of the layers in a step on a batch of those shapes, if that is certain
        self._written: dict[int, Any] = {}  # what the last step would have assigned to variables

    def __call__(self, batch: Batch) -> Given:
        calls, shapes = 0, tuple(array.shape for array in batch)

        def rows(layer: keras.Layer, ids: Any) -> Any:
            nonlocal calls
            if (calls := calls + 1) == self._calls.get(shapes):
                raise _AllSeen
            return ops.ones((*ids.shape, layer.output_dim), layer.compute_dtype)

        with self._step.noting(rows) as given, keeping_counts(self._step.model), suppress(_AllSeen):
            self._run(batch, 0)
        if self._is_fixed:
            self._calls[shapes] = calls
        return [list(map(_values, each)) for each in given]

    def watched(self, batch: Batch) -> Watched:
        """Also returns the step's results, and what each layer has put out. The rows do not depend on the ids."""
        with keeping_counts(self._step.model):
            return self._watched(batch, 0)

    def _watched(self, batch: Batch, seed: int) -> Watched:
        random, outputs = np.random.default_rng(seed), list[Any]()

        def rows(layer: keras.Layer, ids: Any) -> Any:
            values = random.normal(0, 0.3, (*ids.shape, layer.output_dim)).astype(np.float32)
            return ops.cast(ops.convert_to_tensor(values), layer.compute_dtype)

        def call(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outputs.append(own(*args, **kwargs))
            return outputs[-1]

        with ExitStack() as stack:
            given = stack.enter_context(self._step.noting(rows))
            stack.enter_context(seeded(seed))
            for layer in internals.all_layers(self._step.model)[1:]:
                stack.enter_context(patched(layer, "call", partial(call, layer.call)))
            results = self._run(batch, seed)
        return [list(map(_values, each)) for each in given], self._numbers(results), self._numbers(outputs)

    def obstacles(self, batch: Batch) -> list[str | None]:
        step, (first, results, outputs) = self._step, self.watched(batch)
        nans = _nans([*results, *outputs, *self._numbers(self._written)])
        found: list[str | None] = [None] * len(step.layers)
        for number in step.cut:
            weight = step.layers[number].embeddings
            before = as_array(weight).copy()
            weight.assign(np.full_like(before, np.nan))
            _, other_results, other_outputs = self.watched(batch)
            weight.assign(before)
            if _nans([*other_results, *other_outputs, *self._numbers(self._written)]) > nans:
                found[number] = AS_A_WHOLE
        for number in self._changed_in_place(batch):
            found[number] = AS_A_WHOLE
        for seed in range(1, 1 + _TRIES):  # what the model counts in its attributes goes on from try to try
            for variable in (*step.model.variables, *step.variables):
                _scramble(variable, np.random.default_rng(seed))
            for leaf in leaf_optimizers(*step.optimizers):
                step_counter(leaf).assign(seed if seed < _TRIES else 10**6)
            for number, (these, those) in enumerate(zip(first, self._watched(batch, seed)[0], strict=True)):
                if len(these) != len(those) or not all(map(np.array_equal, these, those)):
                    found[number] = found[number] or NOT_KNOWN
        return found

    def _changed_in_place(self, batch: Batch) -> list[int]:
        """The layers whose weight the step writes past Keras. It is given large values, so that any clipping shows."""
        weights = [layer.embeddings for layer in self._step.layers]
        before = [as_array(weight).copy() for weight in weights]
        for weight in weights:
            weight.assign(ops.full(weight.shape, _LARGE, weight.dtype))
        with suppress(Exception):  # the user's code may raise anything
            self.watched(batch)
        changed = [number for number, weight in enumerate(weights) if (as_array(weight) != _LARGE).any()]
        for weight, values in zip(weights, before, strict=True):
            weight.assign(values)
        return changed

    def with_sizes_read(self, batch: Batch) -> list[int]:
        """The layers whose number of rows the step reads. No trace shows that, and a replica has another number."""
        every = range(len(self._step.layers))
        first = self._resized(batch, [])

        def changes(numbers: Sequence[int]) -> bool:
            other = self._resized(batch, numbers)
            return first is not None and (other is None or not alike(first, other))

        if not changes(every) or changes([]):  # the second is a step that does not repeat
            return []
        return [number for number in every if changes([number])]

    def _resized(self, batch: Batch, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """All that is `watched` while those layers have the fewest rows that they can. None if the step raises."""
        with ExitStack() as stack:
            for number in numbers:
                weight = self._step.layers[number].embeddings
                few = keras.Variable(as_array(weight)[: 0 if number in self._step.cut else 1], dtype=weight.dtype)
                stack.enter_context(internals.resized(weight, few.value, few.shape))
            try:
                given, results, outputs = self.watched(batch)
            except Exception:  # the user's code may raise anything
                return None
        return [*(ids for calls in given for ids in calls), *results, *outputs]

    def _run(self, batch: Batch, seed: int) -> Any:
        model, method = self._step.model, self._step.method
        is_own = overrides(model, method)
        with (
            self._engine.rehearsing(model, seed, gradients=is_own and method == "train_step"),
            internals.as_global_generator(keras.random.SeedGenerator(seed)),
            keras.StatelessScope(initialize_variables=False) as scope,
        ):
            self._written = scope.state_mapping
            data = nest(self._step.binding, self._engine.tensors(batch))
            if is_own:
                return self._engine.step(model, method, data)
            x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
            outputs = internals.forward(model, x, method == "train_step")
            if method == "predict_step" or self._is_fixed:
                return outputs
            loss = internals.total_loss(model, x, y, outputs, weight, method == "train_step")
            return outputs, loss, model.compute_metrics(x, y, outputs, sample_weight=weight)

    def _numbers(self, nested: Any) -> list[np.ndarray]:
        tensors = [each for each in keras.tree.flatten(nested) if ops.is_tensor(each) and dtype_of(each) != "string"]
        detached = [self._engine.detached(getattr(each, "flat_values", each)) for each in tensors]
        return [as_array(each) for each in detached if each is not None]


class _AllSeen(BaseException):
    """Ends a rehearsal after the last look-up. Keras would rewrite an `Exception`."""


def alike(these: Sequence[np.ndarray], those: Sequence[np.ndarray]) -> bool:
    def is_alike(this: np.ndarray, that: np.ndarray) -> bool:
        if this.shape != that.shape or "float" not in this.dtype.name:
            return np.array_equal(this, that)
        return np.allclose(this.astype(float), that.astype(float), 1e-6, 1e-7, equal_nan=True)

    return len(these) == len(those) and all(map(is_alike, these, those))


def _values(ids: Any) -> np.ndarray:
    return np.asarray(ids.numpy(), object) if dtype_of(ids) == "string" else as_array(ops.stop_gradient(ids))


def _nans(arrays: Sequence[np.ndarray]) -> int:
    return sum(int((array != array).sum()) for array in arrays)


def _scramble(variable: Any, random: np.random.Generator) -> None:
    values = as_array(variable)
    if is_seed(variable):
        assign(variable, np.array([random.integers(2**30), 0], values.dtype))
    elif "float" in values.dtype.name:  # the signs stay, since a variance has to be positive
        noise = np.resize(np.exp(random.uniform(-1, 1, 4099)), values.shape)
        assign(variable, (np.where(values == 0, 0.1, values) * noise).astype(values.dtype))
    elif values.dtype.kind in "iu":
        assign(variable, np.where(values > 0, values - 1, 1).astype(values.dtype))
