"""A Spark session as distkeras uses it, whichever kind it is."""

from __future__ import annotations

import hashlib
import math
import os
import secrets
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql.types import StructType

from distkeras import backends
from distkeras.backends import cards
from distkeras.errors import RunError
from distkeras.replication.modules.adoption import adopting
from distkeras.spark.session import shipping, slots, versions
from distkeras.spark.session.network import network_for
from distkeras.spark.session.options import ClusterOptions
from distkeras.spark.session.settings import setting
from distkeras.spark.session.slots import DEFAULT_WORKERS_AT_MOST, patience
from distkeras.transport.network import Network

Batches = Iterator[pa.RecordBatch]
Fetch = Callable[[], Sequence[bytes]]
POOL = "DISTKERAS_POOL"  # Spark keeps a pool of Python workers for each set of environment variables
_SHARED_AT_MOST = 3  # a pipeline may hold several models
_CANCEL_SECONDS = 15.0
_TRIAL_SECONDS = 10.0
_run_tasks: WeakSet[SparkSession] = WeakSet()  # although their master is local, and their tasks ask for GPUs
_have_the_package: WeakSet[SparkSession] = WeakSet()
_shared: WeakKeyDictionary[SparkSession, dict[bytes, Fetch]] = WeakKeyDictionary()  # by digest, the latest last
_sharing = threading.Lock()


class UnscheduledGpusError(RunError):
    """Tasks ask for GPUs that their master does not hand out."""


class Tasks(NamedTuple):
    running: int = 0
    done: int = 0


