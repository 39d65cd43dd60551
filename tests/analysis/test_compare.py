import gc
import math
import re
import weakref
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from distkeras import Comparison, History, SimulatedCluster, Trainer, advise, compare, sweep
from distkeras.analysis.curves import Curve, temporal_efficiency
from distkeras.analysis.start import first_weights
from distkeras.analysis.storage import Run
from distkeras.staleness import Rule, Update
from distkeras.trainers import AGN, DOWNPOUR, Asynchronous, EnsembleTrainer
from tests.support import ROOT, blobs, classifier, frame

DATA, HELD_OUT = blobs(320), blobs(100, seed=1)
HOSTILE = "_<script>alert('$x^$')</script> & co"


class Scaling(Rule):
    def __init__(self, factor):
        self.factor = factor

    def apply(self, commit):
        return Update(commit.centre * self.factor)


@pytest.fixture(scope="module")
def comparison():
    model, other = classifier(keras.optimizers.Adam(0.03)), classifier(keras.optimizers.Adam(0.03))
    other.set_weights([weight + 1 for weight in other.get_weights()])
    options = {"num_workers": 4, "batch_size": 4, "num_epoch": 2}
    trainers = {
        "sync": Trainer(model, **options),
        HOSTILE: AGN(other, **options),
        "exploding": Asynchronous(model, rule=Scaling(1e30), **options),
        "idle": Asynchronous(model, rule=Scaling(1), **options),
    }
    cluster = SimulatedCluster(jitter=0, step_seconds=0.5, latency=0, bandwidth=math.inf)
    result = compare(trainers, DATA, validation=HELD_OUT, simulate=cluster, seeds=(0, 1), target=0.8)
    assert all(trainer.history.epochs.empty and trainer.seed is None for trainer in trainers.values())
    result.untrained = model.evaluate(*HELD_OUT, verbose=0)[0]
    return result


def test_every_run_starts_from_the_same_model_and_is_measured_several_times_an_epoch(comparison):
    for history in comparison.histories["sync"] + comparison.histories[HOSTILE]:
        assert history.validations["val_loss"][0] == pytest.approx(comparison.untrained)
        assert list(history.validations["rows"]) == list(range(0, 641, 80))


def test_an_epoch_of_steps_is_measured_four_times_too():
    options = {"num_workers": 2, "steps_per_epoch": 4}
    trainers = {
        "sync": Trainer(classifier(), global_batch_size=5, **options),
        "agn": AGN(classifier(), batch_size=3, communication_window=1, **options),
    }
    histories = compare(trainers, DATA, validation=HELD_OUT, simulate=True).histories
    assert [list(own[0].validations["rows"]) for own in histories.values()] == [[0, 5, 10, 15, 20], [0, 6, 12, 18, 24]]


@pytest.mark.slow
def test_an_epoch_of_steps_is_measured_four_times_with_the_default_workers(spark):
    trainer = Trainer(classifier(), batch_size=3, steps_per_epoch=4)
    (history,) = compare({"one": trainer}, frame(spark, *DATA), validation=0.25).histories["one"]
    assert list(history.validations["rows"]) == [3 * history.settings["workers"] * step for step in range(5)]


def test_the_table(comparison):
    table, runs = comparison.table, [history.validations for history in comparison.histories["sync"]]
    assert table["status"].to_dict() == {"sync": "ok", HOSTILE: "ok", "exploding": "diverged", "idle": "did not learn"}
    sync, finals = table.loc["sync"], [run["val_accuracy"].iloc[-1] for run in runs]
    assert (sync["final"], sync["final_std"]) == pytest.approx((np.mean(finals), np.std(finals, ddof=1)))
    assert sync["best"] == pytest.approx(np.mean([run["val_accuracy"].max() for run in runs]))
    assert (sync["seconds"], sync["rows_per_second"], sync["temporal_efficiency"]) == (20, 32, 1)
    assert sync["rows_to_target"] == pytest.approx(32 * sync["seconds_to_target"])
    assert sync["bytes_moved"] == 40 * 2 * 2 * 3 * 91 * 4  # steps, halves, directions, peers, weights, bytes
    assert table.loc[HOSTILE, "mean_staleness"] == 3
    assert table.loc["idle", "temporal_efficiency"] < table.loc[HOSTILE, "temporal_efficiency"] < 1
    assert table.loc[["exploding", "idle"], "seconds_to_target"].isna().all()
    assert set(table["clock"]) == {"simulated"}


