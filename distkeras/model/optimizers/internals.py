"""Uses of Keras's optimizers beyond their public interface."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras


def built_for(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables) if optimizer.built else []


def rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """The learning rate, unless it is a schedule."""
    return optimizer._learning_rate if isinstance(optimizer._learning_rate, keras.Variable) else None


def scale_steps(optimizer: keras.Optimizer, factor: float) -> None:
    """Lengthen each step as a higher rate would, whatever sets the rate, but leave weight decay alone."""
    update = optimizer._backend_update_step
    vars(optimizer)["_backend_update_step"] = lambda gradients, weights, rate: update(gradients, weights, rate * factor)


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The count of steps. Unlike `iterations`, it includes those that only accumulate."""
    return optimizer._iterations


def scale_rate(optimizer: keras.Optimizer, factor: Callable[[], Any]) -> None:
    """Multiply the learning rate, whatever a schedule or a callback makes it, and for weight decay too."""
    rate = optimizer._get_current_learning_rate
    vars(optimizer)["_get_current_learning_rate"] = lambda: _times(rate(), factor())


def scale_steps_of(optimizer: keras.Optimizer, weights: Sequence[keras.Variable], factor: Callable[[], Any]) -> None:
    update, chosen = optimizer._backend_update_step, set(map(id, weights))

    def in_two_parts(gradients: list[Any], variables: list[Any], rate: Any) -> None:
        for is_chosen in (False, True):
            if places := [place for place, each in enumerate(variables) if (id(each) in chosen) == is_chosen]:
                own_rate = _times(rate, factor()) if is_chosen else rate
                update([gradients[place] for place in places], [variables[place] for place in places], own_rate)

    vars(optimizer)["_backend_update_step"] = in_two_parts


def _times(rate: Any, factor: Any) -> Any:
    rate = keras.ops.convert_to_tensor(rate)
    return rate * keras.ops.cast(factor, rate.dtype)


def adam_moments(adam: keras.optimizers.Adam, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    index = adam._get_variable_index(variable)
    return adam._momentums[index], adam._velocities[index]


def wrap_update(optimizer: keras.Optimizer, update: Callable[..., None]) -> None:
    """Have the optimizer call `update(its usual update, gradients, variables, rate)` after clipping and decay."""
    vars(optimizer)["_backend_update_step"] = partial(update, partial(type(optimizer)._backend_update_step, optimizer))


def rate_schedule(optimizer: keras.Optimizer) -> Any:
    return None if rate_variable(optimizer) is not None else optimizer._learning_rate


def decay_exclusions(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> list[int]:
    """The indices of the weights that were given to `exclude_from_weight_decay`, or match a name given."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return [
        index
        for index, weight in enumerate(weights)
        if optimizer._var_key(weight) in keys or (pattern is not None and re.search(pattern, weight.name))
    ]


def decay_exclusion_pattern(optimizer: keras.Optimizer) -> str | None:
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return None if pattern is None else pattern.pattern
