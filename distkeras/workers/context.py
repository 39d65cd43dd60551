"""What a worker needs from the place where it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol, TypeVar

from distkeras.backends.protocols import Replicas
from distkeras.centre.base import Centre
from distkeras.data.loading.dataset import Share
from distkeras.data.partitioning import RowAssignment
from distkeras.protocol.centre import Shard
from distkeras.protocol.commands import Command
from distkeras.protocol.reports import Report
from distkeras.transport.collectives import Exchange
from distkeras.transport.devices import DeviceExchange
from distkeras.work_stealing.row_server import RowServer, Serve

T = TypeVar("T", covariant=True)


class Link(Protocol):
    """A worker's end of the control link."""

    def send(self, report: Report, generation: int) -> None: ...
    def receive(self) -> Command: ...
    def poll(self) -> Command | None: ...

    def wait(self) -> None:
        """Block until there is a command."""

    def check(self) -> None:
        """Raises `Interrupted` if the work in hand is to be dropped, as `poll` does."""

    def progressed(self) -> None:
        """Note that the worker is not stuck."""


class Pending(Protocol[T]):
    """A call that runs beside the worker."""

    def result(self) -> T:
        """Wait for the call. Its own waits are bounded, and end when the worker is interrupted."""

    def cancel(self) -> None:
        """Stop the call, and return once it has ended."""


class WorkerEnvironment(Protocol):
    """Where a worker runs: a Spark task, or the simulator."""

    host: str

    @property
    def link(self) -> Link: ...
    def now(self) -> float: ...
    def sleep(self, seconds: float) -> None: ...
    def peak_memory(self) -> float: ...
    def open_exchange(self, workers: int) -> Exchange: ...

    def open_devices(self, exchange: Exchange) -> DeviceExchange | None:
        """The exchange between GPUs that goes with `exchange`. None where there are no real devices."""

    def open_centre(self, shards: Sequence[Shard]) -> Centre: ...
    def open_row_server(self, workers: int, serve: Serve) -> RowServer: ...
    def start(self, call: Callable[[], T]) -> Pending[T]: ...


def together(environment: WorkerEnvironment, calls: Sequence[Callable[[], T]]) -> list[T]:
    """Make the calls at the same time. None is left running, whatever is raised."""
    with ExitStack() as stack:
        others = list(map(environment.start, calls[1:]))
        for pending in others:
            stack.callback(pending.cancel)
        return [calls[0](), *(pending.result() for pending in others)]


@dataclass(frozen=True)
class WorkerContext:
    """All that one worker works with."""

    rank: int
    assignment: RowAssignment
    environment: WorkerEnvironment
    replicas: Replicas
    training: Share
    validation: Share
