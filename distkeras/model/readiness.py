"""Layers that are not ready to be run, or cannot be run on rows that are spread over workers."""

from __future__ import annotations

import warnings

import keras
import numpy as np

from distkeras.data.assignment import RowAssignment
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.preprocessing.internals import lacks_vocabulary

_layers = keras.layers
_ADAPT = "Call `adapt` first: `distkeras.adapt({column: layer}, dataframe)` computes it in Spark."


def check_adapted(model: keras.Model) -> None:
    """Keras runs a Normalization that is not adapted, and some of its applications hold one. So that only warns."""
    for layer in internals.all_layers(model):
        named = f"Layer {layer.name!r}, a {type(layer).__name__},"
        if isinstance(layer, _layers.Discretization) and layer.bin_boundaries is None:
            raise ModelError(f"{named} has no bins. {_ADAPT}")
        if lacks_vocabulary(layer):
            raise ModelError(f"{named} has no vocabulary. {_ADAPT}")
        if isinstance(layer, _layers.Normalization) and layer.input_mean is None and not _has_moments(layer):
            warnings.warn(f"{named} has no mean and variance, so it changes nothing. {_ADAPT}", stacklevel=2)


def _has_moments(layer: keras.layers.Normalization) -> bool:
    return layer.built and bool(np.any(layer.adapt_mean.numpy() != 0) or np.any(layer.adapt_variance.numpy() != 1))


def stateful_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(model) if getattr(layer, "stateful", False) is True]


def check_stateless(model: keras.Model, assignment: RowAssignment | None = None) -> None:
    """A stateful layer takes each batch for the sequel of the last. Only a lone worker in training can give it that."""
    rest = assignment and (assignment.training_rows % assignment.batch_size or assignment.validation_rows)
    if assignment and assignment.workers == 1 and not rest:
        return
    for layer in stateful_layers(model):
        remedy = (
            "or train with one worker, no validation and only full batches" if assignment else "and load the weights"
        )
        raise ModelError(
            f"Layer {layer.name!r} is stateful: it carries each row's state over to the next batch, but Spark keeps "
            f"no order of batches. Build the model with `stateful=False` for whole sequences, {remedy}."
        )


def synchronized_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    found = [layer for layer in internals.all_layers(model) if isinstance(layer, _layers.BatchNormalization)]
    return [layer for layer in found if layer.synchronized and layer.trainable]
