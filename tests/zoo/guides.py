"""The ways in which Keras's guides and examples extend it. The classes are local, so they travel as a notebook's do."""

import weakref

import keras
import numpy as np
from keras import layers, ops

from tests.zoo.pattern import (
    SPARSE,
    TOKENS,
    Pattern,
    X,
    Y,
    compiled,
    graph,
    integers,
    network,
    normal,
    pattern,
    stack,
)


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
            return self.squash(ops.multiply(self.blocks["body"][0](x), self.gains))

    return Pattern(compiled(Wrapped(network(6, 3), ops.softmax)))


@pattern
def a_model_that_is_not_built():
    seed = 1 if keras.__version__.startswith("3.9.") else None  # which does not record that it has been seeded
    kinds = [(4, "tanh"), (3, "softmax")]
    dense = [layers.Dense(*kind, kernel_initializer=keras.initializers.GlorotUniform(seed)) for kind in kinds]
    return Pattern(compiled(keras.Sequential(dense)))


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
            return self.count.value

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
    return Pattern(compiled(model, None), {"x": X, "target": Y}, None)


@pattern
def own_compute_loss():
    class Penalised(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean((y_pred - x[:, :3]) ** 2)

    model = Penalised([keras.Input((6,)), layers.Dense(3, "softmax")])
    return Pattern(compiled(model))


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
    return Pattern(model, X, X)


@pattern
def a_layer_that_centres_its_batch():
    centre = layers.Lambda(lambda x: x - ops.mean(x, axis=0), name="centre")
    return Pattern(stack((6,), layers.Dense(4), centre), warning="'centre', or an operation just before it, looks at")


@pattern
def a_deep_application():
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=3)
    for layer in model.layers[:-1]:
        layer.trainable = False
    return Pattern(compiled(model), normal(32, 32, 3))
