"""Tracks which attempt of which Spark task is each worker, and whether it is alive and makes progress."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distkeras.protocol.commands import Abort, Command, Dismiss, Ping
from distkeras.protocol.reports import Heartbeat, Stalled
from distkeras.transport.control import DriverLink


@dataclass(frozen=True)
class Attempt:
    routing_id: bytes
    rank: int
    task: int  # Spark's id of the attempt
    host: str
    partition: int


class TaskAttempts:
    """The first attempt to call in holds the rank. A second, speculative or early, stands by until that one is lost.

    Turning it away instead would spend Spark's own allowance of failures for that task. An attempt that runs
    several workers holds all their ranks or none.
    """

    def __init__(self, link: DriverLink, welcome: list[Command]) -> None:
        self._link, self._welcome = link, welcome
        self.holders: dict[int, Attempt] = {}
        self._by_routing_id: dict[bytes, Attempt] = {}
        self._standing_by: list[Attempt] = []

    def enrol(self, attempt: Attempt) -> None:
        rivals = (each for each in self.holders.values() if each.partition == attempt.partition)
        if attempt.rank in self.holders or any(each.task != attempt.task for each in rivals):
            self._standing_by.append(attempt)
            return
        self.holders[attempt.rank] = self._by_routing_id[attempt.routing_id] = attempt
        for command in self._welcome:
            self._link.send(attempt.routing_id, command)

    @property
    def tasks(self) -> int:
        return len({attempt.partition for attempt in self.holders.values()})

    @property
    def standing_by(self) -> int:
        """How many slots are held by attempts that stand by."""
        return len({attempt.task for attempt in self._standing_by if self._answers(attempt)})

    def holder_at(self, routing_id: bytes) -> Attempt | None:
        return self._by_routing_id.get(routing_id)

    def missing(self) -> list[Attempt]:
        """The holders whose connections have ended."""
        return [attempt for attempt in self.holders.values() if not self._answers(attempt)]

    def dismiss(self, attempt: Attempt) -> None:
        """Its rank goes to an attempt that stands by, if there is one."""
        self._link.send(attempt.routing_id, Dismiss())
        del self.holders[attempt.rank], self._by_routing_id[attempt.routing_id]
        waiting, self._standing_by = self._standing_by, []
        for other in filter(self._answers, waiting):
            self.enrol(other)

    def disband(self) -> None:
        for attempt in self._standing_by:
            self._link.send(attempt.routing_id, Dismiss())
        for attempt in self.holders.values():
            self._link.send(attempt.routing_id, Abort())
        self.holders, self._by_routing_id, self._standing_by = {}, {}, []

    def _answers(self, attempt: Attempt) -> bool:
        return self._link.send(attempt.routing_id, Ping())


class Heartbeats:
    """Finds stalled workers. Time counts only while the driver listens: during a callback, silence means nothing."""

    def __init__(self, limit: float) -> None:
        self.listened, self._limit = 0.0, limit
        self._last: dict[Attempt, tuple[Heartbeat, float]] = {}

    def hear(self, attempt: Attempt, heartbeat: Heartbeat) -> None:
        self._last[attempt] = heartbeat, self.listened

    def stalls(self, holders: Iterable[Attempt]) -> Iterator[Stalled]:
        self._last = {each: self._last.get(each, (Heartbeat(0.0, "its start-up"), self.listened)) for each in holders}
        for attempt, (heartbeat, heard) in self._last.items():
            if (silent := self.listened - heard) >= self._limit:
                how = "where its Python is frozen, or held by a call that does not return"
                yield Stalled([attempt.rank], silent, f"on {attempt.host}, {how}. It was last in {heartbeat.where}")
            elif heartbeat.seconds >= self._limit:
                yield Stalled([attempt.rank], heartbeat.seconds, f"on {attempt.host}, in {heartbeat.where}")
