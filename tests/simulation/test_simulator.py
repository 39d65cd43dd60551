import math

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import DistKerasError, SimulatedCluster, Trainer
from distkeras.trainers import ADAG, AEASGD, DOWNPOUR, AveragingTrainer, DiLoCo, Forecast
from tests.support import assert_same_weights, blobs, classifier, distance, frame, run_python, slow_except

FREE = {"latency": 0, "bandwidth": math.inf}


def noisy(columns):
    return {**columns, "features": columns["features"] + np.random.normal(0, 0.1, columns["features"].shape)}


@pytest.mark.parametrize("kind", slow_except([Trainer, DiLoCo], Trainer))
def test_a_synchronous_simulation_gives_the_weights_of_the_spark_run(spark, kind):
    model = classifier(hidden=lambda: [layers.Dense(20), layers.BatchNormalization(), layers.Dropout(0.3)])
    real, simulated, of_arrays = (
        kind(model, num_workers=3, batch_size=4, num_epoch=2, seed=5, augment=noisy) for _ in "123"
    )
    data = frame(spark, *blobs(100))
    trained = real.train(data, validation=0.2)
    assert_same_weights(simulated.simulate(data, validation=0.2), trained)
    assert_same_weights(of_arrays.simulate((blobs(100)[0].astype(float), blobs(100)[1]), validation=0.2), trained)
    np.testing.assert_allclose(simulated.history.epochs["val_loss"], real.history.epochs["val_loss"], rtol=1e-5)
    assert list(simulated.history.workers["bytes_out"]) == list(real.history.workers["bytes_out"])


@pytest.mark.parametrize("kind", slow_except([DOWNPOUR, ADAG, AEASGD, Forecast], Forecast))
def test_replaying_a_real_runs_commits_gives_its_weights(spark, kind):
    model = classifier(keras.optimizers.Adam(0.01), lambda: [layers.Dense(9), layers.Dropout(0.2)])
    trainer = kind(model, num_workers=3, batch_size=2, num_epoch=4, communication_window=2, seed=2, on_invalid="skip")
    data = frame(spark, *blobs(200))
    trained, history = trainer.train(data), trainer.history
    assert history.commits["staleness_steps"].max() > 0
    assert_same_weights(trainer.simulate(data, cluster=SimulatedCluster(replay=history)), trained)
    for column in ("worker", "rows", "staleness_steps", "staleness_distance", "scale"):
        np.testing.assert_allclose(trainer.history.commits[column], history.commits[column], atol=1e-5)
    assert distance(trainer.simulate(data), trained) > 1e-4, "another order must give other weights"


@pytest.mark.parametrize("overlap", slow_except([False, True], False))
@pytest.mark.usefixtures("compiled_once")
def test_a_replay_follows_an_elastic_worker_that_rests_and_then_takes_over_rows(overlap):
    """It goes on from its own weights, so it does not read the centre where the others would."""
    trainer = AEASGD(classifier(), num_workers=3, batch_size=2, communication_window=2, overlap=overlap, seed=0)
    trained = trainer.simulate(blobs(200), cluster=SimulatedCluster(speeds=[1, 1, 0.05]))
    assert trainer.history.commits["pulled"].sum() > 3
    assert_same_weights(trainer.simulate(blobs(200), cluster=SimulatedCluster(replay=trainer.history)), trained)


@pytest.mark.usefixtures("compiled_once")
def test_a_replay_of_another_run_is_refused():
    trainer = DOWNPOUR(classifier(), num_workers=2, batch_size=1)
    trainer.simulate(blobs(40))
    cluster = SimulatedCluster(replay=trainer.history)
    for rows in (20, 60):
        with pytest.raises(DistKerasError, match="replayed run"):
            trainer.simulate(blobs(rows), cluster=cluster)


