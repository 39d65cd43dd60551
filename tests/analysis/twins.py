"""Trainers that differ in one thing. Each function makes one of a pair, for `second` False or True."""

import enum
import functools
import os
import re
import sys
import types
from collections import namedtuple
from dataclasses import dataclass

import keras
import numpy as np
import pandas as pd
from keras import callbacks, layers, ops, optimizers

from distkeras import ClusterOptions, SimulatedCluster, Trainer
from distkeras.analysis.results.key import DRAWN, Key, Task
from distkeras.analysis.start import FirstWeights
from distkeras.staleness import Rule, Update
from distkeras.trainers import DOWNPOUR, Asynchronous, DynSGD
from tests.support import BACKEND, blobs

TASK = Task(blobs(), 0.2, SimulatedCluster())
PAIRS = {}


def parts_of(trainer):
    """The key, but for the random weights, which a results folder would supply."""
    weights = FirstWeights.of(trainer.keras_model)
    key = Key.of(trainer, weights.values, weights.drawn, TASK)
    assert not key.doubts
    return {part: digest for part, digest in key.parts.items() if part != DRAWN} | {"drawn": weights.architecture}


def stack(*hidden, optimizer="sgd", loss="mse", **options):
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, loss, **options)
    return model


def trainer(*hidden, **options):
    return Trainer(stack(*hidden), num_workers=2, **options)


def compiled(**options):
    return Trainer(stack(**options), num_workers=2)


def defined(source, module="__main__", **names):
    """What a notebook's cell defines."""
    space = {"__name__": module, "keras": keras, "ops": ops, "np": np, **names}
    exec(source, space)
    return types.SimpleNamespace(**space)


