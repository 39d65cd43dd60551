"""Metrics of one's own have the values that `fit` and `evaluate` give them."""

import keras
import numpy as np
import pytest
from keras import ops

from distkeras import ClusterOptions, Trainer
from distkeras.checkpoints.folder import Folder
from distkeras.driver import epochs
from distkeras.errors import ModelError
from distkeras.evaluators import ModelEvaluator
from distkeras.model.metrics import replay
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.trainers import ADAG, AveragingTrainer, SingleTrainer
from tests.model import own_metrics as own
from tests.support import frame, on_tensorflow, slow_except

X = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
Y = 3 * X[:, :1]
MERGED = own.FromTen, own.Best, own.Negative, own.Mixed
IN_ORDER = own.Moving, own.Last, own.Variance
IN_PYTHON = own.Median, own.Boxed


def regression(*kinds, rate=0.05, make=keras.Sequential, **options):
    keras.utils.set_random_seed(1)
    model = make([keras.Input((3,)), keras.layers.Dense(1)])
    options = {"run_eagerly": own.Median in kinds, **options}
    model.compile(keras.optimizers.SGD(rate), "mse", metrics=[kind() for kind in kinds], **options)
    return model


def assert_history(trainer, wanted):
    for name, values in wanted.items():
        np.testing.assert_allclose(trainer.history.epochs[name], values, rtol=1e-4, err_msg=name)


def fitted(model, **options):
    return model.fit(X, Y, shuffle=False, verbose=0, **options).history


@pytest.mark.parametrize("kinds", [(*MERGED, *IN_ORDER), (own.Lifelong, *IN_PYTHON)], ids=["compiled", "eager"])
@pytest.mark.parametrize("workers", slow_except([1, 2], 2))
def test_the_history_is_that_of_fit(kinds, workers):
    kind, options = (Trainer, {"num_workers": workers}) if workers > 1 else (SingleTrainer, {})
    trainer = kind(regression(*kinds), batch_size=10 // workers, num_epoch=2, verbose=0, **options)
    trainer.simulate((X, Y), validation=(X[:25], Y[:25]), shuffle=False)
    assert_history(trainer, fitted(regression(*kinds), batch_size=10, epochs=2, validation_data=(X[:25], Y[:25])))


@pytest.mark.parametrize("kind", slow_except([AveragingTrainer, ADAG], ADAG))
def test_several_workers_count_each_row_once_and_validate_in_order(kind, monkeypatch):
    """The model does not change, so the order of training is all that differs from `evaluate`."""
    monkeypatch.setattr(epochs, "_VALIDATION_BYTES", 4000)
    model = regression(*MERGED, *IN_ORDER, rate=0.0)
    trainer = kind(model, num_workers=3, batch_size=4, seed=0, verbose=0, communication_window=2)
    trainer.simulate((X, Y), validation=(X[:45], Y[:45]))
    wanted = model.evaluate(X[:45], Y[:45], batch_size=4, verbose=0, return_dict=True)
    assert_history(trainer, {f"val_{name}": [value] for name, value in wanted.items()})
    wanted = model.evaluate(X, Y, verbose=0, return_dict=True)
    assert_history(trainer, {name: [value] for name, value in wanted.items() if name not in ("Moving", "Last")})


@pytest.mark.slow
def test_a_model_that_asks_for_xla_has_them_too():
    trainer = SingleTrainer(regression(own.Moving, jit_compile=True), batch_size=12, verbose=0)
    trainer.simulate((X, Y), shuffle=False)
    assert_history(trainer, fitted(regression(own.Moving), batch_size=12))


def test_the_record_of_steps_has_them():
    trainer = Trainer(regression(own.Best, own.Median), num_workers=2, batch_size=6, verbose=0)
    trainer.simulate((X, Y), shuffle=False)
    twin, wanted = regression(own.Best, own.Median), []
    for rows in np.split(np.arange(48), 4):
        twin.reset_metrics()
        logs = twin.train_on_batch(X[rows], Y[rows], return_dict=True)
        wanted.append([logs[name] for name in ("loss", "Best", "median")])
    np.testing.assert_allclose(trainer.get_averaged_history(), wanted, rtol=1e-4)


@pytest.mark.parametrize("disturbance", slow_except(["fault", "crash", "validation"], "fault"))
def test_an_epoch_that_is_interrupted_ends_with_the_same_values(disturbance, monkeypatch, tmp_path):
    def trainer(**options):
        model, cluster = regression(own.Best, own.Moving, *IN_PYTHON), ClusterOptions(snapshot_seconds=0)
        options = {"num_workers": 2, "batch_size": 4, "communication_window": 2, "seed": 0, "verbose": 0, **options}
        return AveragingTrainer(model, cluster=cluster, **options)

    def write_and_crash(folder, checkpoint):
        name = write(folder, checkpoint)
        if 0 < checkpoint.position.rows < len(X):
            raise KeyboardInterrupt
        return name

    monkeypatch.setattr(replay, "_MOST_BYTES", 0)
    calm, write = trainer(), Folder.write
    calm.simulate((X, Y))
    if disturbance == "fault":
        cluster = FaultyCluster(faults=[Fault(Harm.KILL, 1, passes=4)])
        (disturbed := trainer()).simulate((X, Y), cluster=cluster)
        assert cluster.fired
    elif disturbance == "crash":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Folder, "write", write_and_crash)
            trainer(checkpoint_dir=str(tmp_path)).simulate((X, Y))
        (disturbed := trainer(checkpoint_dir=str(tmp_path), resume=True)).simulate((X, Y))
        assert "rows into epoch 1." in disturbed.history.events.query("kind == 'resume'")["detail"].item()
    else:
        (disturbed := trainer(validation_every=16)).simulate((X, Y), validation=(X[:8], -Y[:8]))
    assert_history(disturbed, {name: calm.history.epochs[name] for name in ("Best", "Moving", "median", "boxed")})


