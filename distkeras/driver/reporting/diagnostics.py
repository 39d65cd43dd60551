"""Finds what the user should be told of: slow workers, queues at the centre, and skipped rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

from distkeras.errors import DataError
from distkeras.protocol.reports import Commits, Finished, Ready

_SLOW = 1.5  # times the usual time for a row
_NOTICEABLE_SECONDS = 1.0
_NOTICEABLE = 0.25  # of the workers' time
_QUEUEING_SECONDS, _QUEUEING_COMMITS = 0.5, 10  # for each worker


def stragglers(reports: Mapping[int, Finished]) -> Iterator[str]:
    """A message for each worker that was much slower than the median one."""
    pace = {rank: report.work.seconds / report.work.rows for rank, report in reports.items() if report.work.rows}
    # A worker that compiled in every call reports only its time for data, so it must not set the usual pace.
    known = [own for rank, own in pace.items() if reports[rank].totals["step_seconds"] > 0]
    usual = median_low(known or pace.values() or [0.0])
    for rank, own in pace.items():
        if own > _SLOW * usual > 0 and (own - usual) * reports[rank].work.rows > _NOTICEABLE_SECONDS:
            yield f"Worker {rank} on {reports[rank].host} took {own / usual:.1f} times the usual time for a row."


class Queueing:
    """Notices that asynchronous workers spend their time waiting for each other at the centre."""

    def __init__(self, workers: int, servers: int) -> None:
        self._workers, self._servers = workers, servers
        self._last: dict[int, float] = {}
        self._seconds = self._queued = 0.0
        self._commits = 0
        self._has_told = False

    def complaint(self, rank: int, report: Commits) -> str | None:
        """The message for the user, given at most once."""
        before, self._last[rank] = self._last.get(rank), report.commits[-1].seconds
        if before is not None:  # all begin with a pull, at the same moment
            self._seconds += self._last[rank] - before
            self._queued += report.queued_seconds
            self._commits += len(report.commits)
        is_known = min(self._seconds / _QUEUEING_SECONDS, self._commits / _QUEUEING_COMMITS) >= self._workers
        if self._has_told or not is_known or self._queued < _NOTICEABLE * self._seconds:
            return None
        self._has_told = True
        return (
            f"The workers spend {self._queued / self._seconds:.0%} of their time queueing at the central variable, on "
            f"{self._servers} Redis server{'s' * (self._servers > 1)}. Raise `communication_window`, or give "
            "`redis_url` more servers or a Redis Cluster."
        )


def skipped_rows(ready: Sequence[Ready]) -> Iterator[str]:
    """A message for the training rows, and one for the validation rows, if some were invalid."""
    for table, shares in (("training", [r.training for r in ready]), ("validation", [r.validation for r in ready])):
        kept, skipped = sum(share.held for share in shares), sum(share.skipped for share in shares)
        if skipped and not kept:
            raise DataError(f"Every one of the {skipped} {table} rows is invalid. Clean the data first.")
        if skipped:
            yield f"Skipped {skipped} of {kept + skipped} {table} rows as invalid."