def test_the_plot_and_the_page(comparison, tmp_path):
    figure = comparison.plot()
    assert [axes.get_xlabel() for axes in figure.axes] == ["simulated time (s)", "rows trained on"]
    assert [text.get_text() for text in figure.legends[0].texts][2:] == [
        "exploding: diverged",
        f"idle: did not learn, ends at {comparison.table['final']['idle']:.3g}",
        "target",
    ]
    comparison.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    for told in (
        "simulated time",
        "Adam 0.03",
        "320 training",
        keras.__version__,
        "a step takes 500 ms",
        "rule=Scaling",
    ):
        assert told in page
    assert "2 seeds cannot tell it from" in page.rpartition("Verdict")[2]
    assert [link[:21] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/png;base64"]


def test_on_spark_with_a_loss_as_the_metric(spark):
    model = classifier(keras.optimizers.Adam(0.03))
    trainers = {"sync": Trainer(model, batch_size=4), "downpour": DOWNPOUR(model, batch_size=4)}
    result = compare(trainers, frame(spark, *DATA), validation=0.25, metric="loss")
    assert (result.metric, result.higher_is_better) == ("val_loss", False)
    assert result.table[["status", "clock"]].values.tolist() == [["ok", "real"]] * 2
    assert len({own[0].validations["val_loss"][0] for own in result.histories.values()}) == 1, "one split, one model"
    assert result.table.loc["sync", "final"] < result.target
    assert result.table.loc["sync", "rows_to_target"] <= 240
    assert (result.table[["start_up_seconds", "validation_seconds"]] > 0).all(axis=None)
    simulated = Trainer(model, batch_size=4, num_workers=result.table["workers"]["sync"], seed=0)
    simulated.simulate(frame(spark, *DATA), validation=0.25)
    unwarmed = simulated.history.validations["val_loss"][0]
    assert result.table.loc["sync", "final"] == pytest.approx(unwarmed, abs=1e-6), "warming up leaves no trace"


def test_the_direction_of_a_users_metric_is_inferred():
    def miss(y, p):
        return 1 - keras.metrics.sparse_categorical_accuracy(y, p)

    trainer = Trainer(classifier(keras.optimizers.Adam(0.03), metrics=[miss]), num_workers=2, batch_size=4)
    result = compare({"one": trainer}, DATA, validation=HELD_OUT, simulate=True)
    assert (result.metric, result.higher_is_better, result.table["status"]["one"]) == ("val_miss", False, "ok")


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (lambda: Trainer(classifier(metrics=None), num_workers=1), {"metric": "accuracy"}, "'b' has ..val_loss..\\."),
        (lambda: Trainer(classifier()), {}, "give 'b' `num_workers`"),
        (lambda: EnsembleTrainer(classifier(), num_workers=1), {}, "ensemble"),
        (lambda: Trainer(classifier(), num_workers=1), {"metric": "auc"}, "must be one of .*val_accuracy"),
        (lambda: Trainer(classifier(), num_workers=1), {"seeds": []}, "at least one seed"),
    ],
)
def test_bad_arguments(other, options, message):
    with pytest.raises(ValueError, match=message):
        compare(
            {"a": Trainer(classifier(), num_workers=1), "b": other()}, DATA, validation=0.5, simulate=True, **options
        )


def test_measures_of_a_curve_by_hand():
    fast = Curve(np.array([0.0, 2, 4]), np.array([0.0, 10, 20]), np.array([0.1, 0.9, 0.7]), True)
    slow = Curve(np.array([0.0, 8]), np.array([0.0, 20]), np.array([0.1, 0.9]), True)
    assert (fast.final, fast.best) == (0.7, 0.9)
    assert fast.reaches(0.7) == pytest.approx((1.5, 7.5))
    assert np.isnan(fast.reaches(0.95)).all()
    assert temporal_efficiency(fast, slow) == pytest.approx((1.0 + 1.6) / 1.2)
    as_losses = [Curve(curve.seconds, curve.rows, curve.values, False) for curve in (fast, slow)]
    assert temporal_efficiency(*as_losses) == pytest.approx(1.2 / 2.6)


