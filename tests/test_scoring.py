"""The predictor and the evaluators."""

import os

import keras
import numpy as np
import pyarrow as pa
import pytest
from keras import layers
from pyarrow import parquet
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from distkeras import arrays
from distkeras.errors import DataError, ModelError, RunError
from distkeras.evaluators import AccuracyEvaluator, ModelEvaluator
from distkeras.predictors import ModelPredictor
from tests.support import blobs, classifier, frame

X, Y = blobs(700)


def column(rows, name="prediction"):
    return np.array([row[name] for row in rows])


@pytest.mark.contract
def test_each_prediction_travels_with_its_row_and_other_columns_are_untouched(spark):
    model = classifier()
    others = [
        F.expr(e).alias(n)
        for n, e in {"a.b": "map(1, now())", "d": "cast(1.5 as decimal(30, 9))", "big": "9223372036854775807"}.items()
    ]
    data = (
        frame(spark, X)
        .select("*", array_to_vector("features").alias("vector"), *others)
        .repartition(4)
        .orderBy(F.rand(1))
    )
    scored = ModelPredictor(model, "VECTOR", batch_size=64).predict(data)
    assert scored.schema.fields[:-1] == data.schema.fields
    assert scored.schema[-1].simpleString() == "prediction:array<float>"
    rows = scored.collect()
    assert (len(rows), rows[0].big) == (700, 2**63 - 1)
    np.testing.assert_allclose(column(rows), model.predict_on_batch(column(rows, "features")), atol=1e-6)


def test_it_is_lazy_and_refuses_what_the_schema_shows(spark):
    unreadable, predictor = frame(spark, X, Y).where("raise_error('a job ran') is null"), ModelPredictor(classifier())
    scored = predictor.predict(unreadable)
    with pytest.raises(DataError, match="already has a column 'prediction'"):
        predictor.predict(scored)
    with pytest.raises(DataError, match="no column 'features'"):
        predictor.predict(unreadable.drop("features"))
    assert predictor.predict(frame(spark, X).limit(0)).collect() == []


def test_a_model_that_is_large_enough_to_be_spilled(spark, monkeypatch):
    monkeypatch.setattr(arrays, "SPILL_FROM", 1)
    model = classifier()
    rows = ModelPredictor(model).predict(frame(spark, X[:5]).coalesce(1)).collect()
    np.testing.assert_allclose(column(rows), model.predict_on_batch(column(rows, "features")), atol=1e-6)


def test_the_model_is_loaded_once_in_each_python_worker(spark, tmp_path):
    class Noting(layers.Layer):
        def call(self, x):  # as it is compiled
            with open(tmp_path / str(os.getpid()), "a") as log:
                log.write(".")
            return x

    scored = ModelPredictor(classifier(hidden=lambda: [Noting()])).predict(frame(spark, X).repartition(12))
    assert len(scored.collect()) == len(scored.collect()) == 700
    loads = [path.read_text() for path in tmp_path.iterdir() if path.name != str(os.getpid())]
    assert set(loads) == {"."}
    assert len(loads) < 12


