"""Tells the user's own classes, functions and methods from those of Keras."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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
