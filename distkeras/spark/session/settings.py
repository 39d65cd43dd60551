"""Reads and changes a Spark session's settings, among them those that size its batches of rows."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from distkeras.errors import DataError
from distkeras.spark.session.slots import is_one_process

_wanted: WeakKeyDictionary[SparkSession, dict[str, tuple[str, list[int]]]] = WeakKeyDictionary()  # see `at_most`
_lock = threading.Lock()
_BATCH_BYTES = 2**22
_ROWS_A_BATCH = {  # at most
    "spark.sql.execution.arrow.maxRecordsPerBatch": 10_000,
    "spark.sql.parquet.columnarReaderBatchSize": 2**12,
    "spark.sql.orc.columnarReaderBatchSize": 2**12,
}
_ARROW_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"  # from Spark 4.0. It also holds where rows are unequal
_ROWS_A_HEAP = 40  # the JVM has several copies of a row on its way, in each task
_LARGEST_ROW = 2**29


def setting(spark: SparkSession, name: str) -> str:
    """Gives "" if it is not set, or hidden: a serverless platform raises for most, whatever the default."""
    with suppress(PySparkException):
        return spark.conf.get(name, None) or ""
    return ""


def time_zone(spark: SparkSession) -> str:
    """The session's zone, also if it is the default one. Only where the setting is hidden does this take a job."""
    with suppress(PySparkException):
        return str(spark.conf.get("spark.sql.session.timeZone"))
    return spark.sql("SELECT current_timezone()").collect()[0][0]


def size_in_bytes(size: str) -> int:
    """Read a size such as "4g", in which a bare number counts MiB. Gives 0 for any other text."""
    match = re.fullmatch(r"(\d+)\s*([kmgt]?)b?", size.strip().lower())
    return int(match[1]) * 1024 ** (1 + "kmgt".index(match[2] or "m")) if match else 0


def _assign(spark: SparkSession, name: str, value: str) -> None:
    with suppress(PySparkException):  # it is hidden
        if value:
            spark.conf.set(name, value)
        else:
            spark.conf.unset(name)


@contextmanager
def overriding(spark: SparkSession, name: str, value: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_assign, spark, name, setting(spark, name))
        _assign(spark, name, value)
        yield


@contextmanager
def at_most(spark: SparkSession, name: str, value: int) -> Iterator[None]:
    """Lower a number, also while other threads do: the least that is wanted holds, and the last one puts it back."""

    def apply() -> None:
        given = [int(before)] if before.isdigit() and int(before) else []
        _assign(spark, name, str(min([*wanted, *given])) if wanted else before)
        if not wanted:
            del _wanted[spark][name]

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


@contextmanager
def batches_for(spark: SparkSession, row_bytes: int) -> Iterator[None]:
    """Queries started in the block move rows of that size a few MB at a time. Spark itself counts only rows."""
    with ExitStack() as stack:
        for name, most in _ROWS_A_BATCH.items():
            stack.enter_context(at_most(spark, name, min(max(_BATCH_BYTES // max(row_bytes, 1), 1), most)))
        if not setting(spark, _ARROW_BYTES).endswith(("k", "m", "g", "b")):  # else the user's own, with a unit
            stack.enter_context(at_most(spark, _ARROW_BYTES, 4 * _BATCH_BYTES))
        yield


def heap_setting(spark: SparkSession) -> str:
    """The name of the setting that sizes the heap in which tasks run."""
    return "spark.driver.memory" if is_one_process(setting(spark, "spark.master")) else "spark.executor.memory"


def check_width(spark: SparkSession, row_bytes: int, table: str) -> None:
    name = heap_setting(spark)
    heap = size_in_bytes(setting(spark, name)) or 2**30
    if row_bytes > (largest := min(heap // _ROWS_A_HEAP, _LARGEST_ROW)):
        more = f" Or raise `{name}` to {-(-row_bytes * _ROWS_A_HEAP // 2**30)}g." if row_bytes <= _LARGEST_ROW else ""
        raise DataError(
            f"A row of the {table} data takes {row_bytes / 1e6:.0f} MB, and the largest that Spark's heap can pass on "
            f"is {largest / 1e6:.0f} MB. Store less in a row: a narrower type, or encoded bytes or a "
            f"path that `preprocess` decodes.{more}"
        )
