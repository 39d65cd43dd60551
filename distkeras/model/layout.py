"""A model's variables as a few flat arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import keras
import numpy as np

from distkeras.arrays import SPILL_FROM, aligned_empty, in_memory, raw, spilled
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.keyed import KeyedLayer
from distkeras.model.metrics.replay import Replayer
from distkeras.model.metrics.saving import keeping
from distkeras.model.metrics.tally import Tally
from distkeras.model.optimizers.traits import state_variables
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, as_view, assign, distinct
from distkeras.protocol.snapshots import ModelState

Convert = Callable[[np.ndarray], Any]  # from a new array to what is assigned to its variable


class FlatLayout:
    """Some variables, end to end in one vector. The `tables` keep their places among them, but take no room."""

    def __init__(
        self, variables: Sequence[keras.Variable], dtype: str | None = None, tables: Sequence[keras.Variable] = ()
    ) -> None:
        self.variables = list(variables)
        self._tables = set(map(id, tables))
        self.dtype = dtype or ("float64" if any(v.dtype == "float64" for v in variables) else "float32")
        self._shapes = [(0, *v.shape[1:]) if id(v) in self._tables else tuple(v.shape) for v in variables]
        ends = list(accumulate(map(math.prod, self._shapes), initial=0))
        self.spans = [slice(start, stop) for start, stop in pairwise(ends)]
        self.size = ends[-1]

    def without_tables(self) -> FlatLayout:
        """The layout of the same vector that has only the variables in it."""
        return FlatLayout([each for each in self.variables if id(each) not in self._tables], self.dtype)

    def join(self, arrays: Iterable[Any]) -> np.ndarray:
        flat = aligned_empty((self.size,), self.dtype)
        for span, array in zip(self.spans, arrays, strict=True):
            flat[span] = np.reshape(array, -1)
        return flat

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[span].reshape(shape) for span, shape in zip(self.spans, self._shapes, strict=True)]

    def read(self) -> np.ndarray:
        return self.join(self._values())

    def read_spilled(self) -> np.ndarray:
        """Like `read`, but a large vector is spilled to disk, and is then read-only."""
        if (size := self.size * np.dtype(self.dtype).itemsize) < SPILL_FROM:
            return self.read()
        pieces = (raw(np.asarray(value, self.dtype)) for value in self._values())
        return np.frombuffer(spilled(pieces, size), self.dtype)

    def write(self, flat: np.ndarray, convert: Convert = np.asarray) -> None:
        for variable, value in zip(self.variables, self.split(flat), strict=True):
            if id(variable) not in self._tables:
                variable.assign(convert(in_memory(value, variable.dtype)))

    def _values(self) -> Iterator[Any]:
        return (() if id(each) in self._tables else as_view(each) for each in self.variables)


class ModelLayout:
    """Sorts the variables of a built, compiled model by how replicas combine them."""

    def __init__(self, model: keras.Model, parts: StepParts | None = None) -> None:
        self.model, self.parts = model, parts or StepParts([(model.optimizer, model.trainable_weights)])
        self.optimizers = [optimizer for optimizer, _ in self.parts.optimizers]
        layers = internals.all_layers(model)
        self.table_layers = [layers[table.layer] for table in self.parts.tables]
        frozen = {
            id(weight)
            for layer in layers
            if isinstance(layer, KeyedLayer) or (not layer.trainable and is_from_keras(type(layer)))
            for weight in internals.own_weights(layer)
        } - set(map(id, self.parts.thawed))
        others = [weight for weight in model.non_trainable_weights if id(weight) not in frozen]
        without_room = [*(each.embeddings for each in self.table_layers), *self.parts.still]
        self.trainable = FlatLayout(model.trainable_weights, tables=without_room)
        self.moving = FlatLayout([weight for weight in others if "float" in weight.dtype])
        self.counters = [weight for weight in others if "float" not in weight.dtype]
        self.frozen = [weight for weight in model.non_trainable_weights if id(weight) in frozen]
        self.writable = [*self.trainable.variables, *self.moving.variables, *self.counters, *self.parts.held]
        metrics = *model.metrics, *self.parts.logged
        self.metrics = FlatLayout(distinct(variable for metric in metrics for variable in metric.variables), "float64")
        self.tally = Tally.of(self.metrics.variables, self.metrics.spans, self.parts.metric_rules)
        self.replayer = Replayer(self.tally, self.parts.metric_rules.replays)

    def optimizer_variables(self) -> dict[str, keras.Variable]:
        """The optimizers' state by key, but for that of tables. See `state_variables` for the keys.

        Those of an optimizer other than the model's begin with its number.
        """
        ends = self._key_ends(self.table_layers)
        return {key: each for key, each in self._all_state().items() if not key.endswith(ends)}

    def row_state(self, layer: keras.Layer) -> dict[str, keras.Variable]:
        """The optimizers' state for an embedding, under the names that `RowFormat.state` gives it."""
        ends = self._key_ends([layer])
        return {key.rpartition("/")[0]: each for key, each in self._all_state().items() if key.endswith(ends)}

    def _key_ends(self, layers: Sequence[keras.Layer]) -> tuple[str, ...]:
        """How the keys of those embeddings' optimizer state end."""
        weights = {id(layer.embeddings) for layer in layers}
        return tuple(f"/{place}" for place, each in enumerate(self.trainable.variables) if id(each) in weights)

    def _all_state(self) -> dict[str, keras.Variable]:
        return {
            key if optimizer is self.model.optimizer else f"{index}:{key}": variable
            for index, optimizer in enumerate(self.optimizers)
            for key, variable in state_variables(optimizer, self.trainable.variables).items()
        }

    def statistics(self) -> list[keras.Variable]:
        """What the BatchNormalizations keep. Each worker has its own, and they are averaged at each sync point."""
        layers = [
            each for each in internals.all_layers(self.model) if isinstance(each, keras.layers.BatchNormalization)
        ]
        return [weight for layer in layers for weight in layer.non_trainable_weights]

    def applied(self) -> list[Any]:
        """The variables that any optimizer is applied to."""
        return [variable for _, variables in self.parts.optimizers for variable in variables]

    def applied_by(self, key: str) -> list[int]:
        """The places of the trainable weights that the optimizer with such a key of its state is applied to."""
        index, is_numbered, _ = key.partition(":")
        own = self.optimizers[int(index)] if is_numbered else self.model.optimizer
        places = {id(variable): place for place, variable in enumerate(self.trainable.variables)}
        return [places[id(each)] for optimizer, known in self.parts.optimizers if optimizer is own for each in known]

    def step_metrics(self) -> list[keras.Metric]:
        """Every metric that a step may update."""
        return distinct([*internals.all_metrics(self.model), *self.parts.logged])

    def optimizer_bytes(self) -> int:
        return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.optimizer_variables().values())

    def read_counters(self) -> list[np.ndarray]:
        return [as_array(variable) for variable in (*self.counters, *self.parts.held)]

    def write_counters(self, values: Sequence[np.ndarray]) -> None:
        """A checkpoint may be without the held variables."""
        for variable, value in zip((*self.counters, *self.parts.held), values, strict=False):
            assign(variable, value)

    def read(self, *, optimizer: bool = True) -> ModelState:
        optimizer_state = read_variables(self.optimizer_variables()) if optimizer else {}
        return ModelState(self.trainable.read_spilled(), self.moving.read(), self.read_counters(), optimizer_state)

    def write(self, state: ModelState, of_weights: Convert = np.asarray, of_state: Convert = np.asarray) -> None:
        self.trainable.write(state.trainable, of_weights)
        self.moving.write(state.moving)
        self.write_counters(state.counters)
        write_variables(self.optimizer_variables(), state.optimizer, of_state)

    def metric_results(self, state: np.ndarray) -> dict[str, Any]:
        """The loss and metrics in a state that `tally` has merged."""
        self.replayer.show(state)
        return self._results(self.tally.values(state))

    def results_over(self, states: Iterable[np.ndarray]) -> dict[str, Any]:
        """Like `metric_results` of the merged states. Only one of them is held at a time."""
        values = self.tally.empty()
        self.replayer.reset()
        for state in states:
            self.replayer.apply(self.tally.entries(state))
            values = self.tally.merged([values, self.tally.values(state)])
        return self._results(values)

    def _results(self, values: np.ndarray) -> dict[str, Any]:
        _write_merged(self.metrics, self.tally, values)
        with self.replayer.reporting():
            found = sorted(self.model.get_metrics_result().items(), key=lambda item: item[0] != "loss")
        results = {name: as_array(value) for name, value in found}
        results |= {mean.name: as_array(mean.result()) for mean in self.parts.logged if mean.count.numpy()}
        has_rows = self.replayer.has_updates or np.any(values != self.tally.start)
        if len(results) > 1 and has_rows and _is_idle(internals.loss_tracker(self.model), self.model):
            del results["loss"]
        return {name: value if value.ndim else float(value) for name, value in results.items()}

    def metric_lister(self) -> Callable[[np.ndarray], list[Any]]:
        """Like `metric_results`, as a list. It keeps working if the model is compiled anew, and does not hold it."""
        layout, tally, metrics = self.metrics, self.tally, internals.all_metrics(self.model)
        replays = self.parts.metric_rules.replays

        def results(state: np.ndarray) -> list[Any]:
            before, replayer = layout.read(), Replayer(tally, replays)
            with keeping(tally.replayed), replayer.reporting():
                replayer.show(state)
                _write_merged(layout, tally, tally.values(state))
                values = [as_array(each).tolist() for metric in metrics for each in keras.tree.flatten(metric.result())]
            layout.write(before)
            return values

        return results


def _write_merged(layout: FlatLayout, tally: Tally, values: np.ndarray) -> None:
    """Write the variables of the metrics that are not replayed."""
    replayed = {id(variable) for metric in tally.replayed for variable in metric.variables}
    for variable, value in zip(layout.variables, layout.split(values), strict=True):
        if id(variable) not in replayed:
            variable.assign(value.astype(variable.dtype))


def _is_idle(tracker: keras.metrics.Mean, model: keras.Model) -> bool:
    """A step of the user's own may report its losses under other names."""
    return [metric for metric in model.metrics if metric.name == "loss"] == [tracker] and not tracker.count.numpy()


def read_variables(variables: Mapping[str, keras.Variable]) -> dict[str, np.ndarray]:
    return {key: np.asarray(as_view(variable)) for key, variable in variables.items()}


def write_variables(
    variables: Mapping[str, keras.Variable], values: Mapping[str, np.ndarray], convert: Convert = np.asarray
) -> None:
    """Set the variables that have a value. A worker's optimizer may keep other state than the user's."""
    for key in variables.keys() & values.keys():
        variables[key].assign(convert(in_memory(np.asarray(values[key]), variables[key].dtype)))
