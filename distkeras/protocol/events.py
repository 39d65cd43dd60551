"""What a launcher tells the driver."""

from __future__ import annotations

from typing import Literal

from distkeras.protocol.codec import Record
from distkeras.protocol.reports import FromWorker


class Lost(Record, frozen=True):
    """These workers are gone, and others will take their places."""

    ranks: list[int]
    what: int | Literal["job", "resize"]  # one worker, or all at once; "resize" is no failure
    text: str


class Stalled(Record, frozen=True):
    """These workers live, but have made no progress. It is said again for as long as that lasts."""

    ranks: list[int]
    seconds: float
    where: str  # completes "has made no progress for 60 s"


class Tick(Record, frozen=True):
    """Comes now and then, so that no wait of the driver's is long."""


Event = FromWorker | Lost | Stalled | Tick
