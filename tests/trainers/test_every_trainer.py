"""One suite for all trainers. It takes in every name of `trainers.__all__`; other options are rows of `TRAINERS`."""

import inspect
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import trainers
from distkeras.staleness import Rule, Update
from distkeras.trainers.asynchronous import AsynchronousTrainer
from tests.support import assert_same_weights, blobs, classifier, distance, frame, redis_children, slow_except


class Halving(Rule):
    def apply(self, commit):
        return Update(commit.centre + commit.delta / 2, scale=0.5)


TRAINERS = {name: getattr(trainers, name) for name in trainers.__all__} | {
    "Asynchronous": partial(trainers.Asynchronous, rule=Halving()),
    "EnsembleTrainer": partial(trainers.EnsembleTrainer, num_ensembles=1),
    "DOWNPOUR with Adagrad": partial(trainers.DOWNPOUR, adagrad_rate=0.1),
    "AveragingTrainer by epoch": partial(trainers.AveragingTrainer, communication_window="epoch"),
}
MUCH_LIKE_ANOTHER = {
    "ADAG",
    "AGN",
    "AEASGD",
    "DynSGD",
    "DOWNPOUR",
    "Asynchronous",
    "EnsembleTrainer",
    "AveragingTrainer",
}
MUCH_LIKE_ANOTHER |= {"DOWNPOUR with Adagrad", "AveragingTrainer by epoch"}
every_trainer = pytest.mark.parametrize("name", TRAINERS)


def make(name, model, workers=2, **options):
    return TRAINERS[name](model, num_workers=1 if name == "SingleTrainer" else workers, seed=0, **options)


def only(result):
    return result[0] if isinstance(result, list) else result


