"""What each backend's folder offers. Nothing is loaded until it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from distkeras.backends.protocols import Objects

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class Backend(Protocol):
    def configure(self, threads: int) -> None:
        """Set a worker's process up. Call it before anything imports Keras."""

    def gpus(self) -> int:
        """How many it can use. Asking settles which they are."""

    def has_started(self) -> bool:
        """Whether it has settled on its GPUs in this process."""

    @property
    def objects(self) -> Objects: ...

    @property
    def engine(self) -> Engine: ...
