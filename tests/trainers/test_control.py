"""`staleness_control` in whole runs. A linear model under DOWNPOUR collapses within a few rounds."""

import re
import warnings

import keras
import numpy as np
import pytest

from distkeras import SimulatedCluster, compare
from distkeras.errors import DivergedError
from distkeras.layers import DynamicEmbedding
from distkeras.staleness import Rule, Update
from distkeras.trainers import AEASGD, DOWNPOUR, Asynchronous, Forecast
from tests.faults import assert_accounted, events
from tests.support import blobs, classifier, frame, slow_except

ROWS, EPOCHS, WORKERS = 512, 6, 8
X = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
Y = X @ np.float32([[1], [-2], [3], [0.5]]) + np.random.default_rng(1).normal(0, 0.3, (ROWS, 1)).astype("float32")
DATA = np.column_stack([X, np.arange(ROWS, dtype="float32")]), Y
GOOD = 0.2  # a loss. The best is 0.09, and the first about 14


class Counting(keras.layers.Layer):
    """Counts the uses of each row, whose number is its last feature. No gain touches such a count."""

    def build(self, shape):
        self.uses = self.add_weight((ROWS,), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.uses.assign_add(keras.ops.sum(keras.ops.one_hot(keras.ops.cast(x[:, -1], "int32"), ROWS), axis=0))
        return x[:, :-1]


def linear(optimizer=None, *, counts=True, table=False):
    rows = keras.Input((5,))
    found = keras.layers.Dense(1, kernel_initializer="zeros")(
        Counting(name="counting")(rows) if counts else rows[:, :-1]
    )
    if table:
        found += DynamicEmbedding(1)(keras.ops.cast(rows[:, -1], "int32") % 3)
    model = keras.Model(rows, found)
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse")
    return model


def bold(model=None, kind=DOWNPOUR, **options):
    defaults = {"num_workers": WORKERS, "batch_size": 4, "num_epoch": EPOCHS, "communication_window": 2}
    return kind(model or linear(), **defaults | {"seed": 0, "verbose": 0} | options)


def loss_of(model):
    return float(np.mean((model.predict_on_batch(DATA[0]) - Y) ** 2))


def assert_saved(trainer, trained):
    assert trainer.history.num_interventions and loss_of(trained) < GOOD
    assert trained.get_layer("counting").uses.numpy().tolist() == [trainer.num_epoch] * ROWS
    assert_accounted(trainer, ROWS, trainer.num_epoch)
    assert not trainer.history.commits.duplicated(["owner", "owners_window"]).any()


class Times(Rule):
    """A user's rule, with state at the centre and in the workers."""

    centre_state, worker_state = ("commits",), ("last",)

    def __init__(self, factor):
        self.factor = factor

    def apply(self, commit):
        step = self.factor * (commit.delta + commit.worker_state["last"]) / 2
        commits = commit.centre_state["commits"] + 1
        return Update(commit.centre + step, centre_state={"commits": commits}, worker_state={"last": commit.delta})


@pytest.mark.contract
def test_a_collapse_is_undone_and_every_row_still_counts_once_an_epoch():
    trainer = bold(linear(keras.optimizers.SGD(0.05, momentum=0.5)))
    trained = trainer.simulate(DATA, validation=DATA)
    assert_saved(trainer, trained)
    history = trainer.history
    assert set(events(trainer)) == {"intervention"}
    assert "Staleness control takes the run back to commit" in history.events["detail"].iloc[0]
    assert history.commits["scale"].iloc[-1] < 0.5
    assert history.epochs["loss"].max() < 14 and history.epochs["val_loss"].max() < 14, "no undone commit counts"
    assert history.epochs["val_loss"].iloc[-1] == pytest.approx(loss_of(trained), rel=1e-4)


def test_without_it_the_run_collapses_and_says_so_once():
    trainer = bold(staleness_control=False)
    with pytest.warns(UserWarning, match="The run has collapsed: the loss rose from") as caught:
        trained = trainer.simulate(DATA)
    assert loss_of(trained) > 100 and events(trainer) == ["collapse"] and len(caught) == 1
    assert (trainer.history.commits["scale"].dropna() == 1).all()


COMBINED = {
    "a user's rule": lambda: bold(kind=Asynchronous, rule=Times(2)),
    "two workers": lambda: bold(kind=Asynchronous, rule=Times(8), num_workers=2),
    "weights that overflow": lambda: bold(kind=Asynchronous, rule=Times(1e4), num_workers=3),
    "overlap": lambda: bold(overlap=True),
    "a warm-up": lambda: bold(warmup_steps=6),
    "max_staleness": lambda: bold(max_staleness=1, share_rows=False),
    "a table": lambda: bold(linear(table=True)),
    "a moving average": lambda: bold(linear(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8))),
    "Adam": lambda: bold(linear(keras.optimizers.Adam(0.1, 0.5)), num_workers=16, num_epoch=12),
    "Adagrad at the centre": lambda: bold(adagrad_rate=4.0, num_epoch=12),
    "batch hooks": lambda: bold(
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]
    ),
    "frequent validations": lambda: bold(validation_every=40),
}


