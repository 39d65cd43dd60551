import math
import re
import shutil
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

from distkeras import Comparison, DistKerasError, History, SimulatedCluster, Trainer, advise, compare, sweep
from distkeras.analysis.curves import Curve, temporal_efficiency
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
    assert "2 seeds cannot tell them apart" in page.rpartition("Verdict")[2]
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
        (lambda: Trainer(classifier(hidden=list), num_workers=1), {}, "cannot start from the same weights"),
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
    assert result.verdict == (
        "quick is first to the target, in 2 s; next is good, in 4 s. The seeds tell it apart: its worst run beats "
        "every other trainer's best. good ends best, at val_accuracy 0.9; next is quick, at val_accuracy 0.8. The "
        "seeds cannot tell it from quick or uneven."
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


def test_a_comparison_is_resumed_with_its_first_weights_and_runs_only_what_is_new(tmp_path, capsys):
    def compared(rate, seeds, data=DATA, shift=0):
        model = classifier(keras.optimizers.Adam(0.03))
        model.set_weights([weight + shift for weight in model.get_weights()])
        trainers = {"a": Trainer(model, num_workers=1), "b": Trainer(model, keras.optimizers.SGD(rate), num_workers=1)}
        result = compare(trainers, data, validation=0.5, simulate=True, seeds=seeds, results_dir=tmp_path / "runs")
        return result, ["results_dir" in line for line in capsys.readouterr().out.splitlines()]

    first, _ = compared(0.1, [0])
    second, kept = compared(0.2, [0], shift=1)
    assert kept == [True, False]
    pd.testing.assert_frame_equal(second.histories["a"][0].validations, first.histories["a"][0].validations)
    assert len({result.histories["b"][0].validations["val_loss"][0] for result in (first, second)}) == 1
    with pytest.raises(DistKerasError, match="their data differs"):
        compared(0.1, [0], blobs(320, seed=5))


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


def test_a_results_dir_of_format_version_1_is_resumed(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/results-v1", tmp_path / "runs")
    trainer = AGN(classifier(), num_workers=2, max_staleness=1, batch_size=8)
    data = (np.arange(blobs(40)[0].size, dtype="float32").reshape(40, -1) / 64, np.arange(40) % 2)
    compare({"one": trainer}, data, validation=0.2, simulate=True, results_dir=folder)
    assert "from `results_dir`" in capsys.readouterr().out
