import math
import re

import keras
import numpy as np
import pytest

from distkeras import SimulatedCluster, Trainer, advise, compare, sweep
from distkeras.analysis.advice import Costs, speed_up
from distkeras.analysis.curves import Curve, temporal_efficiency
from distkeras.staleness import Rule, Update
from distkeras.trainers import AGN, DOWNPOUR, Asynchronous, EnsembleTrainer
from tests.support import blobs, classifier, frame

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
        "idle: did not learn",
        "target",
    ]
    comparison.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "simulated time" in page
    assert [link[:21] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/png;base64"]


@pytest.mark.slow
def test_on_spark_with_a_loss_as_the_metric(spark):
    model = classifier(keras.optimizers.Adam(0.03))
    trainers = {"sync": Trainer(model, batch_size=4), "downpour": DOWNPOUR(model, batch_size=4)}
    result = compare(trainers, frame(spark, *DATA), validation=0.25, metric="loss")
    assert (result.metric, result.higher_is_better) == ("val_loss", False)
    assert result.table[["status", "clock"]].values.tolist() == [["ok", "real"]] * 2
    assert len({own[0].validations["val_loss"][0] for own in result.histories.values()}) == 1, "one split, one model"
    assert result.table.loc["sync", "final"] < result.target
    assert result.table.loc["sync", "rows_to_target"] <= 240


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


def test_the_speed_up_formula_by_hand():
    assert speed_up(serial_steps=1000, rounds=20, window=10, step=2, exchange=5) == 4
    costs = Costs(step_seconds=2, weight_bytes=800, bandwidth=100, latency=0.5)
    assert costs.exchange_seconds(4, through_centre=False, window=10) == 2 * (0.5 + 6)
    assert costs.exchange_seconds(4, through_centre=True, window=10) == 4 * 24 - 20
    assert costs.exchange_seconds(4, through_centre=True, window=100) == 2 + 24


@pytest.mark.slow
def test_advice_follows_the_cost_of_the_network(spark):
    trainer = Trainer(classifier(keras.optimizers.Adam(0.01)), batch_size=2, num_epoch=4, seed=0)
    options = {"validation": frame(spark, *HELD_OUT), "num_workers": 4, "windows": [4], "metric": "loss", "target": 0.4}
    measured, free, slow = (advise(trainer, frame(spark, *DATA), bandwidth=b, **options) for b in (None, math.inf, 1))
    assert measured.costs.weight_bytes == 91 * 4
    assert 0 < measured.costs.step_seconds < math.inf
    assert 0 < measured.costs.bandwidth < math.inf
    assert free.table["speed_up"]["SingleTrainer"] == pytest.approx(1)
    assert free.table["speed_up"].iloc[0] > 1
    assert free.trainer.num_workers == 4
    assert type(slow.trainer).__name__ == "SingleTrainer"
    assert repr(slow).startswith("Use SingleTrainer")
