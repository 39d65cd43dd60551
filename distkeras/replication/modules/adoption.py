"""Gives an executor's modules the driver's values while one task runs, and their own back afterwards.

Spark reuses a Python worker for later tasks, and may interleave several in it, a batch at a time. This module does not
load Keras.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MISSING = object()
Entry = tuple[Any, str, Any]  # a module, a class or a function; the name of one of its attributes; a value or MISSING
_open: list[Adoption] = []  # the innermost last


class Adoption:
    """Attributes that have other values inside `with`. What the task assigns to them meanwhile is kept for it."""

    def __init__(self) -> None:
        self._away: dict[tuple[int, str], Entry] = {}  # the values that are not in place now
        self._is_in_place = False

    def __enter__(self) -> Adoption:
        self._swap()
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        self._swap()

    def add(self, holder: Any, name: str, value: Any) -> None:
        key = id(holder), name
        if self._is_in_place:
            self._away.setdefault(key, (holder, name, _replace(holder, name, value)))
        else:
            self._away[key] = holder, name, value

    def include(self, other: Adoption) -> None:
        """Take over the values of an adoption that is not open."""
        for key, entry in other._away.items():
            if key not in self._away:
                self.add(*entry)

    def _swap(self) -> None:
        self._is_in_place = not self._is_in_place
        for key, (holder, name, value) in self._away.items():
            self._away[key] = holder, name, _replace(holder, name, value)


def current() -> Adoption | None:
    """The adoption of the task that is running. There is none on the driver, whose modules are as they should be."""
    return _open[-1] if _open else None


@contextmanager
def paused() -> Iterator[None]:
    """Inside, the modules have the executor's own values."""
    adoption = current()
    if adoption:
        adoption.__exit__()
    try:
        yield
    finally:
        if adoption:
            adoption.__enter__()


def adopting(task: Callable[[Iterator[Any]], Iterator[Any]], batches: Iterator[Any]) -> Iterator[Any]:
    """Run a task from batches to batches. The values that it loads hold only while its own code runs."""

    def given() -> Iterator[Any]:
        while True:
            with paused():  # the batch may come from another model's task
                batch = next(source, MISSING)
            if batch is MISSING:
                return
            yield batch

    source, adoption = iter(batches), Adoption()
    with adoption:
        results = iter(task(given()))
    while True:
        with adoption:
            result = next(results, MISSING)
        if result is MISSING:
            return
        yield result


def own_value(holder: Any, name: str) -> Any:
    """The attribute's value, or MISSING. One that a class only inherits is missing."""
    return getattr(holder, name) if name.startswith("__") else vars(holder).get(name, MISSING)


def _replace(holder: Any, name: str, value: Any) -> Any:
    """Set or delete an attribute, and return what it was."""
    old = own_value(holder, name)
    if value is not MISSING:
        setattr(holder, name, value)
    elif old is not MISSING:
        delattr(holder, name)
    return old
