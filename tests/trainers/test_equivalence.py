"""AllReduce against Keras's own `fit` on the combined batches."""

from functools import cache
from itertools import product

import keras
import numpy as np
import pytest
from keras import layers, losses, optimizers

from distkeras import Trainer
from tests.support import assert_same_weights, blobs, classifier, distance, frame, slow_except

COMBINED, EPOCHS = 12, 2  # 50 rows: the last batch has 2, so one of three workers has none
X, Y = blobs()
WEIGHTS = np.random.default_rng(1).uniform(0, 3, len(X)).astype("float32") * (np.arange(len(X)) % 5 > 0)
TOKENS = np.random.default_rng(2).integers(1, 7, (50, 6)) * (np.arange(6) < (np.arange(50) ** 2 % 7)[:, None])


def sgd(**options):
    return optimizers.SGD(0.1, **options)  # unlike Adam, it shows a wrong scale of the gradient


def plain(optimizer, hidden=None):
    return lambda: (classifier(optimizer(), hidden), X, Y, None)


def reduced(reduction):
    def make():
        loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
        penalty = None if reduction == "none" else "l2"  # Keras cannot add a penalty to an unreduced loss
        model = classifier(optimizers.SGD(0.02), lambda: [layers.Dense(5, kernel_regularizer=penalty)], loss)
        return model, X, Y, WEIGHTS

    return make


def masked(loss="sparse_categorical_crossentropy", mask_zero=True, weights=None, optimizer=sgd):
    def make():
        keras.utils.set_random_seed(1)
        stack = [layers.Embedding(7, 4, mask_zero=mask_zero), layers.Dense(7, "softmax", kernel_regularizer="l2")]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack])
        model.compile(optimizer(), loss)
        return model, TOKENS, TOKENS[:, ::-1].copy(), weights

    return make


def excluding():
    optimizer = optimizers.AdamW(0.01, weight_decay=2.0)
    model = classifier(optimizer)
    optimizer.exclude_from_weight_decay(var_list=[model.layers[0].kernel], var_names=["bias"])
    return model, X, Y, None


class Unused(layers.Layer):
    def build(self, shape):
        self.idle = self.add_weight((3,), "ones")

    def call(self, x):
        return x


def multi_optimizer():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd(), {".*bias": optimizers.Adam(0.05)}))


COMMON = {
    "momentum": plain(lambda: sgd(momentum=0.9)),
    "adam": plain(lambda: optimizers.Adam(0.01)),
    "adamw": plain(lambda: optimizers.AdamW(0.01, weight_decay=0.5)),
    "schedule": plain(lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.3, 2, 0.5))),
    "clipnorm": plain(lambda: sgd(clipnorm=0.1)),
    "global_clipnorm": plain(lambda: sgd(global_clipnorm=0.1)),
    "lamb": plain(lambda: optimizers.Lamb(0.01)),
    "constraints": plain(sgd, lambda: [layers.Dense(5, kernel_constraint=keras.constraints.MaxNorm(0.5))]),
    "regularizers": plain(
        sgd,
        lambda: [layers.Dense(5, kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02), activity_regularizer="l2")],
    ),
    "frozen": plain(sgd, lambda: [layers.Dense(5, trainable=False), layers.Dense(5)]),
    "masked": masked(),
    "masked with adam": masked(optimizer=lambda: optimizers.Adam(0.01)),
    **{name: reduced(name) for name in ("sum", "sum_over_batch_size", "mean", "mean_with_sample_weight", "none")},
}
RARER = {
    **{
        name: plain(getattr(optimizers, name))
        for name in ("RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl", "Lion", "Adafactor", "Muon")
        if hasattr(optimizers, name)
    },
    "amsgrad": plain(lambda: optimizers.Adam(0.01, amsgrad=True)),
    "clipvalue": plain(lambda: sgd(clipvalue=0.02)),
    "ema": plain(lambda: sgd(use_ema=True, ema_momentum=0.7)),
    "accumulation": plain(lambda: sgd(gradient_accumulation_steps=3)),
    "loss scale": plain(lambda: optimizers.LossScaleOptimizer(sgd(), dynamic_growth_steps=3)),
    "fixed loss scale": plain(lambda: sgd(loss_scale_factor=64.0)),
    **({"multi-optimizer": plain(multi_optimizer)} if hasattr(optimizers, "MultiOptimizer") else {}),
    "decay exclusions": excluding,
    "no gradient": plain(lambda: optimizers.AdamW(0.01, weight_decay=2.0), lambda: [Unused()]),
    "fused slices": plain(lambda: optimizers.Adam(epsilon=1e-3), lambda: [layers.Dense(400), layers.Dense(400)]),
    "ignored class": masked(losses.SparseCategoricalCrossentropy(ignore_class=0), mask_zero=False),
    "mask and weights": masked(
        losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"), True, WEIGHTS[:, None] * np.ones(6)
    ),
    "embedding with clipnorm": masked(optimizer=lambda: sgd(clipnorm=0.01)),
    "xla": lambda: (classifier(sgd(), jit_compile=True), X, Y, None),
    "eager": lambda: (classifier(sgd(), run_eagerly=True), X, Y, None),
}
CASES = COMMON | RARER
QUICK = ["sum", "loss scale", "ema"]  # the zoo has momentum, schedules, constraints and regularizers too


