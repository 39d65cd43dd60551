"""An asynchronous worker reads the rows for a validation in pieces, so that its memory stays bounded."""

import keras
import numpy as np
import pytest

from distkeras.centre import client
from distkeras.layers import DynamicEmbedding
from distkeras.trainers import DOWNPOUR


def test_rows_that_are_read_in_pieces_give_the_loss_of_the_result(monkeypatch):
    monkeypatch.setattr(client, "_IDS_AT_ONCE", 7)
    keras.utils.set_random_seed(0)
    chance = np.random.default_rng(0)
    x, y = [chance.integers(0, high, 64) for high in (50, 3)], chance.normal(size=(64, 1))
    inputs = [keras.Input((), dtype="int64") for _ in x]
    model = keras.Model(inputs, keras.layers.Add()([DynamicEmbedding(1)(ids) for ids in inputs]))
    trainer = DOWNPOUR(model, keras.optimizers.Adagrad(0.5), "mse", num_workers=2, batch_size=8, seed=0, verbose=0)
    trained = trainer.simulate((x, y), validation=(x, y))
    assert trainer.history.epochs["val_loss"].iloc[-1] == pytest.approx(trained.evaluate(x, y, verbose=0), rel=1e-5)
