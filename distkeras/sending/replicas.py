"""A model on its way to the workers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import msgspec

from distkeras import backends
from distkeras.model.step import StepParts
from distkeras.sending.pickling import Pickled, dump, load


@dataclass(frozen=True)
class SentModel:
    archive: bytes  # the values of its variables, its vocabularies and other arrays. Holds no code.
    recipe: bytes  # a pickle, and settings. Holds code, so it travels with the Spark task, never over a socket.


def send(model: keras.Model, parts: StepParts | None = None) -> SentModel:
    settings = keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()
    pickled = dump((model, parts or StepParts()))
    for name in pickled.unsent:
        warnings.warn(
            f"The model reads the variable `{name}` through its module, so each executor has its own, and what is "
            "assigned to it here does not reach them. Import the variable by its name, or pass it to the model.",
            stacklevel=2,
        )
    recipe = msgspec.msgpack.encode([pickled.stream, settings, backends.load().engine.settings()])
    return SentModel(msgspec.msgpack.encode(pickled.buffers), recipe)


def receive(sent: SentModel, adapt: Callable[[Any], Any] | None = None) -> tuple[keras.Model, StepParts]:
    """A new model. `adapt` may change or replace each optimizer. The process takes the sender's settings."""
    stream, (floatx, epsilon, image_format), of_backend = msgspec.msgpack.decode(sent.recipe)
    keras.config.set_floatx(floatx)
    keras.config.set_epsilon(epsilon)
    keras.config.set_image_data_format(image_format)
    backends.load().engine.adopt(of_backend)
    model, parts = load(Pickled(stream, msgspec.msgpack.decode(sent.archive, type=list[memoryview])))[0]
    for optimizer, _ in parts.optimizers if adapt else ():
        if adapt and (adapted := adapt(optimizer)) is not optimizer:  # in place, for whatever refers to it
            object.__setattr__(optimizer, "__class__", type(adapted))
            object.__setattr__(optimizer, "__dict__", vars(adapted))
    return model, parts
