"""Faults and checkpoints of runs with tables, whose rows the driver never gathers."""

import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from distkeras import ClusterOptions, load_checkpoint, trainers
from distkeras.checkpoints.files import Files
from distkeras.checkpoints.folder import Folder
from distkeras.driver.coordinators.owners import Owners
from distkeras.driver.resuming import rebuilding
from distkeras.embeddings import room, store
from distkeras.embeddings.files import TableFiles, write_folder
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding import saving
from distkeras.errors import CheckpointError, RunError
from distkeras.layers import DynamicEmbedding
from distkeras.simulation import launcher
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from tests import faults
from tests.checkpoints.crashing import Crash, crashing_at
from tests.support import ROOT, frame, slow_except

ROWS, ITEMS = 48, 300
FIXTURE = ROOT / "tests/fixtures/checkpoint-v5/dynamic"
SCHEMES = {
    "AllReduce": {"num_workers": 3, "global_batch_size": 6},
    "AveragingTrainer": {"num_workers": 2, "batch_size": 4, "communication_window": 4},
    "DiLoCo": {"num_workers": 2, "batch_size": 4, "communication_window": 2, "overlap": True},
    "SingleTrainer": {"batch_size": 8},
    "DOWNPOUR": {"num_workers": 1, "batch_size": 4, "communication_window": 2},
}
pytestmark = pytest.mark.filterwarnings("ignore:The run is waiting for")
_replicas = {}


def arrays():
    numbers = np.arange(ROWS)
    return [(numbers**2 % 41 - 7) * (2**40 + 1), numbers * 7 % 29], (numbers % 3).astype("float32")


def without_repeats():
    """Where an id repeats in a batch, Adagrad adds up squares on TensorFlow, and elsewhere squares the sum."""
    numbers = np.arange(ROWS)
    return [(numbers - 7) * (2**40 + 1), numbers * 5], arrays()[1]


def recommender(folder=None):
    """Adagrad leaves a row alone that is not looked up, so the plain Embedding learns the same as a table or not."""
    users, items = keras.Input((), dtype="int64", name="user"), keras.Input((), dtype="int32", name="item")
    first = keras.initializers.Constant(np.arange(ITEMS * 4).reshape(ITEMS, 4) % 11 / 10)
    both = DynamicEmbedding(4, 2, name="users")(users) + keras.layers.Embedding(ITEMS, 4, first, name="items")(items)
    both = faults.Tripwire(folder)(both) if folder else both
    model = keras.Model([users, items], keras.layers.Dense(1, "tanh", kernel_initializer="ones")(both))
    model.compile(keras.optimizers.Adagrad(0.1), "mse")
    return model


def trainer_of(kind="AllReduce", snapshot_seconds=None, model=None, **options):
    cluster = ClusterOptions(snapshot_seconds=snapshot_seconds, timeout=2, stall_timeout=4)
    defaults = {"num_epoch": 3, "seed": 1, "verbose": 0, "sparse_updates": True, "max_failures": 20, "cluster": cluster}
    return getattr(trainers, kind)(model or recommender(), **defaults | SCHEMES[kind] | options)


def simulated(kind="AllReduce", strikes=(), data=arrays, **options):
    """The trainer, its model, and the faults that fired. Runs of the same plan share their compiled replicas."""

    def compiled(plan, archive):
        key = kind, plan.tables
        return _replicas.get(key) or _replicas.setdefault(key, compile_anew(plan, archive))

    trainer, cluster = trainer_of(kind, **options), FaultyCluster(faults=strikes, step_seconds=0.1)
    with pytest.MonkeyPatch.context() as patch:
        compile_anew = launcher.compiled
        patch.setattr(launcher, "compiled", compiled)
        return trainer, trainer.simulate(data(), validation=data(), cluster=cluster), cluster.fired


@cache
def undisturbed(kind="AllReduce"):
    return simulated(kind)[1]


def crashed(folder, kind="AllReduce", **options):
    """Leaves a checkpoint from the middle of the second epoch."""
    with crashing_at(lambda checkpoint: checkpoint.position.rows > 1.7 * ROWS), pytest.raises(Crash):
        simulated(kind, snapshot_seconds=0, checkpoint_dir=folder, **options)
    assert Folder(folder, resume=True).found.position.into_epoch


