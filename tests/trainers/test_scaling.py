"""`scale_learning_rate`. The oracle is `fit`, with the rate set by hand in every step.

The expected factors are worked out from "Many workers" in docs/trainers.md.
"""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from distkeras import DistKerasError, SimulatedCluster, trainers
from distkeras.model.optimizers.lr_constants import COMBINED
from distkeras.trainers import AllReduce
from tests.support import assert_same_weights, blobs, classifier, distance, frame, on_tensorflow, slow_except

DATA = blobs(80)  # 10 steps of 4 workers
OPTIONS = {"num_workers": 4, "batch_size": 2, "num_epoch": 2, "seed": 0, "verbose": 0}

# AllReduce's factor in each of 20 steps. It rises from 1 over 4 steps, stays at its peak, and falls to 1 over 6.
ADAM_ON_4 = np.array(  # the peak is 4 ** (3/4)
    [1, 1.457107, 1.914214, 2.371320, *[2.828427] * 10, 2.523689, 2.218951, 1.914214, 1.609476, 1.304738, 1]
)
SGD_ON_4 = np.array(  # 4 ** (2/3)
    [1, 1.379961, 1.759921, 2.139882, *[2.519842] * 10, 2.266535, 2.013228, 1.759921, 1.506614, 1.253307, 1]
)
SGD_ON_2 = np.array(  # 2 ** (2/3)
    [1, 1.146850, 1.293701, 1.440551, *[1.587401] * 10, 1.489501, 1.391601, 1.293701, 1.195800, 1.097900, 1]
)


def fit_with_rates(model, rates):
    for step, rate in enumerate(rates):
        model.optimizer.learning_rate = rate
        model.train_on_batch(*(array[step % 10 * 8 :][:8] for array in DATA))
    return model


@pytest.mark.contract
def test_adamw_is_fit_with_the_rate_set_by_hand_and_comes_back_as_it_was():
    model = classifier(optimizers.AdamW(0.01, weight_decay=0.5))
    trainer = AllReduce(model, scale_learning_rate=True, **OPTIONS)
    trained = trainer.simulate(DATA, shuffle=False)
    assert trained.optimizer.get_config() == model.optimizer.get_config()
    assert_same_weights(trained, fit_with_rates(model, 0.01 * ADAM_ON_4))
    (detail,) = trainer.history.events.query("kind == 'learning_rate'")["detail"]
    assert "rises from 1x to 2.83x over 4 steps, and returns to 1x over the last 6 of 20" in detail


def test_it_multiplies_a_schedule_from_where_an_earlier_training_ended():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model, expected = classifier(optimizers.SGD(schedule)), classifier(optimizers.SGD(0.1))
    model.fit(*DATA, 40, shuffle=False, verbose=0)
    expected.set_weights(model.get_weights())
    trained = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(DATA, shuffle=False)
    rates = 0.1 * 0.9 ** np.arange(2, 22) * SGD_ON_4
    assert_same_weights(trained, fit_with_rates(expected, rates))


def test_on_spark_it_multiplies_a_callbacks_rate(spark):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    model, options = classifier(optimizers.SGD(0.2)), {**OPTIONS, "num_workers": 2, "batch_size": 4}
    trained = AllReduce(model, scale_learning_rate=True, callbacks=[halving], **options).train(
        frame(spark, *DATA), False
    )
    assert_same_weights(trained, fit_with_rates(model, np.repeat([0.1, 0.05], 10) * SGD_ON_2))


class Slope(layers.Layer):
    """The gradient of its weight is 1 throughout."""

    def build(self, shape):
        self.offset = self.add_weight((), "zeros")

    def call(self, x):
        return x + self.offset


def slopes():
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(2, 1, "zeros"), Slope()])
    model.compile(optimizers.Adam(0.01, beta_1=0, beta_2=0), "mae")
    return model, (np.zeros(80, int), np.full(80, -99.0))


@pytest.mark.contract
def test_an_embedding_has_a_factor_of_its_own():
    model, data = slopes()
    model.compile(optimizers.SGD(0.01), "mae")
    table, offset = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(data).get_weights()
    assert -offset == pytest.approx(0.412778, rel=1e-4)  # 0.01 times the sum of `SGD_ON_4`
    assert -table[:, 0] == pytest.approx([0.455980, 0], rel=1e-4)  # the same with a peak of 4 ** (3/4)


