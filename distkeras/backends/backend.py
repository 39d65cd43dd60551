"""What each backend's folder offers. Nothing is loaded until it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from distkeras.backends.protocols import Objects

if TYPE_CHECKING:
    from distkeras.backends.common.engine import Engine


class Backend(Protocol):
    def configure(self, threads: int) -> None:
        """Set a worker's process up. Call it before anything imports Keras."""

    def gpus_taken(self) -> int:
        """How many it has settled on in this process. 0 while it can still be shown others."""

    @property
    def objects(self) -> Objects: ...

    @property
    def engine(self) -> Engine: ...
