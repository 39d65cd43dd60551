import shutil
import time
from contextlib import suppress
from functools import partial

import keras
import numpy as np
import pytest
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from distkeras import ClusterOptions, DistKerasError, SimulatedCluster, compare
from distkeras.checkpoints.folder import Folder
from distkeras.ml import KerasEstimator
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, EnsembleTrainer, Forecast
from tests.faults import (
    assert_counted,
    assert_identical,
    counting,
    counting_arrays,
    events,
    sensitive,
)
from tests.support import blobs, classifier, distance, frame, slow_except

DATA = {"data": blobs(51), "validation": blobs(16, seed=1)}
OFTEN = ClusterOptions(snapshot_seconds=0)


class Crash(Exception):
    pass


@pytest.fixture
def crash_after(monkeypatch):
    """Ends the run after its first checkpoint of so many rows or more, as a driver that died then would."""

    def arm(rows):
        def write(self, checkpoint):
            name = original(self, checkpoint)
            if checkpoint.position.rows >= rows:
                monkeypatch.undo()
                raise Crash
            return name

        original = Folder.write
        monkeypatch.setattr(Folder, "write", write)
        return pytest.raises(Crash)

    return arm


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", slow_except([AllReduce, DiLoCo], DiLoCo))
@pytest.mark.contract
@pytest.mark.beyond_core
def test_a_synchronous_run_goes_on_to_the_same_bits_from_the_middle_or_the_end_of_an_epoch(kind, tmp_path, crash_after):
    whole = sensitive(kind, tmp_path, validation_every=20, callbacks=None)
    options = {"checkpoint_dir": tmp_path / "kept", "cluster": OFTEN, "validation_every": 20, "callbacks": None}
    with crash_after(51 + 20):
        sensitive(kind, tmp_path, num_epoch=2, **options).simulate(**DATA)
    middle = sensitive(kind, tmp_path, num_epoch=2, resume=True, **options)
    middle.simulate(**DATA)
    last = sensitive(kind, tmp_path, resume=True, seed=None, **options)
    assert_identical(last, last.simulate(**DATA), whole, whole.simulate(**DATA))
    details = last.history.events.query("kind == 'resume'")["detail"]
    assert [detail.rpartition(" rows ")[2] for detail in details[:1]] == ["into epoch 2."]
    assert details.iloc[1].endswith("after 2 epochs.")
    assert last.history.epochs["seconds"].is_monotonic_increasing
    assert len(contents(tmp_path / "kept")) == 2


@pytest.mark.parametrize("rows", slow_except([5, 48, 70, 100], 48))
@pytest.mark.usefixtures("compiled_once")
def test_an_asynchronous_run_goes_on_with_every_row_counted_once(tmp_path, crash_after, rows):
    def trainer(**more):
        options = {"checkpoint_dir": tmp_path / "kept", "communication_window": 5, "warmup_steps": 3, "seed": 0}
        return counting(DOWNPOUR, tmp_path, {"snapshot_seconds": 0}, **options, **more)

    uneven = SimulatedCluster(speeds=[1, 0.4], step_seconds=0.05)
    with crash_after(rows):
        trainer().simulate(counting_arrays(), cluster=uneven)
    for epochs in (3, 4):
        resumed = trainer(resume=True, num_epoch=epochs)
        assert_counted(resumed, resumed.simulate(counting_arrays(), cluster=uneven), epochs)


@pytest.mark.parametrize("kind", slow_except([AllReduce, AveragingTrainer, Forecast], Forecast))
@pytest.mark.usefixtures("compiled_once")
def test_a_run_with_nothing_left_to_train_tells_what_its_workers_had_done(kind, tmp_path):
    def run():
        trainer = sensitive(kind, tmp_path, checkpoint_dir=tmp_path / "kept", resume=True, callbacks=None)
        trainer.simulate(**DATA)
        return trainer

    first, again = run(), run()
    counts = [trainer.history.workers[["rows", "steps"]].values.tolist() for trainer in (first, again)]
    assert again.history.workers["rows"].sum() == 3 * 51
    assert counts[0] == counts[1]
    assert again.num_updates() == first.num_updates() > 0
    assert again.get_history() == first.get_history() != []


@pytest.mark.usefixtures("compiled_once")
def test_a_run_that_has_shared_rows_and_may_no_longer_says_that_its_workers_start_afresh(tmp_path, crash_after):
    def trainer(**more):
        options = {"checkpoint_dir": tmp_path / "kept", "num_epoch": 6, "seed": 0}
        return counting(DOWNPOUR, tmp_path, {"snapshot_seconds": 0}, **options, **more)

    uneven = SimulatedCluster(speeds=[1, 0.2], step_seconds=0.5)
    with crash_after(210):
        trainer().simulate(counting_arrays(), cluster=uneven)
    (resumed := trainer(resume=True, share_rows=False)).simulate(counting_arrays(), cluster=uneven)
    assert "the workers start afresh" in resumed.history.events.set_index("kind")["detail"]["resume"]
    assert resumed.history.epochs["rows"].tolist() == [48] * 6


