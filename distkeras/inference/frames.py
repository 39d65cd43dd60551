"""Adds predictions to a Spark DataFrame: the plan on the driver, and the task on the executors."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from distkeras import backends
from distkeras.data.options import listed
from distkeras.data.partitioning import derive_seed
from distkeras.errors import DataError, ModelError
from distkeras.inference.absent import reporting_fatal_errors
from distkeras.inference.broadcast import BroadcastModels
from distkeras.inference.outputs import arrow_type, as_lists, check_free, columns_for, foreseen_outputs, spark_type
from distkeras.inference.predict import Networks, Request, Scored, Scoring
from distkeras.spark.frames.projection import FirstRows, aliased
from distkeras.spark.frames.schema import check_schema, has_column, is_vector, resolve
from distkeras.spark.session import versions
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.settings import setting, time_zone

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

_MICRO_BATCH = "streaming.sql.batchId"  # a property of a stream's tasks
_SPARES_COSTLY = "spark.sql.optimizer.avoidDoubleFilterEval"


def predict(dataframe: DataFrame, models: Sequence[Any], request: Request, seed: int) -> DataFrame:
    from distkeras.model.internals import uncompiled_view
    from distkeras.replication.clone import send
    from distkeras.replication.pickling import dumps

    cluster, wanted = cluster_of(dataframe.sparkSession), listed(request.signature.preprocess_cols)
    request = request.for_table(partial(has_column, dataframe), partial(_missing, dataframe))
    signature = request.signature
    inputs = aliased(dataframe, signature.columns, "input", raw=signature.is_raw)
    check_schema(signature, dataframe.select(*inputs).schema, "input")
    on_rows = cache(partial(_on_first_rows, signature, request.layer, dataframe.select(*inputs)))
    if set(wanted) - set(signature.columns):
        on_rows()  # which raises if `preprocess` needs a column that the data lacks
    outputs = foreseen_outputs(signature, request.layer, on_rows)
    columns = columns_for(request.output_col, outputs)
    check_free(columns.values(), dataframe.columns)

    dtypes = {column: (outputs or {}).get(name, "float32") for name, column in columns.items()}
    views, request = list(map(uncompiled_view, models)), replace(request, signature=replace(signature, model=None))
    broadcast = BroadcastModels.of(cluster, list(map(send, views)), (views, request))
    task = Prediction(broadcast, dumps(request), request.layer, dtypes, seed)
    fields = (f"output{index}: {spark_type(dtype)}" for index, dtype in enumerate(dtypes.values()))
    scores = cluster.map_rows(F.struct(*inputs), task, f"struct<{', '.join(fields)}>")
    return _with_fields(dataframe, scores, list(dtypes))


def _with_fields(dataframe: DataFrame, scores: Column, names: Sequence[str]) -> DataFrame:
    """Add the struct's fields as columns, which a filter reads and does not compute again.

    Spark copies a column's expression into the filters that use it. It does not with a non-deterministic one, but
    that would also keep the filters on other columns from the source.
    """
    spark = dataframe.sparkSession
    if not versions.has(spark, 4, 2) or setting(spark, _SPARES_COSTLY).lower() == "false":
        # No filter copies a generator. But then the model also runs where its columns are unused, and before a limit.
        return dataframe.select("*", F.inline_outer(F.array(scores)).alias(*names))
    # No filter copies what Spark takes for costly. It does not know that Python is, but knows that of a pattern.
    # The pattern is matched only where the field is null.
    scratch = f"distkeras_{secrets.token_hex(4)}"
    fields = [F.col(scratch)[f"output{index}"] for index in range(len(names))]
    costly = [F.when(each.isNotNull() | F.size(each).cast("string").rlike("."), each) for each in fields]
    return dataframe.withColumn(scratch, scores).withColumns(dict(zip(names, costly, strict=True))).drop(scratch)


def arrow_schema(dataframe: DataFrame) -> pa.Schema:
    """The types in which `preprocess` gets the columns. Timestamps have the session's zone."""
    has_times = "timestamp" in dataframe.schema.json()
    zone, fields = _zone(time_zone(dataframe.sparkSession)) if has_times else "UTC", []
    for field in dataframe.schema:
        with suppress(PySparkException):  # Arrow has no such type
            fields.append((field.name, _arrow_type(field.dataType, zone)))
    return pa.schema(fields)


