"""Whose windows an asynchronous worker trains on, in which order, and the rows that it borrows for them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from distkeras.protocol.codec import Message, Record


class Stint(Record, frozen=True):
    """Consecutive windows of one worker's share, by their numbers from 0."""

    owner: int
    first: int
    stop: int

    @property
    def windows(self) -> int:
        return self.stop - self.first


def length(stints: Iterable[Stint]) -> int:
    return sum(stint.windows for stint in stints)


def split(stints: Iterable[Stint], windows: int) -> tuple[list[Stint], list[Stint]]:
    """So many windows, and the rest."""
    head, tail = [], []
    for stint in stints:
        middle = stint.first + min(max(windows, 0), stint.windows)
        head.append(Stint(stint.owner, stint.first, middle))
        tail.append(Stint(stint.owner, middle, stint.stop))
        windows -= stint.windows
    return joined(head), joined(tail)


def joined(stints: Iterable[Stint]) -> list[Stint]:
    """The same windows in the same order, in as few stints as can be."""
    result: list[Stint] = []
    for stint in stints:
        if result and (result[-1].owner, result[-1].stop) == (stint.owner, stint.first):
            result[-1] = Stint(stint.owner, result[-1].first, stint.stop)
        elif stint.windows:
            result.append(stint)
    return result


class Lender(Record, frozen=True):
    endpoint: str
    rows: int  # of its share


class Route(Record, frozen=True):
    """A worker's windows after its first `position` ones."""

    revision: int
    position: int
    stints: list[Stint]
    lenders: dict[int, Lender]  # the other owners in them


class Borrow(Message, frozen=True):
    """From one worker to another: the rows of these steps, counted from the start of the first epoch."""

    first: int
    stop: int


class LentBatch(Record, frozen=True):
    places: np.ndarray
    columns: list[tuple[np.ndarray, np.ndarray]]  # see `data.loading.dataset`


class Loan(Message, frozen=True):
    """The first steps that were asked for; all of them, unless they are large."""

    request: Borrow
    batches: list[LentBatch]


class Recorded(Record, frozen=True):
    """What each worker did in a run that is replayed."""

    routes: list[list[Stint]]
    pulls: list[list[int]]  # see `Start.pulls`
