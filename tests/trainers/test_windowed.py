"""The synchronous trainers that exchange weights, against the same rounds made with Keras."""

import keras
import numpy as np
import pytest

from distkeras.trainers import AveragingTrainer, DiLoCo, EnsembleTrainer
from tests.support import blobs, classifier, distance

X, Y = blobs(27)  # shares of 14 and 13, in batches of 4 and windows of 3: the last window has 2 rows and 1


def by_hand(optimizer, outer):
    """Each worker is a Keras model that keeps its optimizer. `outer(centre, mean)` gives the new centre."""
    replicas = [classifier(optimizer()) for _ in range(2)]
    centre = replicas[0].get_weights()
    for window in (slice(0, 12), slice(12, 24)) * 2:
        shares = [(X[rank::2][window], Y[rank::2][window]) for rank in range(2)]
        for replica, (x, y) in zip(replicas, shares, strict=True):
            replica.set_weights(centre)
            for start in range(0, len(x), 4):
                replica.train_on_batch(x[start : start + 4], y[start : start + 4])
        ends, rows = zip(*(replica.get_weights() for replica in replicas), strict=True), [len(x) for x, _ in shares]
        centre = [outer(i, centre[i], np.average(end, axis=0, weights=rows)) for i, end in enumerate(ends)]
    replicas[0].set_weights(centre)
    return replicas[0]


def train(kind, optimizer, **options):
    trainer = kind(classifier(optimizer), num_workers=2, batch_size=4, num_epoch=2, communication_window=3, **options)
    return trainer.simulate((X, Y), shuffle=False)


def test_averaging_takes_the_row_weighted_mean_and_workers_keep_their_optimizer():
    expected = by_hand(lambda: keras.optimizers.Adam(0.02), lambda i, centre, mean: mean)
    assert distance(train(AveragingTrainer, keras.optimizers.Adam(0.02)), expected) < 1e-5


@pytest.mark.parametrize(
    ("given", "in_the_worker", "keep"),
    [
        (lambda: keras.optimizers.Adam(0.02), lambda: keras.optimizers.Adam(0.02, beta_1=0.0), False),
        (lambda: keras.optimizers.SGD(0.02, momentum=0.75), lambda: keras.optimizers.SGD(0.08), False),
        (lambda: keras.optimizers.Adam(0.02), lambda: keras.optimizers.Adam(0.02), True),
    ],
)
def test_diloco_has_outer_momentum_in_place_of_the_workers(given, in_the_worker, keep):
    velocity, b = {}, 1 - 1 / np.sqrt(2)

    def outer(i, centre, mean):
        velocity[i] = b * velocity.get(i, 0) + mean - centre
        return centre + 0.7 * (mean - centre + b * velocity[i])

    optimizer = given()
    trained = train(DiLoCo, optimizer, outer_learning_rate=0.7, worker_momentum=keep)
    assert distance(trained, by_hand(in_the_worker, outer)) < 1e-5
    assert trained.optimizer.get_config() == optimizer.get_config()


@pytest.mark.usefixtures("compiled_once")
def test_validating_more_often_does_not_change_the_model():
    def run(**options):
        trainer = AveragingTrainer(classifier(), num_workers=2, batch_size=2, communication_window=3, seed=0, **options)
        return trainer.simulate(blobs(60), validation=blobs(9)), list(trainer.history.validations["rows"])

    (plain, _), (watched, rows) = run(), run(validation_every=20)
    assert rows == [24, 48, 60], "at the first exchange after every 20 rows"
    assert distance(plain, watched) == 0


def test_an_ensemble_is_a_list_of_different_models_that_each_saw_all_the_data():
    trainer = EnsembleTrainer(classifier(), num_ensembles=3, num_workers=2, batch_size=4, seed=0)
    first, second, third = trainer.simulate(blobs(), validation=0.2)
    assert min(distance(first, second), distance(second, third), distance(first, third)) > 1e-5
    assert trainer.history.epochs[["member", "rows"]].values.tolist() == [[0, 40], [1, 40], [2, 40]]
    assert len(trainer.history.plot().axes[0].lines) == 6