def _zone(name: str) -> str:
    """Java has several ways to write an offset, such as "GMT+8". The names in "Etc" have the opposite sign."""
    if not (offset := re.fullmatch(r"(?:GMT|UTC?)?([+-])(\d\d?):?(\d\d)?", name)):
        return "UTC" if name in ("Z", "UT") else name
    sign, hours, minutes = offset[1], int(offset[2]), int(offset[3] or 0)
    return f"{sign}{hours:02}:{minutes:02}" if minutes else f"Etc/GMT{'-' if sign == '+' else '+'}{hours}"


def _arrow_type(kind: T.DataType, zone: str) -> pa.DataType:
    if isinstance(kind, T.TimestampType):
        return pa.timestamp("us", zone)
    if isinstance(kind, T.ArrayType):
        return pa.list_(_arrow_type(kind.elementType, zone))
    if isinstance(kind, T.MapType):
        return pa.map_(_arrow_type(kind.keyType, zone), _arrow_type(kind.valueType, zone))
    if isinstance(kind, T.StructType):
        return pa.struct([(field.name, _arrow_type(field.dataType, zone)) for field in kind])
    return pa.list_(pa.float64()) if is_vector(kind) else to_arrow_type(kind)


def _missing(dataframe: DataFrame, name: str) -> DataError:
    try:
        resolve(dataframe, name, "input")
    except DataError as error:
        return error
    raise AssertionError(f"The data has the column {name!r}.")


def _on_first_rows(signature: Signature, layer: str | None, inputs: DataFrame) -> dict[str, Any] | None:
    """Try a copy of the model on two rows, which takes a job. Returns its outputs, if that works."""
    from distkeras.backends.common.predict import named_outputs
    from distkeras.model.inputs.codes import trying
    from distkeras.model.inputs.matching import match
    from distkeras.model.inputs.nesting import as_tensors
    from distkeras.model.internals import uncompiled_view
    from distkeras.replication.clone import copy_of

    # The tasks skip bad rows, or say what is wrong with them or with the model.
    with reporting_fatal_errors(), trying(), suppress(Exception):
        if not inputs.isStreaming:
            copy = copy_of(uncompiled_view(signature.model), {}).model
            matched = match(signature, copy, {"input": FirstRows(inputs)}, skip_invalid=True)
            data = as_tensors(matched.binding, [array[:2] for array in matched.example])
            return named_outputs(backends.load().engine, copy, data, layer)
    return None


@dataclass(frozen=True)
class Prediction:
    """The task: Arrow batches in, a struct of outputs for each row out."""

    broadcast: BroadcastModels
    request: bytes  # pickled without its model. It may need Keras to load
    layer: str | None
    dtypes: dict[str, str]  # of the new columns
    seed: int

    def __call__(self, batches: Iterator[pa.StructArray]) -> Iterator[pa.StructArray]:
        from pyspark import TaskContext  # which a client-only PySpark lacks

        networks = self.broadcast.load(("predict", self.layer), self._networks)
        from distkeras.replication.pickling import loads

        scoring, context = Scoring(networks, loads(self.request)), TaskContext.get()
        assert context is not None
        place = context.partitionId(), int(context.getLocalProperty(_MICRO_BATCH) or 0)
        for index, batch in enumerate(batches):
            with networks.drawing_from(derive_seed(self.seed, *place, index)):
                scored = scoring(batch.flatten())
            columns = self._columns(scored, len(batch))
            yield pa.StructArray.from_arrays(columns, [f"output{index}" for index in range(len(columns))])

    def _networks(self, received: list[Any]) -> Networks:
        return Networks([model for model, _ in received], self.layer)

    def _columns(self, scored: Scored, rows: int) -> list[pa.Array]:
        if not scored.parts:
            return [pa.nulls(rows, arrow_type(dtype)) for dtype in self.dtypes.values()]
        if scored.parts.keys() != self.dtypes.keys():
            raise ModelError(
                f"The model's outputs make the columns {list(scored.parts)}, where {list(self.dtypes)} were foreseen. "
                "Give `output_col` as a list with a column for each, or as a dict by their names."
            )
        positions = np.full(rows, -1)
        positions[scored.rows] = np.arange(len(scored.rows))
        order = pa.array(positions, mask=positions < 0)
        return [as_lists(scored.parts[name], scored.counts, dtype).take(order) for name, dtype in self.dtypes.items()]
