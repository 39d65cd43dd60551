"""Steps of the ncf model with small and huge tables, beside `fit`, PyTorch DDP and TorchRec. Run nothing beside it.

The sections are `trainers` (each against AllReduce and `fit`), `peers` (the same trainers against DDP and TorchRec) and
`sizes` (20 million ids against 20,000, which takes up to 16 GB of memory).
"""

from __future__ import annotations

import argparse
import gc
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.models import NCF_BATCH, NCF_WIDTH, ncf, ncf_on
from benchmarks.peers import Peer
from benchmarks.ratios import Repeat, Table, flat, heading, line, record
from benchmarks.session import WORKERS, local_session, step_seconds, timed
from distkeras.layers import DynamicEmbedding
from distkeras.trainers import ADAG, DOWNPOUR, AllReduce, AveragingTrainer, Forecast

FEW, USUAL, MANY = 20_000, 2_000_000, 20_000_000  # ids
STEPS, SHORT_EPOCH = 600, 20
KINDS: dict[Any, dict[str, Any]] = {
    AllReduce: {},
    AveragingTrainer: {"communication_window": 5},
    DOWNPOUR: {},
    ADAG: {},
    Forecast: {"communication_window": 5, "sparse_updates": True, "worker_optimizer": "adam"},
}
PEERS = {"DDP": "torch", "TorchRec": "torchrec"}
NAMES = ["user", "item"]
TOUCHED_BYTES = 2 * NCF_BATCH * NCF_WIDTH * 4  # by one step of one worker, where no id repeats