@pytest.mark.contract
def test_with_adam_an_embedding_has_the_same_factor():
    model, data = slopes()
    table, offset = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(data).get_weights()
    assert -offset == pytest.approx(0.455980, rel=1e-4)  # 0.01 times the sum of `ADAM_ON_4`
    expected = slopes()[0]
    for rate in 0.01 * ADAM_ON_4:
        expected.optimizer.learning_rate = rate
        expected.train_on_batch(data[0][:8], data[1][:8])
    assert table == pytest.approx(expected.get_weights()[0], rel=1e-4)


@pytest.mark.contract
@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_curve_spans_the_steps_that_are_left_when_rows_are_skipped():
    x, y = (np.concatenate([array, array]) for array in DATA)
    x[80:] = np.nan
    model = classifier(optimizers.SGD(0.1))
    trainer = AllReduce(model, scale_learning_rate=True, on_invalid="skip", **OPTIONS)
    assert_same_weights(trainer.simulate((x, y), shuffle=False), fit_with_rates(model, 0.1 * SGD_ON_4))
    assert trainer.history.events.query("kind == 'learning_rate'")["detail"].item().endswith("last 6 of 20.")


class ScaledSum(trainers.DOWNPOUR):
    """An asynchronous trainer whose centre is the sum of all steps, each with AllReduce's factor."""

    _growth = COMBINED


@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_asynchronous_run_spans_them_too():
    model, (x, y) = slopes()
    trainer = ScaledSum(model, scale_learning_rate=True, communication_window=1, on_invalid="skip", **OPTIONS)
    offset = trainer.simulate((np.tile(x, 2), np.concatenate([y, y * np.nan])), shuffle=False).get_weights()[1]
    assert -offset == pytest.approx(4 * 0.01 * ADAM_ON_4.sum(), rel=1e-4)


def test_a_worker_that_runs_out_of_rows_keeps_the_runs_place():
    """Of 9 rows, the first worker has one for the second step of each epoch, and the other three have none."""
    model, (x, y) = slopes()
    options = {**OPTIONS, "num_epoch": 10, "scale_learning_rate": True, "communication_window": 1}
    offset = trainers.AveragingTrainer(model, **options).simulate((x[:9], y[:9])).get_weights()[1]
    assert -offset == pytest.approx(0.412778, rel=1e-4)  # 0.01 times the sum of `SGD_ON_4`, which has this peak


@pytest.mark.slow
@on_tensorflow
def test_an_optimizer_that_is_applied_twice_in_a_step_keeps_the_runs_place():
    class Twice(keras.Sequential):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    model = Twice([keras.Input((1,)), Slope()])
    model.compile(optimizers.SGD(0.01), "mae")
    trained = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate((np.zeros((80, 1)), np.full(80, -99.0)))
    assert -trained.get_weights()[0] == pytest.approx(2 * 0.412778, rel=1e-4)


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_step_that_overflows_keeps_its_place():
    """The gradients overflow until the scale has been halved twice, so two steps change nothing."""

    class Steep(Slope):
        def call(self, x):
            return x + self.offset * 2.0**29

    model = keras.Sequential([keras.Input((1,)), Steep()])
    model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.01 / 2**58), initial_scale=2.0**100), "mae")
    trained = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate((np.zeros((80, 1)), np.full(80, -99.0)))
    assert -trained.get_weights()[0] * 2**29 == pytest.approx(0.01 * SGD_ON_4[2:].sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("combined", "workers", "factors"),
    slow_except([(128, 1, 41.2778), (128, 3, 41.2778), (32, 3, 20)], (128, 1, 41.2778)),
)
def test_with_a_global_batch_the_peak_is_for_its_size_and_not_for_the_workers(combined, workers, factors):
    model = keras.Sequential([keras.Input((1,)), Slope()])
    model.compile(optimizers.SGD(0.01), "mae")
    options = {**OPTIONS, "batch_size": None, "global_batch_size": combined, "num_workers": workers}
    data = np.zeros((10 * combined, 1)), np.full(10 * combined, -99.0)
    (offset,) = AllReduce(model, scale_learning_rate=True, **options).simulate(data).get_weights()
    assert -offset == pytest.approx(0.01 * factors, rel=1e-4)


