"""Small models, data and assertions that many tests share."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet
from pyspark.sql import functions as F

from distkeras import backends
from distkeras.spark.session import versions
from distkeras.transport.network import Network

BACKEND = backends.in_use()
ROOT = Path(__file__).parent.parent
WARM_WORKERS = {"spark.python.daemon.module": "tests.warm_daemon", "spark.executorEnv.PYTHONPATH": str(ROOT)}
_scratch = tempfile.TemporaryDirectory()


def loopback(timeout=10.0, secret=b"s" * 32, ports=None, encrypted=False):
    return Network("127.0.0.1", "127.0.0.1", ports, timeout, secret, encrypted)


def blobs(rows=50, seed=0):
    """Four features, and three classes that a linear model can tell apart."""
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype("float32")
    return x, x[:, :3].argmax(axis=1)


def classifier(optimizer="adam", hidden=None, loss="sparse_categorical_crossentropy", **compile_options):
    import keras

    keras.utils.set_random_seed(1)
    hidden = [keras.layers.Dense(11, "tanh")] if hidden is None else hidden()
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(3, "softmax")])
    model.compile(optimizer, loss, **{"metrics": ["accuracy"], **compile_options})
    return model


def from_arrow(spark, table):
    """Nulls, NaN and all. Spark 3.5 takes no Arrow table, but reads one from a file."""
    if versions.has(spark, 4, 0):
        return spark.createDataFrame(table)
    path = Path(tempfile.mkdtemp(dir=_scratch.name), "rows.parquet")
    parquet.write_table(table, path, coerce_timestamps="us")
    return spark.read.parquet(path.as_uri())


def frame(spark, features=None, label=None, **more):
    """The arrays as columns, in order, over five partitions of which one is large and two are empty."""
    columns = {name: a for name, a in {"features": features, "label": label, **more}.items() if a is not None}
    table = pa.table({name: a.tolist() if isinstance(a, np.ndarray) else a for name, a in columns.items()})
    rows = from_arrow(spark, table.append_column("_row", pa.array(range(len(table)))))
    partition = F.when(F.col("_row") < 3, 0).when(F.col("_row") < len(table) - 8, 2).otherwise(3)
    return versions.partitioned(rows, 5, partition).sortWithinPartitions("_row").drop("_row")


def places_of(assignment, worker, training=True):
    return np.concatenate([np.zeros(0, int), *assignment.places(worker, training=training)])


def assert_same_weights(model, expected, tolerance=1e-5):
    for weight, wanted in zip(model.weights, expected.weights, strict=True):
        np.testing.assert_allclose(weight.numpy(), wanted.numpy(), atol=tolerance, rtol=tolerance, err_msg=weight.path)


def distance(model, other):
    return max(np.abs(a - b).max() for a, b in zip(model.get_weights(), other.get_weights(), strict=True))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def redis_children():
    return [child for child in psutil.Process().children() if child.name() in ("redis-server", "valkey-server", "sh")]


def run_python(code, *, cwd, timeout=300, **environment):
    """Run a program in a new process, as a user would, and return what it printed."""
    environment = {**os.environ, **environment}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-2000:] + re.sub(r"\n\tat .*", "", done.stderr)[-6000:]
    return done.stdout


class _TensorFlow:
    """For tests that are marked as TensorFlow's, in files that the other backends collect too."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("tensorflow"), name)


tf = _TensorFlow()
on_tensorflow = pytest.mark.backend("tensorflow")


def slow_except(cases, *quick, tensorflow=()):
    """Parameters of which `make test` runs only the `quick` ones. Some may be for `tensorflow` alone."""
    assert all(case in cases for case in quick)
    parameters = []
    for case in cases:
        marks = [] if case in quick else [pytest.mark.slow]
        if case in tensorflow:
            marks.append(on_tensorflow)
        parameters.append(pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=marks))
    return parameters
