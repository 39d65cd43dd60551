"""Tables on the driver: what callbacks see and write, and where the rows are when a run has ended."""

import gc
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

from distkeras import compare
from distkeras.driver import table_keeper
from distkeras.driver.callbacks import table_mirror
from distkeras.embeddings.files import TableFileError, TableFiles
from distkeras.embeddings.store import Store
from distkeras.errors import DistKerasError, DivergedError, ModelError, RunError
from distkeras.history.history import History
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer
from tests.embeddings.test_dynamic import BATCH, INTEGERS, assert_equal, drawn, fit, rows_of, simulated, single, twins
from tests.support import assert_same_weights, slow_except

PLACES, Y = drawn(3 * BATCH)
IDS = INTEGERS[PLACES]
Calling = keras.callbacks.LambdaCallback


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The folder of temporary files, in which no run may leave its segments."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    yield folder
    assert not list(folder.glob("distkeras-tables-*"))


@pytest.fixture
def large(monkeypatch):
    """Every table counts as large."""
    monkeypatch.setattr(table_keeper, "SMALL_BYTES", 0)


def plain(size=30_000):
    model = single(keras.layers.Embedding(size, 3, keras.initializers.RandomNormal(seed=2), name="table"), "int32")
    model.compile(keras.optimizers.Adagrad(0.1), "mse")
    return model


class Scores(keras.callbacks.Callback):
    """Logs these values as "score", one for each epoch."""

    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def on_epoch_end(self, epoch, logs):
        logs["score"] = self.scores[epoch]


class GoesBack(keras.callbacks.Callback):
    """After the second epoch, sets the weights to those after the first."""

    def on_epoch_end(self, epoch, logs):
        if epoch == 0:
            self.weights = self.model.get_weights()
        elif epoch == 1:
            self.model.set_weights(self.weights)


def fail_after(epochs):
    return Calling(on_epoch_end=lambda epoch, _: 1 / (epochs - 1 - epoch))


def test_callbacks_read_and_write_a_plain_table_as_under_fit():
    def callbacks(model, seen):
        def halve(epoch, _):
            table = model.get_layer("table").embeddings
            seen.append(table.numpy()[:20])
            if epoch == 1:
                table.assign(table * 0.5)

        return [Calling(on_epoch_end=halve)]

    (model, own), (oracle, wanted) = (plain(), []), (plain(), [])
    trained = simulated(model, PLACES, Y, workers=2, num_epoch=4, callbacks=callbacks(model, own))
    oracle.fit(PLACES, Y, BATCH, 4, 0, callbacks(oracle, wanted), shuffle=False)
    np.testing.assert_allclose(own, wanted, atol=1e-5)
    assert_same_weights(trained, oracle)
    for variable, other in zip(trained.optimizer.variables, oracle.optimizer.variables, strict=True):
        np.testing.assert_allclose(variable.numpy(), other.numpy(), atol=1e-5)
    assert_same_weights(model, plain(), 0)


@pytest.mark.slow
def test_a_plain_table_is_read_only_when_it_is_used_and_then_only_its_new_rows(monkeypatch):
    class Counting(TableFiles):
        def blocks(self):
            read.append(sum(segment.rows for segment in self.stored.segments))
            return super().blocks()

    class Looks(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.layers[-1 if epoch != 1 else 1].get_weights()

    read = []
    monkeypatch.setattr(table_mirror, "TableFiles", Counting)
    simulated(plain(), PLACES, Y, num_epoch=4, callbacks=[Looks()])
    assert read == [2 * len(set(PLACES))] * 2  # for the second epoch's hook, and for the result


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "dynamic"])
def test_work_that_a_hook_gives_to_another_thread_sees_the_rows(kind, monkeypatch):
    class Defers(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.work = pool.submit(lambda model=self.model: has_returned.wait(60) and model(PLACES))

    def after_the_hook(*arguments):
        has_returned.set()
        defers.work.result()
        return amend_epoch(*arguments)

    has_returned, defers, amend_epoch = threading.Event(), Defers(), History.amend_epoch
    monkeypatch.setattr(History, "amend_epoch", after_the_hook)
    with ThreadPoolExecutor(1) as pool:
        trained = simulated(plain() if kind == "plain" else twins(INTEGERS)[0], PLACES, Y, callbacks=[defers])
    np.testing.assert_array_equal(defers.work.result(), trained(PLACES))


@pytest.mark.slow
def test_a_plain_tables_state_goes_on_in_a_second_run_unless_the_optimizer_is_new():
    oracle, first = plain(), simulated(plain(), PLACES, Y)
    fit(oracle, PLACES, Y, epochs=2)
    assert_same_weights(second := simulated(first, PLACES, Y), oracle)
    oracle.compile(keras.optimizers.Adagrad(0.1), "mse")
    fit(oracle, PLACES, Y)
    assert_same_weights(simulated(second, PLACES, Y, worker_optimizer=keras.optimizers.Adagrad(0.1)), oracle)


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize("size", slow_except(["small", "large"], "large"))
def test_early_stopping_restores_the_table_and_only_the_result_is_left(size, request, tmp_path):
    if size == "large":
        request.getfixturevalue("large")
    model, oracle = twins(INTEGERS)
    stopping = keras.callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True)
    callbacks = [Scores(3, 2, 4, 4), stopping]
    trained = simulated(model, IDS, Y, workers=2, num_epoch=9, callbacks=callbacks, table_dir=tmp_path)
    fit(oracle, PLACES, Y, epochs=2)
    assert_equal(trained, oracle, INTEGERS, PLACES)
    table = trained.get_layer("table").table
    assert isinstance(table, Store if size == "small" else TableFiles)
    assert list(map(str, tmp_path.iterdir())) == ([] if size == "small" else [table.location])


