"""SingleTrainer against `fit`, in epochs of more steps than one compiled call takes."""

import keras
import numpy as np
import pytest

from distkeras.trainers import SingleTrainer
from tests.support import assert_same_weights, blobs, classifier

X, Y = blobs(400)


def after(steps):
    model = classifier("sgd")
    model.fit(X[:steps], Y[:steps], batch_size=1, shuffle=False, verbose=0)
    return model


def test_callbacks_and_validation_see_the_weights_of_their_step_and_a_stop_keeps_them():
    class Stopping(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen[batch + 1] = self.model.get_weights()
            self.model.stop_training = batch == 299

    seen = {}
    trainer = SingleTrainer(classifier("sgd"), batch_size=1, validation_every=150, callbacks=[Stopping()])
    trained = trainer.simulate((X, Y), validation=blobs(9), shuffle=False)
    half, whole = after(150), after(300)
    assert_same_weights(trained, whole)
    for found, wanted in zip(seen[150], half.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    losses = [model.evaluate(*blobs(9), verbose=0)[0] for model in (half, whole)]
    assert list(trainer.history.validations["val_loss"]) == pytest.approx(losses, rel=1e-5)


def test_weights_that_a_callback_sets_in_the_middle_of_an_epoch_are_trained_on():
    class Resetting(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 199:
                self.model.set_weights(first)

    model = classifier("sgd")
    first = model.get_weights()
    trained = SingleTrainer(model, batch_size=1, callbacks=[Resetting()]).simulate((X, Y), shuffle=False)
    model.fit(X[200:], Y[200:], batch_size=1, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
