"""What each backend's folder offers, in files of the same names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from distkeras.backends.protocols import Objects

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class Settings(Protocol):
    """The backend's settings that hold for a whole process, and change results."""

    def current(self) -> dict[str, Any]:
        """This process's settings, as plain data."""

    def adopt(self, settings: Mapping[str, Any]) -> None:
        """Take over what `current` gave, here or in another process."""


class Backend:
    """A backend's library must be configured before it loads, so each file is imported only when it is needed."""

    configure: Callable[[int], None]  # sets a worker's number of threads. Call it before anything imports Keras
    gpus: Callable[[], int]  # how many GPUs it can use. After this call they can no longer be chosen
    has_started: Callable[[], bool]  # whether it has settled on its GPUs in this process

    def __init__(self, package: str) -> None:
        self._package, process = package, import_module(f"{package}.process")
        self.configure, self.gpus, self.has_started = process.configure, process.gpus, process.has_started

    @cached_property
    def objects(self) -> Objects:
        return import_module(f"{self._package}.pickling").OBJECTS

    @cached_property
    def settings(self) -> Settings:
        return cast(Settings, import_module(f"{self._package}.settings"))

    @cached_property
    def engine(self) -> Engine:
        return import_module(f"{self._package}.engine").ENGINE
