"""The layers that only TensorFlow has, and the steps that its guides write."""

import threading

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.pattern import TOKENS, Pattern, X, Y, compiled, graph, integers, network, normal, pattern, sgd, stack

WORDS = np.array(["red", "green", "blue", "grey", "größe"], object)


@pattern
def synchronized_batch_normalization():
    middle = [layers.Conv1D(3, 2), layers.BatchNormalization(synchronized=True), layers.ReLU(), layers.Conv1D(2, 2)]
    return Pattern(stack((5, 2), *middle, layers.BatchNormalization(synchronized=True), layers.Flatten()), normal(5, 2))


@pattern
def synchronized_batch_normalization_under_a_mask():
    middle = [layers.Embedding(9, 3, mask_zero=True), layers.BatchNormalization(synchronized=True, epsilon=0.1)]
    return Pattern(stack((6,), *middle, dtype="int32"), TOKENS, TOKENS % 3)


@pattern
def categorical_preprocessing():
    words, numbers = layers.StringLookup(output_mode="multi_hot"), layers.IntegerLookup(output_mode="tf_idf")
    x = {"colours": WORDS[integers(0, 5, 2)], "ids": integers(0, 4, 3) + 2**40}
    words.adapt(x["colours"])
    numbers.adapt(x["ids"])
    inputs = {
        "colours": keras.Input((2,), dtype="string", name="colours"),
        "ids": keras.Input((3,), dtype="int64", name="ids"),
    }
    parts = [words(inputs["colours"]), numbers(inputs["ids"]), layers.Hashing(4, output_mode="count")(inputs["ids"])]
    return Pattern(graph(inputs, layers.Concatenate()([ops.cast(part, "float32") for part in parts])), x)


@pattern
def text_vectorization():
    texts, words = (
        WORDS[integers(0, 5)] + " and " + WORDS[Y],
        layers.TextVectorization(ngrams=2, output_sequence_length=5),
    )
    words.adapt(texts)
    return Pattern(stack((), words, layers.Embedding(40, 3), layers.Flatten(), dtype="string"), texts)


@pattern
def feature_space():
    kinds = {
        "size": "float_normalized",
        "age": "float_discretized",
        "colour": "string_categorical",
        "id": "integer_hashed",
    }
    space = keras.utils.FeatureSpace(
        kinds, crosses=[("colour", "id")], crossing_dim=4, hashing_dim=4, num_discretization_bins=3
    )
    x = {"size": X[:, :1], "age": X[:, 1:2], "colour": WORDS[integers(0, 5, 1)], "id": integers(0, 9, 1)}
    space.adapt(tf.data.Dataset.from_tensors(x))
    return Pattern(graph(space.get_inputs(), space.get_encoded_features()), x)


@pattern
def a_layer_that_holds_a_lock_and_a_compiled_function():
    class Guarded(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.lock, self.bend = threading.Lock(), tf.function(lambda x: tf.sin(x))

        def call(self, x):
            with self.lock:
                return self.bend(x)

    return Pattern(stack((6,), layers.Dense(4), Guarded()))


@pattern
def numpy_in_an_eager_layer():
    class Clipping(layers.Layer):
        def call(self, x):
            return x * np.where(x.numpy() > 0, 1, 0.1).astype("float32")

        def compute_output_shape(self, shape):
            return shape

    return Pattern(stack((6,), layers.Dense(4), Clipping(), run_eagerly=True))


@pattern
def gradients_accumulated_by_hand():
    class Accumulating(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            for total, gradient in zip(totals, tape.gradient(loss, self.weights), strict=True):
                total.assign_add(gradient)
            tf.cond(steps.assign_add(1) % 2 == 0, self.descend, lambda: None)
            return {"loss": loss}

        def descend(self):
            self.optimizer.apply([total.read_value() for total in totals], self.weights)
            for total in totals:
                total.assign(tf.zeros_like(total))

    model = compiled(Accumulating([keras.Input((6,)), layers.Dense(3, "softmax")]))
    model.optimizer.build(model.weights)
    totals, steps = [tf.Variable(tf.zeros_like(weight), False) for weight in model.weights], tf.Variable(0, False)
    return Pattern(model)


@pattern
def custom_gradient():
    @ops.custom_gradient
    def reverse(x):
        return x, lambda upstream: -upstream

    return Pattern(stack((6,), layers.Dense(4), layers.Lambda(reverse)))


@pattern
def own_step_with_the_compiled_loss():
    class Stepping(keras.Sequential):
        def train_step(self, data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            with tf.GradientTape() as tape:
                predicted = self(x, training=True)
                loss = self.compute_loss(y=y, y_pred=predicted, sample_weight=weights)
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            for metric in self.metrics:
                metric.update_state(loss) if metric.name == "loss" else metric.update_state(y, predicted)
            return {metric.name: metric.result() for metric in self.metrics}

    stacked = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 3, mask_zero=True)]
    model = Stepping([*stacked, layers.BatchNormalization(synchronized=True, epsilon=0.1), layers.Dense(3, "softmax")])
    return Pattern(compiled(model, optimizer=keras.optimizers.Adagrad(0.1), metrics=["accuracy"]), TOKENS, TOKENS % 3)


@pattern
def variational_autoencoder():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = network(6, 4, 4), network(2, 4, 6)
            self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "kl_loss")]

        @property
        def metrics(self):
            return self.trackers

        def train_step(self, x):
            with tf.GradientTape() as tape:
                mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
                code = mean + ops.exp(log_variance / 2) * ops.sin(50 * x[:, :2])  # noise that `fit` draws too
                kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2
                loss = ops.mean(ops.sum((self.decoder(code) - x) ** 2, axis=1)) + kl
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
            )
            for tracker, value in zip(self.trackers, (loss, kl), strict=True):
                tracker.update_state(value)
            return {tracker.name: tracker.result() for tracker in self.trackers}

    return Pattern(compiled(Autoencoder(), None, sgd(0.02)), X, None)