@pytest.mark.contract
def test_several_outputs_an_inner_layer_and_an_ensemble(spark):
    def make():
        inputs = keras.Input((4,))
        hidden = layers.Dense(6, name="hidden")(inputs)
        return keras.Model(inputs, [layers.Reshape((3, 2), name="grid")(hidden), layers.Dense(1, name="size")(hidden)])

    (first, second), data = (make(), make()), frame(spark, X)
    inner, mean = (
        ModelPredictor(first, output_col="inner", layer="hidden"),
        ModelPredictor([first, second], output_col={"size": "mean"}),
    )
    parts = [predictor.predict(data).collect() for predictor in (ModelPredictor(first), inner, mean)]
    rows = [a.asDict() | b.asDict() | c.asDict() for a, b, c in zip(*parts, strict=True)]
    grid, size = first.predict(X, verbose=0)
    expected = {
        "prediction_grid": grid,
        "prediction_size": size,
        "inner": grid,
        "mean": (size + second.predict_on_batch(X)[1]) / 2,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(column(rows, name), np.reshape(values, (700, -1)), atol=1e-5, err_msg=name)
    with pytest.raises(ValueError, match=r"outputs \['grid', 'size'\]"):
        ModelPredictor(first, output_col=["one"])


def test_invalid_rows_are_an_error_or_get_null(spark):
    model = classifier()
    data = frame(
        spark, [[1.0], None, [np.nan] * 4, *X[:20].tolist(), [1.0, 2.0]]
    )  # the first partition has no good row
    with pytest.raises(Exception, match="Column 'features'"):
        ModelPredictor(model).predict(data).collect()
    found = [row.prediction for row in ModelPredictor(model, on_invalid="skip").predict(data).collect()]
    assert found[:3] + found[-1:] == [None] * 4
    np.testing.assert_allclose(found[3:-1], model(X[:20]), atol=1e-6)


def test_a_stream_of_files(spark, tmp_path):
    model, source = classifier(), tmp_path / "in"
    source.mkdir()
    stream = spark.readStream.schema("features array<float>").parquet(str(source))
    writer = ModelPredictor(model).predict(stream).writeStream.option("checkpointLocation", str(tmp_path / "state"))
    query = writer.format("memory").queryName("scored").start()
    try:
        for count, part in enumerate(np.split(X, 2), 1):
            parquet.write_table(pa.table({"features": list(part)}), tmp_path / "part")
            (tmp_path / "part").rename(source / f"{count}.parquet")
            query.processAllAvailable()
            rows = spark.table("scored").collect()
            assert len(rows) == 350 * count
    finally:
        query.stop()
    np.testing.assert_allclose(column(rows), model(column(rows, "features")), atol=1e-6)


@pytest.mark.contract
def test_the_evaluator_is_exact_over_uneven_partitions(spark):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_regularizer="l2")])
    model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.AUC(), "accuracy"], weighted_metrics=["mse"])
    y, weights = np.sort(Y) > 0, np.linspace(0, 2, 700)
    measured = ModelEvaluator(model, weight_col="w").evaluate(frame(spark, X, y, w=weights))
    assert measured == pytest.approx(model.evaluate(X, y, sample_weight=weights, return_dict=True, verbose=0), rel=1e-5)


@pytest.mark.slow
def test_the_evaluator_and_bad_rows(spark):
    def fussy(columns):
        assert len(columns["label"]) != 3, "three is unlucky"
        return columns

    model, data = classifier(), frame(spark, X, np.where(np.arange(700) == 600, 7, Y))
    with pytest.raises(DataError, match="'label' of the evaluation data has a row with the label 7"):
        ModelEvaluator(model).evaluate(data)
    with pytest.warns(UserWarning, match="Skipped 1 of 700"):
        measured = ModelEvaluator(model, on_invalid="skip").evaluate(data)
    assert measured["loss"] == pytest.approx(model.evaluate(np.delete(X, 600, 0), np.delete(Y, 600), verbose=0)[0])
    with pytest.raises(RunError, match=r"(?s)in fussy.*three is unlucky"):
        ModelEvaluator(model, preprocess=fussy).evaluate(frame(spark, X, Y))
    with pytest.raises(DataError, match="empty"):
        ModelEvaluator(model).evaluate(data.limit(0))
    with pytest.raises(ModelError, match="compiled"):
        ModelEvaluator(keras.Sequential([keras.Input((4,)), layers.Dense(1)]))


def test_accuracy(spark):
    data = frame(spark, X[:4], [0, 1, 2, None], prediction=[0.0, 1.0, 1.0, None])
    assert AccuracyEvaluator().evaluate(data) == 0.5
    with pytest.raises(DataError, match="LabelIndexTransformer"):
        AccuracyEvaluator(prediction_col="features").evaluate(data)
