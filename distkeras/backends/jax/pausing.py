"""Compiles a function that waits for other workers, as one program for each stretch between two waits.

A callback from inside one program would cost more than a small model's step. It would also hold one of XLA's few
threads while it waits, so that several workers in one process would block each other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from distkeras.arrays import ALIGNMENT, aligned_copy
from distkeras.backends.common.engine import Touched
from distkeras.backends.jax import internals
from distkeras.backends.jax.compiled import Compiled
from distkeras.backends.jax.cutting import Cut, host_call, variables_among, waits_inside
from distkeras.backends.jax.products import quicker


class Pausing(Compiled):
    """A wait inside a loop or a branch cannot be cut out. It stays a callback, and `waits_freely` is then False."""

    def __init__(self, function: Callable[..., list[Any]], touched: Touched) -> None:
        super().__init__(function, touched, eager=False)
        self._programs: dict[tuple[Any, ...], _Program] = {}
        self._call = self._run

    def rehearse(self, *arrays: np.ndarray) -> None:
        program = self._program(*self._arguments(arrays))
        self.waits_freely = not any(map(waits_inside, program.traced.jaxpr.eqns))

    def _run(self, kept: list[Any], others: list[Any], arguments: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = self._program(kept, others, arguments)([*kept, *others, *arguments])
        return outputs[: len(outputs) - len(kept)], outputs[len(outputs) - len(kept) :]

    def _outermost(self, *arguments: Any) -> Any:
        with internals.outermost():
            return self._pure(*arguments)

    def _program(self, kept: list[Any], others: list[Any], arguments: list[Any]) -> _Program:
        key = tuple((array.shape, array.dtype) for array in arguments)
        if key not in self._programs:
            traced = jax.make_jaxpr(self._outermost)(kept, others, arguments)
            self._programs[key] = _Program(traced, len(kept), self._options)
        return self._programs[key]


class _Stage(NamedTuple):
    """The values are named by their places in one list."""

    function: Callable[..., Sequence[Any]]
    arguments: list[int]
    results: list[int]
    done: list[int]  # what no later stage reads


class _Program:
    """A traced function whose first `kept` inputs are state, and whose last outputs are the new values of that.

    On a CPU, state that comes from the host stays in NumPy's memory, where XLA reads it.
    """

    def __init__(self, traced: Any, kept: int, options: dict[str, Any] | None) -> None:
        self.traced, whole, cut = traced, traced.jaxpr, Cut(traced.jaxpr)
        self._places: dict[int, int] = {}
        self._start: list[Any] = []
        self._placed(whole.invars)
        for place, value in zip(self._placed(whole.constvars), traced.consts, strict=True):
            self._start[place] = jnp.asarray(value)
        first = len(whole.outvars) - kept
        state = list(zip(whole.invars[:kept], whole.outvars[first:], strict=True))
        self._views = {place: cut.view(each) for place, each in enumerate(whole.outvars) if cut.stays(each)}
        sources = [self._views[i].source if i in self._views else each for i, each in enumerate(whole.outvars)]
        self._outputs, needed, made = self._placed(sources), dict.fromkeys(variables_among(sources)), set()
        self._stages: list[_Stage] = []
        lent = set(variables_among(each for call in whole.eqns if _is_on_device(call) for each in call.invars))
        for stretch in reversed(cut.stretches):
            if host_call(stretch[0]):
                (inputs, function), outputs = cut.operands(stretch[0]), stretch[0].outvars
            else:
                outputs = [each for equation in stretch for each in equation.outvars if each in needed]
                if not (equations := cut.computing(stretch, outputs)):
                    continue
                made.update(outputs)
                own = {each for equation in equations for each in equation.outvars}
                used = variables_among(each for equation in equations for each in equation.invars)
                inputs = [each for each in dict.fromkeys(used) if each not in own]
                fresh = set(map(id, outputs))
                spent = {old for old, new in state if old not in needed and id(new) in fresh}
                donated = [place for place, each in enumerate(inputs) if each in spent and each not in lent]
                plain = internals.as_function(whole, inputs, list(map(quicker, equations)), outputs)
                function = jax.jit(plain, donate_argnums=donated, compiler_options=options)
                if any(equation.effects for equation in equations):
                    function = partial(_with_its_effects, function)
            done = [each for each in dict.fromkeys(variables_among(inputs)) if each not in needed]
            self._stages.insert(0, _Stage(function, *map(self._placed, (inputs, outputs, done))))
            needed.update(dict.fromkeys(done))
        self._copied = [place for place in _not_their_own(state, made, first) if place not in self._views]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        values = inputs + self._start[len(inputs) :]
        for function, arguments, results, done in self._stages:
            for place, value in zip(results, function(*map(values.__getitem__, arguments)), strict=True):
                values[place] = value
            for place in done:
                values[place] = None
        outputs = [values[place] for place in self._outputs]
        for place, view in self._views.items():
            outputs[place] = view.of(outputs[place])
            if view.span.start * outputs[place].itemsize % ALIGNMENT:  # JAX would copy it for each use
                outputs[place] = aligned_copy(outputs[place])
        for place in self._copied:
            outputs[place] = jnp.array(outputs[place])
        return outputs

    def _placed(self, atoms: Sequence[Any]) -> list[int]:
        for each in atoms:
            if id(each) not in self._places:
                self._places[id(each)] = len(self._start)
                self._start.append(np.asarray(each.val, each.aval.dtype) if isinstance(each, Literal) else None)
        return [self._places[id(each)] for each in atoms]


def _is_on_device(equation: Any) -> bool:
    return bool((call := host_call(equation)) and call.on_device)


def _with_its_effects(function: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
    """An effect, such as recording a metric's update, must be over before another worker of the process runs."""
    results = function(*arguments)
    jax.effects_barrier()
    return results


def _not_their_own(state: Sequence[tuple[Any, Any]], made: set[Any], first: int) -> Iterator[int]:
    """The places of the new values that may share memory with something else, and so must not be updated in place."""
    seen = set()
    for place, (old, new) in enumerate(state, first):
        if isinstance(new, Literal) or new in seen or not (new is old or new in made):
            yield place
        else:
            seen.add(new)
