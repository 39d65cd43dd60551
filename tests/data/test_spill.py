import os
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing
from functools import partial
from unittest.mock import patch

import keras
import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.feature import HashingTF
from pyspark.sql import functions as F

from distkeras import ClusterOptions, Trainer
from distkeras.data.binding import Binding, Feed
from distkeras.data.columns import ragged
from distkeras.data.columns.decode import Format, Reader
from distkeras.data.loading import store as store_module
from distkeras.data.loading.blocks import Block
from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.loading.store import Space, StoreBuilder
from distkeras.data.partitioning import RowAssignment, xxhash64
from distkeras.errors import RunError
from distkeras.trainers import DOWNPOUR
from tests.support import ROOT, blobs, classifier, distance, frame, slow_except


def open_in(folder, process=None):
    """The unnamed files that a process holds in a folder."""
    descriptors = f"/proc/{process or os.getpid()}/fd"
    links = [os.path.realpath(f"{descriptors}/{name}") for name in os.listdir(descriptors)]
    return [link for link in links if link.startswith(str(folder)) and link.endswith("(deleted)")]


@given(st.lists(st.binary(max_size=200), min_size=2, max_size=40), st.integers(0, 6000), st.booleans(), st.randoms())
def test_rows_come_in_each_epochs_order_from_memory_or_from_many_buckets(rows, budget, shuffle, chance):
    count, assignment = len(rows), RowAssignment(len(rows), 0, 1, 1, shuffle, 7, 7)
    places = np.arange(count)
    whole = Block([places, ragged.of_bytes(rows, ragged.as_bytes), np.stack([places, -places], axis=1)])
    with closing(Space(budget)) as space, patch.object(store_module, "_PIECE_BYTES", (300, 600)):
        builder = StoreBuilder(whole, count, partial(assignment.keys, training=True), space)
        for part in np.array_split(chance.sample(range(count), count), min(count, 5)):
            builder.add(whole[part])
        store = builder.finish()
        for epoch in chance.choices(range(6), k=8):
            start, stop = sorted(chance.sample(range(count + 1), 2))
            wanted = (np.argsort(xxhash64(7, 2, epoch, places)) if shuffle else places)[start:stop]
            found, blobs_found, pairs = store.rows(epoch, start, stop).columns
            assert list(found) == list(pairs[:, 0]) == list(-pairs[:, 1]) == list(wanted)
            assert list(ragged.expanded(blobs_found)) == [rows[row] for row in wanted]
        assert 0 <= space.free <= budget


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(rows):
        assignment, binding = RowAssignment(rows, 0, 1, 999, True, 0, 0), Binding((Feed("x", ("x",), (), "int64"),), 0)
        tracemalloc.start()
        with closing(Space(2**20, str(tmp_path))) as space:
            builder = ShareBuilder(Reader({"x": Format()}, False, ""), binding, assignment, [0], space, training=True)
            for places in assignment.places(0, training=True):
                builder.add(places, [pa.array(places)])
            share = builder.finish()[0]
            batches = map(share.batch, range(share.epoch_steps, 2 * share.epoch_steps))
            total = sum(int(chunk.arrays[0].sum()) for batch in batches for chunk in share.chunks([batch]))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert total == rows * (rows - 1) // 2
        return most

    assert peak(1_000_000) < 1.25 * peak(100_000)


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
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"], "for validation, and for each epoch"
    pythons = [child.pid for child in psutil.Process().children(recursive=True) if "python" in child.name()]
    assert not any(open_in((tmp_path / "3").read_text(), pid) for pid in pythons)


def test_the_files_go_when_the_process_is_killed(tmp_path):
    code = f"import distkeras.data.loading.store as s; f = s.Space(0, {str(tmp_path)!r}).write(None, s.np.ones(1))"
    code += "; print(); input()"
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
        put = partial(space.write, None, rows)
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
