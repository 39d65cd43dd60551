"""The driver's copy of a model: the one that callbacks see, and that the user gets back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from distkeras import backends
from distkeras.model import internals
from distkeras.model.compiling import recompile
from distkeras.model.variables import is_seed
from distkeras.sending.code import parts_of
from distkeras.sending.internals import storage_of
from distkeras.sending.pickling import dump, load


@dataclass(frozen=True)
class Copy:
    model: keras.Model
    originals: list[Any]  # the caller's layers, losses, optimizers, variables and so on
    copies: list[Any]  # of those, in turn

    def of(self, originals: Iterable[Any]) -> list[Any]:
        return _mapped(originals, self.originals, self.copies)

    def source_of(self, copies: Iterable[Any]) -> list[Any]:
        return _mapped(copies, self.copies, self.originals)


def copy_of(model: keras.Model, given: Mapping[str, Any]) -> Copy:
    """Compiled with `given` in place of the model's own arguments. Its optimizers are new.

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


def new_optimizer(like: keras.Optimizer) -> keras.Optimizer:
    """With its settings, and none of its state."""
    return load(dump(like))[0]


def variables_among(things: Iterable[Any]) -> list[Any]:
    """Those of Keras, and the backend's own."""
    return list(filter(backends.load().objects.is_variable, things))


def _mapped(things: Iterable[Any], keys: list[Any], values: list[Any]) -> list[Any]:
    """What is shared, or new, stands for itself."""
    found = dict(zip(map(id, keys), values, strict=True))
    return [found.get(id(thing), thing) for thing in things]
