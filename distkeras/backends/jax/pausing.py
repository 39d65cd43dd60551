"""Compiles a function that waits for other workers, as one program for each stretch between two waits.

A callback from inside one program would cost more than a small model's step. It would also hold one of XLA's few
threads while it waits, so that several workers in one process would block each other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from distkeras.backends.common.engine import HostFunction, Touched
from distkeras.backends.jax import internals
from distkeras.backends.jax.compiled import Compiled


@dataclass(frozen=True, eq=False)
class HostCall:
    """A function of `Engine.on_host`. The traced program is cut wherever it calls one."""

    function: HostFunction
    results: Sequence[jax.ShapeDtypeStruct]

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        returned = self.function(*map(np.asarray, arrays))
        return [np.asarray(array, like.dtype) for array, like in zip(returned, self.results, strict=True)]


class Pausing(Compiled):
    """A wait inside a loop or a branch cannot be cut out. It stays a callback, and `waits_freely` is then False."""

    def __init__(self, function: Callable[..., list[Any]], touched: Touched) -> None:
        super().__init__(function, touched, eager=False)
        self._programs: dict[tuple[Any, ...], _Program] = {}
        self._call = self._run

    def rehearse(self, *arrays: np.ndarray) -> None:
        program = self._program(*self._arguments(arrays))
        self.waits_freely = not any(map(_waits_inside, program.traced.jaxpr.eqns))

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


class _Program:
    """A traced function whose first `kept` inputs are state, and whose last outputs are the new values of that."""

    def __init__(self, traced: Any, kept: int, options: dict[str, Any] | None) -> None:
        self.traced, whole = traced, traced.jaxpr
        self._constants = dict(zip(whole.constvars, map(jnp.asarray, traced.consts), strict=True))
        state = list(zip(whole.invars[:kept], whole.outvars[len(whole.outvars) - kept :], strict=True))
        needed, made = dict.fromkeys(_variables(whole.outvars)), set()
        self._stages: list[tuple[Callable[..., Sequence[Any]], list[Any], list[Any], list[Any]]] = []
        for stretch in reversed(list(_stretches(whole.eqns))):
            own = {variable for equation in stretch for variable in equation.outvars}
            if function := _host_call(stretch[0]):
                inputs, outputs = stretch[0].invars, stretch[0].outvars
            else:
                used = _variables([each for equation in stretch for each in equation.invars])
                inputs = [each for each in dict.fromkeys(used) if each not in own]
                outputs = [each for each in needed if each in own]
                made.update(outputs)
                spent = {old for old, new in state if old not in needed and not isinstance(new, Literal) and new in own}
                donated = [place for place, each in enumerate(inputs) if each in spent]
                plain = internals.as_function(whole, inputs, stretch, outputs)
                function = jax.jit(plain, donate_argnums=donated, compiler_options=options)
                if any(equation.effects for equation in stretch):
                    function = partial(_with_its_effects, function)
            done = [each for each in dict.fromkeys(_variables(inputs)) if each not in needed]
            self._stages.insert(0, (function, inputs, outputs, done))
            needed.update(dict.fromkeys(done))
        self._copied = list(_not_their_own(state, made, len(whole.outvars) - kept))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        whole = self.traced.jaxpr
        values = self._constants | dict(zip(whole.invars, inputs, strict=True))

        def read(variable: Any) -> Any:
            return np.asarray(variable.val, variable.aval.dtype) if isinstance(variable, Literal) else values[variable]

        for function, arguments, results, done in self._stages:
            values.update(zip(results, function(*map(read, arguments)), strict=True))
            for variable in done:
                del values[variable]
        outputs = list(map(read, whole.outvars))
        for place in self._copied:
            outputs[place] = jnp.array(outputs[place])
        return outputs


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


def _stretches(equations: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield each host call by itself, and the equations between them together."""
    stretch: list[Any] = []
    for equation in equations:
        if _host_call(equation):
            yield from filter(None, [stretch, [equation]])
            stretch = []
        else:
            stretch.append(equation)
    if stretch:
        yield stretch


def _host_call(equation: Any) -> Any:
    return function if isinstance(function := internals.callback_of(equation), HostCall) else None


def _waits_inside(equation: Any) -> bool:
    inner = [each for program in internals.inner_programs(equation) for each in program.eqns]
    return any(_host_call(each) or _waits_inside(each) for each in inner)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [each for each in atoms if not isinstance(each, Literal)]
