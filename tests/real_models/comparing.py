"""Trains a model with AllReduce, and its twin with `fit` on the combined batches."""

import keras
import numpy as np
import pytest

from distkeras.trainers import AllReduce
from tests.support import assert_same_weights
from tests.zoo.pattern import COMBINED

EPOCHS = 2
SPLIT = ("split", "split, with collectives")


def made(make):
    keras.utils.set_random_seed(3)
    return make()


def trainer_of(model, **options):
    return AllReduce(model, num_workers=2, batch_size=COMBINED // 2, num_epoch=EPOCHS, verbose=0, **options)


def assert_like_fit(make, x, y=None, *, train=None, tolerance=2e-5, **options):
    """Compare the weights and all that is logged, in training and validation. Returns the trainer and its model."""
    trainer, expected, seen = trainer_of(made(make), **options), made(make), []
    trained = train(trainer) if train else trainer.simulate((x, y), validation=(x, y), shuffle=False)
    watching = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(expected.get_weights()))
    logs = expected.fit(x, y, COMBINED, EPOCHS, 0, [watching], validation_data=(x, y), shuffle=False).history
    moved = max(np.abs(first - last).max() for first, last in zip(seen[0], seen[-1], strict=True))
    assert moved > 50 * tolerance, "the model must learn something"
    assert_same_weights(trained, expected, tolerance)
    for name, values in logs.items():
        assert trainer.history.epochs[name].tolist() == pytest.approx(values, rel=10 * tolerance, abs=tolerance), name
    return trainer, trained


def way_of(trainer):
    return trainer.history.settings["way"]
