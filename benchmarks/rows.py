"""Rows of each kind, ten times the rows at one budget, and from Parquet to the first step, on all rows or a sample.

Run nothing beside it.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import WORKERS, in_new_process, local_session, timed
from distkeras import ClusterOptions, datasets
from distkeras.data.binding import Binding, Feed
from distkeras.data.columns.decode import Format, Kind, Reader
from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.loading.store import Space
from distkeras.data.partitioning import RowAssignment
from distkeras.trainers import AllReduce

NUMBERS = [f"x{index}" for index in range(10)]
NARROW_BATCH = 4096
BUDGET, FEW, MANY = 32 * 2**20, 5_000_000, 50_000_000


def narrow_rows(spark: SparkSession, rows: int) -> DataFrame:
    numbers = [F.rand(seed).cast("float").alias(name) for seed, name in enumerate(NUMBERS)]
    return spark.range(0, rows, 1, 8).select(*numbers, (F.col("id") % 2).cast("int").alias("label"))


def narrow_trainer(budget: int = ClusterOptions.memory_budget) -> AllReduce:
    """Its steps cost next to nothing, so the rows' cost shows."""
    model = keras.Sequential([keras.Input((len(NUMBERS),)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    cluster = ClusterOptions(memory_budget=budget)
    return AllReduce(
        model, num_workers=WORKERS, batch_size=NARROW_BATCH, features_col=NUMBERS, cluster=cluster, verbose=0
    )


def whole_run(path: str, budget: int) -> tuple[float, float]:
    """The seconds of two epochs, and the largest worker's bytes. It needs a process of its own."""
    rows, trainer = local_session().read.parquet(path), narrow_trainer(budget)
    trainer.train(rows.limit(100_000))  # starts the Python workers
    trainer.num_epoch = 2
    return timed(lambda: trainer.train(rows))[0], trainer.history.workers["peak_memory"].max()


def many(folder: Path, repeats: int) -> None:
    runs = {"few": (FEW, BUDGET), "many": (MANY, BUDGET), "unspilled": (MANY, 2**33)}
    for rows in (FEW, MANY):
        narrow_rows(local_session(), rows).write.parquet(f"{folder}/{rows}")
    measured: list[Repeat] = [{} for _ in range(repeats)]
    for repeat in measured:
        for name, (rows, budget) in runs.items():
            repeat[name], repeat[f"{name} bytes"] = in_new_process(whole_run, f"{folder}/{rows}", budget)
        record("rows", "many", repeat)
    table = Table({"50 million rows": measured})
    table.ratio("a worker's memory, over that with 5 million", "many bytes", "few bytes")
    table.ratio("time, over that with 5 million", "many", "few")
    table.ratio("time, over that without spilling", "many", "unspilled")
    for name in runs:
        table.plain(f"{name}: seconds", name, ".0f")
        table.plain(f"{name}: the largest worker's bytes", f"{name} bytes", ",.0f")


def drain(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield pa.RecordBatch.from_pydict({"rows": [sum(map(len, batches))]})


def to_the_first_step(rows: DataFrame, trainer: AllReduce) -> Repeat:
    """Until the driver has heard of that step, which also takes building, checking and tracing the model."""
    ends = []

    def stop(*_: object, **__: object) -> None:
        ends.append(time.perf_counter())
        callback.model.stop_training = True

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    trainer.callbacks, trainer.callback_steps = [callback], 1
    passing, began = timed(rows.mapInArrow(drain, "rows long").collect)[0], time.perf_counter()
    trainer.train(rows)
    return {"pass": passing, "first step": ends[0] - began}


def start(folder: Path, repeats: int) -> None:
    spark, columns = local_session(), {}
    images = datasets.fashion_mnist(spark)[0]
    tables = {
        "240,000 rows of 784": (
            images.withColumn("copy", F.explode(F.sequence(F.lit(1), F.lit(4)))).drop("copy").repartition(8),
            AllReduce(REFERENCE["mlp"](), num_workers=WORKERS, batch_size=BATCH, verbose=0),
        ),
        "8 million rows of 11": (narrow_rows(spark, 8_000_000), narrow_trainer()),
    }
    for place, (rows, _) in enumerate(tables.values()):
        rows.write.parquet(f"{folder}/{place}")
    images.unpersist()
    for place, (name, (_, trainer)) in enumerate(tables.items()):
        measured = [to_the_first_step(spark.read.parquet(f"{folder}/{place}"), trainer) for _ in range(1 + repeats)]
        columns[name] = [record("rows", name, repeat) for repeat in measured[1:]]  # the first starts the Python workers
    table = Table(columns)
    table.ratio("Parquet to the first step, in Arrow passes", "first step", "pass")
    table.plain("one pass, seconds", "pass", ".1f")


def sample(folder: Path, repeats: int, rows: int = MANY) -> None:
    """Two epochs of `steps_per_epoch` use a hundredth of the table. A table of just that size is the yardstick."""
    spark, sampling, plain = local_session(), narrow_trainer(), narrow_trainer()
    sampling.num_epoch, sampling.steps_per_epoch = 2, max(round(rows / 100 / (2 * WORKERS * NARROW_BATCH)), 1)
    used = 2 * sampling.steps_per_epoch * WORKERS * NARROW_BATCH
    narrow_rows(spark, rows).write.parquet(f"{folder}/table")
    narrow_rows(spark, used).write.parquet(f"{folder}/sample")
    table, small = (spark.read.parquet(f"{folder}/{name}") for name in ("table", "sample"))
    to_the_first_step(small, plain)  # starts the Python workers
    measured: list[Repeat] = []
    for _ in range(repeats):
        repeat = {"small table": to_the_first_step(small, plain)["first step"], **to_the_first_step(table, sampling)}
        for name, trainer in (("bytes", sampling), ("small table's bytes", plain)):
            repeat[name] = float(trainer.history.workers["peak_memory"].max())
        measured.append(record("rows", "sample", repeat))
    results = Table({f"{used:,} of {rows:,} rows": measured})
    results.ratio("Parquet to the first step, in Arrow passes", "first step", "pass")
    results.ratio("that time, over that for a table of only those rows", "first step", "small table")
    results.ratio("a worker's memory, over that for a table of only those rows", "bytes", "small table's bytes")
    results.plain("one pass, seconds", "pass", ".1f")
    results.plain("the largest worker's bytes", "bytes", ",.0f")


def one_column(piece: pa.Array, form: Format, budget: float) -> Repeat:
    """Load 20 copies of `piece` into one worker, and draw its second epoch in batches of 32."""
    if form.kind is Kind.DENSE:
        binding = Binding((Feed("x", ("x",), form.shape, "float32"),), 0)
    else:
        binding = Binding((Feed("x", ("x",), (), "float32"),), 0, preprocess=lambda c: {"x": np.zeros(len(c["x"]))})
    assignment = RowAssignment(20 * len(piece), 0, 1, 32, True, 0, 0)
    with closing(Space(budget)) as space:
        builder = ShareBuilder(Reader({"x": form}, False, ""), binding, assignment, [0], space, training=True)
        began = time.perf_counter()
        for places in np.arange(assignment.training_rows).reshape(20, -1):
            builder.add(places, [piece])
        share, loading = builder.finish()[0], time.perf_counter() - began
        seconds = timed(lambda: sum(1 for _ in share.chunks(share.batches(1))))[0]
    return {"rows a second": len(share) / loading, "batches a second": share.epoch_steps / seconds}


def kinds(_: Path, repeats: int) -> None:
    lengths, floats = np.random.default_rng(0).integers(1, 100, 2000), pa.list_(pa.float32())
    columns = {
        "dense": (pa.array([[0.5] * 50 for _ in lengths], floats), Format((50,))),
        "text": (pa.array(["word " * n for n in lengths]), Format(kind=Kind.TEXT)),
        "sequence": (pa.array([[0.5] * n for n in lengths], floats), Format(kind=Kind.SEQUENCE)),
        "nested": (pa.array([[[1] * n] * (n % 5) for n in lengths]), Format(kind=Kind.RAGGED, axes=(None, None))),
        "raw": (pa.array([{"visits": n, "page": "home"} for n in lengths]), Format(kind=Kind.RAW)),
    }
    for where, budget in (("in memory", np.inf), ("spilled", 0)):
        table = Table({name: [one_column(*column, budget) for _ in range(repeats)] for name, column in columns.items()})
        table.plain(f"{where}: rows loaded a second", "rows a second", ",.0f")
        table.plain(f"{where}: batches a second", "batches a second", ",.0f")


def main() -> None:
    parts: dict[str, Callable[[Path, int], None]] = {"kinds": kinds, "start": start, "sample": sample, "many": many}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            parts[part](Path(folder), options.repeats)


if __name__ == "__main__":
    main()
