"""A learning rate that suits one worker, raised for many. It is changed in the workers' own optimizers alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
from keras import ops

from distkeras.errors import ModelError
from distkeras.model.optimizers import internals
from distkeras.model.optimizers.lr_constants import Growth
from distkeras.model.optimizers.traits import leaf_optimizers, stock_name

_LONGEST_WARM_UP = 500  # steps; a run that is to be stopped early may be planned for very many


@dataclass(frozen=True)
class Scaling:
    """One run's factor on the rate. It rises in a line to its peak, stays there, and falls to 1 by the last step."""

    growth: Growth
    workers: int
    steps: int  # of a worker, in the whole run
    origins: Sequence[int]  # for each leaf optimizer, its count of steps at the run's first

    @property
    def warm_up(self) -> float:
        return min(max(self.growth.warm_up * self.steps, 1), _LONGEST_WARM_UP)

    @property
    def cool_down(self) -> float:
        return max(self.growth.cool_down * self.steps, 1)

    def peaks(self, optimizer: keras.Optimizer) -> tuple[float, float]:
        """The highest factor for most weights, and that for embeddings."""
        power = self.growth.sgd if isinstance(optimizer, keras.optimizers.SGD) else self.growth.adaptive
        is_divisible = stock_name(optimizer) not in (None, "Nadam")  # Nadam counts each call of its update as a step
        return self.workers**power, self.workers ** (max(power, self.growth.embeddings) if is_divisible else power)

    def factor(self, peak: float, step: Any) -> Any:
        """The factor at a `step`, which counts from 0 and may be a tensor."""
        start, step = self.workers**self.growth.start, ops.cast(step, "float32")
        rising = start + (peak - start) * ops.clip(step / self.warm_up, 0.0, 1.0)
        return ops.minimum(rising, 1 + (peak - 1) * ops.clip((self.steps - 1 - step) / self.cool_down, 0.0, 1.0))

    def apply(self, leaves: Sequence[keras.Optimizer], embeddings: Sequence[keras.Variable]) -> bool:
        """Scale the optimizers' rates in place. Returns whether the embeddings have a rate of their own."""
        apart = False
        for leaf, origin in zip(leaves, self.origins, strict=True):
            most, of_embeddings = self.peaks(leaf)
            factor = partial(self._factor_now, leaf, origin)
            internals.scale_rate(leaf, partial(factor, most))
            if embeddings and of_embeddings != most:
                internals.scale_steps_of(leaf, embeddings, partial(_ratio, factor, of_embeddings, most))
                apart = True
        return apart

    def _factor_now(self, optimizer: keras.Optimizer, origin: int, peak: float) -> Any:
        return self.factor(peak, internals.step_counter(optimizer).value - origin)


def check_scalable(*optimizers: keras.Optimizer) -> None:
    """Ftrl makes its weights anew from the rate, so a change of that would scale them."""
    kinds = keras.optimizers
    for leaf in leaf_optimizers(*optimizers):
        if isinstance(leaf, kinds.Ftrl) or not (stock_name(leaf) or isinstance(leaf, kinds.SGD | kinds.Adam)):
            raise ModelError(
                f"There is no rule for scaling the learning rate of {type(leaf).__name__}. Leave "
                "`scale_learning_rate` and `gentle_start` out, and set the rate yourself."
            )


def _ratio(factor: Callable[[float], Any], peak: float, other: float) -> Any:
    return factor(peak) / factor(other)
