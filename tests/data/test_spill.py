import os
import resource
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import keras
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.feature import HashingTF
from pyspark.sql import functions as F

from distkeras import ClusterOptions, Trainer
from distkeras.data import packed
from distkeras.data.stores import Space, store_for
from distkeras.errors import RunError
from distkeras.trainers import DOWNPOUR
from tests.support import ROOT, blobs, classifier, distance, frame, slow_except


def open_in(folder, process=None):
    """The unnamed files that a process holds in a folder."""
    descriptors = f"/proc/{process or os.getpid()}/fd"
    links = [os.path.realpath(f"{descriptors}/{name}") for name in os.listdir(descriptors)]
    return [link for link in links if link.startswith(str(folder)) and link.endswith("(deleted)")]


@given(st.lists(st.binary(max_size=200), min_size=2, max_size=20), st.integers(0, 1500), st.randoms())
def test_rows_come_back_from_memory_or_disk_in_any_order(rows, budget, chance):
    whole = packed.Packed(
        np.frombuffer(b"".join(rows), np.uint8), np.array([len(row) for row in rows]), packed.as_bytes
    )
    arriving, wanted = (np.array(chance.sample(range(len(rows)), len(rows))) for _ in range(2))
    with closing(Space(budget)) as space:
        store = store_for(whole, len(rows), space)
        for part in np.array_split(arriving, 2):
            store.put(part, whole[part])
        assert list(store.take(wanted)) == [rows[row] for row in wanted]
        assert 0 <= space.free <= budget


@pytest.mark.parametrize(("kind", "workers"), slow_except([(Trainer, 2), (DOWNPOUR, 1)], (DOWNPOUR, 1)))
def test_spilling_goes_to_sparks_local_folder_and_changes_nothing(spark, tmp_path, kind, workers):
    def note(columns):
        if local := os.environ.get("SPARK_LOCAL_DIRS"):
            (tmp_path / str(len(open_in(local)))).write_text(local)
        return columns

    def train(**options):
        return kind(model, num_workers=workers, batch_size=4, num_epoch=2, seed=0, **options).train(
            data, validation=0.2
        )

    model, data, spilling = classifier(), frame(spark, *blobs(100)), ClusterOptions(memory_budget=0)
    in_memory = train()
    assert (
        distance(train(cluster=spilling), in_memory) == distance(train(cluster=spilling, augment=note), in_memory) == 0
    )
    assert [path.name for path in tmp_path.iterdir()] == ["4"], "two columns, of training and of validation"
    pythons = [child.pid for child in psutil.Process().children(recursive=True) if "python" in child.name()]
    assert not any(open_in((tmp_path / "4").read_text(), pid) for pid in pythons)


def test_the_files_go_when_the_process_is_killed(tmp_path):
    code = f"import distkeras.data.stores as s; f = s.Space(0, {str(tmp_path)!r}).write(None, b'1'); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        assert open_in(tmp_path, process.pid)
        process.send_signal(signal.SIGKILL)
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_takes_no_more_is_a_clear_error(tmp_path):
    limits, rows = resource.getrlimit(resource.RLIMIT_FSIZE), np.ones((100, 1000))
    with (
        closing(Space(0, str(tmp_path))) as space,
        pytest.raises(RunError, match=f"spilled to {tmp_path}.*Free disk space"),
    ):
        put = partial(store_for(rows, 100, space).put, np.arange(100), rows)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            put()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_sparse_vectors_stay_sparse_until_they_are_a_batch(spark):
    """Dense, these rows would take 1 GB. They must fit in 1 MB, for there is nowhere to spill to."""
    words = spark.range(4000).select(F.array(F.col("id") % 7).alias("words"), (F.col("id") % 7 < 3).alias("label"))
    data = HashingTF(inputCol="words", outputCol="features", numFeatures=2**16).transform(words)
    model = keras.Sequential([keras.Input((2**16,)), keras.layers.Dense(1, "sigmoid", False, "zeros")])
    cluster = ClusterOptions(memory_budget=2**20, spill_dir="/nowhere")
    trainer = Trainer(model, "adam", "binary_crossentropy", ["accuracy"], num_workers=2, cluster=cluster)
    trainer.train(data, validation=0.1)
    assert trainer.history.epochs["val_accuracy"][0] == 1