@pytest.mark.parametrize("workers", slow_except([2, 8, 64], 2, 8))
def test_with_equal_speeds_the_mean_staleness_is_one_less_than_the_workers(workers):
    trainer = DOWNPOUR(classifier("sgd"), num_workers=workers, batch_size=1, communication_window=1, seed=0)
    trainer.simulate(blobs(60 * workers))
    commits = trainer.history.commits
    later = commits[commits.duplicated("worker")]["staleness_steps"]
    assert trainer.history.mean_staleness == pytest.approx(later.mean())
    assert later.mean() == pytest.approx(workers - 1, rel=0.05)


def test_a_seed_repeats_and_the_callers_random_state_is_untouched():
    def run(seed):
        trainer = Forecast(model, num_workers=5, batch_size=2, seed=seed, augment=noisy)
        return trainer.simulate(blobs(200)), list(trainer.history.commits["seconds"])

    model = classifier()
    np.random.seed(0)
    (first, times), (again, times_again), (other, other_times) = run(1), run(1), run(2)
    assert np.random.random() == np.random.RandomState(0).random()
    assert (distance(first, again), times) == (0, times_again)
    assert distance(first, other) > 0
    assert times != other_times


def seconds(kind, workers=4, options=(), **cluster):
    model = classifier(hidden=lambda: [layers.Dense(16, use_bias=False)])
    trainer = kind(model, num_workers=workers, batch_size=1, **dict(options))
    trainer.simulate(blobs(40), cluster=SimulatedCluster(**{"jitter": 0, "step_seconds": 1, **FREE, **cluster}))
    return trainer.history.epochs["seconds"][0]


@pytest.mark.usefixtures("compiled_once")
def test_virtual_time_by_hand():
    """Each of 4 workers has 10 steps. The model has 115 weights: 460 bytes, in slices of 128."""
    assert seconds(Trainer, speeds=[1, 0.5]) == 20
    assert seconds(Trainer, start_times=[0, 7]) == 17
    assert seconds(Trainer, latency=0.25, bandwidth=384) == 10 * (1 + 2 * (0.25 + 1))
    assert seconds(AveragingTrainer, options={"communication_window": 5}, latency=0.25) == 10 + 2 * 0.5
    assert seconds(DOWNPOUR, latency=0.5) == 1 + 2 * (5 + 2)
    assert seconds(DOWNPOUR, bandwidth=46) == 4 * 10 + 8 * 20, "the server is never idle"
    assert seconds(DOWNPOUR, bandwidth=46, servers=2) < 0.6 * 200


def test_arrays_for_several_inputs():
    (x, y), inputs = blobs(), [keras.Input((2,), name="a"), keras.Input((2,), name="b")]
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.Concatenate()(inputs)))
    trainer = Trainer(model, "sgd", "sparse_categorical_crossentropy", num_workers=2, seed=0)
    by_position, by_name = (
        trainer.simulate(([x[:, :2], x[:, 2:]], y)),
        trainer.simulate(({"b": x[:, 2:], "a": x[:, :2]}, y)),
    )
    assert distance(by_position, by_name) == 0
    with pytest.raises(DistKerasError, match="differ in length"):
        trainer.simulate(([x[:, :2], x[:, 2:]], y[1:]))
    with pytest.raises(ValueError, match="num_workers"):
        Trainer(classifier()).simulate((x, y))


def test_it_needs_neither_spark_nor_redis_and_importing_loads_nothing_heavy(tmp_path):
    code = """
        import sys, distkeras, distkeras.trainers
        print(sorted({"tensorflow", "keras", "matplotlib"} & set(sys.modules)))
        import keras, numpy
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        distkeras.trainers.ADAG(model, "sgd", "mse", num_workers=4).simulate((numpy.ones((9, 2)), numpy.ones(9)))
    """
    heavy, settings, epoch = run_python(code, cwd=tmp_path, PATH="", JAVA_HOME="/nowhere").splitlines()
    assert heavy == "[]"
    assert "4 simulated workers" in settings
    assert "simulated s" in epoch
