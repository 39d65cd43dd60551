"""Measures a model, or its predictions, over a DataFrame."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.data.options import ColumnNames, WeightNames, check_label_options
from distkeras.errors import DataError, ModelError, error_from
from distkeras.inference import evaluate
from distkeras.inference.broadcast import BroadcastModels
from distkeras.inference.options import Scorer
from distkeras.spark.frames import projection
from distkeras.spark.frames.schema import check_frame, check_schema, has_column, resolve
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.errors import failure_of
from distkeras.spark.session.settings import batches_for


@dataclass(eq=False, repr=False)
class ModelEvaluator(Scorer):
    """Keras's `evaluate`, with each partition on its executor. Metrics are exact, not means over partitions.

    Args:
        keras_model: A compiled model.
        features_col, label_col, weight_col, preprocess, preprocess_cols, pad_values, on_invalid: As in the trainers.
        batch_size: As in `evaluate`.
    """

    label_col: ColumnNames | None = "label"
    _: KW_ONLY
    weight_col: WeightNames | None = None

    def __post_init__(self) -> None:
        from distkeras.model.checks import check_model

        super().__post_init__()
        check_model(self.keras_model)
        check_label_options(self)
        if not (self.keras_model.compiled and self.keras_model.built):
            raise ModelError("The model must have its weights, and be compiled with the loss and metrics to measure.")

    def evaluate(self, dataframe: DataFrame) -> dict[str, Any]:
        """What `evaluate(return_dict=True)` gives on the same rows."""
        from distkeras.model.checks import check_stateless
        from distkeras.model.inputs.signature import Signature
        from distkeras.model.metrics.rebatching import in_full_batches
        from distkeras.replication.build import build
        from distkeras.replication.clone import send
        from distkeras.replication.pickling import dumps

        self._check_frame(dataframe)
        cluster, model, table = cluster_of(dataframe.sparkSession), self.keras_model, "evaluation"
        check_stateless(model)
        signature = Signature.of(model, self, model.loss).for_table(partial(has_column, dataframe))
        rows = projection.project(dataframe, signature.columns, table, raw=signature.is_raw)
        check_schema(signature, rows.schema, table)
        skip = self.on_invalid == "skip"
        with cluster.own_jobs():
            sample = projection.Projection(rows)
            built = build(signature, {}, {table: sample}, ["test_step"], skip_invalid=skip)
            sent, matched = send(built.copy.model, built.layout.parts), built.match
            broadcast = BroadcastModels.of(cluster, [sent])
            task = evaluate.Evaluation(broadcast, dumps(matched.binding), matched.readers[table], int(self.batch_size))
            try:
                with batches_for(rows.sparkSession, sample.row_bytes):
                    frame = cluster.map_partitions(rows, task, evaluate.SCHEMA)
                    with _fetched(frame, is_large=bool(built.layout.tally.replayed)) as parts:
                        states = in_full_batches(built.layout.tally, _states(parts), int(self.batch_size))
                        return built.layout.results_over(states)
            except PySparkException as error:
                raise failure_of(error, "the evaluation") from None


@contextmanager
def _fetched(frame: DataFrame, *, is_large: bool) -> Iterator[Iterable[Row]]:
    """The rows in order. If it `is_large`, all partitions are computed together, and then fetched one at a time."""
    if not is_large:
        yield frame.collect()
        return
    frame.persist(StorageLevel.DISK_ONLY)
    try:
        frame.count()
        yield frame.toLocalIterator()
    finally:
        frame.unpersist()


def _states(parts: Iterable[Row]) -> Iterator[np.ndarray]:
    """The states of the metrics in the rows that `evaluate.Evaluation` has returned."""
    kept = skipped = 0
    for part in parts:
        if part["error"]:
            raise error_from("An executor", *json.loads(part["error"]))
        kept, skipped = kept + part["rows"], skipped + part["skipped"]
        if part["rows"]:
            yield np.frombuffer(part["metrics"], "<f8")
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
