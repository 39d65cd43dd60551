"""The steps that Keras's guides write for JAX: they take the state, and return it."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import layers, ops

from tests.zoo.pattern import Pattern, X, compiled, network, pattern, sgd, stack


def stepping(reduce=jnp.mean):
    class Stepping(keras.Sequential):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.tracker = keras.metrics.Mean(name="loss")

        @property
        def metrics(self):
            return [self.tracker]

        def train_step(self, state, data):
            (trainable, others, optimizer, metrics), (x, y) = state, data

            def loss_of(trainable):
                predicted, updated = self.stateless_call(trainable, others, x, training=True)
                return reduce(keras.losses.sparse_categorical_crossentropy(y, predicted)), updated

            (loss, updated), gradients = jax.value_and_grad(loss_of, has_aux=True)(trainable)
            trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
            metrics = self.tracker.stateless_update_state(metrics, loss)
            return {"loss": self.tracker.stateless_result(metrics)}, (trainable, updated, optimizer, metrics)

    return Stepping([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(3, "softmax")])


@pattern
def own_step():
    return Pattern(compiled(stepping(), None, sgd(momentum=0.5)))


@pattern
def own_step_run_eagerly():
    return Pattern(compiled(stepping(), None, run_eagerly=True))


@pattern
def own_step_that_sums_its_loss():
    model = compiled(stepping(jnp.sum), None, sgd(0.01))
    return Pattern(model)


@pattern
def gan():
    class Adversaries(keras.Model):
        """`fit` carries one optimizer's state along, so that one steps both networks."""

        def __init__(self):
            super().__init__()
            self.generator, self.critic = network(2, 4, 6), network(6, 4, 1)

        def call(self, real):
            return self.critic(real), self.critic(self.generator(ops.sin(50 * real[:, :2])))

        def train_step(self, state, real):
            trainable, others, optimizer, metrics = state
            logs, first = {}, len(self.generator.weights)

            def loss_of(trainable, name):
                (true, fake), _ = self.stateless_call(trainable, others, real)
                return jnp.mean(ops.softplus(-fake) if name == "g_loss" else ops.softplus(-true) + ops.softplus(fake))

            for name in ("d_loss", "g_loss"):
                logs[name], gradients = jax.value_and_grad(loss_of)(trainable, name)
                gradients = [each * ((i < first) == (name == "g_loss")) for i, each in enumerate(gradients)]
                trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
            return logs, (trainable, others, optimizer, metrics)

    model = Adversaries()
    model(X)
    return Pattern(compiled(model, None), X, None)


@pattern
def a_jitted_function_with_its_own_gradient():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvps(lambda tangent, result, x: tangent)
    return Pattern(stack((6,), layers.Dense(4), layers.Lambda(jax.jit(lambda x: rounded(x) * jnp.array(0.5)))))


@pattern
def a_jax_layer():
    def call(params, inputs):
        return jnp.tanh(inputs @ params["kernel"])

    kernel = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
    return Pattern(stack((6,), layers.JaxLayer(call, params={"kernel": kernel})))


@pattern
def without_jit():
    return Pattern(stack((6,), layers.Dense(4), jit_compile=False))
