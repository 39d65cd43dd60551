"""Finds a step's ids with a trace of the step, cut down to what decides them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np

from distkeras.backends.common.engine import Engine
from distkeras.backends.jax import internals
from distkeras.backends.jax.compiled import HASTY, holding, narrowed
from distkeras.data.binding import Batch
from distkeras.embeddings.steps import AS_A_WHOLE, NOT_KNOWN, Given, TableStep, keeping_counts
from distkeras.model.inspection import overrides
from distkeras.model.internals import as_global_generator
from distkeras.model.variables import distinct


class _Trace(NamedTuple):
    program: Any  # its inputs are the batch, then the variables, and last the value of the stand-in rows
    constants: Sequence[Any]
    variables: Sequence[Any]
    outputs: Given  # the program's variable for each call of each layer. None for a call in an inner program


class IdTrace:
    """Implements `steps.IdFinder`. It traces the step for each shape of a batch."""

    def __init__(self, engine: Engine, step: TableStep) -> None:
        self._engine, self._step = engine, step
        self._functions: dict[Any, Callable[[Batch], Given]] = {}

    def __call__(self, batch: Batch) -> Given:
        batch = list(map(narrowed, batch))
        if (key := tuple((array.shape, array.dtype) for array in batch)) not in self._functions:
            self._functions[key] = self._pruned(batch)
        return self._functions[key](batch)

    def obstacles(self, batch: Batch) -> list[str | None]:
        trace, found = self._traced(list(map(narrowed, batch))), list[str | None]()
        inputs = trace.program.invars[len(batch) :]
        read = {id(each) for equation in trace.program.eqns for each in equation.invars}
        used = {id(variable) for variable, each in zip(trace.variables, inputs, strict=False) if id(each) in read}
        for number, (layer, outputs) in enumerate(zip(self._step.layers, trace.outputs, strict=True)):
            equations, needed = _deciding(trace.program, outputs)
            is_known = needed.isdisjoint(map(id, [None, *inputs])) and not any(each.effects for each in equations)
            is_whole = number in self._step.cut and id(layer.embeddings) in used
            found.append(AS_A_WHOLE if is_whole else None if is_known else NOT_KNOWN)
        return found

    def _pruned(self, batch: Batch) -> Callable[[Batch], Given]:
        program, constants, _, by_layer = self._traced(batch)
        outputs, counts = [each for calls in by_layer for each in calls], list(map(len, by_layer))
        equations, needed = _deciding(program, outputs)
        kept = [pair for pair in zip(program.constvars, constants, strict=True) if id(pair[0]) in needed]
        inputs = [*(each for each, _ in kept), *program.invars[: len(batch)]]
        function = jax.jit(internals.as_function(program, inputs, equations, outputs), compiler_options=HASTY)
        function = partial(function, *(value for _, value in kept))

        def ids(batch: Batch) -> Given:
            found = map(np.asarray, function(*batch))
            return [list(islice(found, count)) for count in counts]

        return ids

    def _traced(self, batch: Batch) -> _Trace:
        step, model, generator = self._step, self._step.model, keras.random.SeedGenerator(0)
        state = [each for optimizer in step.optimizers for each in optimizer.variables]
        variables = distinct([*model.variables, *model.metrics_variables, *state, *step.variables, generator.state])
        outside: Given = []

        def traced(batch: Batch, values: Sequence[Any], value: Any) -> list[Any]:
            def rows(layer: keras.Layer, ids: Any) -> Any:
                return jnp.full((*ids.shape, layer.output_dim), value, layer.compute_dtype)

            with (
                jax.disable_jit(overrides(model, step.method)),  # a step that is jitted must not keep this trace
                internals.outermost(),
                holding(variables, values),
                as_global_generator(generator),
                keras.StatelessScope(initialize_variables=False),
                keeping_counts(model),
                step.noting(rows) as given,
            ):
                self._engine.step(model, step.method, self._engine.nested(step.binding, batch))
                outside.extend(list(map(internals.outside, calls)) for calls in given)
            return [ids for calls in outside for ids in calls if ids is not None]

        closed = jax.make_jaxpr(traced)(batch, internals.values_of(variables), np.float32(0))
        rest = iter(closed.jaxpr.outvars)
        outputs = [[None if ids is None else next(rest) for ids in calls] for calls in outside]
        return _Trace(closed.jaxpr, closed.consts, variables, outputs)


def _deciding(program: Any, outputs: Sequence[Any]) -> tuple[list[Any], set[int]]:
    """The equations that those outputs follow from, and the `id` of each variable that they need."""
    equations, needed = [], set(map(id, outputs))
    for equation in reversed(program.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            equations.append(equation)
            needed.update(map(id, equation.invars))
    return equations[::-1], needed
