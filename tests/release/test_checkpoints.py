"""Checkpoints of every format version are continued exactly.

`python -m tests.release.test_checkpoints FOLDER NAME...` stores them, each from the middle of its second epoch.
"""

import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import keras
import numpy as np
import pytest

from distkeras import ClusterOptions, SimulatedCluster
from distkeras.checkpoints.folder import Folder
from distkeras.driver.resuming.loading import load_checkpoint
from distkeras.model.layout import ModelLayout
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, Forecast, SingleTrainer
from tests.faults import assert_accounted, assert_counted, counting, counting_arrays
from tests.support import ROOT, classifier, distance

RUNS = {  # the trainer, its options, and the number of rows
    "allreduce": (AllReduce, {}, 48),
    "diloco": (DiLoCo, {"communication_window": 2}, 48),
    "forecast": (Forecast, {"communication_window": 2}, 48),
    "single": (SingleTrainer, {"num_workers": 1, "batch_size": 1}, 200),  # more steps than one compiled call takes
    "overlapped": (DiLoCo, {"communication_window": 1, "overlap": True, "compression": "int8"}, 48),
    "tables": (AveragingTrainer, {"communication_window": 2, "sparse_updates": True}, 48),
    "tables-sgd": (AveragingTrainer, {"communication_window": 2, "sparse_updates": True}, 48),
    "tables-allreduce": (AllReduce, {"sparse_updates": True}, 48),
    "paged": (DOWNPOUR, {"communication_window": 2, "sparse_updates": True, "num_workers": 1}, 48),
    "whole": (AllReduce, {}, 48),  # with a frozen layer, moments and callbacks
}
STORED = {
    1: ["allreduce", "diloco", "forecast", "single", "counting"],
    2: ["allreduce", "diloco", "forecast", "single", "counting"],
    3: ["overlapped", "forecast", "counting"],
    4: ["tables", "tables-sgd", "tables-allreduce", "paged", "counting"],
    5: ["whole", "counting"],
}


def stored_run(name, folder, snapshot_seconds=None, **options):
    cluster, options = {"snapshot_seconds": snapshot_seconds}, {"checkpoint_dir": folder, **options}
    if name == "counting":  # validation waits for the slow worker, so the centre is ahead of the driver
        trainer = counting(DOWNPOUR, "", cluster, seed=3, **options)
        slow = SimulatedCluster(speeds=[1, 0.1])
        return trainer, trainer.simulate(counting_arrays(), validation=counting_arrays(), cluster=slow)
    kind, own, rows = RUNS[name]
    x = (np.arange(rows * 4).reshape(rows, 4) * 37 % 17 / 8 - 1).astype("float32")
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(5, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
    if "sparse_updates" in own:
        x, hidden = x * 8 + 8, [keras.layers.Embedding(17, 2), keras.layers.Flatten()]
    if name == "whole":  # a script that resumes has other moments and other frozen weights
        (scale := keras.layers.Normalization()).adapt(x[: 9 if options.get("resume") else None])
        value = keras.initializers.Constant(np.eye(4, 5) * (1 + bool(options.get("resume"))))
        hidden = [scale, keras.layers.Dense(5, "tanh", trainable=False, kernel_initializer=value)]
        first_is_best = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
        own = {"callbacks": [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2), first_is_best]}
    options |= {"num_workers": 2, "batch_size": 4, "num_epoch": 2, "seed": 3, **own}
    trainer = kind(
        classifier("sgd" if "sgd" in name else "adam", lambda: hidden), cluster=ClusterOptions(**cluster), **options
    )
    return trainer, trainer.simulate((x, x[:, :3].argmax(axis=1)), cluster=SimulatedCluster(step_seconds=0.1))


@cache
def uninterrupted(name):
    return stored_run(name, None)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in STORED for name in STORED[version]])
def test_a_checkpoint_is_continued_exactly(tmp_path, per_worker_statistics, version, name):
    shutil.copytree(ROOT / f"tests/fixtures/checkpoint-v{version}" / name, tmp_path / name)
    trainer, trained = stored_run(name, tmp_path / name, resume=True)
    assert "rows into epoch 2." in trainer.history.events.set_index("kind")["detail"]["resume"]
    stored = ROOT / f"tests/fixtures/checkpoint-v{version}" / name
    loaded = ModelLayout(load_checkpoint(stored, trainer.keras_model))
    assert np.array_equal(loaded.trainable.read(), Folder(stored, resume=True).found.model.trainable)
    if name == "counting":
        assert_counted(trainer, trained)
    elif name == "forecast":
        assert_accounted(trainer, 48, 2)
    elif name == "tables":  # each worker had Adam's state for all rows, and they now share one
        assert trainer.history.epochs["rows"].tolist() == [48, 48]
        assert trainer.history.workers["steps"].tolist() == [12, 12]
    else:
        whole, expected = uninterrupted(name)
        assert distance(trained, expected) < 1e-5
        np.testing.assert_allclose(trainer.history.epochs["loss"], whole.history.epochs["loss"], rtol=1e-5)


def store(name, folder):
    from distkeras.driver.reporting.progress import Progress

    def stop_in_the_second_epoch(self, text, **kind):
        if text.endswith("rows into epoch 2."):
            raise KeyboardInterrupt

    Progress.event = stop_in_the_second_epoch
    with suppress(KeyboardInterrupt):
        stored_run(name, folder, snapshot_seconds=0)
    min(folder.glob("checkpoint-*")).unlink()


if __name__ == "__main__":
    for each in sys.argv[2:]:
        store(each, Path(sys.argv[1], each))
