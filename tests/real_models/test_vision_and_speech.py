"""Small forms of well-known models. What they would draw at random is in their data."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import distkeras
from tests.real_models.comparing import SPLIT, assert_like_fit, made, trainer_of, way_of
from tests.support import on_tensorflow
from tests.zoo.pattern import compiled, integers, normal, sgd

IMAGES = normal(8, 8, 1)


def encoder():
    convolutions = [layers.Conv2D(4, 3, 2, activation="tanh"), layers.Flatten()]
    return keras.Sequential([keras.Input((8, 8, 1)), *convolutions, layers.Dense(6)])


def u_net(inputs, last, shift=0.0):
    down = layers.Conv2D(4, 3, padding="same", activation="swish")(inputs)
    bottom = layers.Conv2D(8, 3, padding="same", activation="swish")(layers.MaxPooling2D()(down)) + shift
    up = layers.Conv2DTranspose(4, 2, 2)(layers.GroupNormalization(2)(bottom))
    return layers.Conv2D(1, 1, activation=last)(layers.Concatenate()([up, down]))


def stepping():
    class Stepping(keras.Model):
        """Its own steps minimise `objective`, and may do more `afterwards`."""

        def __init__(self, network):
            super().__init__()
            self.network, self.tracker, self.built = network, keras.metrics.Mean(name="loss"), True

        @property
        def metrics(self):
            return [self.tracker]

        def train_step(self, data):
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.objective(keras.utils.unpack_x_y_sample_weight(data)[0], self.network)
            weights = self.network.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.afterwards()
            return {"loss": self.tracker(loss)}

        def test_step(self, data):
            return {"loss": self.tracker(self.objective(keras.utils.unpack_x_y_sample_weight(data)[0], self.judged()))}

        def afterwards(self):
            pass

        def judged(self):
            return self.network

    return Stepping


def simclr(gather):
    class SimCLR(stepping()):
        def objective(self, images, network):
            views = images, ops.flip(images, axis=2) * 0.8
            first, second = (gather(ops.normalize(network(view), axis=1)) for view in views)
            similar, own = ops.matmul(first, ops.transpose(second)) / 0.5, ops.arange(ops.shape(first)[0])
            entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            return (entropy(own, similar) + entropy(own, ops.transpose(similar))) / 2

    return compiled(SimCLR(encoder()), None)


@pytest.mark.slow
@on_tensorflow
def test_simclr_is_taken_whole_and_says_how_to_split_it():
    with pytest.warns(UserWarning, match="cannot split.*all_gather"):
        trainer, _ = assert_like_fit(lambda: simclr(lambda own: own), IMAGES)
    assert way_of(trainer) == "whole"


@on_tensorflow
def test_simclr_that_gathers_its_projections_stays_split():
    trainer, _ = assert_like_fit(lambda: simclr(distkeras.all_gather), IMAGES)
    assert way_of(trainer) == "split, with collectives"


@pytest.mark.slow
@on_tensorflow
def test_a_siamese_network_on_given_triplets():
    class Siamese(stepping()):
        def objective(self, triplets, network):
            anchor, near, far = (network(triplets[name]) for name in ("anchor", "near", "far"))
            gaps = ops.sum(ops.square(anchor - near) - ops.square(anchor - far), axis=1)
            return ops.relu(gaps + 5)  # one for each row, which the tape adds up

    x = {"anchor": IMAGES, "near": IMAGES + normal(8, 8, 1, seed=1), "far": normal(8, 8, 1, seed=2)}
    trainer, _ = assert_like_fit(lambda: compiled(Siamese(encoder()), None, sgd(0.005)), x)
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
def test_a_triplet_network_that_mines_its_batch():
    def hardest(labels, points):
        distances = ops.sum(ops.square(points[:, None] - points[None]), axis=-1)
        is_alike = ops.equal(ops.reshape(labels, (-1, 1)), ops.reshape(labels, (1, -1)))
        near, far = ops.max(ops.where(is_alike, distances, 0), 1), ops.min(ops.where(is_alike, 9, distances), 1)
        return ops.relu(near - far + 1)

    trainer, _ = assert_like_fit(lambda: compiled(encoder(), hardest, sgd(0.02)), IMAGES, integers(0, 3))
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
def test_a_recognizer_with_ctc():
    def make():
        listening = [
            layers.Conv1D(6, 3, 2, activation="tanh"),
            layers.Bidirectional(layers.GRU(4, return_sequences=True)),
        ]
        return compiled(keras.Sequential([keras.Input((18, 3)), *listening, layers.Dense(5)]), "ctc", sgd(0.02))

    letters = integers(1, 5, 3) * (np.arange(3) <= integers(0, 3, 1, seed=1))  # with blanks at the end
    trainer, _ = assert_like_fit(make, normal(18, 3), letters.astype("int32"))
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
def test_a_u_net_with_the_dice_of_the_batch():
    def make():
        images = keras.Input((8, 8, 1))
        model = keras.Model(images, u_net(images, "sigmoid"))
        return compiled(model, keras.losses.Dice(), sgd(0.5), metrics=[keras.metrics.BinaryIoU(name="iou")])

    trainer, _ = assert_like_fit(make, IMAGES, (normal(1, 1, 1, seed=1) < IMAGES).astype("float32"))
    assert way_of(trainer) == "split, with collectives"


def diffusion(draw):
    def denoiser():
        images, time = keras.Input((8, 8, 1)), keras.Input((1, 1, 1))
        return keras.Model([images, time], u_net(images, None, layers.Dense(8)(ops.sin(time * np.float32([1, 4, 16])))))

    class Diffusion(stepping()):
        """It is judged by a moving average of its network."""

        def __init__(self):
            super().__init__(denoiser())
            self.average = denoiser()
            self.average.set_weights(self.network.get_weights())

        def objective(self, x, network):
            time, noise = draw(x)
            noisy = ops.cos(1.5 * time) * x["image"] + ops.sin(1.5 * time) * noise
            return keras.losses.MeanSquaredError()(noise, network([noisy, time]))

        def afterwards(self):
            for average, weight in zip(self.average.weights, self.network.weights, strict=True):
                average.assign(0.9 * average + 0.1 * weight)

        def judged(self):
            return self.average

    return compiled(Diffusion(), None, keras.optimizers.AdamW(0.01, epsilon=1e-3))


@pytest.mark.slow
@on_tensorflow
def test_a_diffusion_model():
    x = {"image": IMAGES, "time": (integers(0, 100, 1, 1, 1) / 100).astype("float32"), "noise": normal(8, 8, 1, seed=1)}
    trainer, _ = assert_like_fit(lambda: diffusion(lambda x: (x["time"], x["noise"])), x)
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
@on_tensorflow
def test_a_diffusion_model_that_draws_its_noise_stays_split():
    def draw(x):
        shape = ops.shape(x["image"])
        return keras.random.uniform((shape[0], 1, 1, 1), seed=seeds), keras.random.normal(shape, seed=seeds)

    seeds = keras.random.SeedGenerator(0)
    trainer = trainer_of(made(lambda: diffusion(draw)))
    trainer.simulate(({"image": IMAGES}, None))
    assert way_of(trainer) in SPLIT
