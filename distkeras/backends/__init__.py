"""All that computes with a backend of Keras: the replicas in `common`, and a folder for each backend."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from distkeras.backends.backend import Backend


def in_use() -> str:
    """The name of Keras's backend, without loading Keras."""
    keras = sys.modules.get("keras")
    return keras.config.backend() if keras else os.environ.get("KERAS_BACKEND") or "tensorflow"


def load(name: str | None = None) -> Backend:
    """The backend's own library is imported only by the first call that needs it."""
    return import_module(f"{__name__}.{name or in_use()}").BACKEND
