"""A Spark session's settings. A serverless platform hides most, and raises for those whatever the default."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

_wanted: WeakKeyDictionary[SparkSession, dict[str, tuple[str, list[int]]]] = WeakKeyDictionary()  # see `at_most`
_lock = threading.Lock()


def setting(spark: SparkSession, name: str) -> str:
    """Empty if it is not set, or hidden."""
    with suppress(PySparkException):
        return spark.conf.get(name, None) or ""
    return ""


@contextmanager
def overriding(spark: SparkSession, name: str, value: object) -> Iterator[None]:
    """Unless it is hidden."""
    before = setting(spark, name)
    with ExitStack() as stack:
        with suppress(PySparkException):
            spark.conf.set(name, str(value))
            stack.callback(lambda: spark.conf.set(name, before) if before else spark.conf.unset(name))
        yield


@contextmanager
def at_most(spark: SparkSession, name: str, value: int) -> Iterator[None]:
    """Lower a number, also while other threads do: the least that is wanted holds, and the last one puts it back."""

    def apply() -> None:
        with suppress(PySparkException):
            given = [int(before)] if before.isdigit() and int(before) else []
            if wanted:
                spark.conf.set(name, str(min([*wanted, *given])))
            else:
                del _wanted[spark][name]
                spark.conf.set(name, before) if before else spark.conf.unset(name)

    with _lock:
        before, wanted = _wanted.setdefault(spark, {}).setdefault(name, (setting(spark, name), []))
        wanted.append(value)
        apply()
    try:
        yield
    finally:
        with _lock:
            wanted.remove(value)
            apply()
