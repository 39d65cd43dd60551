from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from pyspark.sql import functions as F
from tqdm import tqdm

from distkeras import Trainer
from distkeras.trainers import AllReduce
from tests.support import assert_same_weights, blobs, classifier, distance, frame, run_python, slow_except


def test_the_default_trainer_is_allreduce():
    assert Trainer is AllReduce


@pytest.mark.parametrize("workers", slow_except([1, 2, 3], 3))
def test_validation_equals_evaluate(spark, workers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_regularizer="l2")])
    metrics = ["accuracy", keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.RootMeanSquaredError()]
    model.compile("adam", "binary_crossentropy", metrics=metrics, weighted_metrics=["mae"])
    (x, y), (held_x, held_y) = blobs(), blobs(83, seed=1)
    order, weights = np.argsort(held_y), np.linspace(0.1, 2, 83)  # sorted, so that a mean of AUCs would be far off
    held_x, held_y = held_x[order], held_y[order] > 0
    trainer = Trainer(model, num_workers=workers, batch_size=16, weight_col="w")
    trained = trainer.train(frame(spark, x, y > 0, w=np.ones(50)), validation=frame(spark, held_x, held_y, w=weights))
    expected = trained.evaluate(held_x, held_y, sample_weight=weights, return_dict=True, verbose=0)
    assert len(expected) == 6
    for name, value in expected.items():
        assert trainer.history.epochs[f"val_{name}"].iloc[-1] == pytest.approx(value, abs=1e-6), name


def test_moving_statistics_are_the_mean_over_the_shares():
    x = np.random.default_rng(0).normal(size=(800, 4)) + 10 * (np.arange(800) % 2)[:, None]
    model = classifier(hidden=lambda: [layers.BatchNormalization(momentum=0.8)])
    trained = Trainer(model, num_workers=2, batch_size=16).simulate((x, blobs(800)[1]), shuffle=False)
    np.testing.assert_allclose(trained.layers[0].moving_mean.numpy(), 5, atol=0.5)
    assert trained.layers[0].moving_variance.numpy().max() < 2, "each worker must have seen one share alone"


def test_replicas_draw_different_dropout_masks(spark):
    model = keras.Sequential([keras.Input((200,)), layers.Dropout(0.5), layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.5), "mae")
    trained = Trainer(model, num_workers=2, batch_size=1).train(frame(spark, np.ones((2, 200)), np.ones(2)))
    kept_by = np.round(trained.get_weights()[0].ravel() / 0.5)  # each weight moves 0.5 for each replica that kept it
    assert set(kept_by) == {0, 1, 2}
    assert 70 < (kept_by == 1).sum() < 130


@pytest.mark.slow
def test_a_seed_gives_the_same_weights_whatever_the_partitioning(spark):
    model, data = classifier(hidden=lambda: [layers.Dense(9), layers.Dropout(0.3)]), frame(spark, *blobs())

    def train(rows, seed):
        return Trainer(model, num_workers=3, batch_size=4, num_epoch=2, seed=seed).train(rows, validation=0.2)

    first = train(data, 7)
    assert distance(first, train(data, 7)) == 0
    assert distance(first, train(data.coalesce(1), 7)) == 0
    assert distance(first, train(data, 8)) > 1e-4


def test_every_row_is_used_once_an_epoch_in_a_new_order(spark, tmp_path):
    def note(columns):
        from pyspark import TaskContext

        with open(tmp_path / str(TaskContext.get() and TaskContext.get().partitionId()), "a") as log:
            log.write(" ".join(str(int(value)) for value in columns["features"][:, 0]) + " ")
        return columns

    rows = spark.range(0, 101, numPartitions=7).orderBy(F.rand())  # partitioned anew by every job
    data = rows.select(F.array_repeat("id", 4).alias("features"), (F.col("id") % 3).alias("label"))
    trainer = Trainer(classifier(), num_workers=3, batch_size=8, num_epoch=2, augment=note)
    trainer.train(data)
    epochs = [np.array((tmp_path / str(rank)).read_text().split(), int).reshape(2, -1) for rank in range(3)]
    assert sorted(len(own[0]) for own in epochs) == [33, 34, 34]
    for epoch in range(2):
        assert sorted(np.concatenate([own[epoch] for own in epochs])) == list(range(101))
    assert all(list(own[0]) != list(own[1]) for own in epochs)
    assert list(trainer.history.epochs["rows"]) == [101, 101]


def test_more_workers_than_rows(spark):
    model, (x, y) = classifier("sgd"), blobs(2)
    trained = Trainer(model, num_workers=3).train(frame(spark, x, y), validation=frame(spark, x[:1], y[:1]))
    model.fit(x, y, verbose=0)
    assert_same_weights(trained, model)


def test_workers_default_to_the_slots_and_the_settings_are_logged(spark, capsys):
    trainer = Trainer(classifier(), batch_size=5, num_epoch=2, seed=4)
    trainer.train(frame(spark, *blobs()))
    first, *epochs = capsys.readouterr().out.splitlines()
    assert first == "AllReduce: 3 workers, batch 5 each (15 combined), 50 rows, seed 4"
    assert [line[:9] for line in epochs] == ["Epoch 1/2", "Epoch 2/2"], "a log gets plain lines"


def test_the_progress_bar_and_silence(capsys, monkeypatch):
    monkeypatch.setattr("distkeras.driver.reporting.progress.tqdm", partial(tqdm, ncols=80))  # a narrow terminal
    Trainer(classifier(), num_workers=2, verbose=1).simulate(blobs(), validation=0.2)
    assert "\rEpoch 1/1: 100%" in (printed := capsys.readouterr().out)
    assert "val_accuracy" in printed
    Trainer(classifier(), num_workers=2, verbose=0).simulate(blobs())
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_model_saves_and_opens_without_distkeras(spark, tmp_path):
    x, y = blobs()
    trained = Trainer(classifier(), num_workers=2, batch_size=5).train(frame(spark, x, y))
    trained.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    code = """
        import sys
        sys.modules["distkeras"] = None
        import keras, numpy
        model, data = keras.saving.load_model("model.keras"), numpy.load("data.npz")
        print(int(model.optimizer.iterations), model.evaluate(data["x"], data["y"], verbose=0)[0])
    """
    steps, loss = run_python(code, cwd=tmp_path).split()
    assert (int(steps), float(loss)) == (5, pytest.approx(trained.evaluate(x, y, verbose=0)[0]))
