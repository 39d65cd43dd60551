"""Chooses the embeddings whose rows a run keeps outside the flat weights, and says what it keeps for each id."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import msgspec
import numpy as np

from distkeras import backends
from distkeras.backends.common.look_ups.coding import tables_of_texts
from distkeras.backends.common.look_ups.rehearsal import Rehearsal, id_finder
from distkeras.backends.common.look_ups.structure import has_own_code, routes
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.eligibility import embedding_layers, layer_obstacle, optimizer_obstacle, row_form_obstacle
from distkeras.embeddings.steps import AS_A_WHOLE, TableStep
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.codes import for_trial
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import overrides
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.variables import as_array, distinct
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.replication.build import Built
from distkeras.replication.clone import new_optimizer, receive, send
from distkeras.replication.trial_step import Subject

_ROW_WISE_FROM = 2**16  # weights; a smaller Embedding is quicker to take whole
_WORTH_SAYING_FROM = 2**20
_ROWS = 64  # of a trial that looks for obstacles


def planned_tables(spec: RunSpec, built: Built, *, validates: bool) -> tuple[tuple[TableSpec, ...], list[str]]:
    """The run's tables, in the order of their layers, and a note on what each large other embedding costs."""
    planner, lazy = _Planner(spec, built, validates), spec.sparse_updates
    large = {id(each) for each in embedding_layers(built.layout).values() if lazy or _size(each) >= _ROW_WISE_FROM}
    plain = [place for place, layer in enumerate(planner.layers) if id(layer) in large and place not in planner.keyed]
    obstacles = {place: found for place in plain if (found := planner.obstacle_of_plain(place))}
    dense_because = spec.scheme.dense_because
    chosen = [] if dense_because else [place for place in plain if place not in obstacles]
    obstacles |= planner.obstacles_in_steps(chosen)
    notes = []
    for place in plain:
        layer, size = planner.layers[place], _size(planner.layers[place])
        cost = (
            f"all {size * (8 if layer.embeddings.dtype == 'float64' else 4) / 1e6:.3g} MB of embedding {layer.name!r}"
        )
        if place in obstacles and (lazy or size >= _WORTH_SAYING_FROM):
            notes.append(f"Every step goes over {cost}, because {obstacles[place]}.")
        elif dense_because and (lazy or size >= _WORTH_SAYING_FROM):
            notes.append(f"Every exchange moves {cost}, because {dense_because}.")
    return planner.specs([place for place in chosen if place not in obstacles]), notes


