"""Trains a table that no process holds on 4 workers, scores rows with it, and fails if a process takes too much memory.

Each row is a list of ids that no other row has, with a random label. So the model can only be right about a row if what
it learned for those ids has come through training, `table_dir` and scoring. It needs about twice the table's size in
memory, and three times in the temporary folder. Run nothing beside it.
"""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import keras
import psutil
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.ratios import heading, line
from benchmarks.session import in_new_process, local_session, timed
from distkeras import trainers
from distkeras.layers import DynamicEmbedding
from distkeras.spark.job.environment import peak_memory

GB, WORKERS = 1e9, 4
WIDTH, LENGTH, BATCH = 128, 64, 32
ROW_BYTES = 2 * WIDTH * 4  # the vector, and Adagrad's sums
SAMPLE = 4000  # rows that are validated, and rows that are scored
BACKEND_GB, SHARE_FACTOR, DRIVER_GB, ACCURACY = 1.2, 1.4, 1.0, 0.95


class Figure(NamedTuple):
    title: str
    value: float
    most: float = math.inf
    least: float = -math.inf


def pooled_model() -> keras.Model:
    """Adagrad starts from sums of zero, so that one step is enough to learn an id."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((LENGTH,), dtype="int64", name="ids")
    pooled = keras.layers.GlobalAveragePooling1D()(DynamicEmbedding(WIDTH)(ids))
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(pooled))
    optimizer = keras.optimizers.Adagrad(0.02, initial_accumulator_value=0.0, epsilon=1e-16)
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return model


def lists(spark: SparkSession, count: int, every: int = 1) -> DataFrame:
    ids = F.transform(F.sequence(F.lit(1), F.lit(LENGTH)), lambda place: F.xxhash64("id", place))
    return spark.range(0, count, every).select(ids.alias("ids"), F.pmod(F.hash("id"), F.lit(2)).alias("label"))


@contextmanager
def watching_processes() -> Iterator[dict[str, float]]:
    """Yield the most GB that one descendant of this process held, for "python", "java" and "redis"."""
    peaks: dict[str, float] = defaultdict(float)
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    for program in ("python", "java", "redis"):
                        if process.name().startswith(program):
                            peaks[program] = max(peaks[program], process.memory_info().rss / GB)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def gigabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / GB


def measure(name: str, gigabytes: float, epochs: int) -> list[Figure]:
    spark, model = local_session(WORKERS), pooled_model()
    count = math.ceil(gigabytes * GB / ROW_BYTES / LENGTH)
    sample = lists(spark, count, max(count // SAMPLE, 1))
    share = gigabytes / WORKERS if name == "AllReduce" else 0.0
    worker_bound, driver_before = BACKEND_GB + SHARE_FACTOR * share, psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        places = {option: Path(folder, option) for option in ("table_dir", "checkpoint_dir")}
        options = {"num_workers": WORKERS, "batch_size": BATCH, "num_epoch": epochs, "seed": 0, "verbose": 2}
        trainer = getattr(trainers, name)(model, **options, **places)
        with watching_processes() as training:
            seconds, _ = timed(lambda: trainer.train(lists(spark, count), validation=sample))
        with watching_processes() as scoring:
            is_right = F.round(F.col("prediction")[0]) == F.col("label")
            scored = trainer.predictor().predict(sample).select(F.avg(is_right.cast("double")))
            scoring_seconds, (result,) = timed(scored.collect)
        on_disk = gigabytes_in(Path(folder))
    peaks = trainer.history.workers["peak_memory"] / GB
    return [
        *(Figure(f"worker {rank}, GB at its peak", peak, worker_bound) for rank, peak in enumerate(peaks)),
        Figure("the largest of Spark's Python processes in training, GB", training["python"], worker_bound),
        Figure("the same in scoring", scoring["python"], worker_bound),
        Figure("the driver's growth, GB", (peak_memory() - driver_before) / GB, DRIVER_GB),
        Figure("Redis, GB at its peak", training["redis"]),
        Figure("Spark's JVM, GB at its peak", max(training["java"], scoring["java"])),
        Figure("the table and the checkpoints on disk, GB", on_disk, least=gigabytes),
        Figure("validation accuracy", trainer.history.epochs["val_accuracy"].iloc[-1], least=ACCURACY),
        Figure("accuracy of the scored rows", result[0], least=ACCURACY),
        Figure("seconds to train", seconds),
        Figure("seconds to score", scoring_seconds),
    ]


def report(title: str, figures: list[Figure]) -> list[str]:
    """Print the figures, and return the titles of those that are out of bounds."""
    heading(title, "measured", "bound")
    for figure in figures:
        bounds = {"at most": figure.most, "at least": figure.least}
        shown = " ".join(f"{words} {bound:.2f}" for words, bound in bounds.items() if math.isfinite(bound))
        line(figure.title, f"{figure.value:.2f}", shown)
    return [f"{title}: {figure.title}" for figure in figures if not figure.least <= figure.value <= figure.most]


def main() -> None:
    names = ["AllReduce", "DOWNPOUR"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="of rows and the optimizer's state")
    parser.add_argument("--trainers", nargs="+", choices=names, default=names)
    parser.add_argument("--epochs", type=int, default=1)
    options, failed = parser.parse_args(), []
    for name in options.trainers:
        figures = in_new_process(measure, name, options.gigabytes, options.epochs)
        failed += report(f"{name}, {options.gigabytes:g} GB", figures)
    if failed:
        sys.exit("\n".join(["Out of bounds:", *failed]))


if __name__ == "__main__":
    main()
