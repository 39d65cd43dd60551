"""A model's variables as a few flat arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import keras
import numpy as np

from distkeras.arrays import aligned_empty
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.optimizers import state_variables
from distkeras.protocol.snapshots import ModelState


class FlatLayout:
    """Some variables, end to end in one vector."""

    def __init__(self, variables: Sequence[keras.Variable], dtype: str | None = None) -> None:
        self.variables = list(variables)
        self.dtype = dtype or ("float64" if any(v.dtype == "float64" for v in variables) else "float32")
        ends = list(accumulate((math.prod(v.shape) for v in variables), initial=0))
        self.spans = [slice(start, stop) for start, stop in pairwise(ends)]
        self.size = ends[-1]

    def join(self, arrays: Sequence[Any]) -> np.ndarray:
        flat = aligned_empty((self.size,), self.dtype)
        for span, array in zip(self.spans, arrays, strict=True):
            flat[span] = np.reshape(array, -1)
        return flat

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[span].reshape(v.shape) for span, v in zip(self.spans, self.variables, strict=True)]

    def read(self) -> np.ndarray:
        return self.join([variable.numpy() for variable in self.variables])

    def write(self, flat: np.ndarray) -> None:
        for variable, value in zip(self.variables, self.split(flat), strict=True):
            variable.assign(value.astype(variable.dtype))


class ModelLayout:
    """Sorts the variables of a built, compiled model by how replicas combine them."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        frozen = {
            id(weight)
            for layer in internals.all_layers(model)
            if not layer.trainable and is_from_keras(type(layer))
            for weight in internals.own_weights(layer)
        }
        others = [weight for weight in model.non_trainable_weights if id(weight) not in frozen]
        self.trainable = FlatLayout(model.trainable_weights)
        self.moving = FlatLayout([weight for weight in others if "float" in weight.dtype])
        self.counters = [weight for weight in others if "float" not in weight.dtype]
        metric_variables = {id(v): v for metric in model.metrics for v in metric.variables}
        self.metrics = FlatLayout(list(metric_variables.values()), "float64")

    def optimizer_variables(self) -> dict[str, keras.Variable]:
        return state_variables(self.model.optimizer, self.trainable.variables)

    def optimizer_bytes(self) -> int:
        return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.model.optimizer.variables)

    def read(self, *, optimizer: bool = True) -> ModelState:
        counters = [np.asarray(variable.numpy()) for variable in self.counters]
        optimizer_state = read_variables(self.optimizer_variables()) if optimizer else {}
        return ModelState(self.trainable.read(), self.moving.read(), counters, optimizer_state)

    def write(self, state: ModelState) -> None:
        self.trainable.write(state.trainable)
        self.moving.write(state.moving)
        for variable, value in zip(self.counters, state.counters, strict=True):
            variable.assign(value)
        write_variables(self.optimizer_variables(), state.optimizer)

    def metric_results(self, totals: np.ndarray) -> dict[str, Any]:
        """The loss and metrics, given their state variables summed over replicas."""
        self.metrics.write(totals)
        results = {name: np.asarray(value) for name, value in self.model.get_metrics_result().items()}
        return {name: value if value.ndim else float(value) for name, value in results.items()}

    def metric_lister(self) -> Callable[[np.ndarray], list[Any]]:
        """Like `metric_results`, as a list. It keeps working if the model is compiled anew, and does not hold it."""
        layout, metrics = self.metrics, internals.all_metrics(self.model)

        def results(totals: np.ndarray) -> list[Any]:
            before = layout.read()
            layout.write(totals)
            values = [np.asarray(value).tolist() for metric in metrics for value in keras.tree.flatten(metric.result())]
            layout.write(before)
            return values

        return results


def read_variables(variables: Mapping[str, keras.Variable]) -> dict[str, np.ndarray]:
    return {key: np.asarray(variable.numpy()) for key, variable in variables.items()}


def write_variables(variables: Mapping[str, keras.Variable], values: Mapping[str, np.ndarray]) -> None:
    """Set the variables that have a value. A worker's optimizer may keep other state than the user's."""
    for key in variables.keys() & values.keys():
        variables[key].assign(values[key])