@pytest.mark.parametrize(
    ("values", "seconds", "held"),
    [
        ([0.0, 1.0, 0.7, 0.7, 0.9, 0.9, 0.9], 3.5, 0.9),
        ([0.0, 1.0, 1.0, 0.7, 0.7, 0.7, 0.7], math.nan, 0.7),
        ([0.0, 1.0, 1.0, 1.0, 0.7, 0.7, 0.7], 0.8, 1.0),
        ([0.0, 1.0, 0.7, 0.7, 0.7, 0.7, 0.9], 5.5, 0.9),
        ([0.0, 1.0, math.nan, 0.9, 0.9, 0.9, 0.9], 3, 0.9),
    ],
    ids=["a spike", "two in a row", "three in a row", "the end", "after NaN"],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_spike_does_not_reach_the_target(values, seconds, held, sign):
    curve = Curve(np.arange(7.0), np.arange(7.0), sign * np.array(values), sign > 0)
    assert curve.reaches(sign * 0.8)[0] == pytest.approx(seconds, nan_ok=True)
    assert curve.held == sign * held


def test_a_model_that_starts_ahead_has_learnt_if_it_ends_best():
    runs = {
        "scratch": [run_of([0.1, 0.7, 0.8])],
        "pretrained": [run_of([0.9, 0.92, 0.93])],
        "idle": [run_of([0.5] * 3)],
    }
    assert Comparison(runs, "val_accuracy").table["status"].tolist() == ["ok", "ok", "did not learn"]


def test_a_seed_that_is_given_twice_counts_once():
    runs = {name: [run_of([0, final]) for _ in range(6)] for name, final in (("a", 0.9), ("b", 0.5))}
    assert Comparison(runs, "val_accuracy").verdict.startswith("Use a")
    for run in runs["a"] + runs["b"]:
        run.history.seed = 0
    assert Comparison(runs, "val_accuracy").verdict.startswith("Not settled: one seed")


@pytest.mark.slow
def test_a_sweep_is_a_grid():
    result = sweep(
        AGN(classifier(), batch_size=2), DATA, validation=HELD_OUT, workers=[8, 2], windows=[1, 2, 4], metric="loss"
    )
    assert list(result.table.index) == [(n, k) for n in (8, 2) for k in (1, 2, 4)]
    assert result.table["mean_staleness"][2].max() < 1.1 < result.table["mean_staleness"][8].min()
    assert result.table["bytes_moved"][2, 1] > 3.5 * result.table["bytes_moved"][2, 4]
    axes = result.plot().axes[0]
    assert axes.images[0].get_array()[0, 2] == result.table["final"][8, 4]
    assert "simulated" in axes.figure.get_suptitle()


@pytest.mark.parametrize(
    ("values", "collapses"),
    [([0.1, 0.8, 0.4, 0.9], True), ([0.1, 0.8, 0.5, 0.9], False), ([0.1, 0.2, 0.1, 0.9], False)],
)
def test_a_run_that_loses_half_of_its_gain_on_the_way_is_not_ok(values, collapses):
    table = Comparison({"one": [run_of(values)]}, "val_accuracy").table
    assert table["status"]["one"] == ("collapsed" if collapses else "ok")


def run_of(values, pace=1.0, validating=0.0):
    history = History()
    history.directions = {"val_accuracy": True}
    for step, value in enumerate(values):
        times = {"seconds": step * (pace + validating), "validation_seconds": step * validating}
        history.add("validations", {"rows": step, "val_accuracy": value, **times})
    history.add("workers", {"bytes_in": 0, "bytes_out": 0})
    return Run(history)


def test_the_verdict_and_the_times_by_hand():
    runs = {
        "quick": [run_of([0, 0.8, 0.8], pace, validating=5) for pace in (1, 2, 3)],
        "good": [run_of([0, 0.8, final], 4) for final in (0.8, 0.9, 1)],
        "uneven": [run_of([0, 0.5, final]) for final in (0.5, 0.6, 0.8)],
    }
    result = Comparison(runs, "val_accuracy", 0.8)
    assert result.verdict.endswith(
        "Time to the target: 2 s for quick, then 4 s for good. Final val_accuracy: 0.9 for good, then 0.8 for quick."
    )
    assert result.table.loc["quick", ["seconds", "validation_seconds"]].tolist() == [4, 10]
    assert result.table["seeds_at_target"].tolist() == [3, 3, 1]
    assert "1 of 3 seeds" in repr(result)


def test_a_saved_comparison_loads_whole(comparison, tmp_path):
    comparison.save(tmp_path / "saved.json")
    loaded = Comparison.load(tmp_path / "saved.json")
    pd.testing.assert_frame_equal(loaded.table, comparison.table)
    pd.testing.assert_frame_equal(loaded.histories[HOSTILE][1].commits, comparison.histories[HOSTILE][1].commits)
    assert repr(loaded) == repr(comparison)


def test_format_version_1_opens():
    loaded = Comparison.load(ROOT / "tests/fixtures/comparison-v1.json")
    assert loaded.table[["trainer", "workers", "options"]].values.tolist() == [["AGN", 2, "max_staleness=1"]]
    assert (loaded.target, loaded.histories["one"][0].num_commits) == (0.5, 2)


def test_models_of_other_architectures_start_from_their_own_weights_and_are_compared_by_one_metric():
    def model(*hidden):
        return classifier(hidden=lambda: hidden, metrics=[Spread()] if hidden else ["accuracy", Spread()])

    models = {"linear": model(), "deep": model(keras.layers.Dense(5))}
    trainers = {name: Trainer(each, num_workers=1, batch_size=160) for name, each in models.items()}
    result = compare(trainers, DATA, validation=HELD_OUT, simulate=True)
    assert re.fullmatch(r"val_spread(_\d+)?", result.metric), "Keras has numbered the second model's"
    for name, each in models.items():
        x, weights = HELD_OUT[0], each.get_weights()
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            x = x @ kernel + bias
        probabilities = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
        assert result.curves[name][0].values[0] == pytest.approx(probabilities.max(axis=1).mean(), abs=1e-5)
    assert result.table["weights"].tolist() == [15, 43]
    assert "15 or 43 weights" in repr(result)
    assert "The times do not count" in result.verdict


class Spread(keras.metrics.Mean):
    def __init__(self, name=None, dtype=None):
        super().__init__(name, dtype)

    def update_state(self, y, p, sample_weight=None):
        super().update_state(keras.ops.max(p, axis=-1))


def test_which_models_share_their_first_weights():
    def model(frozen=None, **options):
        base = keras.layers.Dense(4, trainable=frozen is None, **options)
        made = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(3)])
        if frozen:
            base.kernel.assign(np.full((4, 4), frozen))
        made.compile("sgd", "mse")
        return Trainer(made)

    trainers = {
        "first": model(),
        "other activation": model(activation="relu", kernel_regularizer="l2"),
        "other initializer": model(kernel_initializer="he_normal"),
        "frozen": model(frozen=1),
        "frozen alike": model(frozen=1),
        "frozen otherwise": model(frozen=2),
    }
    owners = {id(trainer.keras_model): name for name, trainer in trainers.items()}
    assert [owners[id(weights.model)] for weights in first_weights(trainers).values()] == [
        *("first", "first", "other initializer", "frozen", "frozen", "frozen otherwise")
    ]


