"""Exchanges in the background, and in fewer bytes."""

import math

import keras
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras import ClusterOptions, SimulatedCluster
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, Forecast
from distkeras.transport.compression import packed, unpacked
from tests.faults import (
    ROWS,
    assert_counted,
    assert_identical,
    counting,
    counting_arrays,
    counting_data,
    sensitive,
    sensitive_data,
    striking,
)
from tests.support import assert_same_weights, blobs, classifier, distance, slow_except


def wide(optimizer="sgd"):
    return classifier(optimizer, lambda: [keras.layers.Dense(500, "tanh")])


@pytest.mark.parametrize(("kind", "latency"), [(DiLoCo, 2.5), (Forecast, 1.25)])
@pytest.mark.usefixtures("compiled_once")
def test_an_exchange_that_takes_as_long_as_a_window_is_hidden(kind, latency):
    def run(overlap):
        trainer = kind(classifier(), num_workers=4, batch_size=1, communication_window=5, overlap=overlap, seed=0)
        cluster = SimulatedCluster(step_seconds=1, jitter=0, latency=latency, bandwidth=math.inf)
        trainer.simulate(blobs(600), cluster=cluster)
        return trainer.history

    plain, overlapped = run(False), run(True)
    assert plain.epochs["seconds"][0] / overlapped.epochs["seconds"][0] > 1.9
    if kind is Forecast:
        assert (plain.mean_staleness, overlapped.mean_staleness) == pytest.approx((3, 6), abs=0.1)


@pytest.mark.parametrize("options", [{"overlap": True}, {"compression": "int8"}, {"compression": "bfloat16"}], ids=str)
def test_no_progress_is_lost_on_the_way(tmp_path, options):
    """Each row adds 1 to a weight of its own, of which the mean over two workers is half."""
    trainer = counting(AveragingTrainer, tmp_path, seed=0, **options)
    trained = trainer.simulate(counting_arrays())
    np.testing.assert_allclose(trained.get_weights(), np.full((4, ROWS, 1), 1.5), atol=0.005)


@given(st.integers(0, 1500), st.integers(-20, 20), st.sampled_from(["bfloat16", "int8"]))
def test_values_come_back_from_their_bytes_to_within_half_a_step(length, magnitude, kind):
    values = np.random.default_rng(length).normal(0, 10.0**magnitude, length).astype("float32")
    data = packed(values, kind)
    assert data.nbytes == (2 * length if kind == "bfloat16" else length + 4 * -(-length // 512))
    assert (abs(unpacked(data, length, kind) - values) <= abs(values).max(initial=0) / 253).all()


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_stays_so(kind, value):
    assert not np.isfinite(unpacked(packed(np.float32([1, value, 0]), kind), 3, kind)[1])


@pytest.mark.parametrize(
    ("kind", "compression", "ratio"),
    [(AllReduce, "bfloat16", 2), pytest.param(DiLoCo, "bfloat16", 2, marks=pytest.mark.slow), (DiLoCo, "int8", 4)],
)
@pytest.mark.usefixtures("compiled_once")
def test_rounding_saves_bytes_and_its_errors_do_not_add_up(kind, compression, ratio):
    plain, small = (kind(wide(), num_workers=3, batch_size=1, seed=0, compression=c) for c in (None, compression))
    exact, rounded = plain.simulate(blobs(900)), small.simulate(blobs(900))
    sent = [trainer.history.workers["bytes_out"].sum() for trainer in (plain, small)]
    assert sent[0] / sent[1] == pytest.approx(ratio, rel=0.03)
    assert 0 < distance(exact, rounded) < distance(exact, wide()) / 500


def test_allreduce_takes_no_int8_and_asynchronous_trainers_no_compression():
    with pytest.raises(ValueError, match=r"compression.*bfloat16"):
        AllReduce(classifier(), compression="int8")
    with pytest.raises(TypeError, match="compression"):
        DOWNPOUR(classifier(), compression="bfloat16")


CASES = [(DiLoCo, {"overlap": True, "compression": "int8"}), (AllReduce, {"compression": "bfloat16"})]


@pytest.mark.parametrize(("kind", "options"), slow_except(CASES, CASES[0]))
def test_on_spark_a_seed_repeats_bit_for_bit_through_the_loss_of_a_worker(spark, tmp_path, kind, options):
    calm, trainer = (sensitive(kind, tmp_path, cluster=ClusterOptions(snapshot_seconds=0), **options) for _ in "12")
    expected = calm.train(**sensitive_data(spark))
    with striking(tmp_path, "step", psutil.Process.kill, passes=12):
        trained = trainer.train(**sensitive_data(spark))
    assert_identical(trainer, trained, calm, expected)
    assert_same_weights(calm.simulate(blobs(51), validation=blobs(16, seed=1)), expected)


def test_on_spark_commits_in_the_background_are_made_once(spark, tmp_path):
    trainer = counting(DOWNPOUR, tmp_path, overlap=True, max_staleness=1)
    assert_counted(trainer, trainer.train(**counting_data(spark)))