@pytest.mark.slow
@pytest.mark.parametrize("stopped_after", [2, 3])
def test_early_stopping_restores_a_table_from_before_the_run_was_resumed(stopped_after, tmp_path):
    def run(*more):
        stopping = keras.callbacks.EarlyStopping("score", mode="min", patience=3, restore_best_weights=True)
        callbacks = [Scores(1, 2, 3, 4), stopping, *more]
        options = {"num_epoch": 9, "checkpoint_dir": tmp_path, "resume": True, "seed": 1}
        return simulated(twins(INTEGERS)[0], IDS, Y, callbacks=callbacks, **options)

    with pytest.raises(ZeroDivisionError):
        run(fail_after(stopped_after))
    gc.collect()
    fit(oracle := twins(INTEGERS)[1], PLACES, Y)
    assert_equal(run(), oracle, INTEGERS, PLACES)


@pytest.mark.slow
def test_a_finished_run_whose_last_epoch_was_its_best_is_resumed_to_the_same_model(tmp_path):
    def run():
        callbacks = [Scores(2, 1), keras.callbacks.EarlyStopping("score", mode="min", restore_best_weights=True)]
        options = {"num_epoch": 2, "checkpoint_dir": tmp_path, "resume": True, "seed": 1}
        return rows_of(simulated(twins(INTEGERS)[0], IDS, Y, callbacks=callbacks, **options), INTEGERS).arrays

    first = run()
    gc.collect()
    np.testing.assert_equal(run(), first)


@pytest.mark.slow
def test_the_rows_stay_readable_if_the_results_folder_cannot_be_made(large, tmp_path):
    def block(*_):
        (tmp_path / "tables").rmdir()
        (tmp_path / "tables").touch()

    model, oracle = twins(INTEGERS)
    folders = {"table_dir": tmp_path / "tables", "checkpoint_dir": tmp_path / "checkpoints"}
    trainer = AllReduce(model, num_workers=1, batch_size=BATCH, callbacks=[Calling(on_train_end=block)], **folders)
    with pytest.raises(TableFileError, match="were left in"):
        trainer.simulate((IDS, Y), shuffle=False)
    fit(oracle, PLACES, Y)
    assert_equal(trainer.model, oracle, INTEGERS, PLACES)


@pytest.mark.slow
def test_a_comparison_keeps_no_model_and_so_leaves_no_folder(large, tmp_path):
    options = {"num_workers": 2, "batch_size": 6, "table_dir": tmp_path}
    trainers = {kind.__name__: kind(twins(INTEGERS)[0], **options) for kind in (AllReduce, DOWNPOUR)}
    assert len(compare(trainers, (IDS, Y), validation=(IDS, Y), simulate=True).table) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, AveragingTrainer])
