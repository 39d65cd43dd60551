"""A table's rows as a DataFrame of `id` and `vector`, which is what `top_k` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from distkeras import checks
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import HASHES, hashes_of
from distkeras.embeddings.rows import Table
from distkeras.protocol.tables import RowFormat
from distkeras.spark.session import versions
from distkeras.spark.session.base import Batches
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.internals import spark_types

_TASK_BYTES = 2**28  # of a table's files


def vectors_of(spark: SparkSession, table: Table) -> DataFrame:
    """Tasks read a table folder, each a range of hashes, when the result is used. Any other table is sent now."""
    checks.instance("spark", spark, spark_types("SparkSession"), "a SparkSession")
    form = table.format
    number = "double" if _float_of(form) == np.float64 else "float"
    types = {"id": "binary" if form.has_texts else "long", "vector": f"array<{number}>"}
    if isinstance(table, TableFiles) and table.location is not None:
        table.check()
        cluster, nbytes = cluster_of(spark), sum(segment.nbytes for segment in table.stored.segments)
        parts = max(math.ceil(nbytes / _TASK_BYTES), cluster.parallelism())
        schema = ", ".join(f"{name} {kind}" for name, kind in types.items())
        frame = cluster.map_partitions(cluster.empty_partitions(parts), partial(_read_parts, table, parts), schema)
    elif batches := list(_batches(table, HASHES)):
        frame = versions.from_arrow(spark, pa.Table.from_batches(batches))
    else:
        frame = spark.range(0).select(*(F.lit(None).cast(kind).alias(name) for name, kind in types.items()))
    # Arrow's strings must be UTF-8, but Spark's keep any bytes.
    return frame.withColumn("id", F.col("id").cast("string")) if form.has_texts else frame


def _read_parts(table: TableFiles, parts: int, numbers: Batches) -> Batches:
    for batch in numbers:
        for part in batch.column(0).to_pylist():
            yield from _batches(table, hashes_of(part, parts))


def _batches(table: Table, hashes: range) -> Iterator[pa.RecordBatch]:
    form = table.format
    for block in table.blocks(hashes, state=False):
        if len(rows := block[block.made]):
            values = rows.vectors.astype(_float_of(form)).reshape(-1)
            vectors = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, form.width, dtype=np.int32), values)
            ids = pa.array(rows.ids, pa.binary() if form.has_texts else pa.int64())
            yield pa.record_batch([ids, vectors], ["id", "vector"])


def _float_of(form: RowFormat) -> type[np.floating]:
    return np.float64 if form.dtype == "float64" else np.float32
