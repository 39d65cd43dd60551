"""Trains a model with AllReduce, and its twin with `fit` on the same batches."""

import keras
import numpy as np
from keras import ops

from distkeras import Trainer
from tests.support import BACKEND, assert_same_weights, distance
from tests.zoo.test_zoo import warning_only_of

ROWS, COMBINED, EPOCHS = 26, 8, 2  # three workers have 3, 3 and 2 rows, and in the last batch 1, 1 and none
SPLIT, COLLECTIVES, WHOLE = "split", "split, with collectives", "whole"
X = np.random.default_rng(0).normal(size=(ROWS, 6)).astype("float32")
Y = np.tanh(X[:, :2] * 2)
IDS = np.random.default_rng(1).integers(0, 9, (ROWS, 4)).astype("int32")


def seeded(make):
    keras.utils.set_random_seed(3)
    return make()


def regression(*middle, kind=keras.Sequential, loss="mse", optimizer=None, first=None, **options):
    first = first or [keras.Input((6,)), keras.layers.Dense(4, "tanh")]
    model = kind([*first, *middle, keras.layers.Dense(2)])
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
    return model


def assert_like_fit(make, way, x=X, y=Y, *, warning=None, tolerance=2e-5, logs=True, cluster=None, **options):
    """Also validates, and compares the history. Returns the trainer."""
    expected, validation = seeded(make), (x, y) if logs else None
    fitting = {"batch_size": COMBINED, "epochs": EPOCHS, "shuffle": False, "verbose": 0}
    history = expected.fit(keras.tree.map_structure(ops.convert_to_tensor, x), y, validation_data=validation, **fitting)
    options = {"num_workers": 3, "global_batch_size": COMBINED, "num_epoch": EPOCHS, "verbose": 0} | options
    trainer = Trainer(seeded(make), **options)
    with warning_only_of(warning):
        trained = trainer.simulate((x, y), validation=validation, shuffle=False, cluster=cluster)
    assert trainer.history.settings["way"] == way
    assert_same_weights(trained, expected, tolerance)
    assert not trainer.keras_model.built or distance(trainer.keras_model, expected) > 10 * tolerance
    for name, values in history.history.items() if logs else ():
        np.testing.assert_allclose(trainer.history.epochs[name], values, rtol=10 * tolerance, err_msg=name)
    return trainer


def stepping(loss_of, change=lambda gradients: gradients):
    """A `Sequential` whose step is its own, as this backend writes one. It does not track its loss."""

    class Stepping(keras.Sequential):
        def train_step(self, *arguments):
            return {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}[BACKEND](self, *arguments)

    def on_tensorflow(model, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of(data[1], model(data[0], training=True))
        model.optimizer.apply(change(tape.gradient(loss, model.trainable_weights)), model.trainable_weights)
        return {"loss": loss}

    def on_jax(model, state, data):
        import jax

        def scalar(trainable):
            predicted, updated = model.stateless_call(trainable, state[1], data[0], training=True)
            return loss_of(data[1], predicted), updated

        (loss, updated), gradients = jax.value_and_grad(scalar, has_aux=True)(state[0])
        trainable, optimizer = model.optimizer.stateless_apply(state[2], change(gradients), state[0])
        return {"loss": loss}, (trainable, updated, optimizer, state[3])

    def on_torch(model, data):
        import torch

        model.zero_grad()
        loss = loss_of(data[1], model(data[0], training=True))
        loss.backward()
        with torch.no_grad():
            model.optimizer.apply(
                change([each.value.grad for each in model.trainable_weights]), model.trainable_weights
            )
        return {"loss": loss}

    return Stepping


def squared_error(y, p):
    return ops.mean((y - p) ** 2)


def clipped_to(most):
    def clip(gradients):
        norm = ops.sqrt(sum(ops.sum(each**2) for each in gradients))
        return [each * ops.minimum(1.0, most / norm) for each in gradients]

    return clip
