import keras
import numpy as np
import pytest

from distkeras import SimulatedCluster
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer
from tests.support import blobs, classifier, slow_except

ONE_SLOW = SimulatedCluster(step_seconds=0.05, speeds=[1, 1, 0.25], jitter=0)
OPTIONS = {"num_workers": 3, "batch_size": 8, "num_epoch": 3, "seed": 0}


@pytest.mark.parametrize("kind", [AllReduce, DOWNPOUR])
def test_the_history_names_the_slow_worker_and_no_other(kind):
    trainer = kind(classifier(), **OPTIONS)
    trainer.simulate(blobs(480), cluster=ONE_SLOW)
    assert trainer.history.events[["kind", "detail"]].values.tolist() == [
        ["straggler", "Worker 2 on the simulator took 4.0 times the usual time for a row."]
    ]


@pytest.mark.parametrize(("kind", "window"), [(AllReduce, {}), (AveragingTrainer, {"communication_window": 8})])
@pytest.mark.parametrize(("min_share", "share"), slow_except([(0.1, 0.25), (0.5, 0.5), (1, 1)], (0.5, 0.5)))
def test_a_slow_worker_takes_as_many_rows_as_it_has_time_for(kind, window, min_share, share):
    trainer = kind(classifier(keras.optimizers.Adam(0.02)), min_share=min_share, **window, **OPTIONS)
    trainer.simulate(blobs(576), validation=blobs(99), cluster=ONE_SLOW)
    history = trainer.history
    assert history.epochs["rows"].iloc[-1] == 192 * (2 + share)
    assert np.diff(history.epochs["seconds"])[-1] == pytest.approx(24 * 0.05 * 4 * share, rel=0.02)
    assert history.epochs["rows"].sum() == history.workers["rows"].sum() == history.validations["rows"].iloc[-1]
    assert history.epochs["val_accuracy"].iloc[-1] > 0.85


def test_equal_workers_leave_nothing_out():
    trainer = AllReduce(classifier(), min_share=0.1, **OPTIONS)
    trainer.simulate(blobs(480), cluster=SimulatedCluster(step_seconds=0.05, jitter=0.05))
    assert list(trainer.history.epochs["rows"]) == [480] * 3
    assert trainer.history.events.empty
