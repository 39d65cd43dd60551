"""One compiled replica for all the workers in a process. Each worker's own state is swapped in when it calls.

That is how the simulator runs its workers, and how a task runs colocated workers after a run has shrunk.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial, wraps
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import keras
import numpy as np

from distkeras import backends
from distkeras.arrays import Merge
from distkeras.backends.protocols import Gradient, Peers, Portion, Replica, Replicas, Steps
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import RowSet
from distkeras.model.step import OwnStep

T = TypeVar("T")
_Request = tuple[Callable[[], Any], Future[Any]]
_WITHOUT_OPTIMIZER = {"select", "divisors", "no_gradient", "moving", "set_moving"}  # frequent calls that spare a swap


class Occupant(Protocol):
    """A worker that uses a shared replica. It is told what it computes, so that the simulator can advance its clock."""

    def spend(self, steps: float) -> None: ...
    def validates(self) -> None: ...


class SharedReplicas:
    """Compiles each kind of replica once for the process."""

    def __init__(self, new: Callable[[], Replicas]) -> None:
        self.new = new
        self.local = cache(lambda: _Shared(new().local()))
        self.gradient = cache(lambda workers: _Shared(new().gradient(workers)))


@dataclass(frozen=True)
class ReplicaViews:
    """One worker's `Replicas`, which are views of the shared ones. Only one worker may be in a call at any time."""

    shared: SharedReplicas
    occupant: Occupant
    batch_size: int

    def local(self) -> Any:
        return _View(self.shared.local(), self)

    def gradient(self, workers: int) -> Any:
        return _View(self.shared.gradient(workers), self)

    def stepping(self, own: OwnStep, *, eager: bool = False) -> Any:
        """Workers wait in the middle of such a step, so each has a replica to itself, and none is compiled."""
        return _View(_Shared(self.shared.new().stepping(own, eager=True)), self)


class _Shared:
    def __init__(self, replica: Replica) -> None:
        self.replica: Any = replica
        self.model, self.optimizer = map(_SwappedVariables, replica.variables())


class _SwappedVariables:
    """Variables that hold the values of one worker at a time. A new worker gets their initial values."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._swap = backends.load().engine.swap(variables)
        self._parked: dict[Occupant | None, list[Any]] = {}
        self._holder: Occupant | None = None

    def give_to(self, occupant: Occupant) -> None:
        if occupant is not self._holder:
            self._parked[self._holder] = self._swap(self._parked.pop(occupant, self._swap.initial))
            self._holder = occupant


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
            self._swapped_in(optimizer=name not in _WITHOUT_OPTIMIZER)
            return found(*arguments)

        return call

    def evaluate(self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk]) -> np.ndarray:
        self._occupant.validates()
        return self._swapped_in(optimizer=False).evaluate(weights, moving, chunks)

    def train(self, weights: np.ndarray, chunk: Chunk, rows: RowSet) -> Steps:
        steps = self._swapped_in(optimizer=True).train(weights, chunk, rows)
        self._occupant.spend(steps.count)
        return steps

    def gradient(
        self, weights: np.ndarray, rows: RowSet, batch: Batch, portion: Portion
    ) -> tuple[Gradient, np.ndarray, float]:
        # Of the optimizer, this reads only the loss scale, and only one that is not sliced can have one.
        result = self._swapped_in(optimizer=not self.sliced).gradient(weights, rows, batch, portion)
        self._occupant.spend(len(batch[0]) / self._batch_size)
        return result

    def step(self, weights: np.ndarray, batch: Batch | None, peers: Peers) -> Steps:
        replica = self._swapped_in(optimizer=True)
        self._occupant.spend(len(batch[0]) / self._batch_size if batch else 0)
        return _in_own_thread(partial(replica.step, weights, batch), peers)

    def _swapped_in(self, *, optimizer: bool) -> Any:
        if optimizer:
            self._shared.optimizer.give_to(self._occupant)
        self._shared.model.give_to(self._occupant)
        return self._shared.replica


def _in_own_thread(step: Callable[[Peers], T], peers: Peers) -> T:
    """Take a step that waits for its peers halfway through.

    Keras and the backends keep a step's tapes and scopes by thread, and greenlets share one. So the step has a thread
    of its own, and hands each exchange to the worker's greenlet. Only one of the two runs at any time.
    """
    relay, outcome = _Relay(peers, SimpleQueue()), Future[T]()
    outcome.add_done_callback(lambda _: relay.requests.put(None))
    threading.Thread(target=settle, args=(partial(step, relay), outcome), daemon=True).start()
    while request := relay.requests.get():
        settle(*request)
    return outcome.result()


@dataclass(frozen=True)
class _Relay:
    """The `Peers` of a step in its own thread. The worker's thread makes the real calls."""

    peers: Peers
    requests: SimpleQueue[_Request | None]

    @property
    def fraction(self) -> float:
        return self.peers.fraction

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.merge, site, how, values))

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.gather, site, values))

    def _ask(self, call: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self.requests.put((call, answer))
        return answer.result()


def settle(call: Callable[[], Any], future: Future[Any]) -> None:
    """Make the call, and give its result or its exception to the future."""
    try:
        future.set_result(call())
    except BaseException as error:  # also the end of a greenlet, which the step's thread raises back
        future.set_exception(error)
