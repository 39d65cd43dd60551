"""What each backend's folder offers, in files of the same names."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from distkeras.backends.protocols import Objects

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class Backend:
    """Its library must be configured first, so it is imported only by the first call that needs it."""

    configure: Callable[[int], None]  # a worker's process, given its threads. Call it before anything imports Keras
    gpus: Callable[[], int]  # how many it can use. Asking settles which they are
    has_started: Callable[[], bool]  # whether it has settled on its GPUs in this process

    def __init__(self, package: str) -> None:
        self._package, process = package, import_module(f"{package}.process")
        self.configure, self.gpus, self.has_started = process.configure, process.gpus, process.has_started

    @cached_property
    def objects(self) -> Objects:
        return import_module(f"{self._package}.pickling").OBJECTS

    @cached_property
    def engine(self) -> Engine:
        return import_module(f"{self._package}.engine").ENGINE