class Tracking(keras.Sequential):
    """Its metrics are updated inside the loss: one by keyword, and one without `update_state`."""

    direct = own.Worst

    def __init__(self, layers):
        super().__init__(layers)
        self.by_keyword, self.bypassed = own.Moving(), self.direct()

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        self.by_keyword.update_state(y_pred=y_pred, y_true=y)
        (state,) = self.bypassed.state
        state.assign(self.bypassed.new(ops.abs(y - y_pred), state)[0])
        return super().compute_loss(x, y, y_pred, sample_weight, training)


def test_metrics_that_the_model_updates_itself():
    trainer = SingleTrainer(regression(make=Tracking), batch_size=12, verbose=0)
    trainer.simulate((X, Y), validation=(X, Y), shuffle=False)
    assert_history(trainer, fitted(regression(make=Tracking), batch_size=12, validation_data=(X, Y)))


@pytest.mark.slow
@pytest.mark.backend("tensorflow", "torch")  # on JAX, the metrics of `fit` cannot see the weights of a step
def test_metrics_that_read_the_weights_and_the_optimizer():
    def reading():
        model = regression()
        layer, optimizer = model.layers[0], keras.optimizers.SGD(0.05)

        class AtTheEnd(own.Total):
            def result(self):
                return self.state[0] * layer.bias[0]

        norm = own.of_errors("Norm", lambda errors, last: [ops.norm(layer.kernel)])
        step = own.of_errors("Step", lambda errors, last: [optimizer.iterations])
        model.compile(optimizer, "mse", metrics=[norm(), step(), AtTheEnd()])
        return model

    trainer = SingleTrainer(reading(), batch_size=12, verbose=0)
    trainer.simulate((X, Y), validation=(X, Y), shuffle=False)
    assert_history(trainer, fitted(reading(), batch_size=12, validation_data=(X, Y)))


def test_a_metric_of_keras_that_each_step_resets():
    class Forgetful(keras.Sequential):
        def __init__(self, layers):
            super().__init__(layers)
            self.latest = keras.metrics.MeanAbsoluteError()

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.latest.reset_state()
            self.latest.update_state(y, y_pred)
            return super().compute_metrics(x, y, y_pred, sample_weight)

    trainer = AveragingTrainer(
        regression(make=Forgetful), num_workers=1, batch_size=12, communication_window=1, verbose=0
    )
    trainer.simulate((X, Y), shuffle=False)
    assert_history(trainer, fitted(regression(make=Forgetful), batch_size=12))


def test_a_metric_that_could_not_be_replayed_is_refused():
    class Bypassing(Tracking):
        direct = own.Last

    with pytest.raises(ModelError, match=r"'Last' is not made of sums.*without calling its `update_state`"):
        SingleTrainer(regression(make=Bypassing), verbose=0).simulate((X, Y))


@on_tensorflow
@pytest.mark.slow
def test_a_metric_that_keeps_a_variable_of_tensorflow():
    import tensorflow as tf

    class Legacy(keras.Metric):
        def __init__(self):
            super().__init__(name="legacy")
            self.total = tf.Variable(0.0, trainable=False)

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.total.assign_add(tf.reduce_sum(tf.abs(y_true - y_pred)))

        def reset_state(self):
            self.total.assign(0.0)

        def result(self):
            return self.total + 0

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    trainer = SingleTrainer(regression(Legacy), batch_size=12, callbacks=[callback], callback_steps=1, verbose=0)
    trainer.simulate((X, Y), shuffle=False)
    assert_history(trainer, fitted(regression(Legacy), batch_size=12))


@pytest.mark.slow
def test_the_evaluator_gives_what_evaluate_gives(spark):
    model = regression(*MERGED, *IN_ORDER, *IN_PYTHON)
    found = ModelEvaluator(model, batch_size=5).evaluate(frame(spark, X, Y))
    assert found == pytest.approx(model.evaluate(X, Y, batch_size=5, verbose=0, return_dict=True), rel=1e-4)
