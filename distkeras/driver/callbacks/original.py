"""Lets a hook use the model that was given to the trainer, as under `fit`, though the run trains a copy of it."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from distkeras.driver.callbacks.watch import Settings
from distkeras.driver.planning import Prepared
from distkeras.model.inspection import patched
from distkeras.model.optimizers.traits import state_variables
from distkeras.model.variables import as_array, assign
from distkeras.replication import pickling
from distkeras.replication.clone import variables_among
from distkeras.replication.trial_step import is_identical

_locks: WeakKeyDictionary[keras.Model, threading.RLock] = WeakKeyDictionary()


def lock_of(model: keras.Model) -> threading.RLock:
    """Spark ML fits folds in threads. This lock keeps one run from seeing the weights that another has put there."""
    return _locks.setdefault(model, threading.RLock())


@dataclass
class _Link:
    """A variable of the original that a hook has used, and its twin in the copy."""

    variable: Any
    twin: Any
    kept: np.ndarray  # what the variable holds after the hook
    agreed: np.ndarray  # what both held when they were last made equal
    last_used: Any
    is_overwritten: bool = False  # whether the hook last assigned to the variable straight after it used the twin
    has_steered: bool = False  # whether the twin has got a new value from the variable


class Original:
    """For the length of one hook, each part of the original that the hook uses stands for its twin in the copy.

    A variable gets its twin's value, and what is assigned to it goes to the twin. A layer or an optimizer that only
    the copy has built has no variables, so it shares its twin's attributes. `restore` undoes all that.
    """

    def __init__(self, model: keras.Model, prepared: Prepared) -> None:
        copy, layout = prepared.copy, prepared.layout
        self._model, self._copy, self._lock, self._thread = model, copy, lock_of(model), threading.get_ident()
        self._links: dict[int, _Link] = {}  # by the id of the twin
        self._lent: set[int] = set()
        self._undo = ExitStack()
        self._is_locked = False
        with self._lock, pickling.lock:
            self._settings = Settings(model, copy.originals)
            self.unbuilt = [
                thing
                for thing, twin in zip(copy.originals, copy.copies, strict=True)
                if isinstance(thing, keras.Layer | keras.Optimizer) and twin.built and not thing.built
            ]
            self.variables = variables_among(copy.originals)
            self.twins = copy.of(self.variables)
            weights = layout.trainable.variables
            for optimizer, source in zip(layout.optimizers, copy.source_of(layout.optimizers), strict=True):
                own, theirs = state_variables(source, copy.source_of(weights)), state_variables(optimizer, weights)
                keys = [key for key in own.keys() & theirs.keys() if tuple(own[key].shape) == tuple(theirs[key].shape)]
                self.variables += [own[key] for key in keys]
                self.twins += [theirs[key] for key in keys]
        self._twin_of = dict(zip(map(id, self.variables), self.twins, strict=True))
        self._twin_of |= zip(map(id, [model, *self.unbuilt]), copy.of([model, *self.unbuilt]), strict=True)
        self._unbuilt, self._weights = set(map(id, self.unbuilt)), set(map(id, copy.model.weights))

    def twin_of(self, variable: Any) -> Any:
        """The copy's variable for one of the original. Any other stands for itself."""
        return self._twin_of.get(id(variable), variable)

    def use_variable(self, variable: Any) -> None:
        """Call this before a hook reads or writes a variable of either model, once the copy's is up to date."""
        twin = self.twin_of(variable)
        if link := self._links.get(id(twin)):
            if link.last_used is not variable:
                _equalize(link)
                link.last_used = variable
        elif twin is not variable:
            self._take_lock()
            self._links[id(twin)] = link = _Link(variable, twin, as_array(variable), as_array(twin), variable)
            assign(variable, link.agreed)

    def overwrite(self, variable: Any, *, after_twin: bool) -> None:
        """Call this before a hook assigns to a variable. It says whether the hook has just used the twin."""
        if (link := self._links.get(id(self.twin_of(variable)))) and link.variable is variable:
            link.is_overwritten = after_twin

    def use_object(self, thing: Any) -> None:
        """Call this before a hook uses an attribute of the original model, or of a part that is not built."""
        if id(thing) in self._lent:
            return
        self._take_lock()
        self._lent.add(id(thing))
        twin = self._twin_of[id(thing)]
        if id(thing) in self._unbuilt:
            self._undo.callback(object.__setattr__, thing, "__dict__", vars(thing))
            object.__setattr__(thing, "__dict__", vars(twin))
        else:
            self._undo.enter_context(patched(thing, "history", vars(twin).get("history")))
            self._undo.enter_context(patched(thing, "stop_training", stops := vars(twin).get("stop_training", False)))
            self._undo.callback(self._pass_on_stop, stops)

    def pass_on(self) -> None:
        """Give the copy what the hook has assigned to the original's variables.

        A hook that only copies weights from the copy into the original does so to have them there, so those stay.
        """
        for link in self._links.values():
            _equalize(link)
        weights = [link for link in self._links.values() if id(link.twin) in self._weights]
        if not any(link.has_steered for link in weights):
            for link in weights:
                link.kept = link.agreed if link.is_overwritten else link.kept

    def restore(self) -> None:
        """Make the original what it was before the hook. Changes of its plain attributes move to the copy."""
        for link in self._links.values():
            assign(link.variable, link.kept)
        self._links.clear()
        self._undo.close()
        self._lent.clear()
        if self._settings.changed():
            with self._lock, pickling.lock:  # another run's check changes some for a moment
                for thing, name, before in self._settings.changed():
                    twin, value = self._copy.of([thing, vars(thing).get(name)])
                    _set(twin, name, value)
                    _set(thing, name, before)
        if self._is_locked:
            self._is_locked = False
            self._lock.release()

    def close(self) -> None:
        """A function that Keras compiled for a model with shared attributes refers to the original, so it must go."""
        self.restore()
        for twin in self._copy.of(self.unbuilt):
            if isinstance(twin, keras.Model):
                vars(twin).update(train_function=None, test_function=None, predict_function=None)

    def _take_lock(self) -> None:
        if not self._is_locked and threading.get_ident() == self._thread:  # only that thread can release it
            self._is_locked = self._lock.acquire()

    def _pass_on_stop(self, before: bool) -> None:
        if self._model.stop_training != before:
            self._copy.model.stop_training = self._model.stop_training


def _equalize(link: _Link) -> None:
    """Give both variables the value of the one that has changed."""
    if not is_identical(value := as_array(link.variable), link.agreed):
        assign(link.twin, value)
        link.has_steered = True
    elif not is_identical(value := as_array(link.twin), link.agreed):
        assign(link.variable, value)
    link.agreed = value


def _set(thing: Any, name: str, value: Any) -> None:
    if isinstance(thing, keras.Variable) and name.lstrip("_") == "trainable":
        thing.trainable = value  # which PyTorch also keeps in its tensor
    else:
        vars(thing)[name] = value
