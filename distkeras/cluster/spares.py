"""Tasks that wait for a slot on behalf of a run that has shrunk. Dynamic allocation asks for executors for them."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial

from distkeras.cluster.base import Batches, Cluster, Job
from distkeras.protocol.commands import Abort, Ping
from distkeras.protocol.reports import Spare
from distkeras.transport.control import DriverLink, WorkerLink
from distkeras.transport.inbox import Dismissed
from distkeras.transport.network import Network


class Spares:
    """Of one launch. Their job is younger than the workers', so Spark gives a lost worker's task a slot first."""

    def __init__(self, cluster: Cluster, link: DriverLink, network: Network, launch: int) -> None:
        self._cluster, self._link, self._launch = cluster, link, launch
        self._task = partial(_hold_a_slot, network, link.endpoint, launch)
        self._jobs: list[Job] = []
        self._unspent = 0  # tasks that hold a slot or wait for one
        self._routes: list[bytes] = []
        self._are_wanted = False

    @property
    def count(self) -> int:
        return len(self._routes)

    def keep(self, wanted: int) -> None:
        self._are_wanted, self._routes = True, [route for route in self._routes if self._link.send(route, Ping())]
        self._jobs = [job for job in self._jobs if not job.ended]
        if (missing := wanted - (self._unspent if self._jobs else 0)) > 0:
            self._jobs.append(self._cluster.launch(self._cluster.empty_partitions(missing), self._task))
            self._unspent = wanted

    def enrol(self, route: bytes, spare: Spare) -> None:
        if self._are_wanted and spare.launch == self._launch:
            self._routes.append(route)
        else:
            self._unspent -= spare.launch == self._launch
            self._link.send(route, Abort())

    def release(self) -> None:
        """A worker needs their slots."""
        self._are_wanted, self._unspent = False, self._unspent - self.count
        while self._routes:
            self._link.send(self._routes.pop(), Abort())

    def end(self) -> None:
        """This cancels the workers' job too."""
        for job in self._jobs:
            job.end(0)


def _hold_a_slot(network: Network, endpoint: str, launch: int, batches: Batches) -> None:
    with closing(WorkerLink(network, endpoint, -1)) as link, suppress(Dismissed):
        link.send(Spare(launch))
        link.await_abort()
