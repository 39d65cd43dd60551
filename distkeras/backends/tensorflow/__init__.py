"""The TensorFlow backend. Importing this file does not import TensorFlow, which must be configured first."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from distkeras.backends.backend import Backend
from distkeras.backends.protocols import Objects
from distkeras.backends.tensorflow import process

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class _Backend:
    configure = staticmethod(process.configure)
    gpus = staticmethod(process.gpus)
    has_started = staticmethod(process.has_started)

    @cached_property
    def objects(self) -> Objects:
        from distkeras.backends.tensorflow.objects import GraphObjects

        return GraphObjects()

    @cached_property
    def engine(self) -> Engine:
        from distkeras.backends.tensorflow.engine import GraphEngine

        return GraphEngine()


BACKEND: Backend = _Backend()