def module_of(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def pair(function):
    PAIRS[function.__name__.replace("_", " ")] = function
    return function


def shifted(columns, by=0):
    return {**columns, "features": columns["features"] + by}


class Damping(Rule):
    def __init__(self, *factors):
        self._factors = factors

    def apply(self, commit):
        return Update(commit.centre + self._factors[0] * commit.delta)


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self._settings = {"factor": [factor]}
        self.dense = layers.Dense(2, name=f"{self.name}_inner")

    def call(self, x):
        return self.dense(x) * self._settings["factor"][0]


@dataclass(frozen=True, slots=True)
class Settings:
    by: float


class Mode(enum.Enum):
    ADD = 1
    TAKE = 2


def holding(value):
    return trainer(augment=lambda columns: shifted(columns, value))


PAIRS |= {
    "regularizer": lambda second: trainer(layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.1 + second))),
    "constraint": lambda second: trainer(layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(1 + second))),
    "initializer": lambda second: trainer(layers.Dense(2, kernel_initializer=["he_normal", "he_uniform"][second])),
    "initializer's seed": lambda second: trainer(
        layers.Dense(2, kernel_initializer=keras.initializers.HeNormal(int(second)))
    ),
    "activation": lambda second: trainer(layers.Dense(2, ["relu", "gelu"][second])),
    "dropout": lambda second: trainer(layers.Dropout(0.1 + second / 2)),
    "frozen": lambda second: trainer(layers.Dense(2, trainable=second), layers.BatchNormalization()),
    "precision": lambda second: trainer(layers.Dense(2, dtype=["float32", "mixed_bfloat16"][second])),
    "normalization": lambda second: trainer(layers.Normalization(mean=float(second), variance=1.0)),
    "lambda layer": lambda second: trainer(layers.Lambda([lambda x: x + 1, lambda x: x - 1][second])),
    "private attribute of a layer": lambda second: trainer(Scale(1 + second)),
    "recurrent": lambda second: trainer(
        layers.Reshape((2, 2)), layers.Bidirectional(layers.LSTM(2), merge_mode=["sum", "mul"][second])
    ),
    "learning rate": lambda second: compiled(optimizer=optimizers.Adam(0.1 + second)),
    "clipping": lambda second: compiled(optimizer=optimizers.Adam(clipnorm=1.0 + second)),
    "schedule": lambda second: compiled(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9 + second))),
    "loss's argument": lambda second: compiled(loss=keras.losses.Huber(1.0 + second)),
    "loss weights": lambda second: compiled(loss_weights=[1.0 + second]),
    "metric's argument": lambda second: compiled(metrics=[keras.metrics.AUC(curve=["ROC", "PR"][second])]),
    "weighted metrics": lambda second: compiled(weighted_metrics=[["mae"], ["mse"]][second]),
    "worker's optimizer": lambda second: trainer(worker_optimizer=optimizers.SGD(momentum=second / 2)),
    "trainer's loss": lambda second: trainer(loss=lambda y, p: ops.abs(y - p) ** (1 + second)),
    "class weights": lambda second: trainer(class_weight={0: 1.0, 1: 1.0 + second}),
    "epochs": lambda second: trainer(num_epoch=1 + second),
    "steps per epoch": lambda second: trainer(steps_per_epoch=1 + second),
    "kind of batch": lambda second: trainer(**{["batch_size", "global_batch_size"][second]: 32}),
    "shards": lambda second: trainer(cluster=ClusterOptions(shard_bytes=64 + second)),
    "kind of trainer": lambda second: [DOWNPOUR, DynSGD][second](stack(), num_workers=2),
    "staleness control": lambda second: DOWNPOUR(stack(), num_workers=2, staleness_control=second),
    "rule": lambda second: Asynchronous(stack(), num_workers=2, rule=Damping(0.5 + second)),
    "callback's argument": lambda second: trainer(callbacks=[callbacks.EarlyStopping(patience=1 + second)]),
    "callback's function": lambda second: trainer(callbacks=[callbacks.LearningRateScheduler(lambda _: 0.1 + second)]),
    "lambda callback": lambda second: trainer(callbacks=[callbacks.LambdaCallback(on_epoch_end=lambda *_: second)]),
    "partial": lambda second: trainer(augment=functools.partial(shifted, by=int(second))),
    "named partial": lambda second: trainer(augment=functools.wraps(shifted)(functools.partial(shifted, by=second))),
    "default": lambda second: trainer(preprocess=lambda columns, by=int(second): shifted(columns, by)),
    "method": lambda second: holding(Damping(second).apply),
    "array": lambda second: holding(np.where(np.arange(5000) == 2500, second, 0)),
    "shape of an array": lambda second: holding(np.zeros([(2, 3), (3, 2)][second])),
    "long list": lambda second: holding([*range(2000), second]),
    "set": lambda second: holding({"north", "south", "east", ("west", second)}),
    "order of a dict": lambda second: holding(dict.fromkeys(["ab", "ba"][second])),
    "data class": lambda second: holding(Settings(float(second))),
    "enum": lambda second: holding(list(Mode)[second]),
    "named tuple": lambda second: holding(namedtuple("Pair", ["a b", "b a"][second])(1, 2)),
    "pattern": lambda second: holding(re.compile("ab"[second])),
    "pandas": lambda second: holding(pd.DataFrame({"word": ["a", "bc"[second]], "count": [1, 2]})),
    "generator": lambda second: holding((np.random.default_rng(int(second)), np.random.normal)),
    "cached function": lambda second: holding(functools.cache(lambda: second)),
    "library's function": lambda second: holding([np.sin, np.cos][second]),
    "tensor": lambda second: holding(ops.convert_to_tensor([float(second)])),
    "outer variable": lambda second: holding(keras.Variable(float(second))),
    "global": lambda second: trainer(augment=defined("def f(c): return g(c)\ndef g(c): return K", K=second).f),
    "global in a comprehension": lambda second: trainer(augment=defined("f = lambda c: [K for _ in c]", K=second).f),
    "body of a helper": lambda second: trainer(augment=defined(f"def f(c): return g(c)\ng = lambda c: {second}").f),
    "attribute of a module": lambda second: trainer(
        augment=defined("f = lambda c: twin.K", twin=module_of("twin", f"K = {second}\nunused = object()")).f
    ),
    "attribute by a computed name": lambda second: trainer(
        augment=defined("f = lambda c: getattr(twin, 'k'.upper())", twin=module_of("twin", f"K = {second}")).f
    ),
    "import in a function": lambda second: module_of("twin", f"def g(): return {second}")
    and trainer(augment=defined("def f(c):\n from twin import g\n return g()").f),
}  # fmt: skip


@pair
def code_of_a_layer(second):
    return trainer(defined(f"class Own(keras.Layer):\n def call(self, x): return x {'+-'[second]} 1").Own())


