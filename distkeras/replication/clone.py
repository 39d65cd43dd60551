"""Copies of the caller's model: the driver's, which callbacks see and the user gets back, and the workers'."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import msgspec

from distkeras import backends
from distkeras.arrays import SPILL_FROM, packed, release_spilled, spilled, unpacked
from distkeras.data.binding import Batch
from distkeras.model import internals
from distkeras.model.checks import recompile
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.step import StepParts
from distkeras.model.variables import is_seed
from distkeras.protocol.snapshots import ModelState
from distkeras.replication.closures import parts_of
from distkeras.replication.internals import storage_of
from distkeras.replication.modules import settings
from distkeras.replication.pickling import OwnCode, Pickled, dump, load
from distkeras.replication.stand_ins import changes_for


@dataclass(frozen=True)
class Copy:
    model: keras.Model
    originals: list[Any]  # the caller's layers, losses, optimizers, variables and so on
    copies: list[Any]  # of those, in the same order

    def of(self, originals: Iterable[Any]) -> list[Any]:
        return _mapped(originals, self.originals, self.copies)

    def source_of(self, copies: Iterable[Any]) -> list[Any]:
        return _mapped(copies, self.copies, self.originals)


def copy_of(model: keras.Model, given: Mapping[str, Any]) -> Copy:
    """Make the driver's copy, compiled with `given` in place of the model's own arguments. Its optimizers are new.

    It has the caller's own classes and functions, and the variables that only those or a loss hold: a callback that
    assigns to one of them has no other way to name it. All the model's own state is copied.
    """
    contents, layers = dump((model, dict(given)), values=False).contents, internals.all_layers(model)
    attributes = [each for layer in layers for value in vars(layer).values() for each in (value, *parts_of(value))]
    keepers = [each for each in contents if isinstance(each, keras.Optimizer | keras.Metric)]
    variables = [variable for keeper in (model, *keepers) for variable in keeper.variables]
    variables += filter(is_seed, variables_among(contents))
    variables += backends.load().objects.variables_inside(model)
    storage = [storage_of(each) for each in (*variables, *attributes) if isinstance(each, keras.Variable)]
    own = set(map(id, (*layers, *attributes, *keepers, *variables, *storage)))
    pickled = dump((model, dict(given)), lambda thing: id(thing) not in own)
    (copy, arguments), copies = load(pickled)
    recompile(copy, arguments)
    return Copy(copy, list(pickled.contents), copies)


def write_copy(layout: ModelLayout, state: ModelState) -> None:
    """Give the driver's copy a state. Each value goes into the kind of memory that it frees.

    The weights were unpickled into NumPy's memory, and the optimizer was built in the backend's.
    """
    taken_over = backends.load().engine.taken_over
    layout.write(state, taken_over, partial(taken_over, keeps=False))


def new_optimizer(like: keras.Optimizer) -> keras.Optimizer:
    """Copy an optimizer's settings, and none of its state."""
    return load(dump(like))[0]


def variables_among(things: Iterable[Any]) -> list[Any]:
    """Pick out the variables of Keras, and the backend's own."""
    return list(filter(backends.load().objects.is_variable, things))


def _mapped(things: Iterable[Any], keys: list[Any], values: list[Any]) -> list[Any]:
    """Map things by identity. One that is not among the keys is shared or new, and stands for itself."""
    found = dict(zip(map(id, keys), values, strict=True))
    return [found.get(id(thing), thing) for thing in things]


@dataclass(frozen=True)
class SentModel:
    archive: bytes  # the values of its variables, its vocabularies and other arrays. Holds no code.
    recipe: bytes  # a pickle, and settings. Holds code, so it travels with the Spark task, never over a socket.
    own_code: OwnCode | None = None  # only the sender knows it


def send(model: keras.Model, parts: StepParts | None = None, shrunk: Sequence[keras.Layer] = ()) -> SentModel:
    """The `shrunk` layers are plain Embeddings that are tables. They go without their rows."""
    pickled = dump((model, parts or StepParts()), with_modules=True, changes=changes_for(shrunk))
    recipe = msgspec.msgpack.encode([pickled.stream, settings.current()])
    return SentModel(spilled(packed(pickled.buffers)), recipe, pickled.own_code)


def send_for_run(layout: ModelLayout, example: Batch) -> SentModel:
    """The model as workers get it. The plan names its tables, so a copy that is not told of them has stand-ins."""
    return send(layout.model, replace(layout.parts, example=example, tables=()), plain_tables(layout))


def plain_tables(layout: ModelLayout) -> list[keras.layers.Embedding]:
    return [layer for layer in layout.table_layers if not isinstance(layer, KeyedLayer)]


def free_copies(sent: SentModel) -> None:
    """Free the copies of a large model that are no longer used. A model refers to itself, so they would linger."""
    if len(sent.archive) >= SPILL_FROM:
        gc.collect()
        gc.collect()  # TensorFlow's finalizers have only now let go of the variables


def receive(sent: SentModel, adapt: Callable[[Any], Any] | None = None) -> tuple[keras.Model, StepParts]:
    """Unpickle a model. `adapt` may change or replace each optimizer. The process takes the sender's settings."""
    stream, of_sender = msgspec.msgpack.decode(sent.recipe)
    settings.adopt(of_sender)
    free_copies(sent)
    model, parts = load(Pickled(stream, unpacked(sent.archive)))[0]
    release_spilled()
    for optimizer, _ in parts.optimizers:
        if adapt and (adapted := adapt(optimizer)) is not optimizer:  # in place, for whatever refers to it
            object.__setattr__(optimizer, "__class__", type(adapted))
            object.__setattr__(optimizer, "__dict__", vars(adapted))
    return model, parts
