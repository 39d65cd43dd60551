"""`steps_per_epoch` in a stage, and in the advice on trainers."""

import pytest

from distkeras import SimulatedCluster, Trainer, advise
from distkeras.ml import KerasEstimator
from tests.support import blobs, classifier, frame

pytestmark = pytest.mark.slow


def test_a_stage_keeps_the_option_and_its_param_takes_its_place(spark, tmp_path):
    trainer = Trainer(classifier(), steps_per_epoch=2, num_workers=1, batch_size=4, seed=0, verbose=0)
    KerasEstimator(trainer).save(str(tmp_path / "stage"))
    stage = KerasEstimator.load(str(tmp_path / "stage"))
    assert stage.getStepsPerEpoch() == 2
    assert KerasEstimator(Trainer(classifier())).getStepsPerEpoch() is None
    assert list(stage.setStepsPerEpoch(3).fit(frame(spark, *blobs())).history.epochs["rows"]) == [12]


def test_advice_gives_the_lone_worker_as_many_rows_as_the_others(monkeypatch):
    def note(trainers, **options):
        steps.update({name: each.steps_per_epoch for name, each in trainers.items()})
        raise KeyboardInterrupt

    steps, trainer = {}, Trainer(classifier(), steps_per_epoch=5)
    monkeypatch.setattr("distkeras.analysis.advice.compare", note)
    with pytest.raises(KeyboardInterrupt):
        advise(trainer, blobs(), validation=0.2, num_workers=3, windows=[], cluster=SimulatedCluster())
    assert steps == {"SingleTrainer": 15, "AllReduce": 5}
