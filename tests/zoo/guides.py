"""The ways in which Keras's guides and examples extend it. The classes are local, so they travel as a notebook's do."""

import threading
import weakref

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.pattern import SPARSE, TOKENS, Pattern, X, Y, compiled, graph, integers, normal, pattern, sgd, stack


def network(*widths, last=None):
    dense = [layers.Dense(width, "tanh") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *dense, layers.Dense(widths[-1], last)])


@pattern
def shared_layers_and_several_inputs_and_outputs():
    left, right, tower = keras.Input((3,)), keras.Input((3,)), network(3, 4, 2)
    gap = tower(left) - tower(right)
    model = keras.Model([left, right], {"kind": layers.Dense(3, "softmax")(gap), "size": layers.Dense(1)(gap)})
    compiled(model, {"kind": SPARSE, "size": "mae"}, loss_weights={"kind": 1.0, "size": 0.3})
    return Pattern(model, [X[:, :3], X[:, 3:]], {"kind": Y, "size": X[:, 0]})


@pattern
def transfer_learning_after_a_first_fit():
    base = network(6, 5, 4)
    base.trainable = False
    inputs = keras.Input((6,))
    model = graph(inputs, base(inputs, training=False), optimizer=keras.optimizers.Adam(0.01))
    model.fit(X, Y, verbose=0, shuffle=False)
    return Pattern(model)


@pattern
def subclass_without_a_configuration():
    class Wrapped(keras.Model):
        def __init__(self, body, squash):
            super().__init__()
            self.blocks, self.squash, self.gains = {"body": [body]}, squash, np.array([1, 2, 0.5], "float32")

        def call(self, x):
            return self.squash(self.blocks["body"][0](x) * self.gains)

    return Pattern(compiled(Wrapped(network(6, 3), ops.softmax)))


@pattern
def a_model_that_is_not_built():
    model = compiled(keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(3, "softmax")]))
    return Pattern(model)


