"""Spark sizes its batches by rows, which is too many for wide ones. Here they are sized by bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyspark.sql import SparkSession

from distkeras.data.settings import at_most, setting
from distkeras.errors import DataError

_BATCH_BYTES = 2**22
_ROWS_A_BATCH = {  # at most
    "spark.sql.execution.arrow.maxRecordsPerBatch": 10_000,
    "spark.sql.parquet.columnarReaderBatchSize": 2**12,
    "spark.sql.orc.columnarReaderBatchSize": 2**12,
}
_ARROW_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"  # from Spark 4.0. It also holds where rows are unequal
_ROWS_A_HEAP = 40  # the JVM has several copies of a row on its way, in each task
_LARGEST_ROW = 2**29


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
