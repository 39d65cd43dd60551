"""Finds the changes of a callback that cannot reach the workers."""

from __future__ import annotations

import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from distkeras.driver.planning import Prepared
from distkeras.embeddings.versions import VersionWeight
from distkeras.model import internals
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array, is_seed, name_of
from distkeras.replication import pickling
from distkeras.replication.clone import variables_among

_SET_BY_KERAS = {"built", "training", "stop_evaluating", "stop_predicting"} | {
    f"{step}_function" for step in ("train", "test", "predict")
}
_WITH_SETTINGS = (keras.Layer, keras.Loss, keras.Optimizer, keras.Variable)
_BY_IDENTITY = (*_WITH_SETTINGS, keras.optimizers.schedules.LearningRateSchedule, types.FunctionType)
_COMPILED = (
    "during the run, which the workers cannot follow: they have compiled the model as it was. Keep a value that "
    "changes in a `keras.Variable` of a layer that is not frozen, or end the run and start another."
)
_FUNCTIONS = "that `preprocess` or `augment` holds, which the workers cannot follow. Use it in the model or its loss."
_UNUSED = "of an optimizer that the run does not use. In a callback, use `self.model.optimizer`."


class Settings:
    """The plain attributes of a model and its parts as they were. They are quick to compare after every step."""

    def __init__(self, model: keras.Model, things: Iterable[Any]) -> None:
        self._recorded = [
            (thing, vars(thing), name, value)
            for thing in things
            if isinstance(thing, _WITH_SETTINGS)
            for name, value in vars(thing).items()
            if _is_setting(name, value) and not (thing is model and name == "stop_training")
        ]

    def changed(self) -> list[tuple[Any, str, Any]]:
        """The object, the name and the former value of each attribute that has changed."""
        return [
            (thing, name, value)
            for thing, attributes, name, value in self._recorded
            if (now := attributes.get(name)) is not value and not (np.isscalar(value) and repr(now) == repr(value))
        ]


def _is_setting(name: str, value: Any) -> bool:
    is_public = name in internals.PRIVATE_SETTINGS or not (name.startswith("_") or name in _SET_BY_KERAS)
    return is_public and (isinstance(value, _BY_IDENTITY) or np.isscalar(value))


class Watch:
    """Watches the plain attributes of the driver's copy, and the variables whose values the workers are never sent."""

    def __init__(self, prepared: Prepared) -> None:
        copy, layout = prepared.copy, prepared.layout
        used = {
            id(each) for one in (*layout.optimizers, *leaf_optimizers(*layout.optimizers)) for each in one.variables
        }
        of_optimizers = [each for one in copy.copies if isinstance(one, keras.Optimizer) for each in one.variables]
        of_functions = variables_among(pickling.dump(prepared.plan.binding, values=False).contents)
        watched = [
            *((variable, _COMPILED) for variable in layout.frozen if not isinstance(variable, VersionWeight)),
            *((variable, _UNUSED) for variable in of_optimizers if id(variable) not in used),
            *((variable, _FUNCTIONS) for variable in of_functions if not is_seed(variable)),
        ]
        self.variables = [variable for variable, _ in watched]
        self._digests = {id(variable): (variable, digest(variable), why) for variable, why in watched}
        self._suspects: set[int] = set()
        self._settings = Settings(copy.model, copy.copies)

    def suspect(self, variable: Any) -> None:
        """Note that a callback has used a variable. Only such variables are read again."""
        if id(variable) in self._digests:
            self._suspects.add(id(variable))

    def complaint(self) -> str | None:
        return next((f"A callback changed {what}" for what in self._changes()), None)

    def _changes(self) -> Iterator[str]:
        while self._suspects:
            variable, before, why = self._digests[self._suspects.pop()]
            if digest(variable) != before:
                yield f"the variable {name_of(variable)!r} {why}"
        for thing, name, _ in self._settings.changed():
            yield f"`{name.lstrip('_')}` of {thing.name!r} {_COMPILED}"


def digest(variable: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(as_array(variable)).reshape(-1).view(np.uint8).data)
