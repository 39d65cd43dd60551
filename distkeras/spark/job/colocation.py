"""Runs several workers in one task, as in a run that has shrunk. Each has a thread, and one computes at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distkeras.data.loading.dataset import Share
from distkeras.errors import report_of, settle
from distkeras.protocol.reports import Failed
from distkeras.spark.job.environment import TaskEnvironment
from distkeras.transport.control import WorkerLink
from distkeras.transport.queues import Aborted, Dismissed
from distkeras.workers.context import WorkerContext
from distkeras.workers.plan import Plan
from distkeras.workers.shared_replica import ReplicaViews, SharedReplicas

_END_SECONDS = 10.0  # for the others to end, once one has failed


def run_colocated(
    plan: Plan,
    archive: bytes,
    environments: Mapping[int, TaskEnvironment],
    training: Mapping[int, Share],
    validation: Mapping[int, Share],
) -> None:
    """Run the workers on a shared replica until all have ended. If one is dismissed, all are."""
    assignment, lock, shared = plan.assignment, threading.Lock(), SharedReplicas(partial(plan.replicas, archive))

    def work(rank: int) -> None:
        environment = environments[rank]
        environment.link.progress_with(None)
        own_lock = _BackendLock(lock, environment.link)
        replicas: Any = _Proxy(ReplicaViews(shared, own_lock, assignment.batch_size), own_lock.guarded)
        own, held_out = replace(training[rank], lock=own_lock), validation[rank]  # whose reader holds the lock
        plan.scheme.worker(WorkerContext(rank, assignment, environment, replicas, own, held_out)).run()

    ends = {rank: Future[None]() for rank in environments}
    for rank, end in ends.items():
        threading.Thread(target=settle, args=(partial(work, rank), end), name="distkeras-worker", daemon=True).start()
    for end in as_completed(ends.values()):
        if isinstance(error := end.exception(), Dismissed):
            for each in environments.values():
                each.link.dismiss()
            wait(ends.values(), _END_SECONDS)
            raise error
        if isinstance(error, Exception) and not isinstance(error, Aborted):  # the driver then ends the others
            environments[min(environments)].link.send(Failed(*report_of(error)))


class _Proxy:
    """Stands for an object, and makes the calls of its methods through `through`."""

    def __init__(self, inner: object, through: Callable[..., Any]) -> None:
        self._inner, self._through = inner, through

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return partial(self._through, found) if callable(found) else found


class _BackendLock:
    """One worker's handle on the lock of the backend and the random generators. It is also its `Occupant`."""

    def __init__(self, lock: threading.Lock, link: WorkerLink) -> None:
        self._lock, self._link = lock, link

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=0.1):
            self._link.progressed()  # if the holder is stuck, that one says so

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def guarded(self, make: Callable[..., Any], *arguments: Any) -> _Proxy:
        """Make a replica whose every call holds the lock."""
        return _Proxy(self._call(make, *arguments), self._call)

    def spend(self, steps: float) -> None:
        pass

    def validates(self) -> None:
        pass

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Some of the peers that it waits for may be in this task."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with self:
            return method(*arguments)