def test_a_table_that_a_callback_sets_reaches_the_workers(kind):
    model, oracle = twins(INTEGERS, optimizer="sgd")
    workers = 2 if kind is AllReduce else 1
    options = {"num_workers": workers, "batch_size": BATCH // workers, "num_epoch": 3, "verbose": 0}
    goes_back = GoesBack()
    trained = kind(model, callbacks=[goes_back], **options).simulate((IDS, Y), shuffle=False)
    fit(oracle, PLACES, Y, epochs=2)
    assert_equal(trained, oracle, INTEGERS, PLACES)
    trained.set_weights(goes_back.weights)  # whose table has outlasted the run
    fit(oracle := twins(INTEGERS, optimizer="sgd")[1], PLACES, Y)
    assert_equal(trained, oracle, INTEGERS, PLACES)


@pytest.mark.slow
def test_asynchronous_workers_cannot_follow_such_a_callback():
    with pytest.raises(DistKerasError, match="cannot follow"):
        DOWNPOUR(twins(INTEGERS)[0], num_workers=2, num_epoch=3, callbacks=[GoesBack()], verbose=0).simulate((IDS, Y))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, DOWNPOUR])
def test_a_hook_sees_the_rows_through_the_callers_model_which_keeps_its_own(kind):
    first, seen = simulated(twins(INTEGERS)[0], PLACES, Y), []
    before, some = rows_of(first, PLACES), np.arange(20)
    looks = Calling(on_epoch_end=lambda *_: seen.append(first.predict(some, verbose=0)))
    trained = kind(first, num_workers=2, batch_size=6, num_epoch=2, callbacks=[looks], verbose=0).simulate((PLACES, Y))
    np.testing.assert_allclose(seen[1], trained.predict(some, verbose=0), atol=1e-6)
    assert np.abs(seen[1] - first.predict(some, verbose=0)).max() > 1e-3
    np.testing.assert_equal(rows_of(first, PLACES).arrays, before.arrays)


@pytest.mark.slow
def test_a_worker_that_is_killed_after_a_callback_has_set_a_table_changes_no_bit():
    def run(*faults):
        trainer = AllReduce(model, num_workers=2, batch_size=6, num_epoch=4, seed=1, verbose=0)
        trainer.callbacks, cluster = [GoesBack()], FaultyCluster(faults=faults)
        trained = trainer.simulate((IDS, Y), cluster=cluster)
        assert cluster.fired == list(faults)
        return trained

    model = twins(INTEGERS)[0]
    assert_same_weights(run(Fault(Harm.KILL, 1, Moment.STEP, passes=8)), run(), 0)  # which also name the rows


@pytest.mark.slow
def test_a_batch_hook_that_reads_a_table_does_not_change_how_workers_average():
    class Looks(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append(int(rows_of(self.model, INTEGERS).counts.sum()))

    def run(*callbacks):
        options = {"num_workers": 2, "batch_size": 3, "communication_window": 4, "seed": 1, "verbose": 0}
        return AveragingTrainer(model, callbacks=callbacks, **options).simulate((IDS, Y))

    model, seen = twins(INTEGERS)[0], []
    assert_same_weights(run(Looks()), run(), 0)
    assert seen == [6, 12, 18, 24, 30, 36]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, DOWNPOUR])
