"""Makes a checkpoint's model from the script's, without any rows."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import keras

from distkeras.checkpoints.folder import Folder
from distkeras.checkpoints.format import Checkpoint
from distkeras.driver.resuming import identity, migrating
from distkeras.driver.resuming.makeup import MakeupStore
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.room import free_memory
from distkeras.embeddings.rows import Table
from distkeras.embeddings.store import Store
from distkeras.errors import CheckpointError
from distkeras.model import internals
from distkeras.model.inspection import overrides
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import set_learning_rates
from distkeras.model.step import StepParts
from distkeras.protocol.tables import StoredTable, TableSpec
from distkeras.replication.build import optimizers_in, with_other_variables
from distkeras.replication.pickling import dump, load

_MOST_IN_MEMORY = 2**31  # bytes of a table
_TOO_OLD = (
    "The checkpoint in {} is too old to hold frozen weights and vocabularies, so those are the given model's. "
    "Make that model exactly as the run did."
)


def model_of(folder: Folder, found: Checkpoint, like: keras.Model) -> keras.Model:
    def refusal(how: str) -> CheckpointError:
        return CheckpointError(f"The checkpoint in {folder.name} is not of model {like.name!r}: {how}.")

    model = load(dump(like))[0]
    _build(model, found)
    layout = ModelLayout(model, StepParts(thawed=_thawed(model, found)))
    frozen = identity.frozen_weights(layout)
    if (
        identity.architecture(layout) != found.identity["model"]
        or found.details.get("frozen weights", frozen) != frozen
    ):
        remedy = "Give the model that the trainer was given" + ("" if like.built else ", after one call on some rows")
        raise refusal(f"it has other layers, other shapes or other frozen weights. {remedy}")
    optimizers = _optimizers(model, found) if model.compiled else []
    if model.compiled:
        names, own = found.details.get("optimizers"), [optimizer for optimizer, _ in optimizers]
        remedy = "Compile the model with the run's optimizer, or give one that is not compiled to get only the weights"
        if identity.optimizer_names(*own if names else [model.optimizer]) != (names or found.identity["optimizer"]):
            raise refusal(f"it was trained by {', '.join(names or found.identity['optimizer'])}. {remedy}")
        if how := identity.difference_of_options(found, own):
            raise refusal(f"{how}. {remedy}")
    held = with_other_variables(model, StepParts()).held
    stored = [value.shape for value in found.model.counters[len(layout.counters) :]]
    if stored and [tuple(each.shape) for each in held] != stored[: len(held) if not model.compiled else None]:
        raise refusal("the model or its loss held other variables. Give the model with the loss that it was trained on")
    layout = ModelLayout(model, replace(layout.parts, optimizers=optimizers, held=held, tables=_dynamic(model, found)))
    layout.parts.build_optimizers()
    makeup = MakeupStore(folder, layout)
    if how := makeup.difference(found):
        raise refusal(how)
    makeup.restore(found)
    if found.makeup is None and makeup.has_fixed_state:
        warnings.warn(_TOO_OLD.format(folder.name), stacklevel=3)
    found = migrating.without_tables(found, layout)
    layout.write(found.model)
    for layer, spec, table in zip(layout.table_layers, layout.parts.tables, found.model.tables, strict=True):
        layer.set_table(_opened(spec, table))
    if optimizers:
        set_learning_rates(layout.optimizers, found.rates)
    return model


def _build(model: keras.Model, found: Checkpoint) -> None:
    """Build the model, and then each layer that is left. Where that fails, the weights will be found to differ."""

    def build(layer: keras.Layer, config: str) -> None:
        if not layer.built and json.loads(config):
            with warnings.catch_warnings(action="ignore"), suppress(Exception):
                layer.build_from_config(keras.saving.deserialize_keras_object(json.loads(config)))

    if found.makeup:
        build(model, found.makeup.build_configs[0])
        if len(layers := internals.all_layers(model)) == len(found.makeup.build_configs):
            for layer, config in zip(layers, found.makeup.build_configs, strict=True):
                build(layer, config)


def _dynamic(model: keras.Model, found: Checkpoint) -> tuple[TableSpec, ...]:
    """The checkpoint's tables that cannot be weights."""
    layers, named = internals.all_layers(model), identity.named_layers(model)
    return tuple(
        TableSpec(named[place].name, layers.index(named[place]), stored.format)
        for place, stored in zip(found.table_layers, found.model.tables, strict=True)
        if isinstance(named[place], KeyedLayer)
    )


def _opened(spec: TableSpec, stored: StoredTable) -> Table:
    """A table is read into memory if it fits well, as a run that goes on removes the checkpoint's files."""
    if sum(segment.nbytes for segment in stored.segments) > min(free_memory() / 4, _MOST_IN_MEMORY):
        return TableFiles(stored)
    store = Store(spec)
    store.load(TableFiles(stored).blocks())
    return store


def _thawed(model: keras.Model, found: Checkpoint) -> list[keras.Variable]:
    """The weights of frozen layers that the run's step wrote. They are stored with those that are trained."""
    if "frozen weights" not in found.details:
        return []
    frozen = {place for place, _ in found.details["frozen weights"]}
    return [weight for place, weight in enumerate(identity.all_weights(model)) if place not in frozen]


def _optimizers(model: keras.Model, found: Checkpoint) -> list[tuple[keras.Optimizer, list[keras.Variable]]]:
    """The optimizers that the run applied, each with its weights. The keys of their state tell which those are."""
    places: dict[str, set[int]] = defaultdict(set)
    for key in (*found.model.optimizer, *_keys_of_tables(model, found)):
        number, _, name = key.rpartition(":")
        places[number] |= {int(name.rpartition("/")[2])} if "/" in name else set()
    held, weights = optimizers_in(model), model.trainable_weights
    if found.makeup:
        applied = [held[place] for place in found.makeup.optimizers if place < len(held)]
    elif places.keys() <= {""}:
        applied = [model.optimizer]
    else:
        applied = [each for each in held if each is not model.optimizer or "" in places]
    keys = ["" if each is model.optimizer else str(index) for index, each in enumerate(applied)]
    own = [[weights[place] for place in sorted(places[key])] for key in keys]
    is_plain = not overrides(model, "train_step")
    return [(each, weights if is_plain or not known else known) for each, known in zip(applied, own, strict=True)]


def _keys_of_tables(model: keras.Model, found: Checkpoint) -> list[str]:
    """The keys that the state in the checkpoint's tables would have in `ModelState.optimizer`."""
    layers, places = identity.named_layers(model), {id(each): at for at, each in enumerate(model.trainable_weights)}
    return [
        f"{name}/{places[id(layers[layer].embeddings)]}"
        for layer, stored in zip(found.table_layers, found.model.tables, strict=True)
        for name in stored.format.state
        if id(layers[layer].embeddings) in places
    ]