def test_no_run_leaves_anything_to_the_next_and_no_trained_model_is_kept():
    strength, trained = keras.Variable(0.0, trainable=False), []

    class Meddling(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.count, self.losses = 0, {"seen": []}

        def on_epoch_end(self, epoch, logs=None):
            gc.collect()
            alive = sum(each() is not None for each in trained)
            logs |= {"left": self.count + len(self.losses["seen"]) + float(strength.numpy()), "alive": alive}
            self.count += 1
            self.losses["seen"].append(logs["loss"])
            strength.assign(1.0)
            trained.append(weakref.ref(self.model))

    def loss(y, p):
        return keras.losses.sparse_categorical_crossentropy(y, p) * (1 + strength)

    trainer = Trainer(classifier(loss=loss), num_workers=1, batch_size=160, callbacks=[Meddling()])
    result = compare({"one": trainer}, DATA, validation=HELD_OUT, simulate=True, seeds=[0, 1])
    assert [history.epochs[["left", "alive"]].values.tolist() for history in result.histories["one"]] == [[[0, 0]]] * 2
    gc.collect()
    assert [each() for each in trained] == [None, None]
    assert (trainer.callbacks[0].count, trainer.callbacks[0].model, float(strength.numpy())) == (0, None, 0)


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [True, False])
def test_trainers_that_read_other_columns_of_a_shuffled_table_hold_out_the_same_rows(spark, simulate):
    """Each model says 0 and stays so. Its error is thus the mean of the held-out labels."""
    rng = np.random.default_rng(0)
    rows = frame(spark, None, np.arange(60.0), a=rng.normal(size=60), b=rng.normal(size=60)).repartition(3)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    trainers = {name: Trainer(model, num_workers=1, features_col=name) for name in "ab"}
    finals = compare(trainers, rows, validation=0.25, simulate=simulate).table["final"]
    assert finals["a"] == pytest.approx(finals["b"])
    assert not rows.storageLevel.useDisk
    marked = compare(trainers, rows, validation=F.col("label") >= 40, simulate=simulate)
    assert marked.table["final"].tolist() == pytest.approx([49.5, 49.5])
    assert "40 training and 20 validation rows" in marked.conditions["Data"]


