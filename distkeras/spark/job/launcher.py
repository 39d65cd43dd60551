"""Runs the workers as the tasks of a Spark job, notices when one is lost, and has it run again."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

import numpy as np

from distkeras.centre.base import Centre
from distkeras.centre.redis.host import RedisHost
from distkeras.errors import MissingRowsError, RunError
from distkeras.model.inputs.matching import Tables
from distkeras.protocol.centre import CentreState
from distkeras.protocol.commands import Abort, Command, Dismiss, Model, Welcome
from distkeras.protocol.reports import Cut, Event, Failed, FromWorker, Heartbeat, Hello, Lost, Stalled, Standby, Tick
from distkeras.protocol.schedules import Recorded
from distkeras.replication.pickling import dumps
from distkeras.replication.tables import sent_tables
from distkeras.spark.frames import shuffle
from distkeras.spark.frames.row_ids import NumberedFrame
from distkeras.spark.job.attempts import Attempt, Heartbeats, TaskAttempts
from distkeras.spark.job.elastic import Backlog, Elasticity, StandbyTasks
from distkeras.spark.job.task import WorkerTask
from distkeras.spark.session import versions
from distkeras.spark.session.base import Cluster
from distkeras.spark.session.errors import failure_of, lost_a_process
from distkeras.spark.session.options import ClusterOptions, stall_seconds
from distkeras.transport.control import DriverLink
from distkeras.transport.network import Network
from distkeras.transport.queues import EventQueue
from distkeras.transport.sealing import Envelope
from distkeras.transport.sockets import POLL_MS
from distkeras.workers.plan import Plan

_CHECK_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # for workers to obey an abort before Spark kills their processes
_EVENTS_AT_ONCE = 1000


class Ports:
    """Opens the control link, on `port` if given, and Redis: none if `urls` is None, a private one if it is empty."""

    def __init__(self, stack: ExitStack, network: Network, workers: int, urls: Sequence[str] | None, port: int | None):
        self.redis = None if urls is None else RedisHost(stack, network, urls, workers)
        self.network = replace(network, reserved=self.redis.reserved) if self.redis else network
        control = network if port is None else replace(network, ports=range(port, port + 1))
        self.link = stack.enter_context(closing(DriverLink(control)))


class JobState(Enum):
    SILENT = auto()  # no task has called in: Spark may still be shuffling the rows
    FILLING = auto()  # a worker that is missing has never had a slot
    REFILLING = auto()  # one has been lost
    ABANDONED = auto()  # another job is launched, once the driver has heard of it and has not given up


class SparkLauncher:
    """`driver.launcher.Launcher` on Spark. Closing `stack` ends the job."""

    simulated, can_fail = False, True
    recorded: Recorded | None = None

    def __init__(
        self,
        stack: ExitStack,
        cluster: Cluster,
        options: ClusterOptions,
        ports: Ports,
        size: Elasticity,
        tables: Tables,
    ) -> None:
        self._stack, self._cluster, self._options, self._ports, self._link = stack, cluster, options, ports, ports.link
        self.workers, self.tables, self._size = size.workers, tables, size
        self.servers = len(ports.redis.address.servers) if ports.redis else 0
        self._events = EventQueue()
        self._heartbeats = Heartbeats(stall_seconds(options))
        self._backlog = Backlog(cluster, size.workers)
        self._launches = 0
        self._came_up_short: set[int] = set()

    def launch(self, plan: Plan, archive: bytes) -> None:
        self._take_plan(plan)
        welcome = Welcome(self._ports.network.secret_for_workers())
        self._attempts = TaskAttempts(self._link, [welcome, Model(np.frombuffer(archive, np.uint8))])
        self._size.shares_rows = plan.scheme.share_rows
        self._start_job()
        self._stack.push(self._close)
        if self._size.tasks < self.workers:
            self._events.add(Lost([], "resize", f"The run begins with {self._size}."))

    def relaunch(self, plan: Plan, text: str) -> None:
        self._take_plan(plan)
        self._abandon(text, "more_rows")

    def send(self, rank: int, command: Command) -> None:
        if (holder := self._attempts.holders.get(rank)) and not self._events.holds_loss_of(rank):
            self._link.send(holder.routing_id, command)

    def receive(self) -> Event:
        while not self._events:
            if self._state is JobState.ABANDONED:
                self._end_job(_GRACE_SECONDS)
                self._start_job()
            self._take_in()
            self._check()
        return self._events.pop()

    def replace(self, ranks: list[int], how: str) -> None:
        if self._state is JobState.SILENT:
            self._abandon(f"Each of the {self.workers} workers {how}.")
        for rank in self._attempts.holders.keys() & ranks:
            self._lose(self._attempts.holders[rank], how)

    @property
    def may_grow(self) -> bool:
        return self._state is not JobState.ABANDONED and self._wanted() > self._size.tasks

    def grow(self) -> None:
        if self.may_grow:
            self._resize(self._wanted())

    def now(self) -> float:
        return time.perf_counter()

    def value_limit(self, wanted: int) -> int:
        assert self._ports.redis is not None
        return self._ports.redis.value_limit(wanted)

    def create_centre(self, state: CentreState) -> Centre:
        assert self._ports.redis is not None
        return self._ports.redis.create_centre(state)

    def _take_plan(self, plan: Plan) -> None:
        """Settle the rows and the task of the jobs to come."""
        training, validation, ports = self.tables.training, self.tables.validation, self._ports
        assert isinstance(training, NumberedFrame)
        held_out = validation if isinstance(validation, NumberedFrame) else None
        self._rows = shuffle.to_workers(training, held_out, plan.assignment)
        redis = ports.redis.address if ports.redis else None
        sealed = Envelope(ports.network, (dumps(plan), sent_tables(plan), redis))
        self._task = partial(WorkerTask, sealed, ports.network, self._link.endpoint, self._options)

    def _start_job(self) -> None:
        self._launches += 1
        (rows, worker), tasks = self._rows, self._size.tasks
        task = self._task(self._launches, self.workers, tasks)
        self._job = self._cluster.launch(versions.partitioned(rows, tasks, worker % tasks), task, tasks)
        self._state = JobState.SILENT
        self._standby = StandbyTasks(self._cluster, self._link, self._ports.network, self._launches)
        self._checked = self._waiting_since = time.monotonic()
        self._size.observe(0, self._checked)
        self._greeted: set[tuple[int, int]] = set()
        self._tasks_done, self._task_done_at = 0, self._heartbeats.listened

    def _take_in(self) -> None:
        wait_ms = POLL_MS
        while self._state is not JobState.ABANDONED and len(self._events) < _EVENTS_AT_ONCE:
            if not (received := self._link.receive(wait_ms)):
                return
            wait_ms = 0
            self._hear(*received)

    def _hear(self, routing_id: bytes, message: FromWorker) -> None:
        holder = self._attempts.holder_at(routing_id)
        match message.report:
            case Hello() as hello if hello.launch == self._launches:
                partition = message.rank % self._size.tasks
                self._greet(Attempt(routing_id, message.rank, hello.task, hello.host, partition), hello.attempt)
            case Standby() as standby:
                self._standby.enrol(routing_id, standby)
            case Heartbeat() as heartbeat:
                if holder:  # a second attempt sends them too, while it stands by
                    self._heartbeats.hear(holder, heartbeat)
            case _ if holder is None:
                self._link.send(routing_id, Dismiss())
            case Failed(error=MissingRowsError.__name__) if holder and holder.rank not in self._came_up_short:
                self._came_up_short.add(holder.rank)  # the first time, blame the executor and not the data
                self._lose(holder, "got too few rows. Its executor's log says why")
            case report:
                if isinstance(report, Cut):  # name the cause first, if it is a dead peer
                    self._find_lost_workers()
                self._events.add(message)

    def _greet(self, attempt: Attempt, number: int) -> None:
        if (attempt.rank, number) not in self._greeted:  # a resubmitted stage counts attempts anew
            self._greeted.add((attempt.rank, number))
            self._attempts.enrol(attempt)
            self._state = JobState.FILLING if self._state is JobState.SILENT else self._state
        else:  # Spark runs every unfinished task again, also those that are alive, and may have no slots for that
            self._link.send(attempt.routing_id, Dismiss())
            self._abandon("Spark resubmitted the workers' stage, as it does when a lost executor had shuffle files.")

    def _check(self) -> None:
        if self._state is JobState.ABANDONED:
            return
        if self._job.ended:
            self._job_has_ended()
        elif (now := time.monotonic()) >= self._checked + _CHECK_SECONDS:
            self._heartbeats.listened += min(now - self._checked, 2 * _CHECK_SECONDS)
            self._checked = now
            self._find_lost_workers()
            self._events.add(*self._heartbeats.stalls(self._attempts.holders.values()), Tick())
            if len(self._attempts.holders) < self.workers:
                self._standby.release()
                self._check_the_wait(now)
            else:
                self._standby.keep(self.workers - self._size.tasks)
                slots = self._size.tasks + self._standby.count + self._attempts.standing_by
                self._size.observe(min(slots, self.workers), now)
            is_short = self._attempts.tasks + self._standby.count < self.workers
            if is_short and self._state in (JobState.FILLING, JobState.REFILLING):
                self._backlog.keep()

    def _wanted(self) -> int:
        return self._size.wanted(time.monotonic())

    def _resize(self, tasks: int) -> None:
        self._abandon(self._size.resize(tasks, time.monotonic()), "resize")

    def _find_lost_workers(self) -> None:
        for attempt in self._attempts.missing():
            self._lose(attempt, f"ended, or was silent for {self._options.timeout:g} s. Its executor's log says why")

    def _check_the_wait(self, now: float) -> None:
        """While workers are missing: shrink, report a stall, or give up after `start_timeout`."""
        present, limit, tasks = self._attempts.tasks, self._options.start_timeout, self._cluster.tasks()
        wanted = self._size.tasks
        are_starting = self._state is not JobState.REFILLING and tasks.running >= wanted
        self._size.observe(wanted if are_starting else present, now)
        if self._wanted() < wanted:
            return self._resize(present)
        if tasks.done != self._tasks_done or not tasks.running:
            self._tasks_done, self._task_done_at = tasks.done, self._heartbeats.listened
        if self._state is JobState.SILENT and tasks.running:
            self._waiting_since = now
            if (seconds := self._heartbeats.listened - self._task_done_at) >= stall_seconds(self._options):
                where = (
                    f"and has not called in. Spark is running {tasks.running} tasks for the run, and none has ended in "
                    "that time: the rows are slow to come, or the Python workers are frozen. Spark's UI shows which"
                )
                self._events.add(Stalled(list(range(self.workers)), seconds, where))
        if now <= self._waiting_since + limit:
            return
        waited = f"in {limit:g} s, which is `ClusterOptions(start_timeout=...)`."
        if self._state is not JobState.REFILLING and not are_starting:
            raise RunError(f"{self._cluster.too_few_slots(self._size.least, present)} The rest did not start {waited}")
        absent = self.workers - len(self._attempts.holders)
        self._abandon(f"{absent} of the {self.workers} workers did not call in {waited}")

    def _job_has_ended(self) -> None:
        if self._job.failure is None:
            raise RunError("The Spark job ended before its workers did. Does the DataFrame change between reads?")
        error = failure_of(self._job.failure, "the run")
        if not lost_a_process(self._job.failure):
            raise error
        self._abandon(str(error))

    def _lose(self, attempt: Attempt, how: str) -> None:
        self._cluster.kill_task(attempt.task)  # one that is frozen would keep its slot
        self._attempts.dismiss(attempt)
        self._waiting_since, self._state = time.monotonic(), JobState.REFILLING
        text = f"Worker {attempt.rank} on {attempt.host} was lost: it {how}."
        self._events.add(Lost([attempt.rank], attempt.rank, text))

    def _abandon(self, text: str, why: Literal["job", "resize", "more_rows"] = "job") -> None:
        self._attempts.disband()
        self._standby.release()
        self._state = JobState.ABANDONED
        self._events.add(Lost(list(range(self.workers)), why, text))

    def _end_job(self, grace: float) -> None:
        """Workers that obey an abort in time keep their Python processes, with the backend loaded."""
        deadline, absent = time.monotonic() + grace, set(range(self.workers)) - self._attempts.holders.keys()
        self._attempts.disband()
        while absent and self._state is not JobState.ABANDONED and not self._job.ended and time.monotonic() < deadline:
            if (received := self._link.receive(10)) and isinstance(received[1].report, Hello):
                routing_id, rank = received[0], received[1].rank
                self._link.send(routing_id, Abort() if rank in absent else Dismiss())
                absent.discard(rank)
        self._standby.release()
        self._job.end(max(0.0, deadline - time.monotonic()))
        self._standby.end()
        self._backlog.end()

    def _close(self, kind: type[BaseException] | None, *_: Any) -> None:
        interrupted = kind is not None and not issubclass(kind, Exception)
        self._end_job(0 if interrupted else _GRACE_SECONDS)
