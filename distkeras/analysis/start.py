"""What each run of a comparison starts from, whatever ran before it."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import keras
import numpy as np

from distkeras.analysis.results.fingerprint import digest_of
from distkeras.analysis.results.internals import has_default_seed
from distkeras.model.internals import all_layers, own_weights
from distkeras.model.variables import as_array, assign
from distkeras.replication.clone import variables_among
from distkeras.replication.pickling import dump
from distkeras.trainers.base import BaseTrainer, given_by


@dataclass(eq=False)
class FirstWeights:
    """The weights that all models of one architecture start from. They begin as those of `model`."""

    model: keras.Model
    values: list[np.ndarray]

    @classmethod
    def of(cls, model: keras.Model) -> FirstWeights:
        return cls(model, [np.array(as_array(weight)) for weight in model.weights])

    @cached_property
    def drawn(self) -> list[int]:
        """The places of the weights that are still as an initializer without a seed drew them.

        Any other draw would do for those. All others may have been loaded, trained or set on purpose.
        """
        drawn = {id(each) for layer in all_layers(self.model) for each in own_weights(layer) if _is_drawn(each, layer)}
        return [place for place, weight in enumerate(self.model.weights) if id(weight) in drawn]

    @cached_property
    def architecture(self) -> str:
        """A digest of the layers that have weights, their initializers, and the weights that training cannot change."""
        places, drawn = {id(weight): place for place, weight in enumerate(self.model.weights)}, set(self.drawn)
        layers = []
        for layer in all_layers(self.model):
            if own := [places[id(weight)] for weight in own_weights(layer) if id(weight) in places]:
                shapes = [(place, self.values[place].shape, self.values[place].dtype) for place in own]
                frozen = [] if layer.trainable_weights else [self.values[place] for place in own if place not in drawn]
                layers.append((type(layer).__name__, shapes, list(map(digest_of, _initializers(layer))), frozen))
        return digest_of(layers)


def first_weights(trainers: Mapping[str, BaseTrainer]) -> dict[str, FirstWeights]:
    """By trainer's name: the weights of the first trainer whose model has the same architecture."""
    models = {id(trainer.keras_model): trainer.keras_model for trainer in trainers.values()}
    by_model, by_architecture = {}, dict[str, FirstWeights]()
    for key, model in models.items():
        own = FirstWeights.of(model)
        by_model[key] = by_architecture.setdefault(own.architecture, own) if len(models) > 1 else own
    return {name: by_model[id(trainer.keras_model)] for name, trainer in trainers.items()}


@contextmanager
def starting(trainer: BaseTrainer, weights: FirstWeights) -> Iterator[None]:
    """Inside, the trainer's model has those weights. Afterwards it has its own, and what callbacks changed is undone.

    The run uses the caller's own model and callbacks and not copies, since the caller's code may refer to them.
    """
    model, callbacks = trainer.keras_model, trainer.callbacks or ()
    pairs = zip(model.weights, weights.values, strict=False)  # a model that is not built has neither
    changes = [(weight, value) for weight, value in pairs if not _is_equal(weight, value)]
    variables = [weight for weight, _ in changes]
    if callbacks:  # they may assign to variables outside the model, which the run's copy of it shares
        reached = dump((model, given_by(trainer), trainer.preprocess, trainer.augment), values=False).contents
        inside = set(map(id, model.variables))
        variables += [each for each in variables_among(reached) if id(each) not in inside]
    values = [as_array(variable).copy() for variable in variables]
    states, copies = [dict(vars(callback)) for callback in callbacks], dict[int, Any]()
    try:
        for weight, value in changes:
            assign(weight, value)
        for callback, state in zip(callbacks, states, strict=True):
            vars(callback).update({name: _copied(value, copies) for name, value in state.items()})
        yield
    finally:
        for callback, state in zip(callbacks, states, strict=True):
            vars(callback).clear()
            vars(callback).update(state)
        for variable, value in zip(variables, values, strict=True):
            assign(variable, value)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Copy containers and arrays at any depth, and nothing else. `copies` has those made so far, by `id`."""
    if not isinstance(value, list | dict | set | deque | np.ndarray) or hasattr(value, "tracker"):  # it is a layer's
        return value
    if id(value) not in copies:
        own = copies[id(value)] = copy.copy(value)
        if isinstance(value, list | dict):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                own[key] = _copied(each, copies)  # type: ignore[index]
    return copies[id(value)]


def _initializers(layer: keras.Layer) -> list[keras.Initializer]:
    return [value for _, value in sorted(vars(layer).items()) if isinstance(value, keras.Initializer)]


def _is_drawn(weight: keras.Variable, layer: keras.Layer) -> bool:
    """An initializer of Keras keeps the seed that it has picked, so it gives the same values again."""
    initializers = list(filter(has_default_seed, _initializers(layer)))
    if isinstance(layer, keras.layers.EinsumDense):  # which tells a copy of its initializer the axes of its inputs
        axes = list(range(len(weight.shape)))
        for initializer, split in product(list(initializers), axes[1:]):
            initializers.append(told := copy.copy(initializer))
            vars(told).update(input_axes=axes[:split], output_axes=axes[split:])
    for initializer in initializers:
        with suppress(Exception):  # it is for a weight of another rank or type
            if _is_equal(weight, as_array(initializer(weight.shape, weight.dtype))):
                return True
    return False


def _is_equal(variable: Any, value: np.ndarray) -> bool:
    return np.array_equal(as_array(variable), value)