def values_of(model):
    rows = Rows.end_to_end(list(model.get_layer("users").table.blocks()))
    variables = [each for each in (*model.weights, *model.optimizer.variables) if "users" not in each.path]
    return [*rows.arrays, *(each.numpy() for each in variables)]


def assert_same(model, expected, tolerance=0.0):
    for found, wanted in zip(values_of(model), values_of(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


def assert_only_needed_files(folder):
    named = set()
    for _ in range(2):
        named |= {segment.name for segment in Folder(folder, resume=True).found.segments}
        max(folder.glob("checkpoint-*")).unlink()
    assert {file.name for file in (folder / "table-rows").iterdir()} == named


@pytest.fixture
def relays(monkeypatch):
    """An entry for each segment that has gone through the driver."""

    def relayed(*arguments):
        calls.append(arguments)
        return relay(*arguments)

    calls, relay = [], Owners._relayed
    monkeypatch.setattr(Owners, "_relayed", relayed)
    return calls


@pytest.fixture(params=["shared", "apart"])
def disks(request, monkeypatch, tmp_path, relays):
    """With disks apart, workers find nothing under the driver's paths. Blocks are small, so a segment has several."""

    def elsewhere(stored):
        segments = tuple(replace(each, folder=f"{tmp_path}/worker{each.folder}") for each in stored.segments)
        return TableFiles(replace(stored, segments=segments))

    monkeypatch.setattr(store, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    if request.param == "apart":
        monkeypatch.setattr(saving, "Files", lambda folder: Files(f"{tmp_path}/worker{folder}"))
        monkeypatch.setattr(saving, "TableFiles", elsewhere)
    yield
    assert bool(relays) == (request.param == "apart")
    assert not list(scratch.glob("distkeras-*"))


@pytest.mark.parametrize(
    ("kind", "seed"), slow_except([(kind, seed) for kind in list(SCHEMES)[:4] for seed in range(6)], ("AllReduce", 0))
)
def test_faults_at_any_moment_change_no_bit(tmp_path, disks, kind, seed):
    chance, workers = random.Random(seed), SCHEMES[kind].get("num_workers", 1)
    harms = [Harm.KILL, Harm.KILL, Harm.KILL_JOB, Harm.HANG, Harm.CUT]
    strikes = [Fault(Harm.KILL, workers - 1, passes=chance.randrange(20, 40))]
    strikes += [Fault(chance.choice(harms), chance.randrange(workers), passes=chance.randrange(150)) for _ in range(4)]
    strikes += [Fault(Harm.SHRINK, DRIVER, passes=chance.randrange(200))]
    options = {"checkpoint_dir": tmp_path / "run"} if seed % 2 else {}
    _, model, fired = simulated(kind, strikes, snapshot_seconds=chance.choice([0, 0.5]), **options)
    assert strikes[0] in fired
    assert_same(model, undisturbed(kind))
    if options:
        assert_only_needed_files(tmp_path / "run")


@pytest.mark.parametrize("kind", slow_except(list(SCHEMES)))
def test_a_moved_checkpoint_is_continued_to_the_bit(tmp_path, kind):
    crashed(tmp_path / "before", kind, table_dir=tmp_path / "tables")
    folder = Path(shutil.move(tmp_path / "before", tmp_path / "after"))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.glob("checkpoint-*"))
    (folder / "table-rows/rows-0123456789abcdef.distkeras").write_text("what a killed worker has left")
    assert_same(simulated(kind, checkpoint_dir=folder, resume=True)[1], undisturbed(kind))
    assert_same(load_checkpoint(folder, recommender()), undisturbed(kind))
    assert_same(simulated(kind, checkpoint_dir=folder, resume=True)[1], undisturbed(kind))  # with nothing left to do
    assert_only_needed_files(folder)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_other_workers_take_up_the_rows(tmp_path, disks, workers):
    crashed(tmp_path / "run")
    trainer, model, _ = simulated(checkpoint_dir=tmp_path / "run", resume=True, num_workers=workers)
    assert "same combined batches" in trainer.history.events.set_index("kind")["detail"]["resume"]
    assert_same(model, undisturbed(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AllReduce", "SingleTrainer", "DOWNPOUR"])
@pytest.mark.parametrize("was_table", [False, True])
def test_an_embedding_may_become_a_table_or_stop_being_one(tmp_path, kind, was_table):
    simulated(kind, checkpoint_dir=tmp_path, sparse_updates=was_table, num_epoch=2)
    assert len(Folder(tmp_path, resume=True).found.model.tables) == 1 + was_table
    model = simulated(kind, checkpoint_dir=tmp_path, resume=True, sparse_updates=not was_table)[1]
    assert len(Folder(tmp_path, resume=True).found.model.tables) == 2 - was_table
    assert_same(model, undisturbed(kind), 1e-5)


def test_only_changed_rows_are_written_after_the_first_time(tmp_path):
    simulated(checkpoint_dir=tmp_path, num_epoch=2)
    items = max(Folder(tmp_path, resume=True).found.model.tables, key=lambda table: table.segments[0].ids)
    assert sum(segment.ids for segment in items.segments) == ITEMS + 2 * len(set(arrays()[0][1]))


@pytest.mark.slow
def test_a_checkpoint_has_its_own_copy_of_an_earlier_results_rows(tmp_path):
    model = recommender()
    (users := model.get_layer("users")).set_table(
        write_folder(undisturbed().get_layer("users").table, tmp_path / "old")
    )
    users.trainable = False
    before = {file: file.read_bytes() for file in (tmp_path / "old").iterdir()}
    trained = simulated(model=model, checkpoint_dir=tmp_path / "run")[1]
    assert {file: file.read_bytes() for file in (tmp_path / "old").iterdir()} == before
    expected = trained.predict(arrays()[0], verbose=0)
    shutil.rmtree(tmp_path / "old")
    (like := recommender()).get_layer("users").trainable = False
    assert np.array_equal(load_checkpoint(tmp_path / "run", like).predict(arrays()[0], verbose=0), expected)


@pytest.mark.slow
def test_a_checkpoint_that_lacks_rows_is_passed_over(tmp_path):
    crashed(tmp_path)
    newest = Folder(tmp_path, resume=True).found.segments[-1]
    Path(newest.folder, newest.name).write_bytes(b"cut")
    with pytest.warns(UserWarning, match=f"{newest.name} is missing or cut short"):
        assert_same(simulated(checkpoint_dir=tmp_path, resume=True)[1], undisturbed())
    shutil.rmtree(tmp_path / "table-rows")
    with pytest.warns(UserWarning, match="passed over"), pytest.raises(CheckpointError, match="Every checkpoint"):
        simulated(checkpoint_dir=tmp_path, resume=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Training goes on")
@pytest.mark.parametrize("kind", ["AllReduce", "DOWNPOUR"])
@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_run_outlives_the_folder_of_its_checkpoints(tmp_path, kind, is_blocked):
    def harm(epoch, _):
        if epoch == 1:
            shutil.rmtree(tmp_path / "run")
            if is_blocked:
                (tmp_path / "run").touch()
        elif epoch == 2 and is_blocked:
            (tmp_path / "run").unlink()

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=harm)]
    assert_same(simulated(kind, checkpoint_dir=tmp_path / "run", callbacks=callbacks)[1], undisturbed(kind))
    assert_same(load_checkpoint(tmp_path / "run", recommender()), undisturbed(kind))


@pytest.mark.slow
def test_a_look_at_averaging_workers_in_the_middle_of_a_window_changes_no_bit(disks):
    seen = []

    class Looking(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(self.model.get_layer("items").get_weights()[0].sum())

    strikes = [Fault(Harm.KILL, 1, passes=passes) for passes in (30, 70, 110)]
    _, model, fired = simulated("AveragingTrainer", strikes, callbacks=[Looking()])
    assert len(fired) == 3
    assert len(set(seen)) == len(seen) == 18
    assert_same(model, undisturbed("AveragingTrainer"))


@pytest.mark.slow
def test_a_checkpoint_opens_while_its_run_replaces_it(tmp_path, monkeypatch):
    def go_on_first(*arguments):
        simulated(checkpoint_dir=tmp_path, resume=True)
        return model_of(*arguments)

    simulated(checkpoint_dir=tmp_path, num_epoch=1)
    calls, model_of = [go_on_first], rebuilding.model_of
    monkeypatch.setattr(rebuilding, "model_of", lambda *arguments: (calls.pop() if calls else model_of)(*arguments))
    assert_same(load_checkpoint(tmp_path, recommender()), undisturbed())


@pytest.mark.slow
@pytest.mark.contract
def test_strings_go_through_the_driver_and_into_a_checkpoint(tmp_path, disks):
    def trained(strikes=(), **options):
        words = keras.Input((), dtype="string")
        model = keras.Model(
            words, keras.layers.Dense(1, kernel_initializer="ones")(DynamicEmbedding(2, name="users")(words))
        )
        model.compile("adam", "mse")
        data = (
            np.array([["", "é", "a\0b", "x" * 5000][n % 4] + "y" * (n % 7) for n in range(ROWS)], object),
            arrays()[1],
        )
        cluster = FaultyCluster(faults=strikes, step_seconds=0.1)
        result = trainer_of(model=model, snapshot_seconds=0, **options).simulate(data, cluster=cluster)
        assert cluster.fired == list(strikes)
        return [array.tolist() for array in values_of(result)]

    trained(checkpoint_dir=tmp_path / "run", num_epoch=1)
    assert Folder(tmp_path / "run", resume=True).found.makeup.fixed_file is None, "the stand-in is no part of the run"
    assert trained([Fault(Harm.KILL, 1, passes=40)], checkpoint_dir=tmp_path / "run", resume=True) == trained()


def test_a_table_that_outgrows_the_memory_is_an_error_that_loses_no_checkpoint(tmp_path, monkeypatch):
    def fill_the_memory(epoch, _):
        if epoch == 1:
            patch.setattr(room, "free_memory", lambda: 2**27)
            patch.setattr(room, "_UNCHECKED_BYTES", 0)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=fill_the_memory)]
    replaced = [Fault(Harm.KILL, 1, passes=90)]  # whose successor has to load its rows
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"outgrown the memory.*more workers"):
        simulated(strikes=replaced, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert_same(simulated(checkpoint_dir=tmp_path, resume=True)[1], undisturbed())


@pytest.mark.contract
@pytest.mark.beyond_core
def test_a_stored_checkpoint_with_tables_is_continued(tmp_path):
    """`python -m tests.checkpoints.test_tables` has stored it, on TensorFlow."""
    shutil.copytree(FIXTURE, tmp_path / "run")
    trainer, model, _ = simulated(data=without_repeats, checkpoint_dir=tmp_path / "run", resume=True)
    assert "rows into epoch 2." in trainer.history.events.set_index("kind")["detail"]["resume"]
    assert_same(model, simulated(data=without_repeats)[1], 1e-5)


@pytest.mark.slow
def test_a_killed_process_changes_no_bit_where_only_the_driver_sees_the_folder(spark, tmp_path, monkeypatch, relays):
    def trained(checkpoint_dir):
        cluster, model = ClusterOptions(snapshot_seconds=0, encrypt=True), recommender(str(tmp_path))
        options = {"num_workers": 2, "features_col": ["user", "item"], "checkpoint_dir": checkpoint_dir}
        return trainer_of(model=model, cluster=cluster, **options).train(frame(spark, None, labels, **columns))

    features, labels = arrays()
    columns = dict(zip(["user", "item"], features, strict=True))
    expected = trained(tmp_path / "shared")
    assert not relays
    monkeypatch.chdir(tmp_path)
    with faults.striking(tmp_path, "step", psutil.Process.kill, passes=11):
        model = trained("/proc/self/cwd/own")  # which is another folder in each process
    assert relays
    assert_same(model, expected)


if __name__ == "__main__":
    crashed(FIXTURE, data=without_repeats)
    min(FIXTURE.glob("checkpoint-*")).unlink()
    needed = {segment.name for segment in Folder(FIXTURE, resume=True).found.segments}
    for file in (FIXTURE / "table-rows").iterdir():
        if file.name not in needed:
            file.unlink()
