"""A learning rate that suits one worker, raised for many. It is changed in the workers' own optimizers alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.errors import ModelError
from distkeras.model.inspection import overrides
from distkeras.model.optimizers import internals
from distkeras.model.optimizers.lr_constants import Growth
from distkeras.model.optimizers.traits import leaf_optimizers, stock_name
from distkeras.model.variables import as_array

_LONGEST_WARM_UP = 500.0  # steps; a run that is to be stopped early may be planned for very many
_MOST_STEPS = 2**31 - 1  # that every backend's counts can hold


@dataclass(frozen=True)
class Scaling:
    """One run's factor on the rate. It rises in a line to its peak, stays there, and falls to 1 by the last step."""

    growth: Growth
    workers: float  # with a `global_batch_size`, how many batches of the default size that holds
    epochs: int

    def warm_up(self, steps: Any) -> Any:
        """For how many steps the factor rises, in a run of that many `steps`."""
        return ops.minimum(ops.maximum(self.growth.warm_up * steps, 1.0), _LONGEST_WARM_UP)

    def cool_down(self, steps: Any) -> Any:
        return ops.maximum(self.growth.cool_down * steps, 1.0)

    def peaks(self, optimizer: keras.Optimizer) -> tuple[float, float]:
        """The highest factor for most weights, and that for embeddings."""
        power = self.growth.sgd if isinstance(optimizer, keras.optimizers.SGD) else self.growth.adaptive
        is_divisible = stock_name(optimizer) not in (None, "Nadam")  # Nadam counts each call of its update as a step
        return self.workers**power, self.workers ** (max(power, self.growth.embeddings) if is_divisible else power)

    def factor(self, peak: float, step: Any, steps: Any) -> Any:
        """The factor at a `step`, which counts from 0, in a run of that many `steps`. Both are tensors."""
        left, step, steps = (ops.cast(each, "float32") for each in (steps - 1 - step, step, steps))
        rising = 1 + (peak - 1) * ops.clip(step / self.warm_up(steps), 0.0, 1.0)
        return ops.minimum(rising, 1 + (peak - 1) * ops.clip(left / self.cool_down(steps), 0.0, 1.0))

    def apply(self, model: keras.Model, optimizers: Sequence[Any], embeddings: Sequence[keras.Variable]) -> ScaledRate:
        """Scale the rates of a replica's optimizers, in place."""
        return ScaledRate(self, model, optimizers, embeddings)


class ScaledRate:
    """The scaling in one replica. Its worker tells it where the run is.

    The length of a run is known only once the rows are read, and an optimizer's own count can part from the run's: a
    worker may run out of rows, and a step may apply an optimizer twice or not at all. So each optimizer gets a variable
    for its place, and its count matters only within the steps that were last given to `place`.
    """

    def __init__(
        self, scaling: Scaling, model: keras.Model, optimizers: Sequence[Any], embeddings: Sequence[keras.Variable]
    ) -> None:
        self._scaling, leaves = scaling, leaf_optimizers(*optimizers)
        self._places: list[tuple[keras.Variable, keras.Variable]] = []  # with each optimizer's count
        # Whether every step adds exactly one to the count. Loss scaling leaves out a step that overflows.
        self.counts_steps = leaves == [model.optimizer] and not overrides(model, "train_step")
        self.embeddings_apart = False  # whether they have a rate of their own
        for leaf in leaves:
            count = internals.step_counter(leaf)
            place = leaf.add_variable((3,), dtype=count.dtype, name="place_in_run")
            self._places.append((count, place))
            most, of_embeddings = scaling.peaks(leaf)
            factor = partial(self._factor_now, count, place)
            internals.scale_rate(leaf, partial(factor, most))
            if embeddings and of_embeddings != most:
                internals.scale_steps_of(leaf, embeddings, partial(_ratio, factor, of_embeddings, most))
                self.embeddings_apart = True

    def place(self, steps: range, epoch_steps: int) -> None:
        """The next steps are those of the run, counted from the start of its first epoch."""
        total = min(self._scaling.epochs * epoch_steps, _MOST_STEPS)
        for count, place in self._places:
            place.assign(np.array([steps.start - int(as_array(count)), steps.stop - 1, total], place.dtype))

    def _factor_now(self, count: keras.Variable, place: keras.Variable, peak: float) -> Any:
        shift, last, total = ops.unstack(place.value, 3)
        return self._scaling.factor(peak, ops.minimum(count.value + shift, last), total)


def check_scalable(*optimizers: keras.Optimizer) -> None:
    """Ftrl makes its weights anew from the rate, so a change of that would scale them."""
    kinds = keras.optimizers
    for leaf in leaf_optimizers(*optimizers):
        if isinstance(leaf, kinds.Ftrl) or not (stock_name(leaf) or isinstance(leaf, kinds.SGD | kinds.Adam)):
            raise ModelError(
                f"There is no rule for scaling the learning rate of {type(leaf).__name__}. Leave "
                "`scale_learning_rate` out, and set the rate yourself."
            )


def _ratio(factor: Callable[[float], Any], peak: float, other: float) -> Any:
    return factor(peak) / factor(other)
