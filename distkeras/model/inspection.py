"""Tells the user's own classes, functions and methods from those of Keras."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from distkeras.errors import ModelError


def is_from_keras(thing: Any) -> bool:
    """Or from a backend."""
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in ("keras", "tensorflow", "jax", "torch")


def overrides(thing: Any, method: str) -> bool:
    """Whether `thing` has a `method` of the user's own."""
    return not is_from_keras(getattr(thing, method))


@contextmanager
def patched(thing: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another method for a while."""
    attributes, missing = vars(thing), object()
    before, attributes[name] = attributes.get(name, missing), value
    try:
        yield
    finally:
        if before is missing:
            del attributes[name]
        else:
            attributes[name] = before


@contextmanager
def named_objects(root: Any) -> Iterator[dict[str, Any]]:
    """The user's classes and functions under `root`, by the name that Keras saves them under.

    Keras saves a lambda without its globals, and cannot tell two functions of one name apart. So, while
    the context lasts, each function carries a name of its own.
    """
    found: dict[str, Any] = {}
    renamed: list[tuple[Any, str]] = []
    try:
        for thing in _own_objects(root):
            name = keras.saving.get_registered_name(thing)
            if isinstance(thing, types.FunctionType) and (name == "<lambda>" or name in found):
                renamed.append((thing, thing.__name__))
                name = thing.__name__ = f"function_{len(renamed)}"
            if name in found:
                raise ModelError(
                    f"The model holds two different classes named {name!r}, probably because the class was "
                    "defined again after some layers were made. Build the model again."
                )
            found[name] = thing
        yield found
    finally:
        for function, name in renamed:
            function.__name__ = name


def _own_objects(root: Any) -> list[Any]:
    found: dict[int, Any] = {}
    seen: set[int] = set()
    pending = [root]
    while pending:
        thing = pending.pop()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, types.FunctionType | type):
            # Keras keeps a wrapper of each layer's `build` on the layer, under the user's name.
            if not is_from_keras(thing) and not inspect.ismethod(getattr(thing, "__wrapped__", None)):
                found[id(thing)] = thing
        elif hasattr(type(thing), "get_config") and hasattr(thing, "__dict__"):
            pending += [type(thing), *vars(thing).values()]
        elif isinstance(thing, Mapping):
            pending += thing.values()
        elif isinstance(thing, list | tuple | set):
            pending += thing
    return list(found.values())
