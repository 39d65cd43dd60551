"""Whose windows an asynchronous worker trains on, in which order, and the rows that it fetches for them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from distkeras.protocol.codec import Message, Record


class WindowRange(Record, frozen=True):
    """Consecutive windows of one worker's share, by their numbers from 0."""

    owner: int
    first: int
    stop: int

    @property
    def windows(self) -> int:
        return self.stop - self.first


def length(spans: Iterable[WindowRange]) -> int:
    return sum(span.windows for span in spans)


def split(spans: Iterable[WindowRange], windows: int) -> tuple[list[WindowRange], list[WindowRange]]:
    """Split ranges into their first `windows` windows and the rest."""
    head, tail = [], []
    for span in spans:
        middle = span.first + min(max(windows, 0), span.windows)
        head.append(WindowRange(span.owner, span.first, middle))
        tail.append(WindowRange(span.owner, middle, span.stop))
        windows -= span.windows
    return joined(head), joined(tail)


def joined(spans: Iterable[WindowRange]) -> list[WindowRange]:
    """Merge the ranges that follow each other, and drop the empty ones."""
    result: list[WindowRange] = []
    for span in spans:
        if result and (result[-1].owner, result[-1].stop) == (span.owner, span.first):
            result[-1] = WindowRange(span.owner, result[-1].first, span.stop)
        elif span.windows:
            result.append(span)
    return result


class RowServerAddress(Record, frozen=True):
    endpoint: str
    rows: int  # in its owner's share


class Schedule(Record, frozen=True):
    """A worker's windows after its first `position` ones."""

    revision: int
    position: int
    spans: list[WindowRange]
    row_servers: dict[int, RowServerAddress]  # by rank, for the other workers that own some of the windows


class RowFetch(Message, frozen=True):
    """Asks another worker for the rows of these steps, counted from the start of the first epoch."""

    first: int
    stop: int


class FetchedBatch(Record, frozen=True):
    places: np.ndarray
    columns: list[tuple[np.ndarray, np.ndarray]]  # see `data.columns.ragged.serialized`


class FetchedRows(Message, frozen=True):
    """Answers a `RowFetch` with all its batches or, if they are large, with the first ones."""

    request: RowFetch
    batches: list[FetchedBatch]


class Recorded(Record, frozen=True):
    """What each worker did in a run that is replayed."""

    schedules: list[list[WindowRange]]
    pulls: list[list[int]]  # see `Start.pulls`
