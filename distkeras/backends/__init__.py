"""All that computes with a backend of Keras: the replicas in `common`, and a folder for each backend."""

from __future__ import annotations

import os
import sys
from functools import cache

from distkeras.backends.registry import Backend

_backend = cache(Backend)


def in_use() -> str:
    """The name of Keras's backend, without loading Keras."""
    keras = sys.modules.get("keras")
    return keras.config.backend() if keras else os.environ.get("KERAS_BACKEND") or "tensorflow"


def load(name: str | None = None) -> Backend:
    return _backend(f"{__name__}.{name or in_use()}")
