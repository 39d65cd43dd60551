"""Finds slow workers, and works out how much of their rows they can take without holding the others up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

import numpy as np

from distkeras.protocol.reports import Finished, Work

_SLOW = 1.5  # times the usual time for a row
_NOTICEABLE_SECONDS = 1.0
_TOLERATED = 0.8  # of the usual speed; a smaller difference is as likely to be noise
_EVIDENCE_SECONDS = 0.25


def stragglers(reports: Mapping[int, Finished]) -> Iterator[str]:
    """A sentence on each worker that was much slower than is usual among them."""
    pace = {rank: report.work.seconds / report.work.rows for rank, report in reports.items() if report.work.rows}
    # One whose every call has compiled tells only its time for the data, which is less than its whole pace.
    known = [own for rank, own in pace.items() if reports[rank].totals["step_seconds"] > 0]
    usual = median_low(known or pace.values() or [0.0])
    for rank, own in pace.items():
        if own > _SLOW * usual > 0 and (own - usual) * reports[rank].work.rows > _NOTICEABLE_SECONDS:
            yield f"Worker {rank} on {reports[rank].host} took {own / usual:.1f} times the usual time for a row."


class Pacer:
    """Keeps `paces`: the part of its rows that each worker is to take. None while all take all."""

    def __init__(self, min_share: float) -> None:
        self._min_share = min_share
        self.paces: list[float] | None = None
        self._before: np.ndarray | None = None

    def observe(self, works: Sequence[Work]) -> None:
        """The first stretch, which compiles, is only a baseline."""
        totals = np.array([[work.rows, work.seconds] for work in works])
        rows, seconds = (totals - (totals if self._before is None else self._before)).T
        if self._before is None or rows.min() < 0:  # or a worker was replaced
            self._before = totals
        elif rows.min() > 0 and seconds.min() > 0 and seconds.max() >= _EVIDENCE_SECONDS:
            self._before, speeds = totals, rows / seconds
            relative = (speeds / np.sort(speeds)[len(speeds) // 2]).round(3)  # or a last bit may add a row
            paces = np.where(relative < _TOLERATED, np.maximum(relative, self._min_share), 1.0)
            self.paces = paces.tolist() if paces.min() < 1 else None
