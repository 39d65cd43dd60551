"""Measures a model, or its predictions, over a DataFrame."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, Row, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from distkeras import checks
from distkeras.data.options import ColumnNames, WeightNames, check_label_options
from distkeras.errors import DataError, ModelError, error_from
from distkeras.inference import evaluate
from distkeras.inference.broadcast import BroadcastModels
from distkeras.inference.options import Scorer
from distkeras.spark.frames import projection
from distkeras.spark.frames.caching import cached_for_speed
from distkeras.spark.frames.schema import check_frame, check_schema, has_column, resolve
from distkeras.spark.session.base import Cluster
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.errors import failure_of
from distkeras.spark.session.internals import to_arrow
from distkeras.spark.session.settings import batches_for

if TYPE_CHECKING:
    from distkeras.model.layout import ModelLayout

Groups = str | Column | Sequence[str | Column]
_TABLE = "evaluation"
_PART_BATCHES = 2048  # of one group, that go to the same task


@dataclass(eq=False, repr=False)
class ModelEvaluator(Scorer):
    """Keras's `evaluate`, with each partition on its executor. Metrics are exact, not means over partitions.

    Args:
        keras_model: A model. It is never changed.
        features_col, label_col, weight_col, preprocess, preprocess_cols, pad_values, on_invalid: As in the trainers.
        batch_size: As in `evaluate`.
        metrics, weighted_metrics: As in `compile`. If either is given, they replace all the compiled metrics.
        loss: As in `compile`. By default the compiled one.
    """

    label_col: ColumnNames | None = "label"
    _: KW_ONLY
    weight_col: WeightNames | None = None
    metrics: Any = None
    weighted_metrics: Any = None
    loss: Any = None

    def __post_init__(self) -> None:
        from distkeras.model.checks import check_model

        super().__post_init__()
        check_model(self.keras_model)
        check_label_options(self)
        for name in ("metrics", "weighted_metrics"):
            wanted = "a list of metrics, or a dict by output"
            checks.instance(name, getattr(self, name), list | tuple | dict, wanted, optional=True)
        if not ((self.keras_model.compiled or self.loss is not None) and self.keras_model.built):
            raise ModelError(
                "The model must have its weights, and be compiled with the loss and metrics to measure, or be given "
                "them as `loss` and `metrics`."
            )

    @overload
    def evaluate(self, dataframe: DataFrame, by: None = None) -> dict[str, Any]: ...

    @overload
    def evaluate(self, dataframe: DataFrame, by: Groups) -> DataFrame: ...

    def evaluate(self, dataframe: DataFrame, by: Groups | None = None) -> dict[str, Any] | DataFrame:
        """What `evaluate(return_dict=True)` gives on the same rows.

        Args:
            dataframe: The rows.
            by: Columns, as for `groupBy`. Each group is then evaluated alone, and the result is a DataFrame with a row
                for each: those columns, the loss and the metrics. It is computed at once.
        """
        from distkeras.model.checks import check_stateless
        from distkeras.model.inputs.signature import Signature
        from distkeras.replication.build import build
        from distkeras.replication.clone import send
        from distkeras.replication.pickling import dumps

        self._check_frame(dataframe)
        cluster, model, given = cluster_of(dataframe.sparkSession), self.keras_model, self._given()
        check_stateless(model)
        loss = model.loss if self.loss is None else self.loss
        signature = Signature.of(model, self, loss).for_table(partial(has_column, dataframe))
        rows = projection.project(dataframe, signature.columns, _TABLE, raw=signature.is_raw)
        check_schema(signature, rows.schema, _TABLE)
        keys = None if by is None else _keys(dataframe, by)
        skip = self.on_invalid == "skip"
        with cluster.own_jobs():
            sample = projection.Projection(rows)
            built = build(signature, given, {_TABLE: sample}, ["test_step"], skip_invalid=skip)
            sent, matched = send(built.copy.model, built.layout.parts), built.match
            broadcast = BroadcastModels.of(cluster, [sent], (built.copy.model, matched.binding))
            task = evaluate.Evaluation(broadcast, dumps(matched.binding), matched.readers[_TABLE], int(self.batch_size))
            try:
                with batches_for(rows.sparkSession, sample.row_bytes):
                    if keys is None:
                        return _overall(cluster, task, rows, built.layout)
                    inputs = projection.aliased(dataframe, signature.columns, _TABLE, raw=signature.is_raw)
                    return _by_group(cluster, task, dataframe, keys, inputs)
            except PySparkException as error:
                raise failure_of(error, "the evaluation") from None

    def _given(self) -> dict[str, Any]:
        """The arguments of `compile` that take the place of the model's own."""
        from distkeras.model.internals import compile_arguments

        names, compiled = ("metrics", "weighted_metrics"), compile_arguments(self.keras_model)
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        cleared = {name: None for name in names if given and compiled.get(name) is not None}
        return cleared | given | ({} if self.loss is None else {"loss": self.loss})


def _overall(cluster: Cluster, task: evaluate.Evaluation, rows: DataFrame, layout: ModelLayout) -> dict[str, Any]:
    frame = cluster.map_partitions(rows, task, from_arrow_schema(evaluate.STATES))
    with _fetched(frame, is_large=bool(layout.tally.replayed)) as parts:
        states = (evaluate.state_in(part["metrics"]) for part in _checked(parts) if part["rows"])
        return evaluate.results_of(layout, states, task.batch_size)


