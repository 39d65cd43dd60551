"""Asynchronous workers that are faster than the driver, or than one of their own."""

import time

import keras
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras import SimulatedCluster
from distkeras.driver.coordinators import backpressure
from distkeras.driver.coordinators.backpressure import Backlog, Backpressure
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import ADAG, DOWNPOUR
from tests.faults import events
from tests.support import blobs, classifier, distance, frame

EPOCHS, LATE = 30, SimulatedCluster(start_times=[0, 0, 100], jitter=0)


@pytest.fixture
def held(monkeypatch):
    """Makes every model a large one. Gives the number in memory after each that arrives."""

    def add(self, sync_point):
        original(self, sync_point)
        counts.append(len(self._in_memory))

    counts, original = [], Backlog.add
    monkeypatch.setattr(Backlog, "add", add)
    monkeypatch.setattr(backpressure, "_MODELS_BYTES", 1)
    return counts


def train(cluster, **options):
    options |= {"num_workers": 3, "batch_size": 4, "communication_window": 1, "num_epoch": EPOCHS, "seed": 0}
    trainer = DOWNPOUR(classifier("sgd"), verbose=0, **options)
    return trainer, trainer.simulate(blobs(24), validation=blobs(12), cluster=cluster)


def test_a_slow_callback_does_not_fill_the_driver(spark):
    """The model has 4 MB, and workers pass some dozens of sync points a second."""

    def upload(epoch, logs):
        before = psutil.Process().memory_info().rss
        time.sleep(6)
        grown.append(psutil.Process().memory_info().rss - before)
        uploading.model.stop_training = True

    grown, uploading = [], keras.callbacks.LambdaCallback(on_epoch_end=upload)
    model = classifier("sgd", lambda: [keras.layers.Dense(1000), keras.layers.Dense(1000)])
    trainer = ADAG(model, num_workers=2, num_epoch=5000, callbacks=[uploading], verbose=0)
    trainer.train(frame(spark, *blobs()))
    assert grown[0] < 120e6
    assert trainer.history.workers["waiting_seconds"].max() > 1


@pytest.mark.parametrize("checkpoints", [False, True])
def test_workers_wait_for_a_driver_that_is_far_behind(held, tmp_path, checkpoints):
    naps = [Fault(Harm.FREEZE, DRIVER, Moment.LISTEN, passes, seconds=5) for passes in range(9, 99, 9)]
    trainer, _ = train(cluster := FaultyCluster(faults=naps), checkpoint_dir=tmp_path if checkpoints else None)
    assert cluster.fired == naps
    assert max(held) <= 4
    assert len(trainer.history.validations) == len(held) == EPOCHS
    assert trainer.history.workers["waiting_seconds"].min() > 30


@pytest.mark.usefixtures("compiled_once")
def test_nobody_waits_for_a_late_worker_and_every_sync_point_is_still_validated_on_its_own_model(held, monkeypatch):
    roomy, expected = train(LATE)
    assert max(held) == EPOCHS * 2 // 3 - 1, "all that the other two can pass, but for the one that the driver is at"
    held.clear()
    monkeypatch.setattr(backpressure, "MEMORY_BYTES", 1)
    trainer, trained = train(LATE)
    commits = trainer.history.commits
    assert max(held) == 2
    assert commits["seconds"][commits["owner"] < 2].max() < 2
    assert trainer.history.epochs.equals(roomy.history.epochs)
    assert (np.diff(trainer.history.epochs["val_loss"]) != 0).all()
    assert distance(trained, expected) == 0


@pytest.mark.usefixtures("compiled_once")
def test_sync_points_for_which_the_disk_has_no_room_either_are_not_validated(monkeypatch, tmp_path):
    roomy, expected = train(LATE)
    monkeypatch.setattr(backpressure, "MEMORY_BYTES", 1)
    monkeypatch.setattr(backpressure, "DISK_BYTES", 3000)
    trainer, trained = train(LATE)
    losses = trainer.history.epochs["val_loss"]
    assert events(trainer) == ["skipped_marks"]
    assert 10 < losses.isna().sum() < 17
    assert losses.dropna().equals(roomy.history.epochs["val_loss"][losses.notna()])
    assert distance(trained, expected) == 0


@given(st.integers(1, 10**7), st.integers(1, 10**10), st.integers(1, 64), st.integers(1, 10**4), st.integers(0, 10**9))
def test_backpressure_lets_workers_on_when_the_driver_has_caught_up_and_not_before(
    sync_rows, model_bytes, workers, window_rows, position
):
    limit = Backpressure(0, sync_rows, model_bytes, workers, window_rows)
    assert not limit.move(position, position + limit.span)
    limit.move(position, position)
    assert position + workers * window_rows < limit.rows <= position + limit.span
    assert (limit.span - 2 * workers * window_rows) / sync_rows * model_bytes <= max(2**26, 2 * model_bytes)