@cache
def fitted(case):
    model, x, y, weights = CASES[case]()
    history = model.fit(x, y, sample_weight=weights, batch_size=COMBINED, epochs=EPOCHS, shuffle=False, verbose=0)
    return model, history.history


def check(case, start, trained, trainer):
    expected, logs = fitted(case)
    assert distance(start, expected) > 5e-6, "the case must move the weights"
    assert_same_weights(trained, expected)
    for own, wanted in zip(trained.optimizer.variables, expected.optimizer.variables, strict=True):
        np.testing.assert_allclose(own.numpy(), wanted.numpy(), atol=1e-5, rtol=1e-4, err_msg=own.path)
    for name, values in logs.items():
        np.testing.assert_allclose(trainer.history.epochs[name], values, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("case", "workers"), [("adam", 3), ("clipnorm", 1), ("masked with adam", 3), ("mean_with_sample_weight", 2)]
)
@pytest.mark.contract
def test_spark_gives_the_weights_the_optimizer_state_and_the_logs_of_keras(spark, case, workers):
    """With a sliced optimizer, a whole one, the rows of an embedding, and divisors that must be exchanged."""
    model, x, y, weights = CASES[case]()
    weight_col = None if weights is None else "weight"
    trainer = Trainer(
        model, num_workers=workers, batch_size=COMBINED // workers, num_epoch=EPOCHS, weight_col=weight_col
    )
    check(case, model, trainer.train(frame(spark, x, y, weight=weights), shuffle=False), trainer)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("case", "workers"),
    slow_except([*product(CASES, [3]), *product(COMMON, [1, 2])], *product(QUICK, [3])),
)
def test_so_does_every_optimizer_and_loss_in_the_simulator(case, workers):
    model, *data = CASES[case]()
    trainer = Trainer(model, num_workers=workers, batch_size=COMBINED // workers, num_epoch=EPOCHS)
    check(case, model, trainer.simulate(data, shuffle=False), trainer)


def test_training_goes_on_from_the_optimizer_state_as_a_second_fit_does():
    model = CASES["adam"]()[0]
    for workers in (2, 3):
        model = Trainer(model, num_workers=workers, batch_size=COMBINED // workers).simulate((X, Y), shuffle=False)
    assert_same_weights(model, fitted("adam")[0])


def test_class_weights_count_as_in_keras():
    model, weights = classifier(sgd()), {0: 3.0, 2: 0.25}
    trained = Trainer(model, num_workers=3, batch_size=4, class_weight=weights).simulate((X, Y), shuffle=False)
    model.fit(X, Y, class_weight=weights, batch_size=COMBINED, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


def test_several_inputs_and_outputs_are_bound_by_name(spark):
    keras.utils.set_random_seed(1)
    inputs = {"left": keras.Input((3,), name="left"), "right": keras.Input((1,), name="right")}
    hidden = layers.Dense(5)(layers.Concatenate()([inputs["left"], inputs["right"]]))
    model = keras.Model(inputs, [layers.Dense(3, "softmax", name="kind")(hidden), layers.Dense(1, name="size")(hidden)])
    model.compile(sgd(), ["sparse_categorical_crossentropy", losses.MeanSquaredError(reduction="sum")], [1.0, 0.02])
    trainer = Trainer(
        model,
        num_workers=3,
        batch_size=4,
        features_col={"right": "b", "left": "a"},
        label_col={"size": "s", "kind": "k"},
    )
    trained = trainer.train(frame(spark, a=X[:, :3], b=X[:, 3], k=Y, s=WEIGHTS), shuffle=False)
    model.fit({"left": X[:, :3], "right": X[:, 3:]}, [Y, WEIGHTS], batch_size=COMBINED, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


def test_a_loss_that_gives_one_number_for_a_batch_gets_the_combined_batch():
    model = classifier(sgd(), loss=lambda y, p: keras.ops.max(losses.sparse_categorical_crossentropy(y, p)))
    trained = Trainer(model, num_workers=3, batch_size=4).simulate((X, Y), shuffle=False)
    model.fit(X, Y, batch_size=COMBINED, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
