"""`global_batch_size`: the same script gives the same model with any number of workers."""

import numpy as np
import pytest

from distkeras import ClusterOptions, SimulatedCluster, Trainer, advise, compare
from distkeras.driver.reporting.progress import Progress
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from tests.support import assert_same_weights, blobs, classifier, frame, slow_except

X, Y = blobs(75)
OPTIONS = {"num_epoch": 2, "seed": 0, "verbose": 0}
BAD = [0, 3, 6, 9, 12, 15, 16, 17, 40, 74]  # of three workers, the first has no row in some steps
HOLED = np.where(np.isin(np.arange(75), BAD)[:, None], np.nan, X)


def fitted(x, y, batch_size):
    model = classifier()
    model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(("combined", "workers"), slow_except([(32, 3), (32, 7), (2, 3), (1000, 4)], (32, 7)))
def test_each_step_is_fits_batch_however_it_divides(combined, workers):
    trainer = Trainer(classifier(), global_batch_size=combined, num_workers=workers, **OPTIONS)
    expected = fitted(X, Y, combined)
    assert_same_weights(trainer.simulate((X, Y), shuffle=False), expected)
    assert trainer.num_updates() == expected.optimizer.iterations.numpy()
    np.testing.assert_allclose(trainer.history.epochs["loss"], expected.history.history["loss"], rtol=1e-5)


def test_with_no_options_spark_gives_the_model_of_any_number_of_workers(spark, capsys):
    trainer = Trainer(classifier(), num_epoch=2, seed=0)
    trained = trainer.train(frame(spark, X, Y), validation=0.1)
    assert "3 workers, batch 10 or 11 each (32 combined)" in capsys.readouterr().out
    simulated = Trainer(classifier(), num_epoch=2, seed=0, num_workers=5, global_batch_size=32)
    assert_same_weights(trained, simulated.simulate((X, Y), validation=0.1))
    assert "batch 6 or 7 each (32 combined)" in capsys.readouterr().out
    np.testing.assert_allclose(trainer.history.epochs["val_loss"], simulated.history.epochs["val_loss"], rtol=1e-5)


@pytest.mark.parametrize("batch", slow_except(["batch_size", "global_batch_size"], "batch_size"))
def test_skipping_rows_gives_fit_on_the_others(batch):
    options = {"batch_size": 2} if batch == "batch_size" else {"global_batch_size": 4}
    trainer = Trainer(classifier(), num_workers=3, on_invalid="skip", **options, **OPTIONS)
    with pytest.warns(UserWarning, match="Skipped"):
        trained = trainer.simulate((HOLED, Y), shuffle=False)
    assert_same_weights(trained, fitted(np.delete(X, BAD, 0), np.delete(Y, BAD), options.get("global_batch_size", 6)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipped")
def test_shuffled_and_skipped_rows_give_one_model_on_spark_spilled_and_after_a_fault(spark):
    def trainer(workers, **more):
        options = {"global_batch_size": 5, "on_invalid": "skip", "preprocess": dict, "validation_every": 20}
        return Trainer(classifier(), num_workers=workers, **options, **more, **OPTIONS)

    expected = trainer(1).simulate((HOLED, Y), validation=(X, Y))
    spilling = trainer(2, cluster=ClusterOptions(memory_budget=1))
    assert_same_weights(spilling.train(frame(spark, HOLED, Y), validation=frame(spark, X, Y)), expected)
    faulty = FaultyCluster(faults=[Fault(Harm.KILL, 1, Moment.EXCHANGE, 40)])
    assert_same_weights(trainer(4).simulate((HOLED, Y), validation=(X, Y), cluster=faulty), expected)
    assert faulty.fired


@pytest.mark.slow
def test_a_slow_worker_leaves_rows_out_of_its_part():
    trainer = Trainer(classifier(), global_batch_size=20, num_workers=3, min_share=0.5, **OPTIONS)
    trainer.simulate(blobs(2000), cluster=SimulatedCluster(step_seconds=0.05, speeds=[1, 0.2, 1]))
    first, slow, last = trainer.history.workers["rows"]
    assert (first, last) == (1400, 1200)
    assert 700 <= slow < 1400


def test_other_workers_resume_from_the_very_step(tmp_path, monkeypatch):
    def stop_in_the_second_epoch(self, text, **kind):
        if text.endswith("rows into epoch 2."):
            raise KeyboardInterrupt

    def train(workers, **more):
        trainer = Trainer(classifier(), global_batch_size=10, num_workers=workers, **more, **OPTIONS)
        return trainer.simulate((X, Y), cluster=SimulatedCluster(step_seconds=0.1)), trainer.history.epochs["loss"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "event", stop_in_the_second_epoch)
        train(3, checkpoint_dir=tmp_path, cluster=ClusterOptions(snapshot_seconds=0))
    (resumed, losses), (whole, expected) = train(4, checkpoint_dir=tmp_path, resume=True), train(1)
    assert_same_weights(resumed, whole)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_the_options_are_checked():
    with pytest.raises(ValueError, match=r"Give `batch_size` .* or `global_batch_size` .*, not both"):
        Trainer(classifier(), batch_size=32, global_batch_size=32)
    with pytest.raises(ValueError, match="`global_batch_size` must be at least 1"):
        Trainer(classifier(), global_batch_size=0)


@pytest.mark.slow
def test_a_comparison_tells_the_two_kinds_of_batch_apart(tmp_path):
    model, options = classifier(), {"num_workers": 3, "verbose": 0}
    trainers = {"each": Trainer(model, **options), "all": Trainer(model, global_batch_size=32, **options)}
    comparison = compare(trainers, (X, Y), validation=(X, Y), simulate=True, results_dir=tmp_path)
    assert comparison.table[["batch_size", "options"]].values.tolist() == [[32, ""], [11, "global_batch_size=32"]]


@pytest.mark.slow
@pytest.mark.parametrize(("combined", "each"), [(None, 32), (10, 4)])
def test_advice_keeps_a_given_global_batch(combined, each, monkeypatch):
    seen = {}

    def note(trainers, **options):
        seen.update(trainers)
        raise KeyboardInterrupt

    monkeypatch.setattr("distkeras.analysis.advice.compare", note)
    trainer = Trainer(classifier(), global_batch_size=combined)
    with pytest.raises(KeyboardInterrupt):
        advise(trainer, (X, Y), validation=0.2, num_workers=3, windows=[2], cluster=SimulatedCluster())
    assert seen["AllReduce"].global_batch_size == combined
    assert (seen["SingleTrainer"].batch_size, seen["DiLoCo, window 2"].batch_size) == (combined or 32, each)
