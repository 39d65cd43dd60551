"""Which asynchronous worker trains on which window. Each window is in exactly one route, at exactly one place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from distkeras.errors import RunError
from distkeras.protocol.centre import CommitRecord
from distkeras.protocol.schedules import Stint, joined, length, split
from distkeras.work_stealing.windows import Windows


class Ledger:
    """A worker's n-th commit is the n-th window of its route, so the centre needs to count only commits.

    A route changes only beyond what its worker may have begun. The ledger thus also fits every earlier centre.
    """

    def __init__(
        self, routes: Sequence[Sequence[Stint]], workers: int, windows_of: Callable[[int, int], Windows]
    ) -> None:
        self.routes = [list(route) for route in routes] or [[] for _ in range(workers)]
        self.lengths = list(map(length, self.routes))
        self.windows: dict[int, Windows] = {}  # of each share that is known
        self._windows_of = windows_of

    def add_share(self, owner: int, rows: int) -> None:
        """Its windows that are in no route yet go to the end of its owner's."""
        if owner not in self.windows:
            self.windows[owner] = windows = self._windows_of(owner, rows)
            known = max((stint.stop for route in self.routes for stint in route if stint.owner == owner), default=0)
            if known > windows.count:
                raise RunError("The replayed run made other commits than this one does. Use its data and its options.")
            self.set_rest(owner, self.lengths[owner], [Stint(owner, known, windows.count)])

    def rest(self, rank: int, position: int) -> list[Stint]:
        index, skipped = self._find(rank, position)
        return split(self.routes[rank][index:], skipped)[1]

    def set_rest(self, rank: int, position: int, stints: Sequence[Stint]) -> None:
        route, (index, skipped) = self.routes[rank], self._find(rank, position)
        route[index:] = joined([*split(route[index:], skipped)[0], *stints])
        self.lengths[rank] = position + length(stints)

    def counts(self, rank: int, position: int) -> tuple[int, int]:
        """The steps and the rows before that position."""
        done = split(self.routes[rank], position)[0]
        return self.steps(done), self.rows(done)

    def steps(self, stints: Sequence[Stint]) -> int:
        return sum(len(self.windows[stint.owner].steps(stint.first, stint.stop)) for stint in stints)

    def rows(self, stints: Sequence[Stint]) -> int:
        return sum(self.windows[stint.owner].rows(stint.first, stint.stop) for stint in stints)

    def agrees_with(self, commit: CommitRecord) -> bool:
        """It may not, if Redis has lost a revision in a fail-over."""
        if commit.owner < 0:
            return True
        found = self.rest(commit.worker, commit.window - 1)
        return bool(found) and (found[0].owner, found[0].first) == (commit.owner, commit.owners_window)

    def totals(self, rank: int) -> dict[str, int]:
        """For `History.workers`."""
        taken = [stint for stint in self.routes[rank] if stint.owner != rank]
        others = (route for other, route in enumerate(self.routes) if other != rank)
        given = [stint for route in others for stint in route if stint.owner == rank]
        return {"rows_taken": self.rows(taken), "rows_given": self.rows(given)}

    def _find(self, rank: int, position: int) -> tuple[int, int]:
        """The stint that leads up to a position, and the windows from its start to there. What is to come is short."""
        route, index, first = self.routes[rank], len(self.routes[rank]), self.lengths[rank]
        while index and first >= position:
            index -= 1
            first -= route[index].windows
        return index, position - first
