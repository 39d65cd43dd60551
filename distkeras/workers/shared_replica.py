"""One compiled replica for all the workers in a process. Each worker's own state is swapped in when it calls.

That is how the simulator runs its workers, and how a task of a run that has shrunk runs several.

Lets a worker that takes turns with others wait for its peers in the middle of a step.

Keras and the backends keep a step's tapes and scopes by thread, and greenlets share one. So the step has a thread of
its own, and hands each exchange to the worker's greenlet. Only one of the two runs at any time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import keras
import numpy as np

from distkeras import backends
from distkeras.arrays import Merge, Moment
from distkeras.backends.protocols import (
    Gradient,
    GradientReplica,
    LocalReplica,
    Peers,
    Portion,
    Replica,
    Replicas,
    SteppingReplica,
    Steps,
)
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import RowSet
from distkeras.model.step import OwnStep

T = TypeVar("T")
_Request = tuple[Callable[[], Any], Future[Any]]
R = TypeVar("R", bound=Replica)


@dataclass(frozen=True)
class _Relay:
    peers: Peers
    requests: SimpleQueue[_Request | None]

    @property
    def share(self) -> float:
        return self.peers.share

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.merge, site, how, values))

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.gather, site, values))

    def _ask(self, call: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self.requests.put((call, answer))
        return answer.result()


def in_own_thread(step: Callable[[Peers], T], peers: Peers) -> T:
    relay, outcome = _Relay(peers, SimpleQueue()), Future[T]()
    outcome.add_done_callback(lambda _: relay.requests.put(None))
    threading.Thread(target=settle, args=(partial(step, relay), outcome), daemon=True).start()
    while request := relay.requests.get():
        settle(*request)
    return outcome.result()


def settle(call: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:  # also the end of a greenlet, which the step's thread raises back
        future.set_exception(error)


class Occupant(Protocol):
    """One of those workers. The simulator lets its time pass."""

    def spend(self, steps: float) -> None: ...
    def validates(self) -> None: ...


class _Turns:
    """Variables that hold the values of one process at a time. A new process gets their first values."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._swap = backends.load().engine.swap(variables)
        self._parked: dict[object, list[Any]] = {}
        self._holder: object = None

    def give_to(self, process: object) -> None:
        if process is not self._holder:
            self._parked[self._holder] = self._swap(self._parked.pop(process, self._swap.initial))
            self._holder = process


class _Shared(Generic[R]):
    def __init__(self, replica: R) -> None:
        self.replica = replica
        self.model, self.optimizer = map(_Turns, replica.variables())


class SharedReplicas:
    """Compiles each kind of replica once."""

    def __init__(self, new: Callable[[], Replicas]) -> None:
        self.new = new
        self.local = cache(lambda: _Shared(new().local()))
        self.gradient = cache(lambda workers: _Shared(new().gradient(workers)))


@dataclass(frozen=True)
class ReplicaViews:
    """`Replicas` for one worker. Only one may be in a call at any time."""

    shared: SharedReplicas
    process: Occupant
    batch_size: int

    def local(self) -> LocalReplica:
        return _LocalView(self.shared.local(), self)

    def gradient(self, workers: int) -> GradientReplica:
        return _GradientView(self.shared.gradient(workers), self)

    def stepping(self, own: OwnStep, *, eager: bool = False) -> SteppingReplica:
        """Workers pause in the middle of such a step, so each has a replica to itself, and none is compiled."""
        return _SteppingView(_Shared(self.shared.new().stepping(own, eager=True)), self)


class _View(Generic[R]):
    jit_compile = False  # the simulator spends no time on it, and a crowded worker's time holds the others' calls too

    def __init__(self, shared: _Shared[R], owner: ReplicaViews) -> None:
        self._shared, self._process, self._batch_size = shared, owner.process, owner.batch_size
        self.warnings, self.metrics_size = shared.replica.warnings, shared.replica.metrics_size
        self.no_rows = shared.replica.no_rows

    def select(self, batches: Iterable[Batch]) -> RowSet:
        return self._shared.replica.select(batches)

    def evaluate(self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk]) -> np.ndarray:
        self._process.validates()
        return self._with_model().evaluate(weights, moving, chunks)

    def reseed(self, seed: int, rank: int) -> None:
        self._with_model().reseed(seed, rank)

    def own_values(self) -> list[np.ndarray]:
        return self._with_model().own_values()

    def set_own_values(self, values: Sequence[np.ndarray]) -> None:
        self._with_model().set_own_values(values)

    def moving(self) -> np.ndarray:
        return self._with_model().moving()

    def set_moving(self, values: np.ndarray) -> None:
        self._with_model().set_moving(values)

    def counters(self) -> list[np.ndarray]:
        return self._with_model().counters()

    def set_counters(self, values: Sequence[np.ndarray]) -> None:
        self._with_model().set_counters(values)

    def set_held(self, values: Mapping[int, np.ndarray]) -> None:
        self._with_model().set_held(values)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return self._with_all().optimizer_state()

    def set_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._with_all().set_optimizer_state(state)

    def set_learning_rates(self, rates: Sequence[float | None]) -> None:
        self._with_all().set_learning_rates(rates)

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        return self._with_all().variables()

    def _with_model(self) -> R:
        self._shared.model.give_to(self._process)
        return self._shared.replica

    def _with_all(self) -> R:
        self._shared.optimizer.give_to(self._process)
        return self._with_model()


class _LocalView(_View[LocalReplica]):
    def train(self, weights: np.ndarray, chunk: Chunk, rows: RowSet) -> Steps:
        steps = self._with_all().train(weights, chunk, rows)
        self._process.spend(steps.count)
        return steps

    def skip_steps(self, steps: int) -> None:
        self._with_all().skip_steps(steps)


class _SteppingView(_View[SteppingReplica]):
    def step(self, weights: np.ndarray, batch: Batch | None, peers: Peers) -> Steps:
        replica = self._with_all()
        self._process.spend(len(batch[0]) / self._batch_size if batch else 0)
        return in_own_thread(partial(replica.step, weights, batch), peers)


class _GradientView(_View[GradientReplica]):
    @property
    def sliced(self) -> bool:
        return self._shared.replica.sliced

    @property
    def measures(self) -> bool:
        return self._shared.replica.measures

    @property
    def moment(self) -> Moment | None:
        return self._shared.replica.moment

    @property
    def lengths(self) -> list[int]:
        return self._shared.replica.lengths

    def divisors(self, batch: Batch | None) -> np.ndarray:
        return self._with_model().divisors(batch)

    def gradient(
        self, weights: np.ndarray, rows: RowSet, batch: Batch, portion: Portion
    ) -> tuple[Gradient, np.ndarray, float]:
        # Of the optimizer, this reads only the loss scale, and only one that is not sliced can have one.
        result = (self._with_model() if self.sliced else self._with_all()).gradient(weights, rows, batch, portion)
        self._process.spend(len(batch[0]) / self._batch_size)
        return result

    def no_gradient(self) -> Gradient:
        return self._shared.replica.no_gradient()

    def apply(self, weights: np.ndarray, gradient: Gradient) -> None:
        self._with_all().apply(weights, gradient)

    def apply_slice(self, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._with_all().apply_slice(weights, gradient)

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        return self._with_all().slice_state(rank)

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        self._with_all().set_slice_state(rank, state)