class Counter(layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight((), "zeros", "int64", trainable=False)
        self.constant = self.add_weight((3,), keras.initializers.Constant(0.1), trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        return x


@pytest.mark.parametrize("name", slow_except(TRAINERS, "ADAG"))
@pytest.mark.contract
def test_a_whole_run_on_spark(spark, name):
    history = whole_run(
        name, lambda trainer, *data: trainer.train(frame(spark, *data[0]), validation=frame(spark, *data[1]))
    )
    assert (history.workers["peak_memory"] > 10**8).all()
    assert not redis_children()


@pytest.mark.parametrize("name", slow_except(TRAINERS, *(TRAINERS.keys() - MUCH_LIKE_ANOTHER)))
@pytest.mark.contract
@pytest.mark.beyond_core
def test_a_whole_run_in_the_simulator(name):
    history = whole_run(name, lambda trainer, data, validation: trainer.simulate(data, validation=validation))
    assert history.events.empty


def whole_run(name, train):
    (x, y), (held_x, held_y) = blobs(601), blobs(100, seed=1)
    x, held_x = 3 * x + 5, 3 * held_x + 5

    def hidden():
        frozen = layers.Dense(4, kernel_initializer="orthogonal", trainable=False)
        return [layers.BatchNormalization(momentum=0.9), Counter(), frozen, layers.Dense(8)]

    model = classifier(keras.optimizers.Adam(0.01), hidden)
    before, epochs_seen = model.get_weights(), []
    seeing = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs_seen.append(epoch))
    trainer = make(name, model, batch_size=16, num_epoch=5, validation_every=400, callbacks=[seeing])
    trained = only(train(trainer, (x, y), (held_x, held_y)))

    # The model: new, compiled as the user's, and trained.
    assert trained is not model
    assert all(np.array_equal(a, b) for a, b in zip(model.get_weights(), before, strict=True))
    assert not model.optimizer.built
    assert trained.optimizer.get_config() == model.optimizer.get_config()
    assert int(trained.optimizer.iterations) > 0
    loss, accuracy = trained.evaluate(held_x, held_y, verbose=0)
    assert accuracy > 0.75

    # Moving state is averaged; frozen and integer state is exact.
    normalization, counter, frozen = trained.layers[:3]
    np.testing.assert_allclose(normalization.moving_mean.numpy(), x.mean(axis=0), atol=0.6)
    np.testing.assert_allclose(normalization.moving_variance.numpy(), x.var(axis=0), rtol=0.3)
    assert np.array_equal(frozen.kernel.numpy(), model.layers[2].kernel.numpy())
    assert np.array_equal(counter.constant.numpy(), model.layers[1].constant.numpy())
    steps = trainer.history.workers["steps"]
    assert int(counter.steps) in {*steps, round(steps.mean())}  # a centre has the mean of the workers' counts

    history = trainer.history
    assert epochs_seen == [0, 1, 2, 3, 4]
    assert list(history.epochs.columns[:7]) == [
        "epoch",
        "seconds",
        "rows",
        "loss",
        "accuracy",
        "val_loss",
        "val_accuracy",
    ]
    assert list(history.epochs["rows"]) == [601] * 5
    assert history.epochs["val_loss"].iloc[-1] == pytest.approx(loss, rel=1e-5)
    assert history.validations["rows"].is_monotonic_increasing
    assert history.validations["rows"].iloc[-1] == history.workers["rows"].sum() == 5 * 601
    assert history.commits["rows"].sum() == (5 * 601 if isinstance(trainer, AsynchronousTrainer) else 0)
    assert set(history.events["kind"]) <= {"straggler", "queueing"}, "only these follow the machine's load"
    return history


@pytest.mark.parametrize("name", slow_except(TRAINERS, "AllReduce", "SingleTrainer", "DiLoCo", "Forecast"))
def test_data_smaller_than_one_window_still_trains(name):
    model = classifier("sgd")
    trainer = make(name, model, workers=4, batch_size=8, num_epoch=2)
    assert distance(only(trainer.simulate(blobs(3))), model) > 1e-5
    assert list(trainer.history.epochs["rows"]) == [3, 3]
    assert np.isfinite(trainer.history.epochs["loss"]).all()


@every_trainer
def test_options_show_in_the_signature_and_the_help(name):
    kind = getattr(TRAINERS[name], "func", TRAINERS[name])
    parameters = list(inspect.signature(kind).parameters.values())
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == [
        "keras_model",
        "worker_optimizer",
        "loss",
        "metrics",
    ]
    assert {"num_workers", "batch_size", "callbacks", "cluster"} < {p.name for p in parameters}
    assert [p.name for p in parameters if p.name not in kind.__doc__.partition("Args:")[2]] == []


@pytest.mark.parametrize(
    "name",
    slow_except(["SingleTrainer", "AveragingTrainer", "DiLoCo", "DOWNPOUR", "DynSGD", "Forecast"], "SingleTrainer"),
)
def test_one_worker_gives_the_weights_of_keras(spark, name):
    model, (x, y) = classifier(keras.optimizers.Adam(0.01)), blobs()
    trained = make(name, model, workers=1, batch_size=4, num_epoch=2).train(frame(spark, x, y), shuffle=False)
    model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
    assert int(trained.optimizer.iterations) == 26


def with_ema():
    return classifier(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9))


@pytest.mark.parametrize("name", slow_except(["SingleTrainer", "DOWNPOUR", "DiLoCo", "Forecast"], "DOWNPOUR"))
def test_the_moving_average_of_a_worker_whose_weights_are_the_models_is_returned_as_by_keras(name):
    model = with_ema()
    trained = make(name, model, workers=1, batch_size=4).simulate(blobs(), shuffle=False)
    model.fit(*blobs(), batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


@pytest.mark.parametrize("name", ["AllReduce", "DOWNPOUR"])
def test_a_batch_far_larger_than_the_data_costs_no_memory(name):
    model = classifier("sgd")
    trainer = make(name, model, workers=1, batch_size=10**30)
    trained = trainer.simulate(blobs(), validation=blobs(9))
    model.fit(*blobs(), batch_size=50, verbose=0)
    assert_same_weights(trained, model)


class Doubling(keras.Model):
    """Unbuilt, with a step of its own that reports a loss without tracking it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        self.dense.kernel.assign(self.dense.kernel * 2)
        return {"loss": keras.ops.ones(()) * 7}


@pytest.mark.parametrize("name", ["AllReduce", "SingleTrainer", "AveragingTrainer", "DOWNPOUR"])
def test_a_train_step_of_the_users_is_honoured(name):
    trainer = make(name, Doubling(), workers=1, worker_optimizer="sgd", loss="mse", batch_size=10)
    assert trainer.simulate(blobs()).dense.kernel.numpy().tolist() == [[32]] * 4
    assert list(trainer.history.epochs["loss"]) == [7]
