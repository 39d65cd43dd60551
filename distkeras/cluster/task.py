"""The Spark task in which a worker runs."""

from __future__ import annotations

import resource
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyspark import TaskContext

from distkeras import backends
from distkeras.cluster.options import ClusterOptions, stall_seconds
from distkeras.cluster.resources import configure_backend
from distkeras.data import dataframes
from distkeras.data.assignment import derive_seed
from distkeras.data.stores import Space
from distkeras.errors import report_of
from distkeras.protocol.centre import Shard
from distkeras.protocol.commands import Model
from distkeras.protocol.reports import Failed, Hello
from distkeras.transport.centre import Centre
from distkeras.transport.control import WorkerLink
from distkeras.transport.exchange import Exchange, SocketExchange
from distkeras.transport.inbox import Aborted, Dismissed
from distkeras.transport.network import Network
from distkeras.transport.redis_centre import RedisAddress, RedisCentre
from distkeras.workers.context import WorkerContext
from distkeras.workers.plan import Plan

_PULSES = 4  # in the time after which a worker counts as stalled


@dataclass(frozen=True)
class WorkerTask:
    """Runs one worker to its end.

    An error goes to the driver over the control link, and the task then ends normally. Spark has no reason
    to try it again, and keeps the Python process, with the backend loaded, for the next run. The task fails
    only if it is dismissed, so an attempt that is not the worker can never be taken for its success.
    """

    plan: bytes  # pickled, as the user's code in it may import Keras, which must wait until the backend is set up
    network: Network
    endpoint: str
    redis: RedisAddress | None
    options: ClusterOptions
    launch: int

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> None:
        context, options = TaskContext.get(), self.options
        assert context is not None
        rank = context.partitionId()
        with ExitStack() as stack, suppress(Aborted):
            link = WorkerLink(self.network, self.endpoint, rank, stall_seconds(options) / _PULSES)
            environment = TaskEnvironment(stack, stack.enter_context(closing(link)), self.network, self.redis, rank)
            link.send(Hello(self.launch, context.attemptNumber(), context.taskAttemptId(), environment.host))
            link.receive()  # the welcome
            try:
                configure_backend(options.threads)
                from distkeras.sending.pickling import loads

                space = stack.enter_context(closing(Space(options.memory_budget, options.spill_dir)))
                _work(loads(self.plan), rank, _from_executor(batches, link), space, environment)
            except (Aborted, Dismissed):
                raise
            except Exception as error:
                link.send(Failed(*report_of(error)))
            link.await_abort()


def _from_executor(batches: Iterator[pa.RecordBatch], link: WorkerLink) -> Iterator[pa.RecordBatch]:
    try:
        for batch in batches:
            link.progressed()
            yield batch
    except Exception as error:
        raise Dismissed("The executor stopped sending this worker's rows.") from error


def _work(plan: Plan, rank: int, batches: Iterator[pa.RecordBatch], space: Space, environment: TaskEnvironment) -> None:
    assignment = plan.assignment
    builders = plan.share_builders(assignment.training_places(rank), assignment.validation_places(rank), space)
    dataframes.receive(batches, *builders)
    training, validation = (builder.finish() for builder in builders)
    backends.load().engine.seed_process(derive_seed(assignment.seed, rank))
    replicas = plan.replicas(_archive(environment.link))
    plan.scheme.worker(
        WorkerContext(rank, assignment, environment, replicas, training, validation, plan.own_step)
    ).run()


def _archive(link: WorkerLink) -> bytes:
    model = link.receive()
    assert isinstance(model, Model)
    return model.archive.tobytes()


class TaskEnvironment:
    """`WorkerEnvironment` for a real process. What it opens is closed by `stack`."""

    def __init__(
        self, stack: ExitStack, link: WorkerLink, network: Network, redis: RedisAddress | None, rank: int
    ) -> None:
        self._stack, self.link, self._network, self._redis, self._rank = stack, link, network, redis, rank
        self.host = socket.gethostname()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak of an earlier run

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def peak_memory(self) -> float:
        with suppress(OSError, IndexError):
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def open_exchange(self, workers: int) -> Exchange:
        exchange = SocketExchange(self._rank, workers, self._network, self.link.check)
        self.link.while_idle = exchange.check_peers
        return self._stack.enter_context(closing(exchange))

    def open_centre(self, shards: Sequence[Shard]) -> Centre:
        assert self._redis is not None
        who = f"Worker {self._rank} on {self.host}"
        return self._stack.enter_context(closing(RedisCentre(self._redis, shards, who, self.link.check)))
