"""Changes that some trainers make to the momentum of the workers' optimizer."""

from __future__ import annotations

import keras

from distkeras.errors import ModelError
from distkeras.model.optimizers import internals
from distkeras.model.optimizers.traits import leaf_optimizers, stock_name

SWITCHED_OFF = "the workers' own momentum off (`worker_momentum=True` keeps it)"
_optimizers = keras.optimizers
_WITH_BETA_1 = (_optimizers.Adam, _optimizers.Adamax, _optimizers.Nadam, _optimizers.Lamb)  # AdamW is an Adam
_WITH_MOMENTUM = (_optimizers.SGD, _optimizers.RMSprop)


def without_momentum(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Switch the first moment off, and keep the size of a step as it was in the steady state."""
    for leaf in leaf_optimizers(optimizer):
        if isinstance(leaf, _WITH_BETA_1):
            leaf.beta_1 = 0.0
        elif isinstance(leaf, _WITH_MOMENTUM) and 0 < leaf.momentum < 1:
            internals.scale_steps(leaf, 1 / (1 - leaf.momentum))
            leaf.momentum = 0.0
    return optimizer


def with_nesterov(optimizer: keras.Optimizer, momentum: float) -> keras.Optimizer:
    """SGD with Nesterov momentum for SGD; Nadam, which is Adam with Nesterov momentum, for Adam."""
    if isinstance(optimizer, _optimizers.LossScaleOptimizer):
        inner = with_nesterov(optimizer.inner_optimizer, momentum)
        return type(optimizer)(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    config = optimizer.get_config()
    if stock_name(optimizer) == "SGD":
        return _optimizers.SGD.from_config({**config, "momentum": float(momentum), "nesterov": True})
    if stock_name(optimizer) in ("Adam", "AdamW", "Nadam"):
        config.pop("amsgrad", None)
        return _optimizers.Nadam.from_config({**config, "beta_1": momentum})
    raise ModelError(
        f"EAMSGD cannot give Nesterov momentum to {type(optimizer).__name__}. Use SGD, Adam, AdamW or Nadam, "
        "or train with AEASGD, which takes any optimizer."
    )
