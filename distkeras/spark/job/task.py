"""The Spark task in which a worker runs."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from pyspark import TaskContext

from distkeras import backends
from distkeras.centre.redis.address import RedisAddress
from distkeras.data.loading.dataset import Ahead
from distkeras.data.loading.store import Space
from distkeras.data.partitioning import derive_seed
from distkeras.errors import report_of
from distkeras.protocol.commands import Model, Welcome
from distkeras.protocol.reports import Failed, Hello, Loading
from distkeras.replication.tables import SentTable, received_tables
from distkeras.spark.frames import shuffle
from distkeras.spark.job.environment import TaskEnvironment
from distkeras.spark.job.gpus import configure_backend
from distkeras.spark.session.base import Batches
from distkeras.spark.session.options import ClusterOptions, stall_seconds
from distkeras.transport.control import WorkerLink
from distkeras.transport.network import Network
from distkeras.transport.queues import Aborted, Dismissed
from distkeras.transport.sealing import Envelope
from distkeras.workers.context import WorkerContext
from distkeras.workers.plan import Plan

_HEARTBEATS = 4  # in the time after which a worker counts as stalled
_REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class WorkerTask:
    """Runs a worker to its end; several, if the run has fewer `tasks` than `workers`.

    An error goes to the driver over the control link, and the task then ends normally. Spark has no reason
    to try it again, and keeps the Python process, with the backend loaded, for the next run. The task fails
    only if it is dismissed, so an attempt that is not the worker can never be taken for its success.
    """

    # The plan is pickled, as the user's code in it may import Keras, which must wait until the backend is set up.
    # With it go the tables that `preprocess` or `augment` hold.
    plan_and_redis: Envelope[tuple[bytes, tuple[tuple[SentTable, ...], list[bytes]], RedisAddress | None]]
    network: Network
    endpoint: str
    options: ClusterOptions
    launch: int
    workers: int
    tasks: int

    def __call__(self, batches: Batches) -> None:
        context, options = TaskContext.get(), self.options
        assert context is not None
        with ExitStack() as stack, suppress(Aborted):
            ranks = range(context.partitionId(), self.workers, self.tasks)
            links = {rank: self._link(stack, rank) for rank in ranks}
            first = links[ranks[0]]
            for link in links.values():
                link.progress_with(first)
                link.send(Hello(self.launch, context.attemptNumber(), context.taskAttemptId(), socket.gethostname()))
            welcome, *_ = (link.receive() for link in links.values())
            assert isinstance(welcome, Welcome)
            network, (plan, tables, redis) = self.plan_and_redis.open(self.network, welcome.secret)
            environments = {rank: TaskEnvironment(stack, link, network, redis, rank) for rank, link in links.items()}
            try:
                configure_backend(options.threads)
                from distkeras.replication.pickling import loads

                stack.callback(received_tables(*tables).clear)  # which keeps them until then
                space = stack.enter_context(closing(Space(options.memory_budget, options.spill_dir, first.progressed)))
                _work(loads(plan), _from_executor(batches, first), space, environments)
            except (Aborted, Dismissed):
                raise
            except Exception as error:
                first.send(Failed(*report_of(error)))
            first.await_abort()

    def _link(self, stack: ExitStack, rank: int) -> WorkerLink:
        link = WorkerLink(self.network, self.endpoint, rank, stall_seconds(self.options) / _HEARTBEATS)
        return stack.enter_context(closing(link))


def _from_executor(batches: Batches, link: WorkerLink) -> Batches:
    rows, reported = 0, time.monotonic()
    try:
        for batch in batches:
            link.progressed()
            rows += len(batch)
            if time.monotonic() > reported + _REPORT_SECONDS:
                link.send(Loading(rows))
                reported = time.monotonic()
            yield batch
    except Exception as error:
        raise Dismissed("The executor stopped sending this worker's rows.") from error


def _work(plan: Plan, batches: Batches, space: Space, environments: dict[int, TaskEnvironment]) -> None:
    assignment, ranks = plan.assignment, list(environments)
    builders = plan.share_builders(ranks, space)
    shuffle.receive(batches, *builders)
    training, validation = (builder.finish() for builder in builders)
    backends.load().engine.seed_process(derive_seed(assignment.seed, ranks[0]))
    archive, *_ = (_archive(each.link) for each in environments.values())
    if len(ranks) > 1:
        from distkeras.spark.job.colocation import run_colocated

        return run_colocated(plan, archive, environments, training, validation)
    replicas, environment = plan.replicas(archive), environments[ranks[0]]
    del archive
    with closing(Ahead[Any, Any]()) as of_training, closing(Ahead[Any, Any]()) as of_validation:
        pairs, lock = ((training, of_training), (validation, of_validation)), threading.Lock()
        own, held_out = (replace(shares[ranks[0]], lock=lock, ahead=ahead) for shares, ahead in pairs)
        context = WorkerContext(ranks[0], assignment, environment, replicas, own, held_out)
        plan.scheme.worker(context).run()


def _archive(link: WorkerLink) -> Any:
    model = link.receive()
    assert isinstance(model, Model)
    return model.archive.data
