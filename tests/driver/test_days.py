"""A model with tables from one day to the next, while folders come and go."""

import gc
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from distkeras.embeddings.files import write_folder
from distkeras.embeddings.ids import as_ids
from distkeras.layers import DynamicEmbedding
from distkeras.replication.clone import copy_of
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, EnsembleTrainer
from tests.driver.test_tables import IDS, PLACES, Y, fail_after, large, temporary  # noqa: F401
from tests.embeddings.test_dynamic import BATCH, INTEGERS, assert_equal, fit, head, rows_of, simulated, twins
from tests.layers.tables import WIDE, model_of, table_in, table_of


def trained_by(kind, model, **options):
    return kind(model, num_workers=1, batch_size=BATCH, verbose=0, seed=1, **options).simulate((IDS, Y), shuffle=False)


def test_a_copy_reads_the_originals_own_folder_among_those_with_the_same_rows(tmp_path):
    write_folder(table_of(WIDE), tmp_path / "0")
    models = [model_of(table_of(WIDE)) for _ in range(2)]
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    for number, model in enumerate(models):
        model.get_layer("table").set_table(tmp_path / str(number))
        model.compile("sgd", "mse")
    assert [Path(table_in(copy_of(model, {}).model).location).name for model in models] == ["0", "1"]


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_a_frozen_table_does_not_need_yesterdays_folder_either(tmp_path):
    first = simulated(twins(INTEGERS)[0], IDS, Y, table_dir=tmp_path / "monday")
    rows = rows_of(first, INTEGERS)
    first.get_layer("table").trainable = False
    first.compile("sgd", "mse")
    options = {"checkpoint_dir": tmp_path / "checkpoints", "resume": True, "seed": 1}
    for epochs in (1, 2):  # without a `table_dir` it stays where it is
        assert table_in(simulated(first, IDS, Y, num_epoch=epochs, **options)) is table_in(first)
    second = simulated(first, IDS, Y, table_dir=tmp_path / "tuesday")
    shutil.rmtree(tmp_path / "monday")
    np.testing.assert_equal(rows_of(second, INTEGERS).arrays, rows.arrays)
    from_checkpoint = simulated(first, IDS, Y, num_epoch=3, **options)
    np.testing.assert_equal(rows_of(from_checkpoint, INTEGERS).vectors, rows.vectors)


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_each_day_has_another_trainer_crashes_and_needs_no_earlier_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, oracle = twins(INTEGERS)
    for day, kind in enumerate([DOWNPOUR, AveragingTrainer, AllReduce, DOWNPOUR]):
        options = {"table_dir": f"tables-{day}", "checkpoint_dir": "checkpoints", "resume": True, "num_epoch": 2}
        with pytest.raises(ZeroDivisionError):
            trained_by(kind, model, callbacks=[fail_after(2)], **options)
        shutil.rmtree(f"tables-{day - 1}", ignore_errors=True)
        trained_by(kind, model, **options).save("model.keras")
        shutil.rmtree("checkpoints")
        model = keras.saving.load_model("model.keras")
        fit(oracle, PLACES, Y, epochs=2)
        assert_equal(model, oracle, INTEGERS, PLACES)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "large"])
def test_backup_and_restore_brings_back_the_rows_and_their_state(size, request, tmp_path):
    def run(*more):
        callbacks = [*more, keras.callbacks.BackupAndRestore(tmp_path / "backup")]
        return simulated(twins(INTEGERS)[0], IDS, Y, 2, num_epoch=3, callbacks=callbacks, table_dir=tmp_path / "tables")

    if size == "large":
        request.getfixturevalue("large")
    with pytest.raises(ZeroDivisionError):
        run(fail_after(2))
    gc.collect()
    fit(oracle := twins(INTEGERS)[1], PLACES, Y, epochs=3)
    assert_equal(run(), oracle, INTEGERS, PLACES)


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_an_ensemble_with_three_tables_of_one_name_goes_on_for_more_epochs(tmp_path):
    """One of the tables gets no row, and one is frozen and has not even a count."""

    def run(epochs, **options):
        trainer = EnsembleTrainer(model, num_workers=2, batch_size=6, num_epoch=epochs, seed=1, verbose=0, **options)
        return trainer.simulate((IDS, Y))

    def contents(member):
        tables = [member.get_layer(f"tower{number}").get_layer("table").table for number in range(2)]
        return [table.find(as_ids(INTEGERS)).arrays for table in tables], member.predict(PLACES + 100, verbose=0)

    towers = [
        keras.Sequential([keras.Input((), dtype="int64"), DynamicEmbedding(3, name="table", **own)], name=f"tower{n}")
        for n, own in enumerate([{}, {"min_count": 99}, {"trainable": False}])
    ]
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, head(keras.layers.Concatenate()([tower(ids) for tower in towers])))
    model.compile("adam", "mse")
    options = {"table_dir": tmp_path / "tables", "checkpoint_dir": tmp_path / "checkpoints", "resume": True}
    run(1, **options)
    shutil.rmtree(tmp_path / "tables")
    resumed = run(2, **options)
    shutil.rmtree(tmp_path / "checkpoints")
    resumed[1].save(tmp_path / "member.keras")
    resumed[1] = keras.saving.load_model(tmp_path / "member.keras")
    np.testing.assert_equal(list(map(contents, resumed)), list(map(contents, run(2))))
