"""Weights each replica's loss so that the replicas' gradients add up to that of the combined batch.

A Keras loss is a sum over a divisor: the rows, the valid positions under a mask, the total sample weight,
or 1. A replica's part of the combined loss is its own loss times its fraction of that divisor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from functools import reduce
from operator import mul
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.model import internals
from distkeras.model.inspection import is_from_keras, overrides


class Divisor(Enum):
    ROWS = auto()
    MEASURED = auto()  # depends on the values in the batch
    NONE = auto()


class LossTerms:
    """The compiled losses of a model. Regularizers and `add_loss` count by rows."""

    def __init__(self, model: keras.Model, wide: str) -> None:
        self._model, self._wide = model, wide
        self.divisors: dict[int, Divisor] = {}  # filled in by tracing `measure`
        self._opaque: set[str] = set()
        internals.sums_activity()

    @property
    def need_measuring(self) -> bool:
        return Divisor.MEASURED in self.divisors.values()

    def measure(self, data: tuple[Any, ...]) -> Any:
        """Each term's divisor for a batch. A compiler prunes what the masks do not depend on."""
        measured = []

        def record(index: int, loss: keras.Loss, y_true: Any, y_pred: Any, weight: Any) -> Any:
            self.divisors[index], value = self._divisor(loss, y_true, y_pred, weight)
            measured.append(ops.cast(value, self._wide))
            return ops.zeros((), loss.dtype)

        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        with internals.intercepted_losses(self._model, record):
            internals.total_loss(self._model, x, y, internals.forward(self._model, x, False), weight, False)
        return ops.stack(measured) if measured else ops.zeros([0], self._wide)

    def factors(self, fraction: float, own: np.ndarray | None, total: np.ndarray | None) -> np.ndarray:
        """For `scaled`: each term's fraction of its divisor, relative to the replica's `fraction` of the rows."""
        factors = np.ones(len(self.divisors))
        for index, divisor in self.divisors.items():
            if divisor is Divisor.NONE:
                factors[index] = 1 / fraction
            elif divisor is Divisor.MEASURED and own is not None and total is not None:
                factors[index] = own[index] / total[index] / fraction if total[index] else 0
        return factors

    def scaled(self, factors: Any, fraction: Any) -> AbstractContextManager[None]:
        """Multiply each term by its factor. The mean over rows of the logged loss is then Keras's too."""

        def scale(index: int, loss: Callable[..., Any], *arguments: Any) -> Any:
            value = loss(*arguments)
            if self.divisors.get(index, Divisor.ROWS) is Divisor.ROWS:
                return value
            return _times(value, factors[index])

        return self._changed(scale, fraction)

    def weighted(self, fraction: Any, total: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Like `scaled`, for a step that can ask for the `total` over the replicas as it goes."""

        def weigh(index: int, loss: keras.Loss, *arguments: Any) -> Any:
            divisor, own = self._divisor(loss, *arguments)
            if divisor is Divisor.ROWS:
                return loss(*arguments)
            part = ratio(own, total(own)) if divisor is Divisor.MEASURED else ops.ones((), self._wide)
            return _times(loss(*arguments), ratio(part, fraction))

        return self._changed(weigh, fraction)

    @contextmanager
    def _changed(self, term: Callable[..., Any], fraction: Any) -> Iterator[None]:
        with (
            internals.intercepted_losses(self._model, term),
            internals.dividing_activity(self._model, lambda _: ops.where(fraction > 0, fraction, 1.0)),
        ):
            yield

    def warnings(self) -> list[str]:
        """Name the losses whose divisor is unknown. Call this after the training step has been traced."""
        opaque = set(self._opaque)
        if overrides(self._model, "compute_loss"):
            opaque.add("the model's own `compute_loss`")
        for layer in internals.all_layers(self._model):
            if internals.has_added_loss(layer) and not (is_from_keras(type(layer)) or layer.activity_regularizer):
                opaque.add(f"the `add_loss` of layer {layer.name!r}")
        return [
            f"AllReduce takes {term} to be a mean over rows. If it is not, the result differs from what Keras "
            "gives on the combined batch."
            for term in sorted(opaque)
        ]

    def _divisor(self, loss: keras.Loss, y_true: Any, y_pred: Any, weight: Any) -> tuple[Divisor, Any]:
        if overrides(loss, "__call__"):
            self._opaque.add(f"the loss {loss.name!r}, which has its own `__call__`,")
            return Divisor.ROWS, 0
        values = loss.call(*keras.tree.map_structure(lambda t: ops.cast(t, loss.dtype), (y_true, y_pred)))
        masks = [mask for mask in map(internals.mask_of, (y_pred, values)) if mask is not None]
        if values.ndim == 0:
            if not is_from_keras(getattr(loss, "fn", type(loss))):  # the check before a run sees through Keras's own
                self._opaque.add(f"the loss {loss.name!r}, which gives one number for a whole batch,")
            return Divisor.ROWS, 0
        if loss.reduction in ("sum", "none", None):
            return Divisor.NONE, 0
        counted = [ops.cast(mask, self._wide) for mask in masks]
        if loss.reduction == "mean_with_sample_weight" and weight is not None:
            counted.append(ops.cast(weight, self._wide))
        if not counted:
            return Divisor.ROWS, 0
        rank = max(part.ndim for part in counted)
        product = reduce(mul, (part[(..., *[None] * (rank - part.ndim))] for part in counted))
        return Divisor.MEASURED, ops.stop_gradient(ops.cast(ops.sum(product), self._wide))


def ratio(part: Any, whole: Any) -> Any:
    """`part / whole`, or 0 where `whole` is 0."""
    return part / (whole + ops.cast(whole == 0, whole.dtype)) * ops.cast(whole != 0, whole.dtype)


def _times(value: Any, factor: Any) -> Any:
    scaled = value * ops.cast(factor, value.dtype)
    # An unreduced loss is summed for its gradient, but averaged for the log.
    return scaled + ops.stop_gradient(value - scaled) if value.ndim else scaled
