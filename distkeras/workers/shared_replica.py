"""One compiled replica for all the workers in a process. Each has its own state, which is swapped in when it calls.

That is how the simulator and the proof run their workers, and how a task runs colocated workers after a run has shrunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any, Protocol

import numpy as np

from distkeras import backends
from distkeras.backends.protocols import Collectives, Replica, Replicas, Steps, Team
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import Rows


class Occupant(Protocol):
    """A worker that uses a shared replica. It is told what it computes, so that the simulator can advance its clock."""

    def spend(self, steps: float) -> None: ...
    def validates(self) -> None: ...

    def waiting(self) -> AbstractContextManager[Any]:
        """Inside, it waits for its peers in the middle of a step, and they may use the replica."""


class SharedReplicas:
    """Compiles each kind of replica once for the process."""

    def __init__(self, new: Callable[[], Replicas]) -> None:
        self._new, self._split = new, dict[Team, _Shared | None]()
        self.local = cache(lambda: _Shared(new().local()))

    def split(self, team: Team) -> _Shared:
        """Eager code keeps a step's tensors on the model's objects while it waits, so each worker then gets its own."""
        team = replace(team, is_shared=True)
        if team not in self._split:
            first = self._new().split(team)
            self._split[team] = _Shared(first) if first.can_be_shared else None
        return self._split[team] or _Shared(self._new().split(replace(team, is_eager=True)), is_own=True)


@dataclass(frozen=True)
class ReplicaViews:
    """One worker's `Replicas`, which are views of the shared ones. Only one worker may compute at any time."""

    shared: SharedReplicas
    occupant: Occupant
    batch_size: int

    def local(self) -> Any:
        return _View(self.shared.local(), self)

    def split(self, team: Team) -> Any:
        return _View(self.shared.split(team), self)


class _Shared:
    """A replica whose variables hold the values of one worker at a time. A new worker gets their initial values."""

    def __init__(self, replica: Replica, *, is_own: bool = False) -> None:
        self.replica: Any = replica
        self._swap = backends.load().engine.swap([] if is_own else replica.variables())
        self._parked: dict[Occupant | None, list[Any]] = {}
        self._holder: Occupant | None = None

    def given_to(self, occupant: Occupant) -> Any:
        if occupant is not self._holder:
            self._parked[self._holder] = self._swap(self._parked.pop(occupant, self._swap.initial))
            self._holder = occupant
        return self.replica


class _View:
    """Stands for a shared replica of any kind, and swaps one worker's state in before each call."""

    jit_compile = False  # the simulator spends no time on it, and a colocated worker's time includes the others' calls

    def __init__(self, shared: _Shared, owner: ReplicaViews) -> None:
        self._shared, self._occupant, self._batch_size = shared, owner.occupant, owner.batch_size

    def __getattr__(self, name: str) -> Any:
        """Forward whatever takes no simulated time. The swap waits for the call, as only that holds a task's lock."""
        if not callable(found := getattr(self._shared.replica, name)):
            return found

        @wraps(found)
        def call(*arguments: Any) -> Any:
            self._shared.given_to(self._occupant)
            return found(*arguments)

        return call

    def evaluate(
        self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk], rows: Sequence[Rows] = ()
    ) -> np.ndarray:
        self._occupant.validates()
        with self._uncached():
            return self._shared.given_to(self._occupant).evaluate(weights, moving, chunks, rows)

    def train(
        self, chunk: Chunk, rows: Sequence[Rows] = (), start: np.ndarray | None = None, reads: bool = False
    ) -> Steps:
        with self._uncached():
            steps = self._shared.given_to(self._occupant).train(chunk, rows, start, reads)
        self._occupant.spend(steps.count)
        return steps

    def step(self, groups: Sequence[Batch], peers: Collectives, rows: Sequence[Rows] = ()) -> tuple[np.ndarray, float]:
        if groups:
            self._occupant.spend(sum(len(group[0]) for group in groups) / self._batch_size)
        return self._shared.given_to(self._occupant).step(groups, peers, rows, self._waiting)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            with self._occupant.waiting():
                yield
        finally:
            self._shared.given_to(self._occupant)

    def _uncached(self) -> AbstractContextManager[None]:
        """A function that an eager model compiles for itself would keep the state of the worker that first ran it."""
        return backends.load().engine.eagerly() if self._shared.replica.is_eager else nullcontext()
