"""State that is no trainable weight, and `use_ema`, under the trainers whose workers step apart."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from distkeras import ClusterOptions, DistKerasError
from distkeras.errors import ModelError
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import AGN, DOWNPOUR, EAMSGD, AveragingTrainer, DiLoCo, Forecast
from tests.checkpoints.test_resuming import crash_after  # noqa: F401
from tests.support import assert_same_weights, blobs, classifier, on_tensorflow, slow_except, tf
from tests.zoo.test_zoo import fitted, made

X, Y = blobs(49)  # the last batch has a row for one worker only
OFTEN = ClusterOptions(snapshot_seconds=0)


class Census(layers.Layer):
    """Keeps state of every kind."""

    def __init__(self):
        super().__init__()

        def state(value, dtype, shape=()):
            return self.add_weight(shape, keras.initializers.Constant(value), dtype, trainable=False)

        self.rows, self.steps, self.rare = state(0, "int32"), state(0, "int32"), state(0, "float32")
        self.total, self.ticks = state(0, "float32", (4,)), state(0, "float32")
        self.most, self.least = state(-np.inf, "float32"), state(-1, "float32")

    def call(self, x, training=False):
        if training:
            self.rows.assign_add(ops.shape(x)[0])
            self.steps.assign_add(1)
            self.ticks.assign_add(1.0)
            self.rare.assign_add(ops.sum(ops.cast(ops.equal(x, X[-2, 0]), "float32")))
            self.total.assign_add(ops.sum(x, axis=0))
            self.most.assign(ops.maximum(self.most, ops.max(x)))
            self.least.assign(ops.minimum(self.least, ops.min(x)))
        return x


class Warming(layers.Layer):
    """Its output grows with the rows that it has seen before this batch, which a variable outside the model counts."""

    def __init__(self):
        super().__init__()
        rows = keras.Variable(0, dtype="int32", trainable=False)
        self.rows = lambda: rows

    def call(self, x, training=False):
        x = x * (1 + ops.cast(self.rows(), "float32") / 50)
        if training:
            self.rows().assign_add(ops.shape(x)[0])
        return x


def counted():
    return classifier(keras.optimizers.SGD(0.1), lambda: [Census()])


def options(**more):
    return {"num_workers": 2, "batch_size": 4, "num_epoch": 2, "seed": 1, "verbose": 0, **more}


def fit(model, x=X, y=Y, batch_size=8):
    model.fit(x, y, batch_size=batch_size, epochs=2, shuffle=False, verbose=0)
    return model


def assert_census(model, steps=14):
    census = model.layers[0]
    found = [census.rows, census.rare, census.most, census.least, census.steps, census.ticks]
    assert [each.numpy() for each in found[:-1]] == [2 * len(X), 2, X.max(), X.min(), steps]
    assert np.ceil(census.ticks.numpy()) == steps
    np.testing.assert_allclose(census.total.numpy(), 2 * X.sum(axis=0), atol=1e-4)


@pytest.mark.contract
def test_with_a_window_of_one_step_all_state_is_that_of_fit():
    trained = AveragingTrainer(counted(), **options(communication_window=1)).simulate((X, Y), shuffle=False)
    assert_same_weights(trained, fit(counted()))


@pytest.mark.backend("tensorflow", "torch")  # under `fit`, JAX writes no variable outside the model
def test_workers_go_on_from_the_merged_value_of_a_variable_outside_the_model():
    ours, theirs = (classifier(keras.optimizers.SGD(0.1), lambda: [Warming()]) for _ in range(2))
    trained = AveragingTrainer(ours, **options(communication_window=1)).simulate((X, Y), shuffle=False)
    assert_same_weights(trained, fit(theirs))
    assert trained.layers[0].rows().numpy() == 2 * len(X)


WINDOWED = {
    "averaging": (AveragingTrainer, {}, 14),
    "overlapped": (DiLoCo, {"overlap": True, "compression": "int8"}, 14),
    "asynchronous": (DOWNPOUR, {}, 13),  # the mean of the workers' 14 and 12
    "asynchronous and overlapped": (Forecast, {"overlap": True}, 13),
}


@pytest.mark.parametrize("name", slow_except(list(WINDOWED), "overlapped", "asynchronous"))
def test_each_row_is_counted_once_through_a_fault_and_a_checkpoint(name, tmp_path, crash_after):  # noqa: F811
    kind, more, steps = WINDOWED[name]
    more = options(communication_window=3, cluster=OFTEN, checkpoint_dir=tmp_path, **more)
    with crash_after(20):
        kind(counted(), **more).simulate((X, Y))
    moment = Moment.EXCHANGE if issubclass(kind, AveragingTrainer) else Moment.COMMIT
    cluster = FaultyCluster(faults=[Fault(Harm.KILL, 1, moment, passes=1)])
    assert_census(kind(counted(), resume=True, **more).simulate((X, Y), cluster=cluster), steps)
    assert cluster.fired


@pytest.mark.slow
def test_a_sum_survives_a_snapshot_in_the_middle_of_a_long_window(tmp_path, crash_after):  # noqa: F811
    more = options(communication_window="epoch", batch_size=1, num_epoch=1, cluster=OFTEN, checkpoint_dir=tmp_path)
    with crash_after(20):
        AveragingTrainer(counted(), **more).simulate(blobs(600))
    assert AveragingTrainer(counted(), resume=True, **more).simulate(blobs(600)).layers[0].rows.numpy() == 600


def test_asynchronous_workers_validate_the_merged_state():
    trainer = DOWNPOUR(classifier("sgd", lambda: [Warming()]), **options(num_epoch=1))
    trained = trainer.simulate((X, Y), validation=blobs(9))
    assert trainer.history.epochs["val_loss"][0] == pytest.approx(trained.evaluate(*blobs(9), verbose=0)[0], rel=1e-5)


@on_tensorflow
@pytest.mark.slow
def test_an_asynchronous_trainer_refuses_a_callback_that_sets_what_the_workers_add_to():
    model = classifier("sgd", lambda: [Warming()])
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.layers[0].rows().assign(0))
    with pytest.raises(DistKerasError, match="cannot follow"):
        DOWNPOUR(model, callbacks=[reset], **options()).simulate((X, Y))


@pytest.mark.slow
def test_state_that_has_no_merge_is_named_and_what_goes_with_it_stays_valid():
    class Remembering(layers.Layer):
        def build(self, shape):
            self.place, self.count = (self.add_weight((), "zeros", "int32", trainable=False) for _ in range(2))
            self.mean = self.add_weight((4,), "zeros", trainable=False, name="mean")

        def call(self, x, training=False):
            if training:
                self.place.assign((self.place + ops.shape(x)[0]) % 40)
                self.count.assign_add(ops.shape(x)[0])
                self.mean.assign_add(ops.sum(x - self.mean, axis=0) / ops.cast(self.count, "float32"))
            return x

    trainer = AveragingTrainer(
        classifier("sgd", lambda: [Remembering()]), **options(communication_window=2, num_epoch=1)
    )
    layer = trainer.simulate((X, Y)).layers[0]
    assert (layer.place.numpy(), layer.count.numpy()) == (25, len(X))
    np.testing.assert_allclose(layer.mean.numpy(), X.mean(axis=0), atol=1e-6)
    assert list(trainer.history.events["kind"]) == ["state"]


@pytest.mark.slow
def test_a_sum_is_known_behind_noise():
    class Noisy(layers.Layer):
        def __init__(self):
            super().__init__()
            self.generator = keras.random.SeedGenerator(1)

        def call(self, x):
            return x + keras.random.normal(ops.shape(x), 1, 0.1, seed=self.generator)

    model = classifier("sgd", lambda: [Noisy(), layers.Dropout(0.01), Census()])
    total = AveragingTrainer(model, **options()).simulate((X, Y)).layers[2].total.numpy()
    np.testing.assert_allclose(total, 2 * (X + 1).sum(axis=0), atol=10)


@pytest.mark.backend("torch")
@pytest.mark.contract
def test_the_buffers_of_a_pytorch_module_are_merged():
    import torch

    x, y = X[:48], Y[:48]
    model = classifier("sgd", lambda: [layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4, momentum=None))])
    module = AveragingTrainer(model, **options(num_epoch=1)).simulate((x, y)).layers[0].module
    assert module.num_batches_tracked == model.layers[0].module.num_batches_tracked + 6
    np.testing.assert_allclose(module.running_mean.numpy(), x.mean(axis=0), atol=1e-6)


@on_tensorflow
@pytest.mark.parametrize("kind", slow_except([AveragingTrainer, AGN], AveragingTrainer))
def test_a_variable_that_the_step_trains_outside_the_model_is_shared(kind):
    def make():
        offset = keras.Variable(0.0)

        class Shifted(keras.Sequential):
            def train_step(self, data):
                variables = [*self.trainable_weights, offset]
                with tf.GradientTape() as tape:
                    loss = ops.mean((self(data[0]) + offset - data[1]) ** 2)
                self.optimizer.apply(tape.gradient(loss, variables), variables)
                return {"loss": loss}

        model = Shifted([keras.Input((4,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.1))
        return model, offset

    (ours, found), (theirs, expected) = make(), make()
    y = np.float32(np.arange(48) % 2 * 4)[:, None]  # one worker alone would learn 0, and the other 4
    kind(ours, **options(communication_window=1)).simulate((X[:48], y), shuffle=False)
    fit(theirs, X[:48], y)
    assert found.numpy() == pytest.approx(expected.numpy(), abs=1e-5 if kind is AveragingTrainer else 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"), [(AveragingTrainer, {}), (DiLoCo, {}), (DiLoCo, {"overlap": True}), (Forecast, {})]
)
def test_float8_keeps_a_history_of_real_maxima(kind, more):
    def history(model):
        return model.layers[0].inputs_amax_history.numpy()

    case = made("float8")
    trained = kind(case.model, **options(communication_window=1, **more)).simulate((case.x, case.y), shuffle=False)
    if kind is Forecast:  # one worker's
        assert history(trained).max() > 0
        assert np.isin(history(trained), [0, *np.abs(np.float32(case.x)).flat]).all()
    else:
        np.testing.assert_allclose(history(trained), history(fitted("float8")), rtol=1e-5)


def with_ema(**more):
    return classifier(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.8, **more))


@pytest.mark.contract
@pytest.mark.parametrize("frequency", slow_except([None, 3], None))
def test_with_a_window_of_one_step_the_moving_average_is_that_of_fit(frequency):
    ours, theirs = (with_ema(ema_overwrite_frequency=frequency) for _ in range(2))
    rows = 50 if frequency else 49
    trained = AveragingTrainer(ours, **options(communication_window=1)).simulate(blobs(rows), shuffle=False)
    assert_same_weights(trained, fit(theirs, *blobs(rows)))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"overlap": True}])
def test_workers_that_agree_give_the_moving_average_of_one(more):
    twice = X.repeat(2, axis=0), Y.repeat(2)
    trained = AveragingTrainer(with_ema(), **options(communication_window=5, **more)).simulate(twice, shuffle=False)
    assert_same_weights(trained, fit(with_ema(), batch_size=4))


@pytest.mark.parametrize("kind", slow_except([DiLoCo, EAMSGD], EAMSGD))
def test_the_moving_average_is_of_the_centre(kind):
    class Following(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.average = None if kind is DiLoCo else self.model.get_weights()  # Keras begins after the first step

        def on_train_batch_end(self, batch, logs=None):
            now = self.model.get_weights()
            self.average = [0.8 * old + 0.2 * new for old, new in zip(self.average or now, now, strict=True)]

    following = Following()
    trainer = kind(
        with_ema(), callbacks=[following], callback_steps=1, **options(communication_window=1, num_workers=1)
    )
    for found, expected in zip(trainer.simulate((X[:48], Y[:48])).get_weights(), following.average, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_the_average_of_a_centre_survives_a_checkpoint(tmp_path, crash_after):  # noqa: F811
    more = options(num_workers=1, checkpoint_dir=tmp_path)
    with crash_after(20):
        AGN(with_ema(), **more).simulate((X, Y))
    resumed = AGN(with_ema(), resume=True, **more).simulate((X, Y))
    assert_same_weights(resumed, AGN(with_ema(), **options(num_workers=1)).simulate((X, Y)))


def test_asynchronous_workers_may_not_overwrite_their_weights_with_an_average():
    with pytest.raises(ModelError, match="ema_overwrite_frequency"):
        DOWNPOUR(with_ema(ema_overwrite_frequency=5), **options()).simulate((X, Y))
