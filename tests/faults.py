"""Real faults at chosen moments, and two tasks whose right result is known exactly."""

import os
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import count
from pathlib import Path

import keras
import numpy as np
import psutil
from pyspark import TaskContext

from distkeras import ClusterOptions
from distkeras.staleness.downpour import Downpour
from tests.support import blobs, classifier, eventually, frame, redis_children

ROWS, EPOCHS, SHARDS = 48, 3, 4
EITHER = (0, 1)  # as the `rank` of a fault
_numbers = count()


def trip(folder, phase):
    """In a worker: if the test has armed this moment, say so, and wait here until it has struck."""
    if (context := TaskContext.get()) is None:
        return
    for armed in sorted(Path(folder).glob(f"{phase}-{context.partitionId()}-*")):
        if passes := int(armed.read_text()):
            armed.write_text(str(passes - 1))
            continue
        tripped = _tripped(armed)
        armed.write_text(str(os.getpid()))
        armed.rename(tripped)
        deadline = time.monotonic() + 120
        while tripped.exists() and time.monotonic() < deadline:
            time.sleep(0.01)


def _tripped(armed):
    return armed.with_name(f"tripped-{armed.name}")


@contextmanager
def striking(folder, phase, action, *, rank=1, passes=0):
    """Call `action` with a worker's process when it comes to `phase`, after so many passes. That must happen.

    An asynchronous worker may never take so many steps, because the other takes over its rows. But one of the two
    takes at least half of all steps, and `rank=EITHER` strikes the first that gets there.
    """
    ranks, number = rank if isinstance(rank, tuple) else (rank,), next(_numbers)
    armed = [Path(folder, f"{phase}-{each}-{number}") for each in ranks]
    over, outcome = threading.Event(), []

    def watch():
        waiting = list(map(_tripped, armed))
        while waiting and not over.wait(0.01):
            if tripped := next(filter(Path.exists, waiting), None):
                try:
                    if not outcome:
                        outcome.append(action(psutil.Process(int(tripped.read_text()))))
                finally:
                    tripped.unlink()
                    waiting.remove(tripped)

    for path in armed:
        draft = path.with_name(f"draft-{path.name}")  # a running worker must not find the file empty
        draft.write_text(str(passes))
        draft.rename(path)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        for path in armed:
            path.unlink(missing_ok=True)
    assert outcome, f"the fault at {phase} of worker {rank} did not fire"


def kill_redis(worker, spared=()):
    (server,) = (child for child in redis_children() if child.name() != "sh" and child not in spared)
    server.kill()


def is_executor(process):
    with suppress(psutil.NoSuchProcess):
        return process.name() == "java" and any("CoarseGrainedExecutorBackend" in word for word in process.cmdline())


def kill_executor(worker):
    next(filter(is_executor, worker.parents())).kill()


def allow_executors(spark, executors):
    context = spark.sparkContext
    assert context._jsc.sc().requestTotalExecutors(executors, 0, context._jvm.PythonUtils.toScalaMap({}))


def await_tasks(spark, tasks):
    tracker = spark.sparkContext.statusTracker()
    eventually(lambda: sum(tracker.getStageInfo(s).numActiveTasks for s in tracker.getActiveStageIds()) >= tasks, 60)
    time.sleep(8)  # for them to call in


def at_each_run(action):
    """Of a compiled call, and not only when it is traced."""
    match keras.config.backend():
        case "tensorflow":
            import_module("tensorflow").numpy_function(action, [], [], stateful=True)
        case "jax":
            import_module("jax").debug.callback(action, ordered=True)
        case _:
            action()


class Tripwire(keras.layers.Layer):
    """Trips at "start", while a worker compiles its model; at "step", inside the compiled call; and at "validation"."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder = str(folder)

    def get_config(self):
        return {**super().get_config(), "folder": self.folder}

    def call(self, x, training=False):
        trip(self.folder, "start")
        if not any(Path(each.filename).stem == "executor_check" for each in traceback.extract_stack()):  # of the start
            at_each_run(lambda: trip(self.folder, "step" if training else "validation"))
        return x


class TrippingRule(Downpour):
    """Trips at "commit", once for each shard, while the worker holds that shard's lease."""

    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def apply(self, commit):
        trip(self.folder, "commit")
        return super().apply(commit)


