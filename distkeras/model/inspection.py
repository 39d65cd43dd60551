"""Tells the user's own classes, functions and methods from those of Keras."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

_class_lock = threading.RLock()
_class_patches: Counter[tuple[type, str]] = Counter()  # how many users each has
_class_members: dict[tuple[type, str], Any] = {}  # what they replace, if the class has it itself


def is_from_keras(thing: Any) -> bool:
    """Whether Keras or a backend defines it."""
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
def patched_class(kind: type, name: str, member: Any) -> Iterator[None]:
    """Give a class another member for a while. Several threads may do so at once, if their members do the same."""
    key = kind, name
    with _class_lock:
        if not _class_patches[key]:
            _class_members[key] = vars(kind).get(name)
            setattr(kind, name, member)
        _class_patches[key] += 1
    try:
        yield
    finally:
        with _class_lock:
            _class_patches[key] -= 1
            if not _class_patches[key]:
                if (own := _class_members.pop(key)) is None:
                    delattr(kind, name)
                else:
                    setattr(kind, name, own)


def announcing(kind: type, name: str, announce: Callable[..., None]) -> AbstractContextManager[None]:
    """Inside, a method or a read-only property of a class first calls `announce` with its arguments."""
    own = vars(kind).get(name)

    @wraps(getattr(kind, name))  # so that TensorFlow does not take it for the user's code, and rewrite it
    def announced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        announce(self, *args, **kwargs)
        if isinstance(own, property):
            return own.__get__(self)
        return own(self, *args, **kwargs) if own else getattr(super(kind, self), name)(*args, **kwargs)

    return patched_class(kind, name, property(announced) if isinstance(own, property) else announced)
