"""A Spark session's settings. A serverless platform hides most, and raises for those whatever the default.

Spark sizes its batches by rows, which is too many for wide ones. Here they are sized by bytes.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from distkeras.errors import DataError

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


@contextmanager
def batches_for(spark: SparkSession, row_bytes: int) -> Iterator[None]:
    """Queries that start inside read and hand over rows of that size a few MB at a time."""
    with ExitStack() as stack:
        for name, most in _ROWS_A_BATCH.items():
            stack.enter_context(at_most(spark, name, min(max(_BATCH_BYTES // max(row_bytes, 1), 1), most)))
        if not setting(spark, _ARROW_BYTES).endswith(("k", "m", "g", "b")):  # else the user's own, with a unit
            stack.enter_context(at_most(spark, _ARROW_BYTES, 4 * _BATCH_BYTES))
        yield


def heap_setting(spark: SparkSession) -> str:
    """The one that sizes the heap in which tasks run."""
    is_one_process = re.fullmatch(r"local(\[.*\])?", setting(spark, "spark.master"))
    return f"spark.{'driver' if is_one_process else 'executor'}.memory"


def check_width(spark: SparkSession, row_bytes: int, table: str) -> None:
    name = heap_setting(spark)
    size = re.fullmatch(r"(\d+)\s*([kmgt]?)b?", setting(spark, name).lower() or "1g")
    heap = int(size[1]) * 1024 ** (1 + "kmgt".index(size[2] or "m")) if size else 2**30
    if row_bytes > (largest := min(heap // _ROWS_A_HEAP, _LARGEST_ROW)):
        more = f" Or raise `{name}` to {-(-row_bytes * _ROWS_A_HEAP // 2**30)}g." * (row_bytes <= _LARGEST_ROW)
        raise DataError(
            f"A row of the {table} data takes {row_bytes / 1e6:.0f} MB, and the largest that Spark's heap can pass on "
            f"is {largest / 1e6:.0f} MB. Store less in a row: a narrower type, or encoded bytes or a "
            f"path that `preprocess` decodes.{more}"
        )
