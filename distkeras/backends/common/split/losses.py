"""Changes each term of a worker's loss so that the terms' mean over the workers, by rows, is the combined batch's.

A compiled loss is a sum over a divisor: the rows, the valid positions under a mask, the total sample weight, or 1.
A worker's part of the combined loss is its own loss times its fraction of that divisor. A loss that is no such sum is
given the combined batch instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial, reduce
from itertools import count
from operator import mul
from typing import Any

import keras
from keras import ops

from distkeras.backends.common.split.gathering import Gatherer
from distkeras.model import internals
from distkeras.model.gathering import gathering_with
from distkeras.model.inspection import overrides, patched
from distkeras.model.step import Split

Total = Callable[[int, Any], Any]  # from a compiled loss's place and this worker's divisor, to the sum of all workers'


class Divisor(Enum):
    ROWS = auto()
    MEASURED = auto()  # depends on the values in the batch
    NONE = auto()


class LossTerms:
    """A model's compiled losses, those that its layers add, and its `compute_loss`."""

    def __init__(self, model: keras.Model, split: Split, wide: str) -> None:
        self._model, self._split, self._wide = model, split, wide
        self._has_all_rows = False

    def divisors(self, data: tuple[Any, ...]) -> Any:
        """Each compiled loss's divisor, ahead of the step. A compiler prunes what the masks do not depend on."""
        measured = [ops.zeros((), self._wide) for _ in internals.compiled_losses(self._model)]

        def record(index: int, loss: keras.Loss, *arguments: Any) -> Any:
            measured[index] = ops.cast(divisor_of(loss, arguments, self._wide)[1], self._wide)
            return ops.zeros((), loss.dtype)

        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        with internals.intercepted_losses(self._model, record):
            internals.total_loss(self._model, x, y, internals.forward(self._model, x, False), weight, False)
        return ops.stack(measured)

    @contextmanager
    def weighted(self, fraction: Any, total: Total, gatherer: Gatherer | None = None) -> Iterator[None]:
        """Inside, the terms are changed for a worker that has that fraction of the rows."""
        model, split, layers = self._model, self._split, internals.all_layers(self._model)
        fraction = fraction + ops.cast(fraction <= 0, fraction.dtype)  # stand-in rows count for nothing later
        with ExitStack() as stack:
            stack.enter_context(internals.intercepted_losses(model, partial(self._compiled, fraction, total, gatherer)))
            for place in {place for place, _ in split.added_powers}:
                add = partial(self._add, layers[place].add_loss, place, count(), fraction)
                stack.enter_context(patched(layers[place], "add_loss", add))
            if gatherer and split.compute_loss_gets != "own rows":
                stack.enter_context(
                    patched(model, "compute_loss", partial(self._computed, model.compute_loss, gatherer))
                )
            yield

    def _compiled(
        self, fraction: Any, total: Total, gatherer: Gatherer | None, index: int, loss: keras.Loss, *arguments: Any
    ) -> Any:
        if self._has_all_rows:
            return loss(*arguments)
        if gatherer and index in self._split.gathered_losses:
            with gathering_with(None):
                return loss(*gatherer.rows(arguments, alike=True))
        if loss.reduction in ("sum", "none", None) or self._split.measures:
            divisor, own = divisor_of(loss, arguments, self._wide)
            if divisor is not Divisor.ROWS:
                part = ops.divide_no_nan(own, total(index, own)) if divisor is Divisor.MEASURED else 1
                return _times(loss(*arguments), part / fraction)
        return loss(*arguments)

    def _add(self, add: Callable[[Any], None], place: int, calls: Iterator[int], fraction: Any, loss: Any) -> None:
        for term in keras.tree.flatten(loss):
            power = self._split.added_powers.get((place, next(calls)), 1)
            term = term if "float" in keras.backend.standardize_dtype(term.dtype) else ops.cast(term, "float32")
            add(term * ops.cast(fraction ** (power - 1), term.dtype))

    def _computed(self, compute: Callable[..., Any], gatherer: Gatherer, /, *args: Any, **kwargs: Any) -> Any:
        keeps_x = self._split.compute_loss_gets == "gathered outputs"
        first, rest = (args[:1], args[1:]) if keeps_x else ((), args)
        named = {"x": kwargs.pop("x")} if keeps_x and "x" in kwargs else {}
        rest, kwargs = gatherer.rows((rest, kwargs), alike=True)
        self._has_all_rows = True
        try:
            with gathering_with(None):
                return compute(*first, *rest, **named, **kwargs)
        finally:
            self._has_all_rows = False


def unreduced(loss: keras.Loss, y_true: Any, y_pred: Any, weight: Any) -> Any:
    """The values that the loss would reduce."""
    if overrides(loss, "__call__"):
        return ops.convert_to_tensor(loss(y_true, y_pred, weight))
    converted = keras.tree.map_structure(partial(ops.convert_to_tensor, dtype=loss.dtype), (y_true, y_pred))
    return loss.call(*converted)


def divisor_of(loss: keras.Loss, arguments: Sequence[Any], wide: str) -> tuple[Divisor, Any]:
    """What kind of divisor the loss has, and its value if that must be measured."""
    y_true, y_pred, weight = arguments
    if overrides(loss, "__call__") or not (values := unreduced(loss, y_true, y_pred, weight)).ndim:
        return Divisor.ROWS, 0
    if loss.reduction in ("sum", "none", None):
        return Divisor.NONE, 0
    counted = [ops.cast(mask, wide) for mask in map(internals.mask_of, (y_pred, values)) if mask is not None]
    if loss.reduction == "mean_with_sample_weight" and weight is not None:
        counted.append(ops.cast(weight, wide))
    if not counted:
        return Divisor.ROWS, 0
    rank = max(part.ndim for part in counted)
    product = reduce(mul, (part[(..., *[None] * (rank - part.ndim))] for part in counted))
    return Divisor.MEASURED, ops.stop_gradient(ops.cast(ops.sum(product), wide))


def _times(value: Any, factor: Any) -> Any:
    scaled = value * ops.cast(factor, value.dtype)
    # An unreduced loss is summed for its gradient, but averaged for the log.
    return scaled + ops.stop_gradient(value - scaled) if value.ndim else scaled
