"""A local replica's weights stay in the backend, and what has come out of it does not change."""

from collections import Counter

import keras
import numpy as np
import pytest

from distkeras.arrays import aligned_copy
from distkeras.backends.common.replica import LoopingReplica
from distkeras.data.loading.dataset import Chunk
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer
from distkeras.workers import local_sgd, synchronous
from tests.support import blobs, classifier, distance, slow_except

OPTIONS = {"batch_size": 2, "seed": 0, "verbose": 0}


@pytest.fixture
def calls(monkeypatch):
    """The name, the replica and the arguments of each call of a local replica that moves or steps its weights."""

    def noted(name, method):
        return lambda replica, *arguments: found.append((name, replica, arguments)) or method(replica, *arguments)

    found = []
    for name in ("load_weights", "weights", "train"):
        monkeypatch.setattr(LoopingReplica, name, noted(name, getattr(LoopingReplica, name)))
    return found


@pytest.mark.parametrize(
    ("kind", "options"),
    [(AllReduce, {"num_workers": 1}), (AveragingTrainer, {"num_workers": 2, "communication_window": "epoch"})],
    ids=["alone", "averaging"],
)
def test_more_calls_do_not_move_the_weights_more_often(monkeypatch, calls, kind, options):
    found = []
    for steps in (100, 1):
        for module in (synchronous, local_sgd):
            monkeypatch.setattr(module, "STEPS_AT_ONCE", steps)
        calls.clear()
        trained = kind(classifier(), **options, **OPTIONS).simulate(blobs(24))
        counts = Counter(name for name, *_ in calls)
        for *_, start, reads in (arguments for name, _, arguments in calls if name == "train"):
            counts.update(load_weights=start is not None, weights=reads)
        found.append((trained, counts))
    (first, few), (second, many) = found
    assert many.pop("train") >= few.pop("train") + 10
    assert many == few
    assert distance(first, second) == 0


def aligned_model(**options):
    """Each variable begins at an aligned address of the flat weights, so a backend could use those in place."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(16, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", **options)
    return model


def one_vector():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, trainable=False), keras.layers.PReLU()])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.contract
@pytest.mark.parametrize("case", slow_except(["aligned", "eager", "one vector"], "aligned"))
def test_steps_and_validation_change_no_weights_but_the_replicas_own(calls, case):
    keras.utils.set_random_seed(0)
    model = one_vector() if case == "one vector" else aligned_model(run_eagerly=case == "eager")
    DOWNPOUR(model, num_workers=1, communication_window=2, **OPTIONS).simulate(blobs(8))
    name, replica, (chunk, _, start, reads) = calls[-1]
    assert [name, calls[-2][0], start is not None, reads] == ["train", "train", True, True], "a window is one call"
    chunk = Chunk([array.copy() for array in chunk.arrays], chunk.bounds)

    given = aligned_copy(replica.weights() + 1)
    kept = given.copy()
    pieces, stepped = list(replica.train(chunk, (), given, True).weights), replica.weights()
    assert np.abs(stepped - kept).max() < 0.1, "it began with the given weights"
    assert np.array_equal(given, kept)
    assert not np.array_equal(stepped, kept)

    others, own = (replica.evaluate(weights, replica.moving(), [chunk]) for weights in (given, stepped))
    assert not np.array_equal(others, own)
    replica.evaluate(given, replica.moving(), [chunk])
    assert np.array_equal(replica.weights(), stepped)

    assert not replica.train(chunk).weights
    assert 0 < np.abs(replica.weights() - stepped).max() < 0.1
    replica.load_weights(given)
    for _ in range(2):
        replica.train(chunk)
    assert np.array_equal(np.concatenate(pieces), stepped)
    assert np.array_equal(given, kept)


@pytest.mark.parametrize("kind", [DOWNPOUR, AveragingTrainer])
def test_a_model_may_have_no_weights_but_tables(kind):
    ids = np.arange(16, dtype="int32") % 4
    models = []
    for sparse in (True, False):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 2)])
        model.compile("sgd", "mse")
        trainer = kind(model, num_workers=1, communication_window=2, sparse_updates=sparse, **OPTIONS)
        models.append(trainer.simulate((ids, np.ones((16, 2), "float32"))))
    assert distance(*models) < 1e-6 < distance(model, models[0])