def _keys(dataframe: DataFrame, by: Groups) -> list[Column]:
    wanted = "a column's name, a `Column`, or a list of those"
    keys: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    for key in keys:
        checks.instance("by", key, (str, type(F.lit(0))), wanted)
    if not keys:
        raise ValueError(f"`by` must be {wanted}. Leave it out to evaluate all the rows together.")
    return [resolve(dataframe, key, _TABLE)[0] if isinstance(key, str) else key for key in keys]


def _by_group(
    cluster: Cluster, task: evaluate.Evaluation, dataframe: DataFrame, keys: list[Column], inputs: list[Column]
) -> DataFrame:
    """Spark numbers the rows of each group, so it alone decides which keys are equal. Large groups go in parts."""
    fields = [T.StructField(field.name, field.dataType) for field in dataframe.select(*keys).schema]
    names, part_rows = [f"key{index}" for index in range(len(keys))], task.batch_size * _PART_BATCHES
    rows = dataframe.select(
        *(key.alias(name) for key, name in zip(keys, names, strict=True)),
        F.monotonically_increasing_id().alias("place"),
        *inputs,
    )
    count = F.sum(F.lit(1)).over(Window.partitionBy(*names).orderBy("place").rowsBetween(Window.unboundedPreceding, 0))
    rows = rows.withColumn("place", count - 1)  # `row_number` has only 32 bits
    rows = rows.repartition(*names, F.floor(F.col("place") / part_rows)).sortWithinPartitions(*names, "place")

    leading = [T.StructField(field.name, field.dataType) for field in rows.schema.fields[: len(keys) + 1]]
    task = replace(task, keys=len(leading), part_rows=part_rows)
    states = cluster.map_partitions(rows, task, T.StructType([*leading, *from_arrow_schema(evaluate.STATES)]))
    results = cluster.map_partitions(
        states.repartition(*names).sortWithinPartitions(*names, "place"),
        evaluate.GroupResults(task.broadcast, task.batch_size, task.keys),
        T.StructType([*leading, *from_arrow_schema(evaluate.RESULTS)]),
    )
    groups = list(_checked(to_arrow(results).to_pylist()))
    return _frame_of(
        cluster, dataframe.sparkSession, fields, [[group[name] for name in names] for group in groups], groups
    )


def _frame_of(
    cluster: Cluster, spark: SparkSession, fields: list[T.StructField], keys: list[list[Any]], groups: list[Any]
) -> DataFrame:
    """A group whose every row was skipped has nulls. A metric that has several values becomes an array."""
    results = [json.loads(group["results"]) for group in groups]
    metrics = {name: value for result in results for name, value in result.items()}
    if taken := [field.name for field in fields if field.name.lower() in map(str.lower, metrics)]:
        raise DataError(f"The column {taken[0]!r} of `by` has the name of a metric. Give it another with `alias`.")
    for name, value in metrics.items():
        kind: T.DataType = T.DoubleType()
        for _ in range(np.ndim(value)):
            kind = T.ArrayType(kind)
        fields = [*fields, T.StructField(name, kind)]
    rows = [(*own, *map(result.get, metrics)) for own, result in zip(keys, results, strict=True)]
    with cluster.own_interpreter():
        return spark.createDataFrame(rows, T.StructType(fields))


@contextmanager
def _fetched(frame: DataFrame, *, is_large: bool) -> Iterator[Iterable[Row]]:
    """The rows in order. If it `is_large`, all partitions are computed together, and then fetched one at a time."""
    if not is_large:
        yield frame.collect()
        return
    with cached_for_speed(frame):
        frame.count()
        yield frame.toLocalIterator()


def _checked(parts: Iterable[Any]) -> Iterator[Any]:
    """The rows that the tasks have returned. Raises their errors, and warns of the rows that they have skipped."""
    kept = skipped = 0
    for part in parts:
        if part["error"]:
            raise error_from("An executor", *json.loads(part["error"]))
        kept, skipped = kept + part["rows"], skipped + part["skipped"]
        yield part
    if not kept:
        raise DataError(f"Every one of the {skipped} evaluation rows is invalid. Clean the data first.")
    if skipped:
        warnings.warn(f"Skipped {skipped} of {kept + skipped} evaluation rows as invalid.", stacklevel=5)


@dataclass
class AccuracyEvaluator:
    """The share of rows whose prediction equals their label. A null equals nothing."""

    label_col: str = "label"
    prediction_col: str = "prediction"

    def evaluate(self, dataframe: DataFrame) -> float:
        check_frame(dataframe)
        found = [resolve(dataframe, name, "evaluation") for name in (self.label_col, self.prediction_col)]
        (label, _), (prediction, _) = found
        if len({isinstance(kind, T.AtomicType) for _, kind in found}) > 1:
            raise DataError(
                f"Columns {self.label_col!r} and {self.prediction_col!r} cannot be equal: they have types "
                f"{' and '.join(kind.simpleString() for _, kind in found)}. "
                "`LabelIndexTransformer` turns scores into a class."
            )
        if len({isinstance(kind, T.StringType) for _, kind in found}) > 1 or found[0][1] == T.BooleanType():
            label, prediction = label.cast("double"), prediction.cast("double")
        share = dataframe.select(F.avg(F.coalesce(label == prediction, F.lit(False)).cast("double"))).collect()[0][0]
        if share is None:
            raise DataError("The evaluation data is empty. Check the filters and joins that made it.")
        return share
