"""Finds out what Keras callbacks have changed on the driver: what the workers must follow, and what they cannot."""

from __future__ import annotations

import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from msgspec.structs import replace

from distkeras.driver.planning import Prepared
from distkeras.errors import DistKerasError
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.optimizers.traits import learning_rates
from distkeras.model.variables import as_array, is_seed, name_of
from distkeras.protocol.commands import Restore, SetHeld, SetRates
from distkeras.protocol.snapshots import ModelState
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
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class Watch:
    """Notices the changes that cannot reach the workers.

    It watches the caller's model, the frozen weights and plain attributes of the copy, and the user's functions.
    """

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


def wants_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether a callback has batch hooks. The driver must fetch the model each time that it calls them."""
    if is_from_keras(type(callback)):
        frequency = getattr(callback, "save_freq", None) or getattr(callback, "update_freq", None)
        if frequency == "epoch" or isinstance(callback, keras.callbacks.TerminateOnNaN):
            return False  # workers check the loss of every step themselves
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


class Mirror:
    """The driver's copy of the model. Tells what callbacks have changed since the workers last agreed with it."""

    def __init__(self, prepared: Prepared, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._layout, self._watch = prepared.layout, Watch(prepared) if callbacks else None
        self._rates: list[float | None] | None = None
        self._agreed: ModelState | None = None
        self._first_held = len(self._layout.counters)

    def load(self, state: ModelState) -> None:
        self._layout.write(state)
        self.agree()

    def agree(self) -> None:
        if self._watch:
            self._agreed = self._layout.read()

    def unfollowable(self, *, ended: bool = False) -> str | None:
        """The message for a change that cannot reach the workers, if there has been one."""
        return self._watch.complaint(ended) if self._watch else None

    def changes(self) -> Iterator[SetRates | SetHeld | Restore]:
        """The commands that bring the workers up to date. A `Restore` has only the optimizer state that changed."""
        if complaint := self.unfollowable():
            raise DistKerasError(complaint)
        rates, self._rates = self._rates, learning_rates(*self._layout.optimizers)
        if self._rates != rates:
            yield SetRates(self._rates)
        if self._agreed is None:
            return
        before, now, first = self._agreed, self._layout.read(), self._first_held
        self._agreed = now
        pairs = enumerate(zip(before.counters[first:], now.counters[first:], strict=True))
        if held := {place: value for place, (old, value) in pairs if not is_identical(old, value)}:
            yield SetHeld(held)
        optimizer = {k: v for k, v in now.optimizer.items() if not is_identical(v, before.optimizer[k])}
        old, new = ([state.trainable, state.moving, *state.counters[:first]] for state in (before, now))
        if optimizer or not all(map(is_identical, old, new)):
            yield Restore(replace(now, optimizer=optimizer))