def test_a_run_begins_with_the_table_that_a_callback_loads(kind, tmp_path):
    (model, oracle), path = twins(INTEGERS, optimizer="sgd"), tmp_path / "first.weights.h5"
    simulated(model, IDS, Y).save_weights(path)
    loads = Calling(on_train_begin=lambda _: loads.model.load_weights(path))
    trainer = kind(model, num_workers=1, batch_size=BATCH, callbacks=[loads], verbose=0)
    fit(oracle, PLACES, Y, epochs=2)
    assert_equal(trainer.simulate((IDS, Y), shuffle=False), oracle, INTEGERS, PLACES)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_what_model_checkpoint_saves_outlasts_the_run(name, size, request, tmp_path):
    if size == "large":
        request.getfixturevalue("large")
    (model, oracle), path, is_whole = twins(INTEGERS), tmp_path / name, name.endswith("keras")
    options = {"mode": "min", "save_best_only": True, "save_weights_only": not is_whole}
    callbacks = [Scores(1, 2), keras.callbacks.ModelCheckpoint(path, "score", **options)]
    simulated(model, IDS, Y, num_epoch=2, callbacks=callbacks, table_dir=tmp_path / "tables")
    del callbacks
    gc.collect()
    model.load_weights(path)
    fit(oracle, PLACES, Y)
    assert_equal(model, oracle, INTEGERS, PLACES)
    assert len(os.listdir(tmp_path / "tables")) == (0 if size == "small" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
@pytest.mark.parametrize("change", ["stand-in", "name"])
def test_arithmetic_on_a_tables_weights_is_an_error_that_loses_no_row(change, hook):
    def halve(self, *_):
        layer = self.model.get_layer("table")
        weight = layer.embeddings if change == "stand-in" else layer.version
        weight.assign((weight.numpy() / 2).astype(weight.dtype))

    model, oracle = twins(INTEGERS)
    callback = type("Halves", (keras.callbacks.Callback,), {hook: halve})()
    trainer = AllReduce(model, num_workers=1, batch_size=BATCH, callbacks=[callback], verbose=0)
    with pytest.raises(DistKerasError if change == "stand-in" else ModelError, match=r"[gs]et_weights"):
        trainer.simulate((IDS, Y), shuffle=False)
    fit(oracle, PLACES, Y)
    assert_equal(trainer.model, oracle, INTEGERS, PLACES)


@pytest.mark.slow
def test_a_second_run_leaves_the_firsts_folder_alone_and_does_not_need_it_afterwards(large, tmp_path):
    model, oracle = twins(INTEGERS)
    first = simulated(model, IDS, Y, table_dir=tmp_path)
    folder = Path(first.get_layer("table").table.location)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    second = simulated(first, IDS[:BATCH], Y[:BATCH], table_dir=tmp_path)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    shutil.rmtree(folder)
    fit(oracle, PLACES, Y)
    fit(oracle, PLACES[:BATCH], Y[:BATCH])
    assert_equal(second, oracle, INTEGERS, PLACES)
    with pytest.raises(TableFileError, match=folder.name):
        simulated(first, IDS, Y, table_dir=tmp_path)


@pytest.mark.parametrize("kind", slow_except([AllReduce, DOWNPOUR], AllReduce))
def test_the_trainers_model_has_the_rows_after_an_error(kind):
    model, oracle = twins(INTEGERS, optimizer="sgd")
    trainer = kind(model, num_workers=1, batch_size=BATCH, num_epoch=2, callbacks=[fail_after(2)], verbose=0)
    with pytest.raises(ZeroDivisionError):
        trainer.simulate((IDS, Y), shuffle=False)
    fit(oracle, PLACES, Y, epochs=2)
    assert_equal(trainer.model, oracle, INTEGERS, PLACES)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, DOWNPOUR])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_are_not_finite_are_a_divergence(kind):
    """The last step makes them so, after which no loss shows it."""
    model = twins(INTEGERS, optimizer="sgd")[0]
    model.layers[-1].trainable = False
    model.compile(keras.optimizers.SGD(1e38), "mse")
    trainer = kind(model, num_workers=1, batch_size=len(IDS), verbose=0)
    with pytest.raises(DivergedError):
        trainer.simulate((IDS, 1e6 * Y))
    assert trainer.model.get_layer("table").table is None or np.isfinite(rows_of(trainer.model, IDS).values).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, DOWNPOUR])
@pytest.mark.parametrize("epochs", [1, 30])
def test_a_table_that_outgrows_the_driver_is_an_early_error_that_loses_nothing(kind, epochs, monkeypatch, tmp_path):
    monkeypatch.setattr(table_keeper, "free_memory", lambda: 100)
    model, options = twins(INTEGERS)[0], {"num_workers": 2, "batch_size": 6, "num_epoch": epochs, "verbose": 0}
    trainer = kind(model, checkpoint_dir=tmp_path if epochs > 1 else None, **options)
    with pytest.raises(RunError, match="`table_dir`") as caught:
        trainer.simulate((IDS, Y))
    assert 1 <= len(trainer.history.epochs) < 5
    assert trainer.model.get_layer("table").table.location in caught.value.__notes__[-1]
    assert rows_of(trainer.model, IDS).made.all()
    with pytest.raises(RunError, match="`table_dir`"):
        (again := kind(trainer.model, **options)).simulate((IDS, Y))
    assert again.history.epochs.empty
    assert rows_of(kind(trainer.model, table_dir=tmp_path / "tables", **options).simulate((IDS, Y)), IDS).made.all()


def test_a_table_dir_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    model = twins(INTEGERS)[0]
    with pytest.raises(TableFileError, match="Check `table_dir`"):
        AllReduce(model, table_dir=tmp_path / "file" / "tables").train(None)
    with pytest.raises(ValueError, match="`table_dir` names no folder"):
        AllReduce(model, table_dir="")
    with pytest.raises(TypeError, match="table_dir"):
        AllReduce(model, table_dir=3)
