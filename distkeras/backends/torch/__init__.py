"""The PyTorch backend. Importing this file does not import PyTorch, which must be configured first."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from distkeras.backends.backend import Backend
from distkeras.backends.protocols import Objects
from distkeras.backends.torch import process

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class _Backend:
    configure = staticmethod(process.configure)
    gpus = staticmethod(process.gpus)
    has_started = staticmethod(process.has_started)

    @cached_property
    def objects(self) -> Objects:
        from distkeras.backends.torch.objects import TorchObjects

        return TorchObjects()

    @cached_property
    def engine(self) -> Engine:
        from distkeras.backends.torch.engine import TorchEngine

        return TorchEngine()


BACKEND: Backend = _Backend()