def jitter(columns):
    return {**columns, "features": columns["features"] + np.random.normal(0, 0.1, 4).astype("float32")}


class Bucketed(keras.layers.Layer):
    """Adds an embedding of each feature's rough value."""

    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(40, 4)

    def call(self, x):
        return x + keras.ops.sum(self.table(keras.ops.clip(4 * x + 20, 0, 39)), axis=1)


def sensitive(kind, folder, synchronized=False, **options):
    """A trainer whose result depends on every kind of state: Adam's, the dropout masks, moving statistics, augment."""
    layers = keras.layers
    model = classifier(
        keras.optimizers.Adam(0.01),
        lambda: [
            *([Bucketed()] if options.get("sparse_updates") else []),
            Tripwire(folder),
            layers.Dense(24, "tanh"),
            layers.BatchNormalization(synchronized=synchronized),
            layers.Dropout(0.3),
        ],
    )
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    window = {"communication_window": 4} if hasattr(kind, "communication_window") else {}
    defaults = {"num_workers": 2, "batch_size": 4, "num_epoch": EPOCHS, "seed": 5, "augment": jitter, "verbose": 0}
    return kind(model, **{**defaults, "callbacks": [halving], **window, **options})


def sensitive_data(spark):
    """An epoch has 7 steps, the last of them short, and worker 1 validates 2 batches."""
    return {"dataframe": frame(spark, *blobs(51)), "validation": frame(spark, *blobs(16, seed=1))}


def assert_identical(trainer, trained, expected_trainer, expected):
    for found, wanted in zip(*([*m.weights, *m.optimizer.variables] for m in (trained, expected)), strict=True):
        assert found.numpy().tobytes() == wanted.numpy().tobytes(), found.path
    for table in ("epochs", "validations"):
        found, wanted = (getattr(t.history, table).filter(regex="(?<!seconds)$") for t in (trainer, expected_trainer))
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=1e-6)


def counting(kind, folder, cluster=None, **options):
    """A trainer whose model has, in each of `SHARDS` shards, a weight for each row that goes up by 1 at each use."""
    rows = keras.Input((ROWS,))
    passed = Tripwire(folder)(rows)
    counters = [keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(passed) for _ in range(SHARDS)]
    if options.get("sparse_updates"):  # half of the weights are in tables
        ids = keras.ops.argmax(rows, axis=1)
        counters[::2] = [keras.layers.Embedding(ROWS, 1, "zeros")(ids) for _ in counters[::2]]
    model = keras.Model(rows, keras.layers.Add()(counters))
    model.compile(keras.optimizers.SGD(2.0), lambda wanted, found: -found[:, 0])
    defaults = {"num_workers": 2, "batch_size": 2, "num_epoch": EPOCHS, "communication_window": 2, "verbose": 0}
    return kind(model, cluster=ClusterOptions(shard_bytes=4 * ROWS, **cluster or {}), **defaults | options)


def counting_arrays():
    return np.eye(ROWS, dtype="float32"), np.zeros(ROWS)


def counting_data(spark):
    return dict.fromkeys(["dataframe", "validation"], frame(spark, *counting_arrays()))


def assert_counted(trainer, trained, epochs=EPOCHS):
    assert np.array_equal(trained.get_weights(), np.full((SHARDS, ROWS, 1), epochs))
    assert_accounted(trainer, ROWS, epochs)


def assert_accounted(trainer, rows, epochs):
    history = trainer.history
    assert history.epochs[["epoch", "rows"]].values.tolist() == [[epoch + 1, rows] for epoch in range(epochs)]
    assert history.commits["rows"].sum() == history.workers["rows"].sum() == rows * epochs
    assert not history.epochs.isna().any(axis=None)


def events(trainer):
    return [kind for kind in trainer.history.events["kind"] if kind not in ("checkpoint", "straggler", "queueing")]
