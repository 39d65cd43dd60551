"""The steps that Keras's guides write for PyTorch, and its own modules as layers."""

import keras
import torch
from keras import layers, ops

from tests.zoo.pattern import Pattern, X, compiled, network, pattern, sgd, stack


def descend(optimizer, part, loss):
    part.zero_grad()
    loss.backward()
    with torch.no_grad():
        optimizer.apply([weight.value.grad for weight in part.trainable_weights], part.trainable_weights)
    return loss


def stepping(reduce=torch.mean):
    class Stepping(keras.Sequential):
        def train_step(self, data):
            losses = keras.losses.sparse_categorical_crossentropy(data[1], self(data[0], training=True))
            return {"loss": descend(self.optimizer, self, reduce(losses))}

    return Stepping([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(3, "softmax")])


@pattern
def own_step():
    return Pattern(compiled(stepping(), None, sgd(momentum=0.5)))


@pattern
def own_step_that_sums_its_loss():
    model = compiled(stepping(torch.sum), None, sgd(0.01))
    return Pattern(model)


@pattern
def gan():
    class Adversaries(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic, self.built = network(2, 4, 6), network(6, 4, 1), True

        def compile(self, *optimizers):
            super().compile()
            self.critic_optimizer, self.generator_optimizer = optimizers

        def train_step(self, real):
            def fake():
                return self.critic(self.generator(ops.sin(50 * real[:, :2])))

            d = descend(
                self.critic_optimizer, self.critic, (ops.softplus(-self.critic(real)) + ops.softplus(fake())).mean()
            )
            g = descend(self.generator_optimizer, self.generator, ops.softplus(-fake()).mean())
            return {"d_loss": d, "g_loss": g}

    model = Adversaries()
    model.compile(keras.optimizers.Adam(0.01), sgd(momentum=0.5))
    return Pattern(model, X, None)


@pattern
def torch_modules_as_layers():
    class Hybrid(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.ReLU(inplace=True), torch.nn.LayerNorm(4))
            self.head = layers.Dense(3, "softmax")

        def call(self, x):
            return self.head(self.body(x))

    model = Hybrid()
    model(X)
    return Pattern(compiled(model))


@pattern
def a_weight_that_only_some_batches_use():
    class Rare(layers.Layer):
        def build(self, shape):
            self.shift = self.add_weight(shape[1:], "ones")

        def call(self, x):
            is_rare = x[:, :1] == float(X[10, 0])
            return x + is_rare * self.shift if is_rare.any() else x

        def compute_output_shape(self, shape):
            return shape

    return Pattern(stack((6,), Rare(), optimizer=sgd(momentum=0.9)))


@pattern
def compiled_by_torch():
    return Pattern(stack((6,), layers.Dense(4, "tanh"), jit_compile=True))
