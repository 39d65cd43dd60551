"""A Spark session as distkeras uses it, whichever kind it is."""

from __future__ import annotations

import re
import secrets
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import pyarrow as pa
from pyspark import InheritableThread
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from distkeras.cluster import shipping
from distkeras.cluster.options import ClusterOptions
from distkeras.errors import RunError
from distkeras.transport.network import Network, address_of_interface, is_own

Batches = Iterator[pa.RecordBatch]
_DEFAULT_WORKERS_AT_MOST = 8
_CANCEL_SECONDS = 15.0
_SPARK_ENCRYPTS = ("spark.network.crypto.enabled", "spark.authenticate.enableSaslEncryption", "spark.ssl.rpc.enabled")
_have_the_package: WeakSet[SparkSession] = WeakSet()


class Tasks(NamedTuple):
    running: int = 0
    done: int = 0


class Cluster(ABC):
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._master = str(spark.conf.get("spark.master", ""))
        self._tag = f"distkeras-{secrets.token_hex(8)}"

    @abstractmethod
    def share(self, data: bytes) -> Callable[[], bytes]:
        """Send something large to the executors once. What is returned is small, and fetches it there."""

    @abstractmethod
    def cancel(self) -> None:
        """Cancel the jobs started in `own_jobs`."""

    @abstractmethod
    def kill_task(self, attempt: int) -> None:
        """Have Spark end one attempt of a task and run it again, if this kind of session can."""

    @abstractmethod
    def tasks(self) -> Tasks:
        """Of those jobs; none if that cannot be known."""

    @abstractmethod
    def _tagging(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _hosts(self) -> tuple[str, str]:
        """Where executors reach this process, and where it listens for them, unless the user says otherwise."""

    @abstractmethod
    def _slots_now(self) -> int: ...

    def _slots_at_most(self, needed: int) -> int | None:
        """None if that is not known."""
        if match := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*", self._master):
            return int(match[1]) * (int(match[2]) // int(self._spark.conf.get("spark.task.cpus", "1") or 1))
        return self._slots_now() if self._master.startswith("local") else None

    def _import_path(self) -> list[str]:
        """Where executors can find the driver's modules; nothing if they cannot."""
        return []

    def own_interpreter(self) -> AbstractContextManager[None]:
        """Python functions that are given to Spark inside run in the caller's environment, if that can be."""
        return nullcontext()

    def network(self, options: ClusterOptions) -> Network:
        advertised, own = (address_of_interface(options.interface),) * 2 if options.interface else self._hosts()
        if options.driver_host:
            advertised, own = options.driver_host, options.driver_host if is_own(options.driver_host) else own
        encrypted = options.encrypt
        if encrypted is None:
            encrypted = any(str(self._spark.conf.get(name, "false")).lower() == "true" for name in _SPARK_ENCRYPTS)
        secret, workers = secrets.token_hex(16).encode(), (options.interface, options.worker_host)
        return Network(advertised, own, options.ports, options.timeout, secret, bool(encrypted), *workers)

    def workers(self, wanted: int | None) -> int:
        """How many workers to run. They all need a slot at once."""
        most = self._slots_at_most(wanted or 1)
        if most is not None and most < (wanted or 1):
            raise RunError(self.too_few_slots(wanted or 1, most))
        return wanted or max(1, min(most or self._slots_now(), _DEFAULT_WORKERS_AT_MOST))

    def too_few_slots(self, needed: int, available: int) -> str:
        is_local = self._master.startswith("local")
        remedy = f'use master "local[{needed}]"' if is_local else "add executors or lower `spark.task.cpus`"
        return (
            f"The run needs {needed} task slots at once, one for each worker, but Spark has {available} "
            f"available. Lower `num_workers`, {remedy}, or try any number of workers with `trainer.simulate`."
        )

    @contextmanager
    def own_jobs(self) -> Iterator[None]:
        """Tag the jobs started inside, and cancel those that are left, as after an interrupt."""
        try:
            with self._tagging():
                yield
        finally:
            self.cancel()

    def map_partitions(self, frame: DataFrame, function: Callable[[Batches], Batches], schema: str) -> DataFrame:
        """`mapInArrow`."""
        with self._python(function) as portable:
            return frame.mapInArrow(portable, schema)

    def map_rows(self, row: Column, function: Callable[[Iterator[pa.Array]], Iterator[pa.Array]], kind: str) -> Column:
        """A column with a value for each value of `row`, computed a batch at a time."""
        with self._python(function) as portable:
            portable.__annotations__ = dict.fromkeys(["argument", "return"], Iterator[pa.Array])  # Spark reads them
            return F.arrow_udf(portable, kind)(row)  # type: ignore[call-overload]

    def launch(self, frame: DataFrame, task: Callable[[Batches], None]) -> Job:
        """Run `task` on each partition, in the background."""
        return Job(self, self._spark, self.map_partitions(frame, partial(_run_and_drain, task), "unused int"))

    @contextmanager
    def _python(self, function: Callable[[Any], Any]) -> Iterator[Any]:
        path = self._import_path()
        if not path and self._spark not in _have_the_package:
            self._spark.addArtifact(str(shipping.package_zip()), pyfile=True)
            _have_the_package.add(self._spark)
        with self.own_interpreter(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pandas", FutureWarning)  # no row goes through pandas
            yield shipping.portable(function, path)


def _run_and_drain(task: Callable[[Batches], None], batches: Batches) -> Batches:
    task(batches)
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    yield from ()


class Job:
    """A Spark job that runs beside the caller."""

    def __init__(self, cluster: Cluster, spark: SparkSession, frame: DataFrame) -> None:
        self._cluster = cluster
        self.failure: Exception | None = None

        def run() -> None:
            try:
                frame.collect()
            except Exception as error:
                self.failure = error

        self._thread = InheritableThread(run, daemon=True, session=spark)  # with the caller's tags and pool
        self._thread.start()

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def end(self, grace: float) -> None:
        """Give the tasks `grace` seconds to end by themselves, which saves their Python workers, then cancel."""
        self._thread.join(grace)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while not self.ended and time.monotonic() < deadline:
            self._cluster.cancel()  # again and again: one query is several jobs
            self._thread.join(0.2)
