"""A checkpoint holds digests of its rows, so every kind of column must go on hashing as it did in 63872ac.

That release stored the checkpoints, each from the middle of its second epoch, as `test_checkpoints.store` does.
"""

import shutil

import keras
import numpy as np
import pytest
from keras import layers
from pyspark.ml.feature import HashingTF

from distkeras import ClusterOptions, SimulatedCluster
from distkeras.trainers import AllReduce
from tests.support import ROOT, distance

COLUMNS = {
    "text": "repeat('größe ', id % 5)",
    "bytes": "encode(repeat('x', id % 3), 'utf-8')",
    "words": "array_repeat(concat('w', id), int(1 + id % 3))",
    "sequence": "sequence(1, int(1 + id % 4))",
    "grid": "transform(sequence(1, int(1 + id % 3)), n -> array_repeat(float(n / 4), int(n + id % 2)))",
    "delay": "if(id % 5 = 0, null, id / 7)",
    "time": "if(id % 4 = 0, null, timestamp_seconds(1357000000 + id * 3600))",
    "note": "if(id % 3 = 0, null, repeat('é', id % 4))",
    "flag": "if(id % 7 = 0, null, id % 2 = 0)",
    "price": "if(id % 6 = 0, null, cast(id / 4 as decimal(6, 2)))",
    "tags": "if(id % 8 = 0, null, map('k', string(id)))",
    "visit": "named_struct('day', date_add(date'2013-01-01', int(id)), 'pages', array(id, null))",
    "label": "id % 3",
}
RAW = ["delay", "time", "note", "flag", "price", "tags", "visit"]


def from_text(columns):
    found = {name: np.char.str_len(columns[name].astype(str)) / 9 for name in ("text", "bytes")}
    return columns | found | {"words": (columns["words"] != "").sum(axis=1)}


def from_raw(columns):
    hours = np.where(np.isnat(columns["time"]), -1, columns["time"].astype("datetime64[h]").astype(int) % 24)
    sizes = [[len(str(value)) / 9 for value in columns[name]] for name in ("note", "flag", "price", "tags")]
    days = [visit["day"].day / 9 for visit in columns["visit"]]
    return {"features": np.stack([np.nan_to_num(columns["delay"]), hours / 24, *sizes, days], axis=1)}


RUNS = {  # the shape of each input, and the trainer's options
    "text": ({"text": (1,), "bytes": (1,), "words": (1,)}, {"preprocess": from_text}),
    "ragged": ({"sequence": (None,), "grid": (None, None), "sparse": (32,)}, {}),
    "raw": ({"features": (7,)}, {"preprocess": from_raw, "preprocess_cols": RAW}),
}


def stored_run(spark, name, folder, snapshot_seconds=None, **options):
    rows = spark.range(0, 24, 1, 1).selectExpr(*(f"{formula} as {column}" for column, formula in COLUMNS.items()))
    rows = HashingTF(inputCol="sequence", outputCol="sparse", numFeatures=32).transform(rows)
    shapes, own = RUNS[name]
    keras.utils.set_random_seed(0)
    inputs = {column: keras.Input(shape, name=column) for column, shape in shapes.items()}
    sums = [keras.ops.sum(x, list(range(1, x.ndim)))[:, None] if None in x.shape[1:] else x for x in inputs.values()]
    weights = keras.initializers.Constant(0.1)
    model = keras.Model(inputs, layers.Dense(3, "softmax", kernel_initializer=weights)(layers.Concatenate()(sums)))
    model.compile("adam", "sparse_categorical_crossentropy")
    options |= {"num_workers": 2, "batch_size": 4, "num_epoch": 2, "seed": 3, "features_col": list(inputs), **own}
    cluster = ClusterOptions(snapshot_seconds=snapshot_seconds)
    trainer = AllReduce(model, checkpoint_dir=folder, cluster=cluster, **options)
    return trainer, trainer.simulate(rows, cluster=SimulatedCluster(step_seconds=0.1))


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_such_columns_is_continued_exactly(spark, tmp_path, name):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v4" / name, tmp_path / name)
    trainer, trained = stored_run(spark, name, tmp_path / name, resume=True)
    assert trainer.history.events.set_index("kind")["detail"]["resume"].endswith("rows into epoch 2.")
    whole, expected = stored_run(spark, name, None)
    assert distance(trained, expected) < 1e-5
    np.testing.assert_allclose(trainer.history.epochs["loss"], whole.history.epochs["loss"], rtol=1e-5)
