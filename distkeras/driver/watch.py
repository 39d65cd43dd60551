"""Notices the assignments of callbacks that cannot reach the workers."""

from __future__ import annotations

import types
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from distkeras.driver.preparation import Prepared
from distkeras.model import internals
from distkeras.model.variables import as_array, is_seed, name_of
from distkeras.replication import pickling
from distkeras.replication.clone import variables_among
from distkeras.replication.trial_step import is_identical

_SET_BY_KERAS = {"built", "training", "stop_evaluating", "stop_predicting"} | {
    f"{step}_function" for step in ("train", "test", "predict")
}
_WITH_SETTINGS = (keras.Layer, keras.Loss, keras.Optimizer, keras.Variable)
_BY_IDENTITY = (*_WITH_SETTINGS, keras.optimizers.schedules.LearningRateSchedule, types.FunctionType)
_CALLERS = (
    "of the model that was given to the trainer. That model is never trained, so the run cannot follow. "
    "In a callback, use `self.model`."
)
_COPYS = (
    "during the run, which the workers cannot follow: they have compiled the model as it was. Keep a value that "
    "changes in a `keras.Variable` of a layer that is not frozen, or end the run and start another."
)
_FUNCTIONS = "that `preprocess` or `augment` holds, which the workers cannot follow. Use it in the model or its loss."


class Watch:
    """Over the caller's model, the frozen weights and plain attributes of the copy, and the user's functions."""

    def __init__(self, prepared: Prepared) -> None:
        copy, layout = prepared.copy, prepared.layout
        with pickling.lock:
            metrics = [each for each in copy.originals if isinstance(each, keras.Metric)]
            ignored = {id(variable) for metric in metrics for variable in metric.variables}
            callers = [each for each in variables_among(copy.originals) if not (id(each) in ignored or is_seed(each))]
            of_functions = variables_among(pickling.dump(prepared.plan.binding, values=False).contents)
            self._variables = [
                *((variable, twin, _CALLERS) for variable, twin in zip(callers, copy.of(callers), strict=True)),
                *((variable, None, _COPYS) for variable in layout.frozen),
                *((variable, None, _FUNCTIONS) for variable in of_functions if not is_seed(variable)),
            ]
            self._digests = [_digest(variable) for variable, _, _ in self._variables]
            self._settings = [
                (thing, dict(_settings(thing)), why)
                for things, why in ((copy.originals, _CALLERS), (copy.copies, _COPYS))
                for thing in things
                if isinstance(thing, _WITH_SETTINGS)
            ]
        self._model = copy.model

    def complaint(self, ended: bool) -> str | None:
        """Once training has `ended`, callbacks are free to change the copy."""
        with pickling.lock:
            found = [f"{what} {why}" for what, why in self._changes() if why is _CALLERS or not ended]
        return f"A callback changed {found[0]}" if found else None

    def _changes(self) -> Iterator[tuple[str, str]]:
        for place, (variable, twin, why) in enumerate(self._variables):
            before, self._digests[place] = self._digests[place], _digest(variable)
            # To copy the run's weights into the caller's model asks nothing of the workers.
            if before != self._digests[place] and (
                twin is None or not is_identical(as_array(variable), as_array(twin))
            ):
                yield f"the variable {name_of(variable)!r}", why
        for thing, settings, why in self._settings:
            now = dict(_settings(thing))
            for name, value in settings.items():
                is_same = now.get(name) is value or (np.isscalar(value) and repr(now.get(name)) == repr(value))
                if not is_same and not (name == "stop_training" and thing is self._model):
                    yield f"`{name.lstrip('_')}` of {thing.name!r}", why


def _digest(variable: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(as_array(variable)).reshape(-1).view(np.uint8).data)


def _settings(thing: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(thing).items():
        is_watched = name in internals.PRIVATE_SETTINGS or not (name.startswith("_") or name in _SET_BY_KERAS)
        if is_watched and (isinstance(value, _BY_IDENTITY) or np.isscalar(value)):
            yield name, value