@pattern
def subclass_built_for_scalar_ids():
    class Factors(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = layers.Embedding(5, 3, "he_normal"), layers.Embedding(4, 3, "he_normal")

        def call(self, x):
            return ops.sum(self.users(x["user"]) * self.items(x["item"]), axis=1)

    model, x = Factors(), {"user": integers(0, 5), "item": integers(0, 4, seed=1)}
    model(x)
    return Pattern(compiled(model, "mse"), x, X[:, 0])


@pattern
def changes_after_construction():
    class Scale(layers.Layer):
        def __init__(self, factor=1.0):
            super().__init__()
            self.factor = factor

        def call(self, x):
            return x * self.factor

    model = stack((6,), layers.Dense(4), Scale(), optimizer=keras.optimizers.AdamW(0.01))
    model.layers[1].factor, model.optimizer.weight_decay = 3.0, 2.0
    model.layers[0].kernel.constraint = keras.constraints.NonNeg()
    model.layers[2].kernel.regularizer = keras.regularizers.L2(0.1)
    model.optimizer.exclude_from_weight_decay([model.layers[0].kernel])
    return Pattern(model)


@pattern
def weights_tied_through_a_closure():
    table = layers.Embedding(9, 4, "he_normal")
    inputs = keras.Input((6,), dtype="int32")
    logits = layers.Lambda(lambda h: ops.softmax(h @ ops.transpose(table.embeddings)), (6, 9))(table(inputs))

    def loss(y, p):
        return keras.losses.sparse_categorical_crossentropy(y, p) + 0.01 * ops.sum(table.embeddings**2)

    return Pattern(compiled(keras.Model(inputs, logits), loss), TOKENS, TOKENS[:, ::-1].copy())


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
def a_functional_subclass_whose_layer_refers_back_to_it():
    class Part(layers.Layer):
        def call(self, x):
            return x * self.owner().factor if hasattr(self, "owner") else x

    class Whole(keras.Model):
        def __init__(self):
            inputs, part = keras.Input((6,)), Part()
            super().__init__(inputs, layers.Dense(3, "softmax")(part(inputs)))
            self.factor, part.owner = 2.0, weakref.ref(self)

    return Pattern(compiled(Whole()))


@pattern
def a_loss_through_another_network():
    judge = network(3, 4, 2)
    return Pattern(stack((6,), loss=lambda y, p: ops.sum((judge(y) - judge(p)) ** 2, axis=1)), X, X[:, :3])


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
def own_loss_metric_schedule_and_optimizer():
    class Tempered(keras.Loss):
        def __init__(self, power):
            super().__init__()
            self.power = keras.Variable(power, trainable=False)

        def call(self, y, p):
            return keras.losses.sparse_categorical_crossentropy(y, p) ** self.power

    class Sure(keras.Metric):
        def __init__(self, least):
            super().__init__(name="sure")
            self.least, self.count = least, self.add_variable((), "zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.count.assign_add(ops.sum(ops.cast(y_pred > self.least[0], "float32")))

        def result(self):
            return self.count

    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (ops.cast(step, "float32") + 1)

    class Heavy(keras.Optimizer):
        def __init__(self, rate, mass):
            super().__init__(rate)
            self.mass, self.speeds = mass, []

        def build(self, variables):
            super().build(variables)
            self.speeds.extend(self.add_variable_from_reference(variable, "speed") for variable in variables)

        def update_step(self, gradient, variable, rate):
            speed = self.speeds[self._get_variable_index(variable)]
            self.assign(speed, speed * self.mass + gradient)
            self.assign_sub(variable, rate * speed)

    model = stack((6,), loss=Tempered(1.5), optimizer=Heavy(Falling(), 0.5), metrics=[Sure([0.5])])
    model.fit(X, Y, verbose=0, shuffle=False)
    return Pattern(model)


@pattern
def sample_weights_for_each_position():
    model = stack((None,), layers.Embedding(9, 3, mask_zero=True), dtype="int32")
    return Pattern(model, TOKENS, TOKENS % 3, np.abs(X))


@pattern
def class_weights():
    return Pattern(stack((6,)), options={"class_weight": {0: 3.0, 2: 0.25}})


@pattern
def endpoint_layer():
    class Endpoint(layers.Layer):
        def call(self, logits, targets):
            self.add_loss(ops.mean(keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)))
            return ops.softmax(logits)

    inputs = {"x": keras.Input((6,), name="x"), "target": keras.Input((), name="target")}
    model = keras.Model(inputs, Endpoint()(layers.Dense(3)(inputs["x"]), inputs["target"]))
    return Pattern(compiled(model, None), {"x": X, "target": Y}, None, warning="takes the `add_loss`")


@pattern
def own_compute_loss():
    class Penalised(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean((y_pred - x[:, :3]) ** 2)

    model = Penalised([keras.Input((6,)), layers.Dense(3, "softmax")])
    return Pattern(compiled(model), warning="takes the model's own `compute_loss`")


@pattern
def statistics_that_the_forward_pass_keeps():
    class Tracking(layers.Layer):
        def build(self, shape):
            self.centre, self.peak = (self.add_weight(shape[1:], "zeros", trainable=False) for _ in range(2))
            self.seen = self.add_weight((), "zeros", "int32", trainable=False)

        def call(self, x, training=False):
            shifted = (x - self.centre) / (1 + self.peak) + ops.cast(self.seen, "float32") / 100
            if training:
                self.centre.assign(0.5 * self.centre + 0.5 * ops.mean(x, axis=0))
                self.peak.assign(ops.maximum(self.peak, ops.max(x, axis=0)))
                self.seen.assign_add(ops.shape(x)[0])
            return shifted

    return Pattern(stack((6,), layers.Dense(4), Tracking()))


@pattern
def in_batch_negatives():
    def contrast(target, embedding):
        return ops.logsumexp(embedding @ ops.transpose(target), axis=1) - ops.sum(embedding * target, axis=1)

    model = compiled(keras.Sequential([keras.Input((6,)), layers.Dense(6)]), contrast)
    return Pattern(model, X, X, warning="'contrast' looks at other rows.*combined batch", differs=True)


@pattern
def a_layer_that_centres_its_batch():
    centre = layers.Lambda(lambda x: x - ops.mean(x, axis=0), name="centre")
    return Pattern(stack((6,), layers.Dense(4), centre), warning="'centre' looks at other rows", differs=True)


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
    return Pattern(model, X, None, warning="`train_step` of Summing .* no mean over rows", differs=True)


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


@pattern
def a_deep_application():
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=3)
    for layer in model.layers[:-1]:
        layer.trainable = False
    return Pattern(compiled(model), normal(32, 32, 3))
