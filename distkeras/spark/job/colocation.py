"""Several workers in one task, as in a run that has shrunk. Each has a thread, and only one computes at any time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, as_completed, wait
from dataclasses import replace
from functools import partial
from typing import Any

from distkeras.data.loading.dataset import Share
from distkeras.errors import report_of
from distkeras.protocol.reports import Failed
from distkeras.spark.job.environment import TaskEnvironment
from distkeras.transport.control import WorkerLink
from distkeras.transport.queues import Aborted, Dismissed
from distkeras.workers.context import WorkerContext
from distkeras.workers.plan import Plan
from distkeras.workers.shared_replica import ReplicaViews, SharedReplicas, settle

_END_SECONDS = 10.0  # for the others to end, once one has failed


def run_colocated(
    plan: Plan,
    archive: bytes,
    places: Mapping[int, TaskEnvironment],
    training: Mapping[int, Share],
    validation: Mapping[int, Share],
) -> None:
    """If one is dismissed, all are."""
    assignment, lock, shared = plan.assignment, threading.Lock(), SharedReplicas(partial(plan.replicas, archive))

    def work(rank: int, place: TaskEnvironment) -> None:
        place.link.progress_with(None)
        turn = _Turn(lock, place.link)
        replicas: Any = _Calls(ReplicaViews(shared, turn, assignment.batch_size), turn.make)
        own, held_out = replace(training[rank], lock=turn), validation[rank]  # that is read inside a replica's call
        plan.scheme.worker(WorkerContext(rank, assignment, place, replicas, own, held_out, plan.own_step)).run()

    ends: list[Future[None]] = [Future() for _ in places]
    threads = [
        threading.Thread(target=settle, args=(partial(work, *each), end), name="distkeras-worker", daemon=True)
        for each, end in zip(places.items(), ends, strict=True)
    ]
    for thread in threads:
        thread.start()
    for end in as_completed(ends):
        if isinstance(error := end.exception(), Dismissed):
            for place in places.values():
                place.link.dismiss()
            wait(ends, _END_SECONDS)
            raise error
        if isinstance(error, Exception) and not isinstance(error, Aborted):  # the driver then ends the others
            places[min(places)].link.send(Failed(*report_of(error)))


class _Calls:
    """Stands for an object, and makes the calls of its methods through `through`."""

    def __init__(self, inner: object, through: Callable[..., Any]) -> None:
        self._inner, self._through = inner, through

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return partial(self._through, found) if callable(found) else found


class _Turn:
    """One worker's use of the process's backend and random generators. It is also its `turns.Occupant`."""

    def __init__(self, lock: threading.Lock, link: WorkerLink) -> None:
        self._lock, self._link = lock, link

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=0.1):
            self._link.progressed()  # if the holder is stuck, that one says so

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def make(self, kind: Callable[..., Any], *arguments: Any) -> _Calls:
        return _Calls(self._call(kind, *arguments), self._call)

    def spend(self, steps: float) -> None:
        pass

    def validates(self) -> None:
        pass

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if method.__name__ == "step":  # which waits for its peers, some of whom may be here
            arguments = (*arguments[:-1], _Calls(arguments[-1], self._meanwhile))
        with self:
            return method(*arguments)

    def _meanwhile(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.__exit__()
        try:
            return method(*arguments)
        finally:
            self.__enter__()
