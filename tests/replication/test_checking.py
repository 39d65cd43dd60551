"""The check before a run."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from distkeras import Trainer
from distkeras.errors import ModelError
from distkeras.trainers import AveragingTrainer
from tests.support import blobs, classifier, distance, slow_except, tf
from tests.zoo.test_zoo import fitted, made, warning_only_of

X, Y = blobs(16)


class Forgetful:
    def __init__(self, factor=1.0):
        self.factor = factor

    def __reduce__(self):
        return Forgetful, ()

    def __call__(self, x):
        return x * self.factor


class Scaled(layers.Layer):
    def __init__(self, scale, **options):
        super().__init__(**options)
        self.scale = scale

    def call(self, x):
        return self.scale(x)


class Loss(keras.Loss):
    def __init__(self):
        super().__init__()
        self.scale = Forgetful(2.0)

    def call(self, y, p):
        return self.scale(keras.losses.sparse_categorical_crossentropy(y, p))


class Shrinking(keras.constraints.Constraint):
    def __init__(self):
        self.scale = Forgetful(0.5)

    def __call__(self, weights):
        return self.scale(weights)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"hidden": lambda: [layers.Dropout(0.5), Scaled(Forgetful(2.0), name="odd")]}, "layer 'odd' gives other"),
        ({"loss": Loss()}, "the loss is another"),
        ({"hidden": lambda: [layers.Dense(2, kernel_constraint=Shrinking(), name="odd")]}, "odd/kernel' gets another"),
    ],
)
def test_a_copy_that_differs_is_refused(options, named):
    with pytest.raises(ModelError, match=named):
        Trainer(classifier(**options), num_workers=1).simulate((X, Y))


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.seeds)


NOISY = {
    "keras": lambda: [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.GaussianNoise(1.0)],
    "recurrent": lambda: [layers.Reshape((2, 2)), layers.GRU(2, dropout=0.5, recurrent_dropout=0.5)],
    "images": lambda: [layers.Reshape((2, 2, 1)), layers.RandomFlip(), layers.RandomBrightness(0.01), layers.Flatten()],
    "own": lambda: [Sampling()],
    "tensorflow": lambda: [layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))],
}


@pytest.mark.parametrize("kind", slow_except(NOISY, "keras", "tensorflow"))
def test_batch_normalization_and_noise_raise_no_alarm_and_the_callers_model_keeps_its_state(kind):
    model = classifier(hidden=NOISY[kind])
    before = [variable.numpy() for variable in model.variables]
    with warning_only_of(None):
        Trainer(model, num_workers=2).simulate((X, Y))
    assert all(np.array_equal(variable.numpy(), value) for variable, value in zip(model.variables, before, strict=True))
    assert not model.optimizer.built


@pytest.mark.parametrize("kind", slow_except(["keras", "own", "tensorflow"], "own"))
def test_noise_does_not_hide_a_layer_that_looks_across_rows(kind):
    centre = layers.Lambda(lambda x: x - ops.mean(x, axis=0), name="centre")
    with pytest.warns(UserWarning, match="layer 'centre', or an operation just before it, looks at other rows"):
        Trainer(classifier(hidden=lambda: [*NOISY[kind](), centre]), num_workers=2).simulate((X, Y))


def test_other_trainers_say_what_a_synchronized_layer_sees():
    case = made("synchronized_batch_normalization")
    with pytest.warns(UserWarning, match="is a synchronized.*each worker's batch"):
        AveragingTrainer(case.model, num_workers=2).simulate((case.x, case.y))


def test_float8_keeps_the_scales_and_histories_of_fit():
    case = made("float8")
    trained = Trainer(case.model, num_workers=2, batch_size=4, num_epoch=2).simulate((case.x, case.y), shuffle=False)
    for found, wanted in zip(trained.get_weights(), fitted("float8").get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4)


def test_options_that_a_compile_or_a_step_of_the_users_would_ignore_are_refused():
    case = made("gan")
    with pytest.raises(ModelError, match=r"does not apply `self\.optimizer`"):
        Trainer(case.model, "adam", num_workers=2).simulate((case.x, None))
    with pytest.raises(ModelError, match="`compile` of its own, which does not take"):
        Trainer(case.model, loss="mse", num_workers=2).simulate((case.x, None))


def test_a_model_that_cannot_be_validated_is_refused_before_it_trains():
    case = made("gan")
    with pytest.raises(ModelError, match=r"does not have a `call\(\)` method"):
        Trainer(case.model, num_workers=2).simulate((case.x, None), validation=0.2)


@pytest.mark.slow
def test_a_gan_reports_its_losses_and_resumes_with_both_optimizers(tmp_path):
    def train(model, epochs, **options):
        trainer = Trainer(model, num_workers=2, batch_size=7, num_epoch=epochs, seed=0, **options)
        return trainer.simulate((case.x, None), shuffle=False), trainer.history

    case = made("gan")
    whole, history = train(case.model, 2)
    assert list(history.epochs)[3:] == ["d_loss", "g_loss"]
    assert history.epochs["d_loss"][0] == pytest.approx(2 * np.log(2), rel=0.3)
    half = train(case.model, 1, checkpoint_dir=tmp_path)[0]
    assert int(half.critic_optimizer.iterations) == int(half.generator_optimizer.iterations) == 2
    assert distance(train(half, 1)[0], whole) < 1e-6
    assert distance(train(case.model, 2, checkpoint_dir=tmp_path, resume=True)[0], whole) == 0