@pair
def attribute_of_a_base_class(second):
    source = f"class Base(keras.Layer):\n K = {int(second)}\nclass Own(Base):\n def call(self, x): return x + self.K"
    return trainer(defined(source).Own())


@pair
def own_step_of_a_model_that_is_not_built(second):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(1)

        def call(self, x):
            return self.inner(x)

        def train_step(self, *arguments):
            return super().train_step(*arguments) if second else {}

    return Trainer(Own(), "sgd", "mse", num_workers=2)


@pair
def registered_loss(second):
    keras.saving.get_custom_objects()["twins>loss"] = lambda y, p: ops.abs(y - p) * (1 + second)
    return compiled(loss="twins>loss")


@pair
def variable_of_the_environment(second):
    os.environ["TWINS_SHIFT"] = str(int(second))
    return trainer(augment=lambda columns: shifted(columns, int(os.environ["TWINS_SHIFT"])))


@pair
def wiring(second):
    x = keras.Input((4,))
    a, b = layers.Dense(4)(x), layers.Dense(4, "relu")(x)
    return Trainer(keras.Model(x, ops.subtract(*((a, b) if second else (b, a)))), "sgd", "mse", num_workers=2)


@pair
def argument_of_a_call(second):
    x = keras.Input((2, 2))
    y = layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x, use_causal_mask=second)
    return Trainer(keras.Model(x, layers.Conv1D(1, 1)(y)), "sgd", "mse", num_workers=2)


@pair
def shared_layer(second):
    x, one = keras.Input((4,)), layers.Dense(4)
    return Trainer(keras.Model(x, (one if second else layers.Dense(4))(one(x))), "sgd", "mse", num_workers=2)


@pair
def two_outputs(second):
    x = keras.Input((4,))
    model = keras.Model(x, [layers.Dense(1)(x), layers.Dense(1)(x)])
    model.compile("sgd", ["mse", "mae"][:: 1 if second else -1], metrics=[["mae"], [keras.metrics.AUC()]])
    return Trainer(model, num_workers=2)


@pair
def loaded_weights(second):
    made = trainer()
    made.keras_model.weights[0].assign(np.full((4, 1), float(second)))
    return made


@pair
def state_of_the_optimizer(second):
    made = compiled(optimizer="adam")
    made.keras_model.optimizer.build(made.keras_model.trainable_variables)
    made.keras_model.optimizer.variables[-1].assign([float(second)])
    return made


@pair
def weight_spared_from_decay(second):
    made = compiled(optimizer=optimizers.AdamW())
    made.keras_model.optimizer.exclude_from_weight_decay([made.keras_model.weights[second]], ["gamma", "beta", "scale"])
    return made


@pair
def layer_that_a_callback_holds(second):
    model = stack(layers.Dense(4), layers.Dense(4))
    layer = model.layers[second]
    freeze = callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(layer, "trainable", False))
    return Trainer(model, num_workers=2, callbacks=[freeze])


@pair
def layer_that_a_callback_names(second):
    model = stack(*(layers.Dense(4, name=name) for name in ["dense_7000", "dense_8000"][:: 1 if second else -1]))
    freeze = callbacks.LambdaCallback(on_epoch_end=lambda *_: model.get_layer("dense_7000").bias.assign([0.0] * 4))
    return Trainer(model, num_workers=2, callbacks=[freeze])


@pair
def metric_that_a_callback_watches(second):
    model = stack(metrics=[keras.metrics.AUC(name=["auc", "auc_1"][second])])
    return Trainer(model, num_workers=2, callbacks=[callbacks.EarlyStopping("val_auc")])


if BACKEND == "tensorflow":
    import tensorflow as tf

    @pair
    def adapted_vocabulary(second):
        lookup = layers.IntegerLookup(output_mode="multi_hot")
        lookup.adapt(np.array([*range(50), 50 + second]))
        return trainer(lookup)

    @pair
    def traced_function(second):
        function = tf.function(lambda x: tf.nn.relu(x) + float(second))
        return trainer(layers.Lambda(lambda x: function(x), output_shape=(4,)))

    @pair
    def custom_gradient(second):
        function = tf.custom_gradient(lambda x: (x, lambda gradient: gradient * float(second)))
        return trainer(layers.Lambda(function, output_shape=(4,)))