@pytest.mark.parametrize("kind", slow_except([AllReduce, AveragingTrainer, Forecast], Forecast))
def test_with_another_number_of_workers_the_epoch_under_way_begins_again(kind, tmp_path, crash_after):
    options = {"checkpoint_dir": tmp_path / "kept", "cluster": OFTEN, "callbacks": None}
    first = sensitive(kind, tmp_path, **options)
    with crash_after(51 + 1):
        first.simulate(**DATA, cluster=SimulatedCluster(step_seconds=0.1))
    second = sensitive(kind, tmp_path, num_workers=3, resume=True, **options)
    second.simulate(**DATA)
    epochs = second.history.epochs
    assert len(first.history.epochs) == 1
    assert "that epoch begins again" in second.history.events.set_index("kind")["detail"]["resume"]
    assert epochs[["epoch", "rows"]].values.tolist() == [[1, 51], [2, 51], [3, 51]]
    assert epochs["loss"][0] == first.history.epochs["loss"][0] > epochs["loss"][1]


@pytest.mark.usefixtures("compiled_once")
def test_forecast_goes_on_with_the_growth_of_windows_that_it_began_with(tmp_path, crash_after, monkeypatch):
    options = {"num_workers": 2, "batch_size": 1, "checkpoint_dir": tmp_path, "cluster": OFTEN, "resume": True}
    with crash_after(10):
        Forecast(classifier(), **options).simulate(blobs(96), cluster=SimulatedCluster(step_seconds=0.1))
    monkeypatch.setattr(Forecast, "_ramp", lambda self, workers: 8)
    (trainer := Forecast(classifier(), **options)).simulate(blobs(96))
    assert trainer.history.commits["rows"].value_counts().to_dict() == {1: 32, 2: 32}


def test_allreduce_takes_its_optimizers_state_to_other_slices(tmp_path):
    model, data = classifier(), blobs(48)
    options = {"checkpoint_dir": tmp_path, "resume": True}
    AllReduce(model, num_workers=2, batch_size=6, **options).simulate(data, shuffle=False)
    trained = AllReduce(model, num_workers=3, batch_size=4, num_epoch=2, **options).simulate(data, shuffle=False)
    model.fit(*data, batch_size=12, epochs=2, shuffle=False, verbose=0)
    assert distance(trained, model) < 1e-6


def test_learning_rates_are_the_checkpoints_unless_the_user_changes_them(tmp_path):
    def train(epochs, rate=0.8):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        options = {"num_epoch": epochs, "checkpoint_dir": tmp_path, "resume": True, "callbacks": [halving]}
        trained = AllReduce(classifier(keras.optimizers.SGD(rate)), num_workers=1, **options).simulate(blobs())
        return float(trained.optimizer.learning_rate)

    assert [train(1), train(2), train(2), train(3, 0.1)] == pytest.approx([0.4, 0.2, 0.2, 0.05])


def test_another_runs_checkpoint_is_refused_and_left_untouched(tmp_path):
    def train(kind=AllReduce, model=None, data=None, **more):
        options = {"num_workers": 2, "num_epoch": 2, "seed": 0, "checkpoint_dir": tmp_path, "resume": True}
        return kind(model or classifier(), **options | more).simulate(data or (x, y))

    x, y = blobs()
    trained = train()
    before = contents(tmp_path)
    one_other_label = np.concatenate([y[:-1], [(y[-1] + 1) % 3]])
    for message, change in {
        "already holds a checkpoint": {"resume": False},
        "its trainer differs": {"kind": AveragingTrainer},
        "its model differs": {"model": classifier(hidden=lambda: [keras.layers.Dense(11, "relu")])},
        "its optimizer differs": {"model": classifier("sgd")},
        "its seed differs": {"seed": 1},
        r"number of training rows differs \(50, not 49\)": {"data": (x[1:], y[1:])},
        "its training rows differ": {"data": (x, one_other_label)},
        "has 2 epochs behind it": {"num_epoch": 1},
    }.items():
        with pytest.raises(DistKerasError, match=message):
            train(**change)
    assert distance(train(data=(x[::-1], y[::-1])), trained) == 0, "the same rows, and nothing left to train"
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", slow_except([AllReduce, EnsembleTrainer], AllReduce))
def test_a_second_live_run_is_refused(tmp_path, kind):
    def train(*callbacks):
        kind(classifier(), num_workers=1, checkpoint_dir=tmp_path, resume=True, callbacks=callbacks).simulate(blobs())

    def meanwhile(logs):
        with pytest.raises(DistKerasError, match="is in use by another run") as refused:
            train()
        refusals.append(refused)

    refusals = []
    train(keras.callbacks.LambdaCallback(on_train_begin=meanwhile))
    assert refusals
    train()


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_run(tmp_path):
    def spoil(epoch, logs):
        with suppress(NotADirectoryError):
            shutil.rmtree(tmp_path / "kept")
        (tmp_path / "kept").touch()

    spoiling = keras.callbacks.LambdaCallback(on_epoch_end=spoil)
    trainer = AllReduce(
        classifier(), num_workers=1, num_epoch=2, checkpoint_dir=tmp_path / "kept", callbacks=[spoiling]
    )
    with pytest.warns(UserWarning, match="Cannot write checkpoints.*Training goes on"):
        trainer.simulate(blobs())
    assert events(trainer) == ["checkpoint_failed"] * 2
    with pytest.raises(DistKerasError, match=r"Cannot \w+ checkpoints in .*kept"):
        trainer.simulate(blobs())