@pytest.mark.slow
def test_a_sweep_and_advice_take_a_column(spark):
    trainer, rows = AGN(classifier(keras.optimizers.Adam(0.03)), batch_size=8), frame(spark, *DATA, n=np.arange(320))
    options = {"validation": F.col("n") < 64, "windows": [2], "metric": "loss"}
    assert "64 validation rows" in sweep(trainer, rows, workers=[2], **options).comparison.conditions["Data"]
    assert advise(trainer, rows, num_workers=2, cluster=SimulatedCluster(), **options).table["seconds"].iloc[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("second", "are_alike"), [(keras.losses.MeanSquaredError, True), (lambda: "mae", False)])
def test_losses_that_differ_decide_nothing(second, are_alike):
    model = classifier(loss="mse", metrics=None)
    trainers = {"a": Trainer(model, num_workers=1), "b": Trainer(model, loss=second(), num_workers=1)}
    result = compare(trainers, (DATA[0], np.eye(3)[DATA[1]]), validation=0.5, simulate=True)
    assert result.verdict.startswith("Not settled" if are_alike else "No trainer can be chosen by losses that differ")


@pytest.mark.parametrize("kind", [Trainer, DOWNPOUR])
def test_a_cluster_is_found_again_from_a_run_on_it(kind):
    cluster = SimulatedCluster(step_seconds=0.3, speeds=(1, 1, 0.25), start_times=(0, 2, 1), jitter=0.1, bandwidth=1e4)
    trainer = kind(classifier(), num_workers=3, batch_size=1, seed=0)
    trainer.simulate(DATA, cluster=cluster)
    found = SimulatedCluster.from_history(trainer.history, latency=cluster.latency)
    for name, slack in {"step_seconds": 0.1, "speeds": 0.1, "start_times": 0, "jitter": 0.4, "bandwidth": 0.05}.items():
        assert getattr(found, name) == pytest.approx(getattr(cluster, name), rel=slack), name
    with pytest.raises(ValueError, match="does not tell the speed"):
        SimulatedCluster.from_history(History.load(ROOT / "tests/fixtures/history-v2.json"))


@pytest.mark.slow
def test_advice_takes_slow_workers_and_the_options_into_account():
    trainer = Trainer(classifier(keras.optimizers.Adam(0.01)), batch_size=2, num_epoch=4, seed=0)
    options = {"validation": HELD_OUT, "num_workers": 4, "windows": [4], "metric": "loss", "target": 0.4}
    advice = advise(trainer, DATA, cluster=SimulatedCluster(speeds=[1, 1, 1, 0.1]), **options)
    assert type(advice.trainer).__name__ == "Forecast"
    assert advice.trainer.scale_learning_rate
    assert all(advice.table.index.str.endswith(end).any() for end in ("overlap", "int8", "bfloat16"))


@pytest.mark.slow
def test_advice_follows_the_cost_of_the_network(spark):
    trainer = Trainer(classifier(keras.optimizers.Adam(0.01)), batch_size=2, num_epoch=4, seed=0)
    options = {"validation": frame(spark, *HELD_OUT), "num_workers": 4, "windows": [4], "metric": "loss", "target": 0.4}
    measured = advise(trainer, frame(spark, *DATA), **options).cluster
    assert 0 < measured.step_seconds < math.inf
    assert 0 < measured.bandwidth < math.inf
    clusters = [replace(measured, bandwidth=bandwidth) for bandwidth in (math.inf, 1)]
    free, slow = (advise(trainer, frame(spark, *DATA), cluster=cluster, **options) for cluster in clusters)
    assert free.table["speed_up"]["SingleTrainer"] == pytest.approx(1)
    assert free.table["speed_up"].iloc[0] > 1
    assert free.trainer.num_workers == 4
    assert type(slow.trainer).__name__ == "SingleTrainer"
    assert repr(slow).startswith("Use SingleTrainer")
