"""All that computes with a backend of Keras. The rest of the package knows only `backends.protocols`."""

from __future__ import annotations

from importlib import import_module

from distkeras.backends.protocols import Backend


def load(name: str = "tensorflow") -> Backend:
    """The backend's own library is imported only by the first call that needs it."""
    return import_module(f"{__name__}.{name}").BACKEND