@pytest.mark.slow
def test_compared_runs_and_the_members_of_an_ensemble_have_a_folder_each(tmp_path):
    def runs():
        return {path.parent for path in tmp_path.rglob("checkpoint-*")}

    trainer = AllReduce(classifier(), num_workers=2, checkpoint_dir=tmp_path, resume=True)
    tables = [
        compare({"a/b": trainer, "a b": trainer}, blobs(), validation=blobs(), simulate=True, seeds=[0, 1]).table
        for _ in range(2)
    ]
    assert len(runs()) == 4
    assert tables[0]["final"].equals(tables[1]["final"])
    ensembles = [EnsembleTrainer(classifier(), num_workers=1, checkpoint_dir=tmp_path, resume=True) for _ in range(2)]
    first, again = (ensemble.simulate(blobs()) for ensemble in ensembles)
    assert len(runs()) == 6
    assert distance(first[1], again[1]) == 0 < distance(*first)


@pytest.mark.slow
def test_folds_and_settings_have_a_folder_each(spark, tmp_path):
    estimator = KerasEstimator(AllReduce(classifier(), num_workers=1, checkpoint_dir=tmp_path))
    grid = ParamGridBuilder().addGrid(estimator.batchSize, [8, 16]).build()
    search = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=MulticlassClassificationEvaluator(), numFolds=2
    )
    search.fit(frame(spark, *blobs()))
    assert len({path.parent for path in tmp_path.rglob("checkpoint-*")}) == 2 * 2 + 1


def counting_steps(folder, **options):
    """Each step adds exactly 1 to the bias, and an epoch of 64 rows has two steps.

    The seed keeps simulated workers abreast. One that fell an epoch behind would rightly make a resumed run longer.
    """
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1.0), "mae")
    return DOWNPOUR(model, num_workers=2, communication_window=1, checkpoint_dir=folder, seed=0, verbose=0, **options)


def stop_and_resume(folder, train, epochs, lag=0):
    def lag_then_stop(epoch, logs):
        time.sleep(lag * (epoch == 0))
        stopping.model.stop_training = epoch == 4

    def bias(trainer):
        return train(trainer, np.zeros((64, 1)), np.full(64, 1e6)).get_weights()[1][0]

    stopping = keras.callbacks.LambdaCallback(on_epoch_end=lag_then_stop)
    stopped = counting_steps(folder, num_epoch=20, callbacks=[stopping])
    assert bias(stopped) == 10
    assert stopped.history.workers["steps"].sum() > 20, "the workers were far ahead"
    assert list(Folder(folder, resume=True).found.model.trainable[1:]) == [10]
    resumed = counting_steps(folder, num_epoch=epochs, resume=True)
    assert bias(resumed) == 2 * epochs == resumed.history.num_commits
    assert list(resumed.history.epochs["epoch"]) == list(range(1, epochs + 1))


@pytest.mark.parametrize("epochs", [10, 20], ids=["to fewer epochs", "exactly"])
@pytest.mark.usefixtures("compiled_once")
def test_an_asynchronous_checkpoint_holds_the_epoch_that_it_names_however_late_the_driver_is(tmp_path, epochs):
    cluster = partial(FaultyCluster, faults=[Fault(Harm.FREEZE, DRIVER, Moment.LISTEN, 3, seconds=9)])
    stop_and_resume(tmp_path, lambda trainer, *data: trainer.simulate(data, cluster=cluster()), epochs)


def test_so_it_does_on_spark(spark, tmp_path):
    stop_and_resume(tmp_path, lambda trainer, *data: trainer.train(frame(spark, *data)), 20, lag=1)
