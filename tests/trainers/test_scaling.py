"""`scale_learning_rate` and `gentle_start`. The oracle is `fit`, with the rate set by hand in every step."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from distkeras import DistKerasError, SimulatedCluster, trainers
from distkeras.model.optimizers import lr_constants
from distkeras.trainers import AllReduce
from tests.support import assert_same_weights, blobs, classifier, distance, frame, slow_except

DATA = blobs(80)  # 10 steps of 4 workers
OPTIONS = {"num_workers": 4, "batch_size": 2, "num_epoch": 2, "seed": 0, "verbose": 0}


def factors(power, rule=lr_constants.COMBINED, start=1.0, steps=20):
    corners = [0, rule.warm_up * steps, steps - 1 - rule.cool_down * steps, steps - 1]
    return np.interp(range(steps), corners, [start, 4**power, 4**power, 1])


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
    assert_same_weights(trained, fit_with_rates(model, 0.01 * factors(lr_constants.COMBINED.adaptive)))
    (detail,) = trainer.history.events.query("kind == 'learning_rate'")["detail"]
    assert f"rises from 1x to {4**lr_constants.COMBINED.adaptive:.3g}x over 4 steps" in detail


def test_it_multiplies_a_schedule_from_where_an_earlier_training_ended():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model, expected = classifier(optimizers.SGD(schedule)), classifier(optimizers.SGD(0.1))
    model.fit(*DATA, 40, shuffle=False, verbose=0)
    expected.set_weights(model.get_weights())
    trained = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(DATA, shuffle=False)
    rates = 0.1 * 0.9 ** np.arange(2, 22) * factors(lr_constants.COMBINED.sgd)
    assert_same_weights(trained, fit_with_rates(expected, rates))


def test_on_spark_it_multiplies_a_callbacks_rate(spark):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    model, options = classifier(optimizers.SGD(0.2)), {**OPTIONS, "num_workers": 2, "batch_size": 4}
    trained = AllReduce(model, scale_learning_rate=True, callbacks=[halving], **options).train(
        frame(spark, *DATA), False
    )
    assert_same_weights(
        trained, fit_with_rates(model, np.repeat([0.1, 0.05], 10) * factors(lr_constants.COMBINED.sgd / 2))
    )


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
    (model, data), rule = slopes(), lr_constants.COMBINED
    model.compile(optimizers.SGD(0.01), "mae")
    table, offset = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(data).get_weights()
    assert rule.embeddings > rule.sgd
    assert -offset == pytest.approx(0.01 * factors(rule.sgd).sum(), rel=1e-4)
    assert -table[:, 0] == pytest.approx([0.01 * factors(rule.embeddings).sum(), 0], rel=1e-4)


@pytest.mark.contract
def test_with_adam_an_embedding_has_the_same_factor():
    model, data = slopes()
    table, offset = AllReduce(model, scale_learning_rate=True, **OPTIONS).simulate(data).get_weights()
    assert -offset == pytest.approx(0.01 * factors(lr_constants.COMBINED.adaptive).sum(), rel=1e-4)
    rates, expected = 0.01 * factors(lr_constants.COMBINED.adaptive), slopes()[0]
    for rate in rates:
        expected.optimizer.learning_rate = rate
        expected.train_on_batch(data[0][:8], data[1][:8])
    assert table == pytest.approx(expected.get_weights()[0], rel=1e-4)


def test_a_window_that_is_taken_over_keeps_its_owners_place_in_a_gentle_start():
    model, data = slopes()
    trainer = trainers.DOWNPOUR(model, gentle_start=True, communication_window=1, **OPTIONS)
    offset = trainer.simulate(data, cluster=SimulatedCluster(speeds=[1, 1, 1, 0.1])).get_weights()[1]
    assert trainer.history.workers["rows_taken"].sum()
    assert -offset == pytest.approx(4 * 0.01 * factors(0, lr_constants.GENTLE_START, start=1 / 4).sum(), rel=1e-4)


@pytest.mark.parametrize("name", slow_except(["AllReduce", "AveragingTrainer", "DiLoCo", "Forecast"], "Forecast"))
def test_it_does_nothing_with_one_worker_and_goes_further_with_more(name):
    def offset(workers, scaled):
        model, data = slopes()
        options = {**OPTIONS, "num_workers": workers, "scale_learning_rate": scaled}
        return getattr(trainers, name)(model, **options).simulate(data).get_weights()[1]

    assert offset(1, True) == offset(1, False)
    assert offset(4, True) < 1.2 * offset(4, False) < 0


@pytest.mark.parametrize("again", slow_except([4, 2], 2))
def test_a_resumed_run_goes_on_at_its_place_on_the_curve(tmp_path, again):
    def stop(epoch, logs):
        stopping.model.stop_training = True

    (model, data), stopping = slopes(), keras.callbacks.LambdaCallback(on_epoch_end=stop)
    options = {**OPTIONS, "scale_learning_rate": True, "checkpoint_dir": tmp_path}
    first = AllReduce(model, callbacks=[stopping], **options).simulate(data)
    resumed = AllReduce(model, resume=True, **{**options, "num_workers": again}).simulate(data)
    power, steps = lr_constants.COMBINED.adaptive * np.log(again) / np.log(4), 80 // again
    assert distance(first, resumed)
    rest = 0.01 * factors(power, steps=steps)[steps // 2 :].sum()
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
    with pytest.raises(ValueError, match="warm-up of its own"):
        trainers.Forecast(classifier(), scale_learning_rate=True, gentle_start=True)
    with pytest.raises(DistKerasError, match="no rule for scaling the learning rate of Ftrl"):
        AllReduce(classifier("ftrl"), scale_learning_rate=True, **OPTIONS).simulate(DATA)
