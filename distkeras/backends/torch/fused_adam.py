"""Adam's step in place. Keras allocates five copies of the weights for it, and makes a tensor of every constant."""

from __future__ import annotations

from functools import partial
from typing import Any

import keras
import numpy as np
import torch

from distkeras.model import internals
from distkeras.model.optimizers.internals import adam_moments, wrap_update
from distkeras.model.optimizers.traits import plain_adams


def fuse(*optimizers: keras.Optimizer) -> bool:
    """Change a worker's own optimizers in place, where they are plain Adam or AdamW. Returns whether any is."""
    adams = plain_adams(*optimizers)
    for adam in adams:
        wrap_update(adam, partial(_update, adam))
    return bool(adams)


def _update(adam: keras.optimizers.Adam, usual: Any, gradients: list[Any], variables: list[Any], rate: Any) -> None:
    """On a GPU Keras's update is used, as the host would have to wait here for the rate and the count of steps."""
    if internals.is_stateless() or not all(each.dtype == "float32" and each.value.is_cpu for each in variables):
        usual(gradients, variables, rate)
        return
    with torch.no_grad():
        step, betas = np.float32(_number(adam.iterations) + 1), np.array([adam.beta_1, adam.beta_2], np.float32)
        warmth = 1 - betas**step  # rounded as Keras does
        alpha = _number(rate) * float(np.sqrt(warmth[1]) / warmth[0])
        least = (adam.epsilon * 2**-26) ** 2  # its root is lost beside epsilon, and the root of 0 is slow to take
        for gradient, variable in zip(gradients, variables, strict=True):
            first, second = (moment.value for moment in adam_moments(adam, variable))
            first.lerp_(gradient, 1 - adam.beta_1)
            second.mul_(adam.beta_2).addcmul_(gradient, gradient, value=1 - adam.beta_2)
            variable.value.addcdiv_(first, second.clamp_min(least).sqrt_().add_(adam.epsilon), value=-alpha)


def _number(scalar: Any) -> float:
    """The value of a variable, a tensor or a plain number."""
    return float(getattr(scalar, "value", scalar))
