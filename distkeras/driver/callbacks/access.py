"""Notices which variables a hook uses, and brings them up to date just before it does.

While a hook runs, a few methods of Keras and of the backend are wrapped: those through which any use of a variable's
value must pass. The wrappers serve all the runs of this process.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from distkeras import backends
from distkeras.driver.callbacks.mirror import Mirror
from distkeras.driver.callbacks.original import Original
from distkeras.driver.planning import Prepared
from distkeras.model import internals
from distkeras.model.inspection import announcing

_in_hooks: list[Access] = []
_driver_threads: Counter[int] = Counter()


@contextmanager
def as_driver() -> Iterator[None]:
    """Marks this thread as one that drives a run, so that the hooks of other runs ignore what it reads."""
    _driver_threads[threading.get_ident()] += 1
    try:
        yield
    finally:
        _driver_threads[threading.get_ident()] -= 1
        if not _driver_threads[threading.get_ident()]:
            del _driver_threads[threading.get_ident()]


class Access:
    """Gives a run's hooks the current model, through the copy or the original."""

    def __init__(self, model: keras.Model, prepared: Prepared, mirror: Mirror) -> None:
        self._mirror, self._original = mirror, Original(model, prepared)
        self._objects, self._thread, self._lock = backends.load().objects, threading.get_ident(), threading.RLock()
        self._is_listening = False
        self._failure: BaseException | None = None
        self._last_used: dict[int, Any] = {}  # by the id of a twin: it, or the original's variable

        original = self._original
        variables = *mirror.variables, *original.variables, *original.twins
        self._responses: dict[int, Callable[[], None]] = {
            id(alias): partial(self._use, variable)
            for variable in variables
            for alias in (variable, *self._objects.aliases(variable))
        }
        self._responses |= {id(each): partial(original.use_object, each) for each in (model, *original.unbuilt)}
        kinds = keras.Layer, keras.Optimizer
        self._kinds = [keras.Model, *(kind for kind in kinds if any(isinstance(x, kind) for x in original.unbuilt))]

    @contextmanager
    def in_hook(self) -> Iterator[None]:
        """Run callbacks inside this."""
        try:
            with ExitStack() as stack:
                stack.callback(self._stop_listening)
                _in_hooks.append(self)
                stack.enter_context(internals.noticing_values(_on_use))
                stack.enter_context(self._objects.noticing(_on_use))
                stack.enter_context(announcing(keras.Variable, "assign", _on_assignment))
                stack.enter_context(announcing(threading.Thread, "start", _on_handover))
                stack.enter_context(announcing(ThreadPoolExecutor, "submit", _on_handover))
                for kind in self._kinds:  # not the user's classes, which may be pickled meanwhile
                    stack.enter_context(announcing(kind, "__getattribute__", _on_use))
                self._is_listening = True
                yield
            self._original.pass_on()
        finally:
            self._original.restore()
            if self._failure:  # the callback may have caught it, or Keras may have rewritten it
                raise self._failure

    def close(self) -> None:
        """Also restores the original, in case an interrupt has cut that short."""
        self._original.close()

    def hear_use(self, thing: Any) -> None:
        if response := self._responses.get(id(thing)):
            self._respond(response)

    def hear_assignment(self, variable: Any, value: Any) -> None:
        if id(variable) in self._responses:
            self.hear_use(value)
            self._respond(partial(self._overwrite, variable))

    def hear_handover(self) -> None:
        """Work that a hook gives to another thread may read the copy after the hook has ended."""
        if threading.get_ident() == self._thread:
            self._respond(self._mirror.load_with_rows)

    def _respond(self, response: Callable[[], None]) -> None:
        """The hook may be in the middle of tracing a function, so the response leaves that first."""
        if threading.get_ident() != self._thread and threading.get_ident() in _driver_threads:
            return
        with self._lock:
            if not self._is_listening:
                return
            self._is_listening = False  # the response uses variables too
            try:
                with internals.outside_scopes():
                    self._objects.call_untraced(response)
            except BaseException as error:
                self._failure = error
                raise
            self._is_listening = True

    def _use(self, variable: Any) -> None:
        twin = self._original.twin_of(variable)
        self._mirror.need(twin)
        self._original.use_variable(variable)
        self._last_used[id(twin)] = variable

    def _overwrite(self, variable: Any) -> None:
        twin = self._original.twin_of(variable)
        after_twin = self._last_used.get(id(twin)) is twin
        self._use(variable)
        self._original.overwrite(variable, after_twin=after_twin)

    def _stop_listening(self) -> None:
        if self in _in_hooks:
            _in_hooks.remove(self)
        with self._lock:
            self._is_listening = False
            self._last_used.clear()


def _on_use(thing: Any, *_: Any, **__: Any) -> None:
    for access in tuple(_in_hooks):
        access.hear_use(thing)


def _on_assignment(variable: Any, value: Any = None, *_: Any, **__: Any) -> None:
    for access in tuple(_in_hooks):
        access.hear_assignment(variable, value)


def _on_handover(*_: Any, **__: Any) -> None:
    for access in tuple(_in_hooks):
        access.hear_handover()
