"""Moves the trainable weights into and out of a model's variables, where they stay from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from keras import ops

from distkeras.backends.common.engine import Compiled, Engine, Spec, Touched
from distkeras.model.layout import FlatLayout

Arrays = list[np.ndarray]


class Training(Protocol):
    def __call__(self, start: np.ndarray | None, reads: bool, *arrays: np.ndarray) -> tuple[Arrays, Arrays]:
        """Load `start`, if it is given, and call a function. Returns its results, and the weights if it `reads`."""


class HeldWeights:
    """The weights come in as one flat array. They go out by variable, which copies nothing on TensorFlow's CPU."""

    def __init__(self, engine: Engine, layout: FlatLayout, *, eager: bool) -> None:
        self._engine, self.layout, self._eager = engine, layout, eager

    def load(self, weights: np.ndarray) -> None:
        self._loader(weights)

    def read(self) -> Arrays:
        return self._typed(self._reader())

    def training(self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched) -> Training:
        """Compile a function that steps the weights."""
        if self._engine.has_slow_calls and not self._eager:
            return self._in_one_call(function, specs, touched)
        compiled = self._compiled(function, specs, touched)

        def call(start: np.ndarray | None, reads: bool, *arrays: np.ndarray) -> tuple[Arrays, Arrays]:
            if start is not None:
                self.load(start)
            return compiled(*arrays), self.read() if reads else []

        return call

    def _in_one_call(self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched) -> Training:
        dtype, count = self.layout.dtype, len(self.layout.variables)

        def joined(flags: Any, start: Any, *arguments: Any) -> list[Any]:
            ops.cond(flags[0] > 0, lambda: self._assign(start), list)
            results = function(*arguments)
            return [*ops.cond(flags[1] > 0, self._values, lambda: [ops.zeros([0], dtype)] * count), *results]

        compiled = self._compiled(joined, [((2,), "int32"), ((None,), dtype), *specs], touched)

        def call(start: np.ndarray | None, reads: bool, *arrays: np.ndarray) -> tuple[Arrays, Arrays]:
            flags = np.array([start is not None, reads], np.int32)
            results = compiled(flags, np.zeros(1, dtype) if start is None else start, *arrays)
            return results[count:], results[:count] if reads else []

        return call

    @cached_property
    def _loader(self) -> Compiled:
        specs = [((self.layout.size,), self.layout.dtype)]
        return self._compiled(self._assign, specs, Touched(self.layout.variables, []))

    @cached_property
    def _reader(self) -> Compiled:
        return self._compiled(self._values, [], Touched([], self.layout.variables))

    def _compiled(self, function: Callable[..., list[Any]], specs: Sequence[Spec], touched: Touched) -> Compiled:
        return self._engine.compiled(function, specs, touched, xla=False, eager=self._eager)

    def _assign(self, weights: Any) -> list[Any]:
        self._engine.load_copy(self.layout, weights)
        return []

    def _values(self) -> list[Any]:
        return [self._engine.join(FlatLayout([each], self.layout.dtype)) for each in self.layout.variables]

    def _typed(self, arrays: Arrays) -> Arrays:
        """JAX may have no float64."""
        return [array.astype(self.layout.dtype, copy=False) for array in arrays]
