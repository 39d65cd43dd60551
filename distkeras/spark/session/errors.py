"""Reads the error with which Spark gave a job up."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from distkeras.errors import RunError
from distkeras.spark.session.settings import heap_setting
from distkeras.transport.queues import Dismissed


def failure_of(error: Exception, job: str) -> RunError:
    """Turn Spark's error into ours, without its Java frames."""
    lines = re.split("Driver stacktrace|JVM stacktrace", str(error))[0].strip().splitlines()
    text = "\n".join(line for line in lines if not line.startswith(("\tat ", "\t... ")))
    return RunError(f"The Spark job of {job} failed:\n{text}")


def lost_a_process(error: Exception) -> bool:
    """Whether Spark gave a job up over a dead Python worker or executor, rather than over an error in it."""
    worker = "exited unexpectedly|failed to connect back|Connection reset|Broken pipe"
    dismissed = f"{Dismissed.__module__}.{Dismissed.__name__}"
    return bool(re.search(f"{worker}|{dismissed}|ExecutorLostFailure|FetchFailed", str(error)))


@contextmanager
def naming_the_heap(spark: SparkSession) -> Iterator[None]:
    """Say so if a JVM runs out of memory. Spark shows that only as a refused connection, or deep in a Java trace."""
    try:
        setting = heap_setting(spark)
        yield
    except Exception as error:
        if isinstance(error, ConnectionError | Py4JError) and not _answers(spark):
            raise RunError(
                "Spark's JVM has ended, most likely because it ran out of memory; its log says. Start a new session "
                "(in a notebook, restart the kernel) with a higher `spark.driver.memory`, or fewer task slots."
            ) from error
        if "java.lang.OutOfMemoryError" in f"{error}":
            raise RunError(
                f"A JVM of Spark's ran out of memory. Raise `{setting}`, or run fewer tasks in each. Large or "
                f"unequal rows take the least if they are read straight from Parquet.\n{failure_of(error, 'the run')}"
            ) from error
        raise


def _answers(spark: SparkSession) -> bool:
    try:
        return bool(spark.sql("select 1").schema)  # PySpark caches `version` and the like
    except (ConnectionError, Py4JError):
        return False
