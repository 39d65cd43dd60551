"""What a callback assigns either reaches the workers or is an error."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from distkeras import DistKerasError, Trainer
from distkeras.trainers import DOWNPOUR
from tests.support import assert_same_weights, blobs, classifier, frame, slow_except, tf

X, Y = blobs(24)


class Calling(keras.callbacks.Callback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def on_epoch_end(self, epoch, logs=None):
        self.function(self.model)


def annealed(variable):
    beta = variable(0.0, trainable=False)
    model = classifier("sgd", loss=lambda y, p: keras.losses.sparse_categorical_crossentropy(y, p) + beta * p[:, 0])
    return model, beta, [Calling(lambda _: beta.assign_add(20.0))]


@pytest.mark.parametrize("variable", slow_except(["keras", "tensorflow"], "keras", tensorflow=["tensorflow"]))
def test_a_variable_that_the_loss_holds_follows_as_in_fit(spark, variable):
    kind = keras.Variable if variable == "keras" else tf.Variable
    (model, beta, own), (twin, _, theirs) = annealed(kind), annealed(kind)
    trained = Trainer(model, num_workers=2, batch_size=4, num_epoch=3, callbacks=own).train(frame(spark, X, Y), False)
    twin.fit(X, Y, batch_size=8, epochs=3, callbacks=theirs, shuffle=False, verbose=0)
    assert_same_weights(trained, twin)
    assert beta.numpy() == 60


def test_it_reaches_asynchronous_workers_too():
    model, beta, callbacks = annealed(keras.Variable)
    trainer = DOWNPOUR(model, num_workers=2, batch_size=2, communication_window=1, num_epoch=3, callbacks=callbacks)
    trainer.simulate((X, Y))
    first, second, _ = trainer.history.epochs["loss"]
    assert second > first + 1
    assert beta.numpy() == 60


def test_it_goes_on_from_a_checkpoint(tmp_path):
    def train(epochs, **options):
        model, _, callbacks = annealed(keras.Variable)
        return Trainer(model, num_workers=2, num_epoch=epochs, callbacks=callbacks, seed=0, **options).simulate((X, Y))

    train(1, checkpoint_dir=tmp_path)
    assert_same_weights(train(3, checkpoint_dir=tmp_path, resume=True), train(3), 0)


def zeroed(weight):
    weight.assign(ops.zeros_like(weight))


UNFOLLOWABLE = {
    "attribute of the original": (lambda own, _: setattr(own.layers[1], "rate", 0.5), "`rate` of 'drop' during the"),
    "frozen in the original": (lambda own, _: zeroed(own.layers[0].kernel), "kernel' during the run"),
    "unused": (lambda own, _: own.optimizer.learning_rate.assign(0.5), "of an optimizer that the run does not use"),
    "attribute": (lambda _, copy: setattr(copy.layers[1], "rate", 0.5), "`rate` of 'drop' during the run"),
    "frozen": (lambda _, copy: zeroed(copy.layers[0].kernel), "kernel' during the run"),
    "freezing": (lambda _, copy: setattr(copy.layers[2], "trainable", False), "`trainable` of"),
}


@pytest.mark.parametrize("kind", slow_except(UNFOLLOWABLE, "frozen in the original", "attribute of the original"))
def test_an_assignment_that_cannot_be_followed_is_an_error(kind):
    model = classifier(hidden=lambda: [layers.Dense(3, trainable=False), layers.Dropout(0.1, name="drop")])
    assign, message = UNFOLLOWABLE[kind]
    before = model.get_weights()
    with pytest.raises(DistKerasError, match=message):
        Trainer(model, "sgd", num_workers=2, callbacks=[Calling(lambda copy: assign(model, copy))]).simulate((X, Y))
    assert model.layers[1].rate == 0.1
    assert all(map(np.array_equal, model.get_weights(), before))


def test_a_callback_may_copy_the_weights_into_the_callers_model():
    model = classifier()
    copying = Calling(lambda copy: model.set_weights(copy.get_weights()))
    trained = Trainer(model, num_workers=2, num_epoch=2, callbacks=[copying]).simulate((X, Y))
    assert np.array_equal(trained(X), model(X))