class Cluster(ABC):
    """The defaults use only what every session has. A classic one overrides them, as it can ask its JVM."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._master = self.setting("master")
        self.is_local = self._master.startswith("local")
        self._is_one_process = slots.is_one_process(self._master)
        self._tag = f"distkeras-{secrets.token_hex(8)}"

    @abstractmethod
    def cancel(self) -> None:
        """Cancel the jobs started in `own_jobs`."""

    @abstractmethod
    def thread(self, run: Callable[[], None]) -> threading.Thread:
        """A daemon thread whose jobs have the caller's tags and pool."""

    @abstractmethod
    def _tagging(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _hosts(self) -> tuple[str, str]:
        """Where executors reach this process, and where it listens for them, unless the user says otherwise."""

    @abstractmethod
    def _share(self, parts: Sequence[bytes]) -> Fetch: ...

    @abstractmethod
    def _add_package(self, path: Path) -> None: ...

    def _free_unused(self) -> None:  # noqa: B027
        """Free what was shared and is no longer needed. A Connect server keeps a session's files until it ends."""

    def kill_task(self, attempt: int) -> None:  # noqa: B027
        """Have Spark end one attempt of a task and run it again. A Connect client can only cancel whole jobs."""

    def tasks(self) -> Tasks:
        """Count the tasks of the jobs started in `own_jobs`. A Connect client sees none."""
        return Tasks()

    def parallelism(self) -> int:
        """Into how many partitions Spark now cuts a source that does not say."""
        return max(self._spark.range(2**16).selectExpr("spark_partition_id()").distinct().count(), 1)

    def slots_now(self) -> int:
        return self.parallelism() // slots.task_cpus(self.setting)

    def await_slots(self, needed: int | None, seconds: float) -> int | None:
        """Wait until that many slots have come, or no more seem to, and count them. None if waiting tells nothing."""
        return None

    def removing_on_error(self, folder: str, names: Sequence[str]) -> AbstractContextManager[None]:
        """If the block fails, remove what Spark has written to the folder. A Connect client cannot."""
        return nullcontext()

    def own_interpreter(self) -> AbstractContextManager[None]:
        """Python functions that are given to Spark in the block run in the caller's interpreter, where they can."""
        return nullcontext()

    def _in_pool(self, name: str) -> AbstractContextManager[None]:
        """Python functions that are given to Spark in the block get Python workers apart, where they can."""
        return nullcontext()

    def _is_on_this_machine(self) -> bool:
        """Whether all executors are known to run here. A Connect server may be at the far end of a tunnel."""
        return False

    def _import_path(self) -> list[str]:
        """Where executors can find the driver's modules; nothing if they cannot."""
        return []

    def setting(self, name: str) -> str:
        return setting(self._spark, f"spark.{name}")

    def network(self, options: ClusterOptions) -> Network:
        return network_for(options, self._hosts, self.setting, self._is_on_this_machine())

    @cached_property
    def request(self) -> slots.Request:
        if self._is_one_process:
            return slots.Request(now := self.slots_now(), now)
        return slots.request(self.setting)

    @cached_property
    def local_gpus(self) -> int:
        """How many GPUs the workers of a local master share out. Zero on any other master."""
        if not (self._is_one_process and self._is_on_this_machine()):
            return 0
        there = len(cards.listed(os.environ.get(cards.VISIBLE)))
        return there and min(there, backends.load().gpus())

    def default_workers(self, task_slots: int) -> int:
        return min(task_slots, self.local_gpus or task_slots, DEFAULT_WORKERS_AT_MOST)

    def check_gpu_settings(self) -> None:
        """Spark's local master never starts a task that asks for a GPU. A platform's may, so this tries one."""
        amount = self._is_one_process and float(self.setting("task.resource.gpu.amount") or 0)
        if not amount or self._spark in _run_tasks:
            return
        with self.own_jobs():
            job = Job(self, self.empty_partitions(1).selectExpr("id AS result"))
            job.end(_TRIAL_SECONDS)
        if not job.results:
            raise UnscheduledGpusError(
                f"`spark.task.resource.gpu.amount` is set, but the master {self._master} hands out no GPUs, so no task "
                "ever starts. Start Spark without the `resource.gpu` settings. On a local master, distkeras gives "
                "each worker a GPU by itself."
            )
        _run_tasks.add(self._spark)

    def workers(self, wanted: int | None, start_timeout: float) -> int:
        """How many workers to run. They all need a slot at once."""
        request, least = self.request, wanted or 1
        if request.most is not None and request.most < least and self.slots_now() < least:
            raise RunError(self.too_few_slots(least, request.most))
        needed = wanted or self.default_workers(request.slots or 0)
        if (there := self.await_slots(needed, start_timeout)) is None:  # the launcher waits for them
            return needed or max(1, self.default_workers(self.slots_now()))
        waited = f"did not start in {start_timeout:g} s, which is `ClusterOptions(start_timeout=...)`."
        if there < least:
            raise RunError(f"{self.too_few_slots(least, there)} The rest {waited}")
        if there < needed:
            warnings.warn(
                f"The application asked for {request.slots} task slots, but all beyond {there} {waited} The run has "
                f"{there} workers. Give `num_workers` to fix that number.",
                stacklevel=2,
            )
        return wanted or self.default_workers(there)

    def elastic(self, wanted: int | None, least: int, start_timeout: float) -> tuple[int, int]:
        """The workers of a run with `min_workers`, and the tasks to begin with."""
        wanted = wanted or self.default_workers(self.request.slots or 0) or self.workers(None, start_timeout)
        self.workers(least, start_timeout)  # which raises if there are fewer slots than that
        tasks = max(min(wanted, self.request.most or wanted), least)
        there = self.await_slots(tasks, patience(start_timeout))
        return max(wanted, least), tasks if there is None else max(min(wanted, there), least)

    def empty_partitions(self, count: int) -> DataFrame:
        return self._spark.range(0, count, 1, count)

    def too_few_slots(self, needed: int, available: int) -> str:
        remedy = "add executors or lower `spark.task.cpus`"
        if self._is_one_process:
            remedy = f'use master "local[{math.ceil(needed * slots.task_cpus(self.setting))}]"'
        return (
            f"The run needs {needed} task slots at once, one for each worker, but Spark has {available} "
            f"available. Lower `num_workers`, {remedy}, or try any number of workers with `trainer.simulate`."
        )

    @contextmanager
    def own_jobs(self) -> Iterator[None]:
        """Tag the jobs started in the block, and cancel those that are left, as after an interrupt."""
        try:
            with self._tagging():
                yield
        except RunError as error:
            if limit := self.memory_limit_warning():
                error.args = (f"{error}\n{limit}",)
            raise
        finally:
            self.cancel()

    def memory_limit_warning(self) -> str | None:
        """What to tell the user if Spark limits Python's memory, as workers then die with no message."""
        if not (limit := self.setting("executor.pyspark.memory")):
            return None
        return (
            f"`spark.executor.pyspark.memory` is {limit}. Spark divides that among an executor's Python workers as a "
            "limit of virtual memory, of which Keras's backends map several times what they use, so it kills them. "
            "Leave it unset, and raise `spark.executor.memoryOverhead` instead."
        )

    def share(self, parts: Sequence[bytes]) -> tuple[bytes, Fetch]:
        """Send large values to the executors once. Returns their digest, and a small function that fetches them."""
        key = b"".join(hashlib.sha256(part).digest() for part in parts)
        with _sharing:
            known = _shared.setdefault(self._spark, {})
            known[key] = fetch = known.pop(key, None) or self._share(parts)
            if len(known) > _SHARED_AT_MOST:
                del known[next(iter(known))]
                self._free_unused()
        return key, fetch

    def map_partitions(
        self, frame: DataFrame, function: Callable[[Batches], Batches], schema: str | StructType
    ) -> DataFrame:
        with self._python() as portable:
            return frame.mapInArrow(portable(partial(adopting, function)), schema)

    def map_rows(self, row: Column, function: Callable[[Iterator[pa.Array]], Iterator[pa.Array]], kind: str) -> Column:
        """A column with a struct for each struct of `row`, computed a batch at a time."""
        if limit := self.memory_limit_warning():  # the error will be Spark's own, whenever the column is used
            warnings.warn(limit, stacklevel=3)
        with self._python() as portable:
            return versions.struct_udf(self._spark, partial(adopting, function), kind, portable)(row)

    def launch(self, frame: DataFrame, task: Callable[[Batches], bytes | None], workers: int = 0) -> Job:
        """Run `task` on each partition, in the background. What the tasks return becomes the job's `results`.

        `workers` is the number of tasks, if they train. A local master's Python workers keep their GPUs, and any few of
        them may have the same one. So a job that needs only a few has a pool in which there are just that many.
        """
        is_apart = 0 < workers < (self.request.slots or 0) and self.local_gpus > 1
        with self._in_pool(str(workers)) if is_apart else nullcontext():
            results = self.map_partitions(frame, partial(_run_and_drain, task), "result binary")
        return Job(self, results)

    @contextmanager
    def _python(self) -> Iterator[Callable[[Any], Any]]:
        path = self._import_path()
        if not path and self._spark not in _have_the_package:
            self._add_package(shipping.package_zip())
            _have_the_package.add(self._spark)
        with self.own_interpreter(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pandas", FutureWarning)  # no row goes through pandas
            yield partial(shipping.portable, path=path, backend=backends.in_use())


def _run_and_drain(task: Callable[[Batches], bytes | None], batches: Batches) -> Batches:
    result = task(batches)
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    if result is not None:
        yield pa.record_batch([[result]], ["result"])


class Job:
    """A Spark job that runs beside the caller."""

    def __init__(self, cluster: Cluster, frame: DataFrame) -> None:
        self._cluster = cluster
        self.failure: Exception | None = None
        self.results: list[bytes] = []

        def run() -> None:
            try:
                self.results = [row.result for row in frame.collect()]
            except Exception as error:
                self.failure = error

        self._thread = cluster.thread(run)
        self._thread.start()

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def end(self, grace: float) -> None:
        """Give the tasks `grace` seconds to end by themselves, which saves their Python workers, then cancel."""
        self._thread.join(grace)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while not self.ended and time.monotonic() < deadline:
            self._cluster.cancel()  # repeatedly, as one query is several jobs
            self._thread.join(0.2)
