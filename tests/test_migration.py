"""What dist-keras scripts call."""

import socket

import keras
import numpy as np
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector
from pyspark.sql import functions as F

from distkeras import Trainer, transformers, utils
from distkeras.evaluators import AccuracyEvaluator
from distkeras.predictors import ModelPredictor
from distkeras.trainers import ADAG
from distkeras.workers.stats import StepLog
from tests.support import blobs, classifier, frame


def applied(transformer, data, name="out"):
    return [row[name] for row in transformer.transform(data).collect()]


@pytest.fixture
def vectors(spark):
    """A sparse vector, a dense one and a null."""
    data = frame(spark, n=[0, 1, 2], **{name: [5.0 * (name == "c"), i, 0.0] for i, name in enumerate("abcdef", 1)})
    data = VectorAssembler(inputCols=list("abcdef"), outputCol="v").transform(data)
    return data.withColumn("v", F.when(F.col("n") < 2, F.col("v")))


def test_vector_transformers(vectors):
    assert applied(transformers.DenseTransformer("v", "out"), vectors) == [
        DenseVector([0, 0, 5, 0, 0, 0]),
        DenseVector(range(1, 7)),
        None,
    ]
    assert applied(transformers.MinMaxTransformer(1, 5, -1, 7, "v", "out"), vectors)[0] == DenseVector(
        [-3, -3, 7, -3, -3, -3]
    )
    assert applied(transformers.MinMaxTransformer(0, 2, 10, 20, "n", "out", is_vector=False), vectors) == [10, 15, 20]
    assert applied(transformers.ReshapeTransformer("v", "out", (3, 2, 1)), vectors)[1:] == [
        np.arange(1, 7).reshape(3, 2, 1).tolist(),
        None,
    ]
    with pytest.raises(Exception, match="should hold 4 values, but a row has 6"):
        applied(transformers.ReshapeTransformer("v", "out", (2, 2)), vectors)


def test_label_transformers(spark):
    data = frame(spark, label=[2, 0, None])
    assert applied(transformers.OneHotTransformer(3, "label", "out"), data) == [
        DenseVector([0, 0, 1]),
        DenseVector([1, 0, 0]),
        None,
    ]
    assert applied(transformers.BinaryLabelTransformer("label", "out", 2), data) == [
        DenseVector([1, 0]),
        DenseVector([0, 1]),
        None,
    ]
    with pytest.raises(Exception, match="should hold classes from 0 to 1, but a row has 2"):
        applied(transformers.OneHotTransformer(2, "label", "out"), data)
    scores = [[0.1, 0.55, 0.9], [0.1, 0.2, 0.4], [-1.0, 0.0, -2.0], [np.nan, 0.3, 0.3], None]
    found = applied(
        transformers.LabelIndexTransformer(3, default_index=7), frame(spark, prediction=scores), "prediction_index"
    )
    assert found == [1.0, 2.0, 7.0, 1.0, None]


def test_standardizing_and_shuffling(spark):
    rows = transformers.StandardTransformer(["a", "b"]).transform(frame(spark, a=[1, 5], b=[3.0, 3.0])).collect()
    assert [(row.a_normalized, row.b_normalized) for row in rows] == [(-1, 0), (1, 0)]
    shuffled = [row.id for row in utils.shuffle(spark.range(50)).collect()]
    assert sorted(shuffled) == list(range(50)) != shuffled


def test_a_whole_script(spark):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    data = transformers.OneHotTransformer(3, input_col="label", output_col="encoded").transform(
        frame(spark, *blobs(400))
    )
    listening = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: socket.create_connection(("127.0.0.1", port)).close()
    )
    trainer = ADAG(
        keras_model=classifier(),
        worker_optimizer=keras.optimizers.Adam(0.05),
        loss="categorical_crossentropy",
        num_workers=2,
        batch_size=4,
        communication_window=5,
        num_epoch=2,
        features_col="features",
        label_col="encoded",
        master_port=port,
        callbacks=[listening],
    )
    trained = trainer.train(utils.shuffle(data))
    scored = transformers.LabelIndexTransformer(output_dim=3).transform(
        ModelPredictor(keras_model=trained).predict(data)
    )
    assert AccuracyEvaluator(prediction_col="prediction_index", label_col="label").evaluate(scored) > 0.85

    assert trainer.get_training_time() > trainer.history.epochs["seconds"].iloc[-1]
    assert trainer.num_updates() == len(trainer.get_history()) == 40
    own = trainer.history.commits.query("worker == 1")
    assert [step["history"][0] for step in trainer.get_executor_history(1)] == pytest.approx(
        list(own["loss"]), rel=1e-5
    )
    assert np.shape(trainer.get_averaged_history()) == (trainer.history.commits["worker"].value_counts().max(), 2)


def test_the_averaged_history_of_allreduce_is_that_of_keras_step_by_step():
    model, (x, y) = classifier("sgd"), blobs(48)
    trainer = Trainer(model, num_workers=3, batch_size=4)
    trainer.simulate((x, y), shuffle=False).compile("adam", "mse")
    expected = []
    for rows in np.split(np.arange(48), 4):
        model.reset_metrics()
        expected.append(model.train_on_batch(x[rows], y[rows]))
    np.testing.assert_allclose(trainer.get_averaged_history(), expected, rtol=1e-5)
    assert trainer.num_updates() == 4


def test_the_record_of_steps_is_bounded_and_loses_nothing():
    log = StepLog()
    for step in range(1, 10_001):
        log.add(step, 0.0, np.array([step, 1.0]))
    columns = log.records()
    assert 512 <= len(columns.step) <= 1024
    assert list(columns.metrics.sum(axis=0)) == [sum(range(10_001)), 10_000]
    assert list(columns.metrics[:, 1].cumsum()) == list(columns.step)
