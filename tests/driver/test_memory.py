"""How many copies of a large model's weights the driver makes. `benchmarks/memory.py` measures whole runs."""

import gc
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from distkeras import Trainer
from distkeras.backends.common.split import buckets
from distkeras.checkpoints import format
from distkeras.checkpoints.files import Files
from distkeras.driver import run
from distkeras.model.layout import ModelLayout
from distkeras.model.variables import as_view
from distkeras.protocol.commands import Restore
from distkeras.replication.clone import receive, send
from distkeras.replication.trial_step import is_identical
from tests.support import BACKEND
from tests.trainers.test_buckets import assert_same_bits, trained

WIDTH, DEPTH = 1500, 8
BYTES = 4 * DEPTH * WIDTH**2


class Planned(Exception):
    pass


def large_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(DEPTH))])
    model.compile("adam", "mse")
    return model


@contextmanager
def counting():
    """Yields the peaks, in copies of the weights: of what NumPy and Python hold, and of what TensorFlow does."""
    import tensorflow as tf

    gc.collect()
    tf.config.experimental.reset_memory_stats("CPU:0")
    peaks, before = SimpleNamespace(), tf.config.experimental.get_memory_info("CPU:0")["current"]
    tracemalloc.start()
    try:
        yield peaks
    finally:
        peaks.host = tracemalloc.get_traced_memory()[1] / BYTES
        peaks.backend = (tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / BYTES
        tracemalloc.stop()


def test_checking_and_proving_a_model_take_few_copies_of_it(monkeypatch):
    def prepare_and_stop(*arguments, prepare=run.prepare, **options):
        assert prepare(*arguments, **options).plan.split.sliced
        raise Planned

    monkeypatch.setattr(run, "prepare", prepare_and_stop)
    rows = np.random.default_rng(0).normal(size=(8, WIDTH)).astype("float32")
    trainer = Trainer(large_model(), num_workers=2, batch_size=4, seed=0, verbose=0)
    with counting() as peaks, pytest.raises(Planned):
        trainer.simulate((rows, rows))
    assert 2 < peaks.host < 2.9  # the driver's copy, and one for a trial
    assert 1.9 < peaks.backend < 2.5  # Adam's state


def test_a_model_is_sent_read_stored_and_written_without_a_copy_in_memory(tmp_path):
    model = large_model()
    model.optimizer.build(model.trainable_weights)
    layout, files = ModelLayout(model), Files(tmp_path)
    with counting() as peaks:
        copy = receive(send(model))[0]
        files.put("state", format.encode(Restore(layout.read())))
        state = format.decode(files.read_spilled("state"), Restore).model
        assert is_identical(state.trainable, ModelLayout(copy).read().trainable)
        layout.write(state)
    assert 1 < peaks.host < 1.8  # the copy
    assert peaks.backend < 0.5


@pytest.mark.contract
def test_a_view_of_a_variable_stays_as_it_is_when_a_step_writes_the_variable():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(200)])
    model.compile("adam", "mse")
    view, before = as_view(model.weights[0]), model.get_weights()[0]
    model.train_on_batch(np.ones((2, 200), "float32"), np.ones((2, 200), "float32"))
    assert np.array_equal(view, before)
    assert not np.array_equal(as_view(model.weights[0]), before)


@pytest.mark.slow
@pytest.mark.contract
def test_freeing_the_old_weights_of_each_bucket_at_once_changes_no_bit(monkeypatch):
    expected = trained(keras.optimizers.Adam)
    for name, value in {"HUGE": 1, "SMALLEST": 100, "SMALLEST_SLICE": 1}.items():
        monkeypatch.setattr(buckets, name, value)
    if BACKEND == "tensorflow":
        monkeypatch.setattr("distkeras.backends.tensorflow.engine.HUGE", 1)
    assert_same_bits(trained(keras.optimizers.Adam), expected)
