"""A comparison of models that have a DynamicEmbedding."""

import gc

import keras
import numpy as np
import pytest

from distkeras import Trainer, compare
from distkeras.analysis.results.key import Key, Task
from distkeras.analysis.start import FirstWeights, starting
from tests.layers.tables import SMALL, WIDTH, contents, model_of, table_in, table_of

DATA = np.resize(SMALL, 40), np.ones((40, WIDTH), "float32")


def trainer_of(model, **options):
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return Trainer(model, num_workers=1, batch_size=10, **options)


def test_the_key_has_the_rows_but_not_where_they_are_left(tmp_path):
    def parts(seed=0, min_count=1, **options):
        trainer = trainer_of(model_of(table_of(SMALL, seed), min_count=min_count), **options)
        weights = FirstWeights.of(trainer.keras_model)
        key = Key.of(trainer, weights.values, weights.drawn, Task(DATA, 0.5, None))
        assert not key.doubts
        return key.of_checkpoints

    assert parts() == parts(table_dir=tmp_path)
    assert len({parts(), parts(seed=1), parts(min_count=2)}) == 3


def test_a_model_that_starts_from_anothers_table_gets_its_own_back():
    first, second = (model_of(table_of(SMALL, seed)) for seed in (0, 1))
    with starting(trainer_of(second), FirstWeights.of(first)):
        gc.collect()
        assert contents(table_in(second)) == contents(table_of(SMALL, 0))
    assert contents(table_in(second)) == contents(table_of(SMALL, 1))


@pytest.mark.slow
def test_runs_start_from_one_table_and_leave_no_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("distkeras.driver.table_keeper.SMALL_BYTES", 0)
    trainers = {str(seed): trainer_of(model_of(table_of(SMALL, seed)), table_dir=tmp_path) for seed in (0, 1)}
    first, second = (
        runs[0].validations for runs in compare(trainers, DATA, validation=0.5, simulate=True).histories.values()
    )
    assert first.val_loss.tolist() == second.val_loss.tolist()
    assert first.val_loss.iloc[-1] < first.val_loss.iloc[0]
    assert list(tmp_path.iterdir()) == []