def pairs(spark: SparkSession, ids: int, steps: int) -> DataFrame:
    """Drawn evenly, so that few repeat and none stays in a cache: the hardest case."""
    user, item = (F.pmod(F.xxhash64("id", F.lit(name)), F.lit(ids // 2)).alias(name) for name in NAMES)
    rows = spark.range(steps * WORKERS * NCF_BATCH).select(user, item)
    return rows.withColumn("label", (F.col("user") + F.col("item")) % 2)


def train(kind: Any, model: keras.Model, rows: DataFrame, **options: Any) -> Repeat:
    """Ends of epochs count towards a step's time. Loading the tables and returning them count only for `call`."""
    gc.collect()  # the last run's tables
    trainer = kind(model, num_workers=WORKERS, batch_size=NCF_BATCH, verbose=0, **KINDS[kind], **options)
    seconds, _ = timed(lambda: trainer.train(rows))
    totals = trainer.history.workers.sum()
    return {"step": step_seconds(trainer), "bytes": totals["bytes_out"] / totals["steps"], "call": seconds}


def fit(ids: int, steps: int = 20, warm_up: int = 5) -> float:
    x, ends = np.random.default_rng(0).integers(0, ids // 2, (2, steps * WORKERS * NCF_BATCH)), []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **logs: ends.append(time.perf_counter()))
    ncf(ids).fit({"user": x[0], "item": x[1]}, x.sum(axis=0) % 2, WORKERS * NCF_BATCH, callbacks=[clock], verbose=0)
    return float(np.median(np.diff(ends[warm_up:])))


def race(spark: SparkSession, kinds: Sequence[Any], peers: Sequence[str], repeats: int) -> None:
    rows, backend = pairs(spark, USUAL, STEPS), keras.config.backend()
    columns: dict[str, list[Repeat]] = {kind.__name__: [] for kind in kinds}
    with ExitStack() as stack:
        started = {name: stack.enter_context(Peer(PEERS[name])) for name in peers}
        request = {"ids": USUAL, "width": NCF_WIDTH, "batch": NCF_BATCH, "steps": STEPS // 2}
        for _ in range(repeats):
            others = {"fit seconds": fit(USUAL)} | flat({name: peer.ask(**request) for name, peer in started.items()})
            for kind in kinds:
                run = train(kind, ncf(USUAL), rows)
                others.setdefault("AllReduce", run["step"])  # which comes first
                columns[kind.__name__].append(record(f"embeddings-{backend}", kind.__name__, run | others))
    table = Table(columns)
    table.row(f"{backend}: ms a step, {USUAL:,} ids", lambda run: 1000 * run["step"], ".1f")
    table.ratio("that time, divided by AllReduce's", "step", "AllReduce")
    for name in ("fit", *peers):
        table.ratio(f"speed over {name}", f"{name} seconds", "step")
    table.row("bytes sent, divided by the bytes of the rows looked up", lambda run: run["bytes"] / TOUCHED_BYTES)
    table.restarts()


def dynamic_ncf(spark: SparkSession, ids: int, table_dir: str, length: int = 500) -> keras.Model:
    """The model on tables that have a row for each of the `ids` already. They get those from a pass over long lists."""
    inputs = {name: keras.Input((length,), dtype="int64", name=name) for name in NAMES}
    user, item = (DynamicEmbedding(NCF_WIDTH, name=f"{name}s")(inputs[name]) for name in NAMES)
    filling = keras.Model(inputs, keras.ops.mean(user * item, axis=(1, 2)))
    lists = F.sequence(F.col("id") * length, F.col("id") * length + length - 1)
    rows = spark.range(ids // 2 // length).select(*(lists.alias(name) for name in NAMES), F.lit(0.0).alias("label"))
    filled = AllReduce(filling, "adagrad", "mse", num_workers=WORKERS, table_dir=table_dir, verbose=0).train(rows)
    return ncf_on([filled.get_layer(f"{name}s") for name in NAMES], "int64")


def sizes(spark: SparkSession, kinds: Sequence[Any], many: int) -> None:
    """Each run on the large tables lies between two on the small ones, whose mean it is compared with."""
    titles = [f"ms a step, {FEW:,} ids", f"{many:,} ids", "ratio", "seconds for the whole call"]
    heading("tables, trainer and steps in an epoch", *titles)
    for layer in ("Embedding", "DynamicEmbedding"):
        with tempfile.TemporaryDirectory() as folder:
            models = {ids: ncf(ids) if layer == "Embedding" else dynamic_ncf(spark, ids, folder) for ids in (FEW, many)}
            for kind in kinds:
                for epoch in (STEPS, SHORT_EPOCH):
                    with tempfile.TemporaryDirectory() as results:
                        options = {"num_epoch": STEPS // epoch, "table_dir": results}
                        before, large, after = (
                            train(kind, models[ids], pairs(spark, ids, epoch), **options) for ids in (FEW, many, FEW)
                        )
                    name, small = f"{layer}, {kind.__name__}, {epoch}", (before["step"] + after["step"]) / 2
                    record("sizes", name, large | {"before": before["step"], "after": after["step"]})
                    steps = (f"{1000 * seconds:.1f}" for seconds in (small, large["step"]))
                    line(name, *steps, f"{large['step'] / small:.2f}", f"{large['call']:.0f}")


def main() -> None:
    by_name, sections = {kind.__name__: kind for kind in KINDS}, ["trainers", "peers", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--trainers", nargs="+", choices=by_name, help="by default all, and two in `sizes`")
    parser.add_argument("--repeats", type=int, default=3, help="`sizes` runs once")
    parser.add_argument("--many", type=int, default=MANY, help="ids of the large tables in `sizes`")
    options, spark = parser.parse_args(), local_session()
    chosen = [by_name[name] for name in options.trainers or ()]
    if {"trainers", "peers"} & set(options.sections):
        kinds = list(dict.fromkeys([AllReduce, *(chosen or KINDS)]))
        race(spark, kinds, list(PEERS) if "peers" in options.sections else [], options.repeats)
    if "sizes" in options.sections:
        sizes(spark, chosen or [AllReduce, DOWNPOUR], options.many)


if __name__ == "__main__":
    main()
