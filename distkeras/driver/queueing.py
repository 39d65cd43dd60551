"""Notices that asynchronous workers spend their time waiting for each other at the centre."""

from __future__ import annotations

from distkeras.protocol.reports import Commits

_NOTICEABLE = 0.25  # of the workers' time
_EVIDENCE_SECONDS, _EVIDENCE_COMMITS = 0.5, 10  # for each worker


class Queueing:
    def __init__(self, workers: int, servers: int) -> None:
        self._workers, self._servers = workers, servers
        self._last: dict[int, float] = {}
        self._seconds = self._queued = 0.0
        self._commits = 0
        self._has_told = False

    def complaint(self, rank: int, report: Commits) -> str | None:
        """At most once."""
        before, self._last[rank] = self._last.get(rank), report.commits[-1].seconds
        if before is not None:  # all begin with a pull, at the same moment
            self._seconds += self._last[rank] - before
            self._queued += report.queued_seconds
            self._commits += len(report.commits)
        is_known = min(self._seconds / _EVIDENCE_SECONDS, self._commits / _EVIDENCE_COMMITS) >= self._workers
        if self._has_told or not is_known or self._queued < _NOTICEABLE * self._seconds:
            return None
        self._has_told = True
        return (
            f"The workers spend {self._queued / self._seconds:.0%} of their time queueing at the central variable, on "
            f"{self._servers} Redis server{'s' * (self._servers > 1)}. Raise `communication_window`, or give "
            "`redis_url` more servers or a Redis Cluster."
        )