def adversaries():
    class Adversaries(keras.Model):
        def __init__(self, critic):
            super().__init__()
            self.generator, self.critic = network(2, 4, 6), critic

        def compile(self, critic_optimizer, generator_optimizer, loss):
            super().compile()
            self.critic_optimizer, self.generator_optimizer, self.criterion = (
                critic_optimizer,
                generator_optimizer,
                loss,
            )

        def descend(self, optimizer, part, loss_of):
            with tf.GradientTape() as tape:
                loss = loss_of()
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            return loss

        def judged(self, rows, label):
            scores = self.critic(rows, training=True)
            return self.criterion(ops.ones_like(scores) * label, scores)

        def train_step(self, real):
            noise = ops.sin(50 * real[:, :2])
            fake = self.generator(noise)
            d = self.descend(self.critic_optimizer, self.critic, lambda: self.judged(real, 1) + self.judged(fake, 0))
            g = self.descend(self.generator_optimizer, self.generator, lambda: self.judged(self.generator(noise), 1))
            return {"d_loss": d, "g_loss": g}

    return Adversaries


@pattern
def gan():
    critic = keras.Sequential(
        [keras.Input((6,)), layers.SpectralNormalization(layers.Dense(4, "tanh")), layers.Dense(1)]
    )
    model = adversaries()(critic)
    model.compile(keras.optimizers.Adam(0.01), sgd(momentum=0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    return Pattern(model, X, None)


@pattern
def wasserstein_gan_with_a_penalty_and_a_generator_that_waits():
    class Wasserstein(adversaries()):
        @tf.function
        def train_step(self, real):
            noise = ops.sin(50 * real[:, :2])
            fake = self.generator(noise)

            def critic_loss():
                between = (real + fake) / 2
                with tf.GradientTape() as tape:
                    tape.watch(between)
                    scores = self.critic(between)
                penalty = ops.mean((ops.norm(tape.gradient(scores, between), axis=1) - 1) ** 2)
                return ops.mean(self.critic(fake) - self.critic(real)) + penalty

            loss = self.descend(self.critic_optimizer, self.critic, critic_loss)
            if self.critic_optimizer.iterations % 2 == 0:
                self.descend(
                    self.generator_optimizer, self.generator, lambda: -ops.mean(self.critic(self.generator(noise)))
                )
            return {"d_loss": loss}

    model = Wasserstein(network(6, 4, 1))
    model.compile(sgd(0.05), sgd(momentum=0.5), None)
    model.generator_optimizer.build(model.generator.trainable_weights)
    return Pattern(model, X, None)


@pattern
def distillation_with_a_moving_teacher():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = network(6, 4, 3), network(6, 4, 3)
            self.teacher.trainable = False

        def compile(self, optimizer, temperature):
            super().compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            self.temperature = temperature

        def call(self, x):
            return self.student(x)

        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                soft = [ops.softmax(each(x) / self.temperature) for each in (self.teacher, self.student)]
                loss = self.compute_loss(x, y, self(x)) + ops.mean(keras.losses.kl_divergence(*soft))
            self.optimizer.apply(tape.gradient(loss, self.student.weights), self.student.weights)
            for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True):
                slow.assign(0.8 * slow + 0.2 * fast)
            return {"loss": loss}

    model = Distiller()
    model.compile(sgd(), 2.0)
    return Pattern(model)


@pattern
def two_steps_with_an_optimizer_and_a_metric_that_are_globals():
    optimizer, tracker, body = sgd(momentum=0.5), keras.metrics.Mean(name="loss"), network(6, 4, 3, last="softmax")

    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = body

        @property
        def metrics(self):
            return [tracker]

        def train_step(self, data):
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = ops.mean(keras.losses.sparse_categorical_crossentropy(data[1], body(data[0])))
                optimizer.apply(tape.gradient(loss, body.weights), body.weights)
            tracker.update_state(loss)
            return {"loss": tracker.result()}

    model = Twice()
    model.compile(None)
    return Pattern(model)


@pattern
def own_step_that_sums_its_loss():
    class Summing(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.sum((self(x) - x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model = compiled(Summing([keras.Input((6,)), layers.Dense(6)]), None, sgd(0.01))
    return Pattern(model, X, None)


@pattern
def own_step_run_eagerly():
    case = distillation_with_a_moving_teacher()
    case.model.run_eagerly = True
    return case


@pattern
def own_step_under_xla():
    case = variational_autoencoder()
    case.model.jit_compile = True
    return case
