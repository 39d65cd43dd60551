"""Runs the doctor's checks: on this process first, then on the executors with one short job."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec
import zmq
from pyspark.sql import SparkSession

from distkeras import checks
from distkeras.centre.redis.connection import address_of
from distkeras.centre.redis.host import RedisHost
from distkeras.doctor import findings, probe
from distkeras.doctor.findings import Finding, Level, Report
from distkeras.doctor.probe import Probe, Seen
from distkeras.errors import DistKerasError
from distkeras.model.keras_names import check_keras
from distkeras.spark.session.base import Cluster, Job, UnscheduledGpusError
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.errors import failure_of
from distkeras.spark.session.internals import spark_types
from distkeras.spark.session.options import ClusterOptions
from distkeras.transport.sealing import Envelope
from distkeras.transport.sockets import Sockets

_SECONDS = 45.0  # for the whole check
_SLOT_SECONDS = 15.0
_TASKS_AT_MOST = 16


def check(
    spark: SparkSession, *, cluster: ClusterOptions | None = None, redis_url: str | Sequence[str] | None = None
) -> Report:
    """Whether this session can train. Print what is returned, or let a notebook show it.

    Args:
        spark: A classic or a Spark Connect session.
        cluster, redis_url: As the trainers are to be given them.
    """
    checks.instance("spark", spark, spark_types("SparkSession"), "a SparkSession")
    checks.instance("cluster", cluster, ClusterOptions, "a `ClusterOptions`", optional=True)
    urls = [redis_url] if isinstance(redis_url, str) else list(redis_url or ())
    return Report(list(_findings(spark, cluster or ClusterOptions(), urls, time.monotonic() + _SECONDS)))


def _findings(spark: SparkSession, options: ClusterOptions, urls: list[str], deadline: float) -> Iterator[Finding]:
    try:
        cluster, own = cluster_of(spark), probe.versions()
        check_keras()
    except DistKerasError as error:
        yield Finding("GPUs" if isinstance(error, UnscheduledGpusError) else "versions", "problem", str(error))
        return
    except ImportError as error:
        remedy = "Install it, or set KERAS_BACKEND to the one of tensorflow, jax and torch that is there."
        yield Finding("versions", "problem", f"Keras does not load on the driver: {error}.", remedy)
        return
    yield Finding("versions", "ok", f"The driver has Spark {spark.version}, {findings.listed(own)}.")
    yield from findings.floors()
    if limit := cluster.memory_limit_warning():
        yield Finding("memory", "problem", limit)
    tasks, finding = _slots(cluster)
    yield finding
    if tasks:
        with ExitStack() as stack:
            yield from _of_executors(stack, cluster, tasks, options, urls, deadline)


def _slots(cluster: Cluster) -> tuple[int, Finding]:
    """How many tasks to look around with, and the finding on the slots."""
    request = cluster.request
    there = cluster.await_slots(request.slots, _SLOT_SECONDS)
    count = request.slots if there is None else there
    if count == 0:
        text = f"There is no task slot after {_SLOT_SECONDS:g} s."
        remedy = "Ask for no more `spark.executor.memory`, `spark.executor.cores` and `spark.task.cpus` than are free."
        return 0, Finding("slots", "problem", text, remedy)
    if count is None:
        return 2, Finding("slots", "warning", "This session does not show its task slots.", "Give `num_workers`.")
    tasks = min(count, _TASKS_AT_MOST)
    if request.slots and count < request.slots:
        text = f"{count} of the {request.slots} task slots that were asked for are there after {_SLOT_SECONDS:g} s."
        return tasks, Finding("slots", "warning", text, "Raise `ClusterOptions(start_timeout=...)`, or ask for fewer.")
    text = f"{count} task slots to begin with" if request.on_demand else f"{count} task slots"
    workers = cluster.default_workers(count)
    return tasks, Finding("slots", "ok", f"{text}, so `num_workers` is {workers} by default.")


def _of_executors(
    stack: ExitStack, cluster: Cluster, tasks: int, options: ClusterOptions, urls: list[str], deadline: float
) -> Iterator[Finding]:
    try:
        network = cluster.network(replace(options, timeout=2 * probe.CONNECT_SECONDS))
        listener, port = stack.enter_context(closing(Sockets(network))).listen(zmq.ROUTER, network.bind_host)
    except (DistKerasError, OSError) as error:
        yield Finding("network", "problem", str(error))
        return
    try:
        redis = RedisHost(stack, network, urls, tasks).address
    except (DistKerasError, ValueError) as error:
        redis = None
        yield Finding("Redis", "problem" if urls else "warning", f"The asynchronous trainers cannot run. {error}")
    endpoint = f"tcp://{network.driver_host}:{port}"
    stack.enter_context(cluster.own_jobs())
    job = cluster.launch(cluster.empty_partitions(tasks), Probe(network, endpoint, Envelope(network, redis)))
    try:
        _introduce(listener, job, tasks, network.secret_for_workers(), deadline)
        has_ended = job.ended
    finally:
        job.end(0)
    if not has_ended:
        remedy = "Spark's UI shows whether its tasks wait for a slot or an executor. Check again once they have one."
        yield Finding("slots", "problem", f"A job of {tasks} short tasks did not end in {_SECONDS:g} s.", remedy)
    elif job.failure:
        yield _failure(job.failure)
    else:
        seen = [msgspec.msgpack.decode(result, type=Seen) for result in job.results]
        yield from findings.versions(probe.versions(), seen)
        if not cluster.memory_limit_warning():
            yield from findings.memory(cluster.setting, seen, options.memory_budget)
        yield from findings.network(endpoint, network.encrypted, seen)
        if redis:
            yield _redis(urls, seen)
        yield findings.gpus(cluster.setting, seen)


def _introduce(listener: zmq.Socket, job: Job, tasks: int, secret: str, deadline: float) -> None:
    """Tell the tasks that have called in the secret, and where the others listen, until the job ends."""
    waiting: dict[bytes, bytes] = {}
    due = deadline
    while not job.ended and time.monotonic() < deadline:
        if listener.poll(50):
            routing_id, endpoint = listener.recv_multipart()
            waiting[routing_id], due = endpoint, min(due, time.monotonic() + probe.MEETING_SECONDS)
        if waiting and (len(waiting) == tasks or time.monotonic() > due):
            for routing_id in waiting:
                listener.send_multipart([routing_id, secret.encode(), b" ".join(waiting.values())])
            tasks, waiting, due = tasks - len(waiting), {}, deadline


def _failure(error: Exception) -> Finding:
    """Report the last error that Python raised in the task, or else all that Spark said."""
    text = str(failure_of(error, "the check"))
    cause = (re.findall(r"^[\w.]*Error: (.*)", text, re.MULTILINE) or [text])[-1]
    remedy = "Point PYSPARK_PYTHON at an environment on the executors that has the driver's Python and packages."
    return Finding("versions", "problem", f"A task failed: {cause}", "" if "PYSPARK_PYTHON" in cause else remedy)


def _redis(urls: list[str], seen: Sequence[Seen]) -> Finding:
    name = ", ".join(map(address_of, urls)) or "a private server on this machine"
    if failed := next((each for each in seen if each.redis_failure), None):
        remedy = "Allow its port in the firewall, or give `redis_url` a server that the executors can reach."
        level: Level = "problem" if urls else "warning"
        return Finding("Redis", level, failed.redis_failure, "" if failed.reaches_redis else remedy)
    if not all(each.reaches_redis for each in seen):
        text = f"The driver reaches {name}. Executors that did not hear from the driver could not try it."
        return Finding("Redis", "warning", text, "Check again once they reach the driver.")
    return Finding("Redis", "ok", f"The driver reaches {name}, and the executors write to it and run scripts on it.")