@pytest.mark.parametrize("name", slow_except(list(COMBINED), "a user's rule", "weights that overflow", "a table"))
def test_it_saves_a_run_with(name):
    trainer = COMBINED[name]()
    assert_saved(trainer, trainer.simulate(DATA, validation=DATA))


@pytest.mark.parametrize("workers", slow_except([3, 8, 32], 8))
def test_it_saves_a_run_whose_rows_are_not_shuffled(workers):
    trainer = bold(kind=Asynchronous, rule=Times(12 / workers), num_workers=workers, num_epoch=12)
    assert_saved(trainer, trainer.simulate(DATA, shuffle=False))


def test_an_epoch_of_steps_goes_back_through_the_same_rows():
    trainer = bold(steps_per_epoch=4, num_epoch=24)  # six passes
    trained = trainer.simulate(DATA, validation=DATA)
    assert trainer.history.num_interventions and loss_of(trained) < GOOD
    assert trained.get_layer("counting").uses.numpy().tolist() == [6] * ROWS
    assert trained.history.epoch == list(range(24))


def test_on_spark_and_redis(spark):
    trainer = bold(kind=Asynchronous, rule=Times(8), num_workers=2, num_epoch=8)
    assert_saved(trainer, trainer.train(frame(spark, *DATA)))
    assert "lost_centre" not in events(trainer)


def test_a_late_collapse_loses_little_work_and_the_pace_comes_back():
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([320, 400], [0.005, 0.1, 0.002])
    trainer = bold(linear(keras.optimizers.SGD(rates), counts=False), num_epoch=120)
    trained = trainer.simulate(DATA)
    at, back_to = (
        int(each.replace(",", "")) for each in re.findall(r"commit ([\d,]+)", trainer.history.events["detail"][0])
    )
    assert 160 * WORKERS < at < 170 * WORKERS and at - back_to < 0.15 * at
    assert events(trainer)[-1] == "full_pace" and trainer.history.commits["scale"].iloc[-1] == 1
    assert loss_of(trained) < GOOD and int(trained.optimizer.iterations) == 120 * 16


def test_a_run_that_cannot_be_saved_raises_and_keeps_a_good_model():
    trainer = bold(linear(counts=False), kind=Asynchronous, rule=Times(-1), batch_size=32, num_epoch=400)
    with pytest.raises(DivergedError, match="keeps collapsing, although it went back 4 times"):
        trainer.simulate(DATA, validation=DATA)
    assert trainer.history.num_interventions == 4
    assert loss_of(trainer.model) < 1.5 * loss_of(trainer.keras_model)


HEALTHY = {
    "DOWNPOUR": lambda model, **options: DOWNPOUR(model, num_workers=4, **options),
    "Forecast": lambda model, **options: Forecast(model, num_workers=8, overlap=True, **options),
    "AEASGD": lambda model, **options: AEASGD(model, num_workers=5, communication_window=2, **options),
}


