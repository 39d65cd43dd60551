"""The JAX backend. Importing this file does not import JAX, which must be configured first."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from distkeras.backends.backend import Backend
from distkeras.backends.jax import process
from distkeras.backends.protocols import Objects

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class _Backend:
    configure = staticmethod(process.configure)
    gpus = staticmethod(process.gpus)
    has_started = staticmethod(process.has_started)

    @cached_property
    def objects(self) -> Objects:
        from distkeras.backends.jax.objects import JaxObjects

        return JaxObjects()

    @cached_property
    def engine(self) -> Engine:
        from distkeras.backends.jax.engine import JaxEngine

        return JaxEngine()


BACKEND: Backend = _Backend()
