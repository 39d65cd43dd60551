"""Steps of the ncf model with small and huge tables, beside Keras `fit` and PyTorch DDP. Run nothing beside it."""

from __future__ import annotations

import argparse
import time
from typing import Any

import keras
import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.models import NCF_BATCH, NCF_WIDTH, ncf
from benchmarks.peers import peer
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import WORKERS, local_session, step_seconds
from distkeras.trainers import ADAG, DOWNPOUR, AllReduce, AveragingTrainer, Forecast

FEW, MANY, STEPS = 20_000, 2_000_000, 600
KINDS: dict[Any, dict[str, Any]] = {
    AllReduce: {},
    AveragingTrainer: {"communication_window": 5},
    DOWNPOUR: {},
    ADAG: {},
    Forecast: {"communication_window": 5, "sparse_updates": True, "worker_optimizer": "adam"},
}
TOUCHED_BYTES = 2 * NCF_BATCH * NCF_WIDTH * 4  # by one step of one worker, where no id repeats


def pairs(spark: SparkSession, ids: int) -> DataFrame:
    """Drawn evenly, so that few repeat and none stays in a cache: the hardest case."""
    user, item = (F.pmod(F.xxhash64("id", F.lit(name)), F.lit(ids // 2)).alias(name) for name in ("user", "item"))
    rows = spark.range(STEPS * WORKERS * NCF_BATCH).select(user, item)
    return rows.withColumn("label", (F.col("user") + F.col("item")) % 2).cache()


def train(kind: Any, ids: int, rows: DataFrame) -> Repeat:
    trainer = kind(ncf(ids), num_workers=WORKERS, batch_size=NCF_BATCH, verbose=0, **KINDS[kind])
    trainer.train(rows)
    totals, name = trainer.history.workers.sum(), f"{kind.__name__} {ids}"
    return {name: step_seconds(trainer), f"{name} bytes": totals["bytes_out"] / totals["steps"]}


def fit(ids: int) -> float:
    x, ends = np.random.default_rng(0).integers(0, ids // 2, (2, 40 * WORKERS * NCF_BATCH)), []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **logs: ends.append(time.perf_counter()))
    ncf(ids).fit({"user": x[0], "item": x[1]}, x.sum(axis=0) % 2, WORKERS * NCF_BATCH, callbacks=[clock], verbose=0)
    return (ends[-1] - ends[9]) / (len(ends) - 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, spark, turns = parser.parse_args().repeats, local_session(), []
    data = {ids: pairs(spark, ids) for ids in (FEW, MANY)}
    with peer("torch") as ddp:
        for _ in range(repeats):
            turn = {"fit": fit(MANY), "DDP": ddp(ids=MANY, width=NCF_WIDTH, batch=NCF_BATCH, steps=STEPS)["seconds"]}
            for kind in KINDS:
                for ids, rows in data.items():
                    turn |= train(kind, ids, rows)
            turns.append(record("embeddings", "ncf", turn))
    names = [kind.__name__ for kind in KINDS]
    keys = {"few": FEW, "many": MANY, "bytes": f"{MANY} bytes"}
    table = Table(
        {name: [turn | {key: turn[f"{name} {end}"] for key, end in keys.items()} for turn in turns] for name in names}
    )
    table.row("ms a step, 2 million ids", lambda turn: 1000 * turn["many"], ".1f")
    table.ratio("over the time with 20,000", "many", "few")
    table.ratio("over fit", "fit", "many", ".0f")
    table.ratio("over DDP", "DDP", "many")
    table.row("bytes sent, over those of the rows touched", lambda turn: turn["bytes"] / TOUCHED_BYTES)


if __name__ == "__main__":
    main()