@pytest.mark.parametrize("name", slow_except(list(HEALTHY), "DOWNPOUR"))
def test_a_healthy_run_has_the_same_bits_and_the_same_clock(name):
    def run(control):
        model = classifier(hidden=lambda: [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.1)])
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        options = {"batch_size": 8, "num_epoch": 4, "seed": 1, "verbose": 0, "callbacks": [halving]}
        trainer = HEALTHY[name](model, staleness_control=control, **options)
        cluster = SimulatedCluster(speeds=[1, 1, 0.4])
        return trainer, trainer.simulate(blobs(2000), validation=blobs(40, seed=1), cluster=cluster)

    (trainer, trained), (published_trainer, published) = run(True), run(False)
    assert not events(trainer) and not events(published_trainer)
    for found, wanted in zip(*([*m.weights, *m.optimizer.variables] for m in (trained, published)), strict=True):
        assert found.numpy().tobytes() == wanted.numpy().tobytes(), found.path
    assert trainer.history.commits.equals(published_trainer.history.commits)
    assert trainer.history.epochs.equals(published_trainer.history.epochs)


def test_rows_that_grow_harder_are_no_collapse():
    noise = np.random.default_rng(2).normal(size=(8 * ROWS, 1)) * np.repeat([0, 0, 25, 0, 3, 10, 15, 25], ROWS)[:, None]
    trainer = bold(linear(keras.optimizers.SGD(0.01), counts=False), num_epoch=2)
    trainer.simulate((np.tile(DATA[0], (8, 1)), np.tile(Y, (8, 1)) + noise), shuffle=False)
    assert trainer.history.commits["loss"].max() > 500 and not events(trainer)


def test_a_runaway_that_the_rows_cause_costs_one_intervention_and_no_pace():
    noise = np.random.default_rng(2).normal(size=(4 * ROWS, 1)) * np.repeat([0, 0, 1000, 0], ROWS)[:, None]
    trainer = bold(linear(keras.optimizers.Adam(0.02), counts=False), num_epoch=3)
    trainer.simulate((np.tile(DATA[0], (4, 1)), np.tile(Y, (4, 1)) + noise), shuffle=False)
    assert events(trainer) == ["intervention", "false_alarm"] and trainer.history.commits["scale"].iloc[-1] == 1


def test_a_loss_whose_weight_a_callback_raises_is_no_collapse():
    weight, model = keras.Variable(1.0, trainable=False), linear(counts=False)
    model.compile(keras.optimizers.SGD(0.002), lambda wanted, found: (wanted - found) ** 2 + weight)
    raising = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: weight.assign(3.0**epoch))
    trainer = bold(model, callbacks=[raising], batch_size=2)
    trainer.simulate(DATA)
    assert trainer.history.commits["loss"].max() > 200 and not events(trainer)


def test_compare_counts_the_time_and_names_the_runs():
    trainers = {"helped": bold(), "published": bold(staleness_control=False)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run has collapsed")
        comparison = compare(trainers, DATA, validation=DATA, simulate=SimulatedCluster())
    table = comparison.table
    assert table.loc["helped", "interventions"] >= 1 and table.loc["published", "interventions"] == 0
    assert table.loc["helped", "seconds"] > table.loc["published", "seconds"]
    assert "helped" in comparison.verdict and "collapsed" in comparison.verdict


@pytest.mark.slow
def test_a_late_row_whose_loss_overflows_ends_the_run_after_four_tries():
    x, y = np.tile(DATA[0], (64, 1)), np.tile(Y, (64, 1))
    y[-40] = 1e30
    trainer = bold(linear(keras.optimizers.SGD(0.005), counts=False), num_epoch=1, communication_window=1)
    with pytest.raises(DivergedError):
        trainer.simulate((x, y), shuffle=False)
    assert trainer.history.num_interventions == 4


def test_a_run_that_went_back_is_not_replayed_as_another_run():
    trainer = bold(num_epoch=2)
    trainer.simulate(DATA)
    with pytest.raises(ValueError, match="staleness control"):
        bold(num_epoch=2).simulate(DATA, cluster=SimulatedCluster(replay=trainer.history))


def test_a_short_run_whose_loss_swings_ever_higher_is_taken_back_at_its_end():
    trainer = bold(batch_size=32, num_epoch=4)
    assert loss_of(trainer.simulate(DATA, validation=DATA)) < 2 and events(trainer) == ["intervention"]


def test_validations_within_an_epoch_do_not_leave_undone_commits_in_its_loss():
    trainer = bold(num_epoch=1, validation_every=40)
    trainer.simulate(DATA, validation=DATA)
    assert trainer.history.num_interventions
    assert trainer.history.epochs["loss"][0] == pytest.approx(trainer.history.commits["loss"].mean(), rel=1e-4)
