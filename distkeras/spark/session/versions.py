"""What Spark 3.5 to 4.3 do in different ways. Each function takes the quickest way that the session has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyspark
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from distkeras.errors import RunError
from distkeras.spark.session import internals
from distkeras.spark.session.settings import overriding

Arrays = Iterator[pa.Array]
OLDEST = (3, 5)
_ARROW_SETTING = "spark.sql.execution.arrow.pyspark.enabled"


def release(version: str) -> tuple[int, ...]:
    """The major and minor version, such as (3, 5) for "3.5.2-amzn-1"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def has(spark: SparkSession, *wanted: int) -> bool:
    """Whether both sides are of that release or later. A Connect client may differ from its server."""
    return min(release(pyspark.__version__), release(spark.version)) >= wanted


def check(spark: SparkSession, *, is_client: bool) -> None:
    python, jvm = pyspark.__version__, spark.version
    if not is_client and release(python) != release(jvm):
        raise RunError(
            f"PySpark is {python} (in {pyspark.__path__[0]}), but the JVM runs Spark {jvm}, and the two must be of one "
            "release. On a cluster that has its own PySpark, remove the other with `pip uninstall pyspark`. Elsewhere, "
            f"unset SPARK_HOME, or run `pip install 'pyspark=={'.'.join(map(str, release(jvm)))}.*'`."
        )
    if not has(spark, *OLDEST):
        raise RunError(f"distkeras needs Spark 3.5 or later. This is PySpark {python}, with Spark {jvm}. Upgrade it.")


def partitioned(frame: DataFrame, count: int, partition: Column) -> DataFrame:
    """Put each row in the partition whose number `partition` gives."""
    if has(frame.sparkSession, 4, 1):
        return frame.repartitionById(count, partition)
    # Spark puts a key in the partition of its hash. Among this many keys, each partition almost surely has one.
    hashed = F.transform(F.sequence(F.lit(0), F.lit(40 * count)), lambda key: F.pmod(F.hash(key), F.lit(count)))
    homes = frame.sparkSession.range(0, 1, 1, 1).select(hashed).collect()[0][0]
    return frame.repartition(count, F.get(F.array(*(F.lit(homes.index(home)) for home in range(count))), partition))


def from_arrow(spark: SparkSession, table: pa.Table) -> DataFrame:
    """The table must have no nulls, which pandas would turn into NaN."""
    if release(pyspark.__version__) >= (4, 0):
        return spark.createDataFrame(table)
    with overriding(spark, _ARROW_SETTING, "true"):
        return spark.createDataFrame(table.to_pandas(), from_arrow_schema(table.schema))


def struct_udf(
    spark: SparkSession, function: Callable[[Arrays], Arrays], kind: str, portable: Callable[[Any], Any]
) -> Callable[[Column], Column]:
    """A function from batches of structs to batches of structs, in Arrow. `portable` makes it ready to travel."""
    is_native = has(spark, 4, 1)
    wrapped = portable(function if is_native else internals.ArrowAsPandasUdf(function))
    batches = Iterator[pa.Array] if is_native else Iterator[pd.DataFrame]
    wrapped.__annotations__ = dict.fromkeys(["argument", "return"], batches)  # Spark reads them
    return (F.arrow_udf if is_native else F.pandas_udf)(wrapped, kind)  # type: ignore[call-overload]


def place_of_largest(array: Column) -> Column:
    """The position counts from 1. Before Spark 4.0, Python's `array_position` looks only for a constant."""
    return F.call_function("array_position", array, F.array_max(array))


def for_metadata(spark: SparkSession) -> Any:
    """What Spark ML reads and writes a stage's metadata with."""
    return spark if release(pyspark.__version__) >= (4, 0) else spark.sparkContext
