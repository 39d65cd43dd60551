"""Uses of Spark beyond its public interface, on the way of rows to the driver."""

from __future__ import annotations

import sys
from typing import Any

import pyarrow as pa
from pyspark import sql
from pyspark.sql.pandas.types import to_arrow_schema


def to_arrow(frame: Any) -> pa.Table:
    """`toArrow`, which is public from Spark 4.0."""
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()
    if hasattr(type(frame), "_collect_as_arrow"):
        batches = frame._collect_as_arrow()
        return pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()
    client = frame.sparkSession.client
    return client.to_table(frame._plan.to_proto(client))[0]


def spark_types(name: str) -> tuple[type, ...]:
    """`DataFrame` or `SparkSession`. Spark Connect has classes of its own, which need not derive from those."""
    connect = sys.modules.get("pyspark.sql.connect.session")
    return tuple(getattr(module, name) for module in (sql, connect) if module)


def physical_plan(frame: Any) -> str:
    """What `explain` prints."""
    if hasattr(type(frame), "_explain_string"):
        return frame._explain_string()
    return frame._sc._jvm.PythonSQLUtils.explainString(frame._jdf.queryExecution(), "simple")
