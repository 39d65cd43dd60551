"""A session whose Spark driver is this process's own JVM."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from pyspark.sql import SparkSession

from distkeras.cluster import internals
from distkeras.cluster.base import Cluster, Tasks

_REGISTRATION_SECONDS = 10.0  # for the executors of a new application to appear
_interpreter_lock = threading.RLock()  # the setting is the context's, and runs may start in several threads


class ClassicCluster(Cluster):
    def __init__(self, spark: SparkSession) -> None:
        super().__init__(spark)
        self._context = spark.sparkContext
        self._is_local = self._master.startswith("local")

    def share(self, data: bytes) -> Callable[[], bytes]:
        return partial(getattr, self._context.broadcast(data), "value")

    def cancel(self) -> None:
        self._context.cancelJobsWithTag(self._tag)  # the session's `interruptTag` sees one thread's tags only

    def kill_task(self, attempt: int) -> None:
        internals.kill_task(self._context, attempt, "distkeras lost this worker")

    def tasks(self) -> Tasks:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, internals.jobs_with_tag(self._context, self._tag))
        stages = [info for job in jobs if job for stage in job.stageIds if (info := tracker.getStageInfo(stage))]
        return Tasks(sum(stage.numActiveTasks for stage in stages), sum(stage.numCompletedTasks for stage in stages))

    @contextmanager
    def own_interpreter(self) -> Iterator[None]:
        is_free = self._is_local and "PYSPARK_PYTHON" not in os.environ  # Spark would take `python3` from PATH
        with _interpreter_lock, internals.interpreter(self._context, sys.executable) if is_free else nullcontext():
            yield

    @contextmanager
    def _tagging(self) -> Iterator[None]:
        with internals.own_properties(self._context):  # or the tag would cancel other threads' jobs too
            self._context.addJobTag(self._tag)
            yield

    def _hosts(self) -> tuple[str, str]:
        if self._is_local:
            return "127.0.0.1", "127.0.0.1"
        conf = self._context.getConf()
        host = str(conf.get("spark.driver.host"))
        return host, conf.get("spark.driver.bindAddress") or host

    def _import_path(self) -> list[str]:
        is_own_environment = self._is_local and os.environ.get("PYSPARK_PYTHON", sys.executable) == sys.executable
        return [os.path.abspath(entry) for entry in sys.path] if is_own_environment else []

    def _slots_now(self) -> int:
        return internals.task_slots(self._context)

    def _slots_at_most(self, needed: int) -> int | None:
        can_grow = self._context.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true"
        if self._is_local or can_grow:
            return super()._slots_at_most(needed)
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while (slots := self._slots_now()) < needed and time.monotonic() < deadline:
            time.sleep(0.2)
        return slots
