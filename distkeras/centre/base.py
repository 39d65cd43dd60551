"""The interface of the centre, as workers and the driver see it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from distkeras.embeddings.rows import Rows
from distkeras.errors import DistKerasError
from distkeras.protocol.centre import Shard, Stored
from distkeras.staleness import Commit, Rule, Update

T = TypeVar("T")
Change = Callable[[Stored], tuple[np.ndarray, T]]
RowChange = Callable[[Stored, Sequence[Rows]], tuple[Sequence[Rows], T]]
Ids = Sequence[np.ndarray]  # for each table


class NotFinite(Exception):
    """A commit was held back because it would have put NaN or infinity in the centre."""


@dataclass(frozen=True)
class Window:
    """Identifies a commit, and carries what the centre records with it."""

    worker: int
    number: int  # from 1
    rows: int
    summary: bytes = b""  # the first shard keeps it for the driver, in case the worker does not live to report
    clock: int | None = None  # if given, the first shard also does what `Centre.tick` does


class Standing(NamedTuple):
    """What a worker must know before it begins a window."""

    slowest: int  # the lowest clock of a running worker
    revision: int  # of this worker's schedule; see `Centre.revise`


class RowsRead(NamedTuple):
    """What a shard of rows had at one moment. The arrays may be read-only."""

    stored: Stored
    rows: Sequence[Rows]  # for each table
    versions: Sequence[np.ndarray] = ()  # this and `mark` let Redis tell later which of the rows are still the same
    mark: bytes = b""


class Centre(ABC):
    """Shards that change one atomic commit at a time, and a clock for each running worker.

    The `servers` take the shards in turn. Each may be used by a thread of its own.
    """

    def __init__(self, shards: Sequence[Shard], servers: int = 1) -> None:
        self.shards, self.servers = list(shards), servers
        self.bytes_in = self.bytes_out = 0
        self.queued_seconds = 0.0  # as a mean over the servers
        self.standing: Standing | None = None  # set by a commit that had a clock, unless its reply was lost
        self._counting = threading.Lock()
        self.token = 0  # the fencing token that this worker was given by `fence`
        self.gives_windows = False  # whether `change` is told a shard's `windows`, as `read` always is

    def note_traffic(self, received: int = 0, sent: int = 0) -> None:
        with self._counting:
            self.bytes_in += received
            self.bytes_out += sent

    def note_queueing(self, seconds: float) -> None:
        with self._counting:
            self.queued_seconds += seconds / min(self.servers, len(self.shards))

    @abstractmethod
    def read(self, index: int) -> Stored:
        """Read a shard."""

    @abstractmethod
    def commit(self, index: int, window: Window, change: Change[T]) -> T | None:
        """Replace a shard's values by those that `change` makes of them, and return its other result.

        A window that the shard already had before this call changes nothing, and gives None. `change` must be
        pure: it is called again if its result could not be stored.
        """

    @abstractmethod
    def read_rows(self, index: int, ids: Ids) -> RowsRead:
        """Read a shard of rows, and what it has for those ids at that moment."""

    @abstractmethod
    def commit_rows(self, index: int, window: Window, read: RowsRead, change: RowChange[T]) -> T | None:
        """Like `commit`, for the ids that were `read`. `change` is given them as they are now.

        For each table it returns all those ids, or none.
        """

    @abstractmethod
    def load_rows(self, index: int, table: int, rows: Rows) -> None:
        """Put rows in a new centre. They do not count as changed."""

    def end_loading(self, index: int) -> None:  # noqa: B027
        """Called when a shard has been given all its rows."""

    @abstractmethod
    def freeze(self, index: int, *, whole: bool = False) -> Stored:
        """Set aside the rows that have changed since the last freeze, or the `whole` of them, as they are now.

        Returns the shard at that moment. Commits go on. Until `thaw`, another call sets nothing more aside.
        """

    @abstractmethod
    def frozen_rows(self, index: int) -> Iterator[tuple[int, Iterator[Rows]]]:
        """Yield the rows that were set aside, in runs. Each has a table's number, and blocks in the order of hashes."""

    @abstractmethod
    def thaw(self, index: int) -> None:
        """Let go of the rows that were set aside."""

    @abstractmethod
    def tick(self, worker: int, clock: int | None) -> Standing:
        """Set a worker's clock. With None, join at the slowest running worker's."""

    @abstractmethod
    def leave(self, worker: int) -> None:
        """Stop counting a worker as running."""

    @abstractmethod
    def fence(self, worker: int, token: int) -> int:
        """Shut out every process of a worker but the one with this fencing token, and free what they held.

        Returns how many of the worker's windows have reached every shard.
        """

    @abstractmethod
    def revise(self, worker: int, revision: int) -> list[int]:
        """Have a worker's next `Standing` say that a new schedule is on its way to it.

        Returns how many of its windows each shard has. The first shard's count comes first, and is of that very moment.
        """

    @abstractmethod
    def summaries(self, first: int) -> dict[int, bytes]:
        """The summaries of the commits from number `first` on."""

    @abstractmethod
    def forget(self, first: int) -> None:
        """Drop the summaries of the commits before number `first`."""


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def checked_update(rule: Rule, commit: Commit) -> Update:
    """Apply a rule, which may be the user's, and say what is wrong with its result."""
    name, update = type(rule).__name__, rule.apply(commit)
    if not isinstance(update, Update):
        raise DistKerasError(f"`{name}.apply` must return an `Update`. It returned {type(update).__name__}.")
    for kind in ("centre_state", "worker_state"):
        if unknown := set(getattr(update, kind)) - set(getattr(rule, kind)):
            raise DistKerasError(f"`{name}` returned {sorted(unknown)}: list that in `{name}.{kind}` first.")
    arrays = [update.centre, *update.centre_state.values(), *update.worker_state.values()]
    for array in arrays if update.start is None else [*arrays, update.start]:
        if np.shape(array) != commit.centre.shape:
            raise DistKerasError(
                f"`{name}` must return arrays of the shape it is given, {commit.centre.shape}. "
                f"It returned {np.shape(array)}."
            )
    return update
