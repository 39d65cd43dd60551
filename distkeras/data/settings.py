"""A Spark session's settings. A serverless platform hides most, and raises for those whatever the default."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession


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
