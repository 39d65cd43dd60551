"""What the driver needs from the place where its workers run."""

from __future__ import annotations

from typing import Protocol

from distkeras.centre.base import Centre
from distkeras.model.inputs.matching import Tables
from distkeras.protocol.centre import CentreState
from distkeras.protocol.commands import Command
from distkeras.protocol.reports import Event
from distkeras.protocol.schedules import Recorded
from distkeras.workers.plan import Plan


class Launcher(Protocol):
    """Spark, or the simulator. It holds the rows, starts the workers, and replaces those that are lost."""

    tables: Tables
    workers: int
    servers: int  # Redis servers, over which the centre is spread
    simulated: bool
    can_fail: bool  # if not, nothing is kept for a recovery
    recorded: Recorded | None  # the run to replay

    @property
    def may_grow(self) -> bool:
        """Whether the run has shrunk, and task slots are free again."""

    def launch(self, plan: Plan, archive: bytes) -> None:
        """Give each worker its rows and the model. Each then reports `Ready`."""

    def relaunch(self, plan: Plan, text: str) -> None:
        """Start all the workers again, with the rows of another assignment. They count as `Lost`, for "more_rows"."""

    def send(self, rank: int, command: Command) -> None:
        """Nothing happens if that worker is gone."""

    def receive(self) -> Event: ...

    def replace(self, ranks: list[int], how: str) -> None:
        """Give up on these workers, which then count as `Lost`. `how` is the reason, as in "has hung"."""

    def grow(self) -> None:
        """If it `may_grow`, start all the workers again. They count as `Lost`, so take a snapshot first."""

    def now(self) -> float: ...

    def value_limit(self, wanted: int) -> int:
        """The bytes that a shard may have, up to `wanted`."""

    def create_centre(self, state: CentreState) -> Centre:
        """Create the centre, in place of any earlier one."""
