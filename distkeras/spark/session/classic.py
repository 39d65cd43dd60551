"""A session whose Spark driver is this process's own JVM."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pyspark import InheritableThread
from pyspark.sql import SparkSession

from distkeras.spark.session import internals, versions
from distkeras.spark.session.base import POOL, Cluster, Fetch, Tasks
from distkeras.spark.session.slots import DEFAULT_WORKERS_AT_MOST

_QUIET_SECONDS = 5.0  # without a new executor, after which all are taken to be there if their number is not known
_settled: WeakKeyDictionary[SparkSession, int] = WeakKeyDictionary()  # the slots that such a wait has ended with
_interpreter_lock = threading.RLock()  # the setting is the context's, and runs may start in several threads


class ClassicCluster(Cluster):
    def __init__(self, spark: SparkSession) -> None:
        super().__init__(spark)
        self._context = spark.sparkContext

    def _share(self, parts: Sequence[bytes]) -> Fetch:
        return partial(getattr, internals.broadcast(self._context, list(parts)), "value")

    def _free_unused(self) -> None:
        internals.remove_unused_broadcasts(self._context)

    def _add_package(self, path: Path) -> None:
        if versions.has(self._spark, 4, 0):
            self._spark.addArtifact(str(path), pyfile=True)
        else:
            self._context.addPyFile(str(path))

    def thread(self, run: Callable[[], None]) -> threading.Thread:
        session: dict[str, Any] = {"session": self._spark} if versions.has(self._spark, 4, 0) else {}
        properties = internals.local_properties(self._context)

        def inheriting() -> None:  # `InheritableThread` passes them on only where PySpark pins its threads
            with internals.using_properties(self._context, properties):
                run()

        return InheritableThread(inheriting, daemon=True, **session)

    def removing_on_error(self, folder: str, names: Sequence[str]) -> AbstractContextManager[None]:
        return internals.removing_on_error(self._context, folder, names)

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
        is_free = self.is_local and "PYSPARK_PYTHON" not in os.environ  # Spark would take `python3` from PATH
        with _interpreter_lock, internals.interpreter(self._context, sys.executable) if is_free else nullcontext():
            yield

    @contextmanager
    def _in_pool(self, name: str) -> Iterator[None]:
        with _interpreter_lock, internals.with_variable(self._context, POOL, name):
            yield

    @contextmanager
    def _tagging(self) -> Iterator[None]:
        # CrossValidator's threads share one object of properties, in which the tag would cancel their jobs too.
        with internals.using_properties(self._context, internals.local_properties(self._context)):
            self._context.addJobTag(self._tag)
            yield

    def _hosts(self) -> tuple[str, str]:
        if self.is_local:
            return "127.0.0.1", "127.0.0.1"
        conf = self._context.getConf()
        host = str(conf.get("spark.driver.host"))
        return host, conf.get("spark.driver.bindAddress") or host

    def _is_on_this_machine(self) -> bool:
        return self.is_local

    def _import_path(self) -> list[str]:
        is_own_environment = self.is_local and os.environ.get("PYSPARK_PYTHON", sys.executable) == sys.executable
        return [os.path.abspath(entry) for entry in sys.path] if is_own_environment else []

    def parallelism(self) -> int:
        return self._context.defaultParallelism

    def slots_now(self) -> int:
        return internals.task_slots(self._context)

    def await_slots(self, needed: int | None, seconds: float) -> int | None:
        if self.request.on_demand:
            return None
        began = changed = time.monotonic()
        slots, has_said = self.slots_now(), False
        while slots < (needed or DEFAULT_WORKERS_AT_MOST) and (now := time.monotonic()) < began + seconds:
            if not needed and slots and (now > changed + _QUIET_SECONDS or slots == _settled.get(self._spark)):
                _settled[self._spark] = slots
                break
            if not has_said and now > began + 2 * _QUIET_SECONDS:
                has_said = True
                logging.getLogger("distkeras").warning(
                    "Waiting up to %g s for executors. They have %d task slots so far.", seconds, slots
                )
            time.sleep(0.2)
            before, slots = slots, self.slots_now()
            changed = changed if slots == before else time.monotonic()
        return slots
