"""The commits of an asynchronous run, put in the order in which the first shard took them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from distkeras.protocol.centre import CommitRecord, Stored, from_summary
from distkeras.protocol.snapshots import StreamState


class CommitStream:
    def __init__(self, state: StreamState) -> None:
        self.number, self.rows, self.last = state.number, state.rows, state.last
        self.rows_heard_of = state.rows  # also of the commits that have yet to be followed
        self._arrived: dict[int, CommitRecord] = {}
        self.windows_heard_of: dict[int, int] = {}  # each worker's last
        self._windows_followed: dict[int, int] = {}
        self.add(state.ahead)

    def is_ahead_of(self, first_shard: Stored) -> bool:
        """Whether that shard lacks a commit that was heard of. Others may have taken that commit's number since."""
        lacks_window = any(first_shard.windows.get(worker, 0) < last for worker, last in self.windows_heard_of.items())
        return lacks_window or first_shard.commits <= max(self._arrived, default=self.number - 1)

    def has_followed(self, first_shard: Stored) -> bool:
        """Whether that shard holds just the commits that have been followed."""
        has_windows = self._windows_followed.items() <= first_shard.windows.items()
        return has_windows and (first_shard.commits, first_shard.rows) == (self.number, self.rows)

    def add(self, commits: Iterable[CommitRecord]) -> None:
        for commit in commits:
            self.windows_heard_of[commit.worker] = max(commit.window, self.windows_heard_of.get(commit.worker, 0))
            if commit.number >= self.number:
                self.rows_heard_of += 0 if commit.number in self._arrived else commit.rows
                self._arrived[commit.number] = commit

    def fill_in(self, summaries: Mapping[int, bytes], workers: Collection[int]) -> None:
        """The centre's summaries stand in for the reports that these workers will never send."""
        self.add(commit for commit in self._unreported(summaries) if commit.worker in workers)

    def step(self) -> CommitRecord | None:
        """Make the next commit the `last`, if it has arrived."""
        if commit := self._arrived.pop(self.number, None):
            self.number, self.rows, self.last = self.number + 1, self.rows + commit.rows, commit
            if commit.window:
                self._windows_followed[commit.worker] = commit.window
        return commit

    def state(self, summaries: Mapping[int, bytes], before: int) -> StreamState:
        """For a stream that knows all the commits before this number."""
        known = [*self._arrived.values(), *self._unreported(summaries)]
        return StreamState(self.number, self.rows, self.last, [commit for commit in known if commit.number < before])

    def _unreported(self, summaries: Mapping[int, bytes]) -> list[CommitRecord]:
        return [from_summary(number, data) for number, data in summaries.items() if number not in self._arrived]
