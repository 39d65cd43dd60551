"""`preprocess` on raw tables, and rows on which it fails."""

import datetime as dt
import io

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from pyspark.ml.linalg import Vectors

from distkeras import Trainer
from distkeras.errors import DataError
from distkeras.evaluators import ModelEvaluator
from distkeras.ml import KerasEstimator
from distkeras.predictors import ModelPredictor
from tests.support import assert_same_weights, blobs, frame
from tests.zoo.pattern import graph, stack

X, Y = blobs(40)
HOURS, MISSING = np.arange(40) % 24, np.arange(40) % 5 == 0
CLEAN = {"delay": np.where(MISSING, 0, X[:, 0]), "missing": MISSING.astype("float32"), "hour": HOURS / 24}


def messy(spark):
    rows = [
        (
            None if gap else float(x[0]),
            dt.datetime(2013, 1, 1, hour, tzinfo=dt.UTC),
            {"k": "v"},
            Vectors.sparse(2, {}),
            y,
        )
        for x, gap, hour, y in zip(X, MISSING, HOURS.tolist(), Y.tolist(), strict=True)
    ]
    return spark.createDataFrame(rows, ["delay", "when", "tags", "vector", "label"])


def tidying():
    def tidy(columns):
        assert list(columns) == ["delay", "when", "tags", "vector"]
        assert (columns["tags"][0], columns["vector"].shape[1]) == ([("k", "v")], 2)
        hours = columns["when"].astype("datetime64[h]").astype(int) % 24
        return {"delay": np.nan_to_num(columns["delay"]), "missing": np.isnan(columns["delay"]), "hour": hours / 24}

    return {"preprocess": tidy, "preprocess_cols": ["delay", "when", "tags", "vector"]}


def tabular():
    inputs = {name: keras.Input((1,), name=name) for name in CLEAN}
    return graph(inputs, layers.Concatenate()(list(inputs.values())))


def test_preprocess_fills_nulls_reads_timestamps_and_makes_two_inputs_of_one_column(spark):
    model, data, options = tabular(), messy(spark), tidying()
    fitted = KerasEstimator(Trainer(model, num_workers=2, batch_size=20, **options)).fit(data)
    model.fit(CLEAN, Y, batch_size=40, verbose=0)
    assert_same_weights(fitted.keras_model, model)
    rows = fitted.transform(data.drop("label")).collect()
    np.testing.assert_allclose([row.probability for row in rows], model.predict(CLEAN, verbose=0), atol=1e-5)
    measured = ModelEvaluator(model, **options).evaluate(data)
    assert measured["loss"] == pytest.approx(model.evaluate(CLEAN, Y, verbose=0), rel=1e-5)


def test_a_null_that_preprocess_passes_on_is_an_invalid_row(spark):
    options = {"features_col": "delay", "preprocess": dict, "preprocess_cols": ["delay"], "num_workers": 1}
    with pytest.raises(DataError, match=r"'delay' holds NaN.* row 0 .*delay=nan"):
        Trainer(stack((1,)), **options).simulate(messy(spark), shuffle=False)
    with pytest.warns(UserWarning, match="Skipped 8 of 40"):
        Trainer(stack((1,)), on_invalid="skip", **options).simulate(messy(spark))
    with pytest.raises(ValueError, match="pass `preprocess` too"):
        Trainer(stack((1,)), preprocess_cols=["delay"])


def jpeg(shade):
    buffer = io.BytesIO()
    Image.new("L", (2, 2), shade).save(buffer, "jpeg")
    return buffer.getvalue()


def decoding():
    def decode(columns):
        return columns | {"features": np.stack([Image.open(io.BytesIO(file)) for file in columns["features"]]) / 255}

    return decode


CUT = [0, 1, 2, 37]  # the first partition has no good row
FILES = [jpeg(6 * i)[: 200 if i in CUT else None] for i in range(40)]


def test_a_cut_jpeg_is_skipped_and_counted(spark):
    model, data = stack((2, 2), layers.Flatten()), frame(spark, FILES, Y)
    options = {"preprocess": decoding(), "on_invalid": "skip"}
    with pytest.warns(UserWarning, match="Skipped 4 of 40 training rows"):
        trained = Trainer(model, num_workers=2, batch_size=20, **options).train(data)
    x = decoding()({"features": [file for i, file in enumerate(FILES) if i not in CUT]})["features"]
    model.fit(x, np.delete(Y, CUT), batch_size=40, verbose=0)
    assert_same_weights(trained, model)
    found = [row.prediction for row in ModelPredictor(trained, batch_size=7, **options).predict(data).collect()]
    assert [i for i, each in enumerate(found) if each is None] == CUT
    np.testing.assert_allclose([each for each in found if each], model(x), atol=1e-5)
    with pytest.warns(UserWarning, match="Skipped 4 of 40 evaluation rows"):
        ModelEvaluator(trained, **options).evaluate(data)


def test_without_skipping_the_error_names_the_row(spark):
    model, files = stack((2, 2), layers.Flatten()), np.array(FILES[3:], object)
    for validation in (None, 0.3):
        with pytest.raises(DataError, match=r"(?s)raised on row 34 \(from 0\) of the training .*200 bytes.*in decode"):
            Trainer(model, num_workers=2, preprocess=decoding()).simulate((files, Y[3:]), validation=validation)
    with pytest.raises(Exception, match=r"raised on a row of the input data \(features=200 bytes"):
        ModelPredictor(model, preprocess=decoding()).predict(frame(spark, list(files))).collect()


def test_a_preprocess_that_fails_on_every_row_says_why_also_when_skipping():
    with pytest.raises(DataError, match=r"(?s)None of the first 40 rows.*KeyError: 'pixels'"):
        Trainer(stack((4,)), num_workers=1, preprocess=lambda c: c["pixels"], on_invalid="skip").simulate((X, Y))


def test_rows_that_preprocess_takes_only_one_at_a_time():
    def widened(columns):
        return columns | {"features": np.stack([np.ones((n + 1, 1)) for n in columns["label"]])}

    model = stack((None, 1), layers.GlobalAveragePooling1D())
    trainer = Trainer(model, num_workers=2, batch_size=1, preprocess=widened)
    trainer.simulate((X, Y))
    assert list(trainer.history.epochs["rows"]) == [40]