class _Planner:
    """Layers are named by their places in `all_layers`."""

    def __init__(self, spec: RunSpec, built: Built, validates: bool) -> None:
        self._spec, self._layout, self._binding = spec, built.layout, built.match.binding
        self._engine, self._model = backends.load().engine, built.layout.model
        self._methods = ["train_step", "test_step"] if validates else ["train_step"]
        self._example = built.match.example
        self.layers = internals.all_layers(self._model)
        self.keyed = [place for place, each in enumerate(self.layers) if isinstance(each, KeyedLayer) and each.built]

    def obstacle_of_plain(self, place: int) -> str | None:
        """What in the layer or the optimizer keeps a plain Embedding from being a table."""
        layer, own = self.layers[place], self._model.optimizer
        if self._model.run_eagerly or not any(optimizer is own for optimizer in self._layout.optimizers):
            return "the model runs eagerly, or its step does not apply `model.optimizer`"
        if [each is own for each in self._optimizers_of(layer)] != [True]:
            return "the `train_step` makes its gradient dense, or gives it to another optimizer"
        return layer_obstacle(layer, self._layout.trainable.dtype) or optimizer_obstacle(
            self._adapted(own), layer.embeddings, lazy=self._spec.sparse_updates
        )

    def obstacles_in_steps(self, plain: Sequence[int]) -> dict[int, str]:
        """What in the steps keeps those layers from being tables. Raises if a DynamicEmbedding cannot be one."""
        places = [*plain, *self.keyed]
        layers = [self.layers[place] for place in places]
        if not places or (not has_own_code(self._model) and routes(self._model, layers, self._binding)):
            return {}
        try:
            found = self._tried(plain, cut=places)
        except Exception:  # the step needs a gradient that it was not given, or a whole weight that is now small
            found = self._tried([], cut=[]) if self.keyed else {}
            for place in plain:
                try:
                    found |= self._tried([place], cut=[place])
                except Exception:  # the user's code may raise anything
                    is_own = overrides(self._model, "train_step")
                    found[place] = "the `train_step` works on its gradient" if is_own else AS_A_WHOLE
        for place in self.keyed:
            if place in found:
                raise ModelError(
                    f"A step must know its rows of the DynamicEmbedding {self.layers[place].name!r} before it starts, "
                    f"and may use no others. But {found[place]}. Only call the layer, on ids that follow from the "
                    "batch: `augment` can draw ids at random. Call it outside compiled branches and loops, and take "
                    "`tf.function` off the model's methods, since the whole step is compiled anyway."
                )
        return found

    def specs(self, plain: Sequence[int]) -> tuple[TableSpec, ...]:
        if not (places := sorted([*plain, *self.keyed])):
            return ()
        for place in self.keyed:
            self._check_optimizers(self.layers[place])
        spare = self._spare(plain, self._spec.scheme.adapt_optimizer)
        texts = tables_of_texts(self._engine, self._step(spare, self.keyed), self._batch(5)) if self.keyed else ()
        for number, place in enumerate(self.keyed):
            self._settle_kind(self.layers[place], number in texts)
        spare.parts.build_optimizers()
        layers = internals.all_layers(spare.model)
        return tuple(self._table_spec(place, spare.row_state(layers[place])) for place in places)

    def _table_spec(self, place: int, state: dict[str, keras.Variable]) -> TableSpec:
        layer, is_keyed = self.layers[place], place in self.keyed
        form = RowFormat(layer.output_dim, layer.embeddings.dtype, is_keyed and layer.has_texts, tuple(state))
        spec = TableSpec(layer.name, place, form, tuple(float(as_array(each)[0, 0]) for each in state.values()))
        if not is_keyed:
            return msgspec.structs.replace(spec, size=layer.input_dim)
        first_values, trains = layer.first_values(self._spec.seed + place), bool(self._optimizers_of(layer))
        return msgspec.structs.replace(spec, trains=trains, min_count=layer.min_count, first_values=first_values)

    def _settle_kind(self, layer: Any, has_texts: bool) -> None:
        if layer.table is not None and layer.table.format.has_texts != has_texts:
            kept, given = ("integers", "texts") if has_texts else ("texts", "numbers")
            raise ModelError(
                f"The ids in the table of layer {layer.name!r} are {kept}, but it is given {given}. Cast the column to "
                "the type that the layer was trained with."
            )
        layer.has_texts = has_texts
        for each in self.layers:
            if has_texts and isinstance(each, keras.Sequential) and each.built and each.layers[0] is layer:
                internals.declare_strings(each)  # Keras has made its `Input` before anything was known of the ids

    def _check_optimizers(self, layer: keras.Layer) -> None:
        for optimizer in self._optimizers_of(layer):
            if obstacle := row_form_obstacle(self._adapted(optimizer)):
                raise ModelError(
                    f"A step has only its own rows of the DynamicEmbedding {layer.name!r}, but {obstacle}. Use an "
                    "optimizer that updates each value by itself and in every step, such as Adagrad, Adam or SGD."
                )

    def _optimizers_of(self, layer: keras.Layer) -> list[keras.Optimizer]:
        pairs = self._layout.parts.optimizers
        return [optimizer for optimizer, known in pairs if any(each is layer.embeddings for each in known)]

    def _adapted(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        adapt = self._spec.scheme.adapt_optimizer
        return adapt(new_optimizer(optimizer)) if adapt else optimizer

    def _tried(self, plain: Sequence[int], cut: Sequence[int]) -> dict[int, str]:
        """Go through the steps on a copy, since a step of the user's own may keep a trace."""
        places, found = [*plain, *self.keyed], dict[int, str]()
        batch = for_trial(self._binding, self._batch(_ROWS))
        with warnings.catch_warnings(action="ignore"):
            for method in self._methods:
                step = self._step(self._spare(plain), places)
                step = replace(step, method=method, cut=[places.index(place) for place in cut])
                sized = Rehearsal(self._engine, step).with_sizes_read(for_trial(self._binding, self._batch(5)))
                obstacles = id_finder(self._engine, step).obstacles(batch)
                found = {place: each for place, each in zip(places, obstacles, strict=True) if each} | found
                found = {places[number]: AS_A_WHOLE for number in sized} | found
            if plain and overrides(self._model, "train_step"):
                dense = "the `train_step` makes its gradient dense, or gives it to another optimizer"
                found = dict.fromkeys(self._with_dense_gradients(plain), dense) | found
        return found

    def _with_dense_gradients(self, plain: Sequence[int]) -> list[int]:
        """The layers for which the optimizer gets no gradient, or one for rows that were not looked up."""
        spare = self._spare(plain)
        spare.parts.build_optimizers()
        data = as_tensors(self._binding, self._batch(5))
        seen = Subject(spare.model, spare.parts.optimizers, []).observe(data, sketches=False)
        layers, is_dense_anyway = internals.all_layers(spare.model), keras.config.backend() != "tensorflow"
        sparse = {
            id(variable)
            for gradient, variable in seen.gradients
            if self._engine.sparse_parts(gradient)
            or (is_dense_anyway and not np.atleast_1d(as_array(gradient))[-1].any())
        }
        return [place for place in plain if id(layers[place].embeddings) not in sparse]

    def _spare(self, plain: Sequence[int], adapt: Any = None) -> ModelLayout:
        """A copy of the model, in which those layers are small."""
        shrunk = [self.layers[place] for place in plain]
        return ModelLayout(*receive(send(self._model, self._layout.parts, shrunk), adapt))

    def _step(self, spare: ModelLayout, places: Sequence[int]) -> TableStep:
        layers, others = internals.all_layers(spare.model), [*spare.parts.held, *spare.parts.seeds]
        optimizers = distinct(filter(None, [spare.model.optimizer, *spare.optimizers]))
        return TableStep(spare.model, "train_step", self._binding, [layers[n] for n in places], optimizers, (), others)

    def _batch(self, rows: int) -> list[np.ndarray]:
        return [array.take(range(self._binding.rows or rows), 0, mode="wrap") for array in self._example]


def _size(layer: keras.Layer) -> int:
    return math.prod(layer.embeddings.shape)