def test_a_window_that_is_taken_over_keeps_its_owners_place():
    model, data = slopes()
    trainer = ScaledSum(model, scale_learning_rate=True, communication_window=1, **OPTIONS)
    offset = trainer.simulate(data, cluster=SimulatedCluster(speeds=[1, 1, 1, 0.1])).get_weights()[1]
    assert trainer.history.workers["rows_taken"].sum()
    assert -offset == pytest.approx(4 * 0.01 * ADAM_ON_4.sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "optimizer", "peak"),
    [
        ("AveragingTrainer", "adam", "2.52x"),  # 4 ** (2/3)
        ("AveragingTrainer", "sgd", "2.52x"),
        ("DiLoCo", "adam", "1.59x"),  # 4 ** (1/3)
        ("Forecast", "sgd", "1.41x"),  # 4 ** (1/4)
    ],
)
def test_the_peaks_of_the_trainers_with_windows(name, optimizer, peak):
    model, data = slopes()
    trainer = getattr(trainers, name)(model, optimizer, scale_learning_rate=True, **OPTIONS)
    trainer.simulate(data)
    (detail,) = trainer.history.events.query("kind == 'learning_rate'")["detail"]
    assert f"rises from 1x to {peak} (4x for embeddings) over 4 steps" in detail


@pytest.mark.parametrize("name", slow_except(["AllReduce", "AveragingTrainer", "DiLoCo", "Forecast"], "Forecast"))
def test_it_does_nothing_with_one_worker_and_goes_further_with_more(name):
    def offset(workers, scaled):
        model, data = slopes()
        options = {**OPTIONS, "num_workers": workers, "scale_learning_rate": scaled}
        return getattr(trainers, name)(model, **options).simulate(data).get_weights()[1]

    assert offset(1, True) == offset(1, False)
    assert offset(4, True) < 1.2 * offset(4, False) < 0


@pytest.mark.parametrize(("again", "rest"), slow_except([(4, 0.218848), (2, 0.292042)], (2, 0.292042)))
def test_a_resumed_run_goes_on_at_its_place_on_the_curve(tmp_path, again, rest):
    """`rest` is the sum of the second epoch's rates.

    With 4 workers it has 4 steps at a factor of 2.828427, and 6 in which that falls to 1. With 2 workers it has 8
    steps at 1.681793, and 12 that fall.
    """

    def stop(epoch, logs):
        stopping.model.stop_training = True

    (model, data), stopping = slopes(), keras.callbacks.LambdaCallback(on_epoch_end=stop)
    options = {**OPTIONS, "scale_learning_rate": True, "checkpoint_dir": tmp_path}
    first = AllReduce(model, callbacks=[stopping], **options).simulate(data)
    resumed = AllReduce(model, resume=True, **{**options, "num_workers": again}).simulate(data)
    assert distance(first, resumed)
    assert first.get_weights()[1] - resumed.get_weights()[1] == pytest.approx(rest, rel=1e-4)


def test_many_workers_are_told_of_it_once(capsys):
    for workers, scaled, count in ((16, False, 1), (16, True, 0), (4, False, 0)):
        AllReduce(classifier(), num_workers=workers, num_epoch=2, scale_learning_rate=scaled).simulate(DATA)
        assert capsys.readouterr().out.count("scale_learning_rate") == count


def test_forecast_takes_longer_steps_in_shorter_windows():
    for options, window in (({}, 2), ({"num_workers": 16}, 5), ({"communication_window": 4}, 4)):
        trainer = trainers.Forecast(classifier(), scale_learning_rate=True, **{"num_workers": 17, **options})
        trainer.simulate(DATA)
        assert trainer.history.settings["window"] == window


def test_what_has_no_rule_is_refused():
    with pytest.raises(ValueError, match="ADAG has no rule for `scale_learning_rate`"):
        trainers.ADAG(classifier(), scale_learning_rate=True)
    with pytest.raises(DistKerasError, match="no rule for scaling the learning rate of Ftrl"):
        AllReduce(classifier("ftrl"), scale_learning_rate=True, **OPTIONS).simulate(DATA)
