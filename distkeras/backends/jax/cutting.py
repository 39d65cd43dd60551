"""Cuts a traced program at its calls of the host, and decides in which stretch each equation runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from distkeras.backends.common.engine import DeviceFunction
from distkeras.backends.jax import internals

_FREE = ("broadcast_in_dim", "iota")  # XLA fuses these into what reads them


@dataclass(frozen=True, eq=False)
class HostCall:
    """A function of `Engine.on_host`. The traced program is cut wherever it calls one.

    The function does not get the first `anchors` of the operands. A call that has any comes as soon as its operands
    exist and earlier effects are over. Any other waits for all that was traced before it.
    """

    function: DeviceFunction
    results: Sequence[jax.ShapeDtypeStruct]
    anchors: int = 0
    on_device: bool = False  # whether the function takes JAX's arrays, and may return such. It may also keep them

    def __call__(self, *arrays: Any) -> list[Any]:
        convert = jnp.asarray if self.on_device else np.asarray
        returned = self.function(*map(convert, arrays))
        return [convert(array, like.dtype) for array, like in zip(returned, self.results, strict=True)]


class View(NamedTuple):
    """Consecutive values of a variable of the program, in some shape. NumPy gives those without a copy."""

    source: Any
    span: slice
    shape: tuple[int, ...]

    def of(self, value: Any) -> np.ndarray:
        return np.asarray(value).ravel()[self.span].reshape(self.shape)


class Cut:
    """A program as `stretches`: each host call by itself, and the equations between two of them together."""

    def __init__(self, program: Any) -> None:
        self._equations = program.eqns
        self._makers = {each: place for place, equation in enumerate(program.eqns) for each in equation.outvars}
        effects = [place for place, equation in enumerate(program.eqns) if equation.effects]
        self._waiting = set(self._with_sources([*effects, *self._places(program.outvars)], lambda _: True))
        self.stretches: list[list[Any]] = []
        for place, equation in enumerate(program.eqns):
            if call := host_call(equation):
                counts = _has_effects if call.anchors else lambda each: not _is_view(each)
                earlier = [other for other in self._waiting if other < place and counts(program.eqns[other])]
                operands = self._places([*equation.invars[: call.anchors], *self.operands(equation)[0]])
                self.stretches += filter(None, [self._take([*earlier, *operands]), [equation]])
                self._waiting.remove(place)
        self._end(self._take([*effects, *self._places(each for each in program.outvars if not self.stays(each))]))

    def view(self, atom: Any) -> View:
        source, start = atom, 0
        while (maker := self._maker(source)) and _is_view(maker):
            start += maker.params["start_indices"][0] if maker.primitive.name == "slice" else 0
            source = maker.invars[0]
        return View(source, slice(start, start + math.prod(atom.aval.shape)), atom.aval.shape)

    def operands(self, equation: Any) -> tuple[list[Any], Callable[..., Sequence[Any]]]:
        """The values that a host call reads, and the function that makes the call with them."""
        call = host_call(equation)
        assert call is not None
        operands = equation.invars[call.anchors :]
        if not _shares_memory(call):
            return operands, call
        views = list(map(self.view, operands))
        return [view.source for view in views], lambda *sources: call(*map(View.of, views, sources))

    def stays(self, atom: Any) -> bool:
        """Whether it is a view of what the host has returned, which XLA can read where it is."""
        maker = self._maker(self.view(atom).source)
        return bool(maker and (call := host_call(maker)) and _shares_memory(call))

    def computing(self, stretch: Sequence[Any], outputs: Iterable[Any]) -> list[Any]:
        """The equations that give those outputs of a stretch, and its effects.

        They include the free equations of earlier stretches that it needs, whose results thus never take memory.
        """
        own = set(map(id, stretch))
        effects = [place for place, each in enumerate(self._equations) if each.effects and id(each) in own]

        def belongs(place: int) -> bool:
            equation = self._equations[place]
            return id(equation) in own or _is_view(equation) or equation.primitive.name in _FREE

        return [self._equations[place] for place in self._with_sources([*effects, *self._places(outputs)], belongs)]

    def _end(self, rest: list[Any]) -> None:
        """What is left, such as the metrics, gets a stretch of its own only if it must follow the last host calls."""
        compiled = [number for number, stretch in enumerate(self.stretches) if not host_call(stretch[0])]
        if compiled and not any(map(_has_effects, rest)):
            later = {each for [call] in self.stretches[compiled[-1] + 1 :] for each in call.outvars}
            read = variables_among(self.view(each).source for equation in rest for each in equation.invars)
            if later.isdisjoint(read):
                self.stretches[compiled[-1]] += rest
                return
        if rest:
            self.stretches.append(rest)

    def _take(self, places: Iterable[int]) -> list[Any]:
        """Those equations and all that they follow from, unless they are in a stretch already."""
        taken = self._with_sources(places, self._waiting.__contains__)
        self._waiting.difference_update(taken)
        return [self._equations[place] for place in taken]

    def _with_sources(self, places: Iterable[int], belongs: Callable[[int], bool]) -> list[int]:
        found, unseen = set(), list(places)
        while unseen:
            if (place := unseen.pop()) not in found and belongs(place):
                found.add(place)
                unseen += self._places(self._equations[place].invars)
        return sorted(found)

    def _places(self, atoms: Iterable[Any]) -> list[int]:
        return [self._makers[each] for each in variables_among(atoms) if each in self._makers]

    def _maker(self, atom: Any) -> Any:
        return next((self._equations[place] for place in self._places([atom])), None)


def host_call(equation: Any) -> HostCall | None:
    callback = internals.callback_of(equation)
    return callback if isinstance(callback, HostCall) else None


def waits_inside(equation: Any) -> bool:
    inner = [each for program in internals.inner_programs(equation) for each in program.eqns]
    return any(host_call(each) or waits_inside(each) for each in inner)


def variables_among(atoms: Iterable[Any]) -> list[Any]:
    return [each for each in atoms if not isinstance(each, Literal)]


def _shares_memory(call: HostCall) -> bool:
    return jax.default_backend() == "cpu" and not call.on_device


def _has_effects(equation: Any) -> bool:
    return bool(equation.effects)


def _is_view(equation: Any) -> bool:
    match equation.primitive.name:
        case "reshape":
            return equation.params["dimensions"] is None
        case "slice":
            return equation.invars[0].aval.ndim == 1 and equation.params["strides"] in (None, (1,))
        case name:
            return name in ("squeeze", "stop_gradient", "copy")
