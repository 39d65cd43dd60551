"""The mlp on two hosts whose links are shaped. Start it with scripts/isolated.sh, and run nothing beside it."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import keras
from pyspark.sql import DataFrame, SparkSession

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import Repeat, Table, line, record
from benchmarks.session import WORKERS, step_seconds
from benchmarks.standalone import SECURITY, Standalone
from distkeras import ClusterOptions, datasets
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, Forecast

LINKS = {"unshaped": None, "1 Gbit/s": 1e9, "0.1 Gbit/s": 1e8}
EPOCHS = {AllReduce: 1, DiLoCo: 3, DOWNPOUR: 3, AveragingTrainer: 8}  # of 50 steps


@dataclass(frozen=True)
class Remedy:
    kind: Any
    option: dict[str, Any]
    bits: float
    sleep: float = 0.0  # in each step, to make a window as long as an exchange


REMEDIES = {
    "DiLoCo, `overlap`": Remedy(DiLoCo, {"overlap": True}, 2e8, 0.004),
    "Forecast, `overlap`": Remedy(Forecast, {"overlap": True}, 5e8, 0.008),
    "DiLoCo, `int8`": Remedy(DiLoCo, {"compression": "int8"}, 1e8),
}


def sleeping(seconds: float, columns: Any) -> Any:
    time.sleep(seconds)
    return columns


@contextmanager
def two_hosts() -> Iterator[tuple[Standalone, SparkSession]]:
    with ExitStack() as stack:
        cluster = Standalone(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), WORKERS)
        settings: dict[str, Any] = {**SECURITY, "spark.ui.showConsoleProgress": "false", "spark.ui.enabled": "false"}
        spark = stack.enter_context(SparkSession.builder.master(cluster.master_url).config(map=settings).getOrCreate())
        yield cluster, spark


def shape(cluster: Standalone, bits: float | None) -> None:
    for host in (cluster.redis_host, *cluster.workers):
        host.limit(bits)


def trainer_on(cluster: Standalone, bits: float | None, kind: Any, seed: int = 0, **options: Any) -> Any:
    """The links are shaped once the rows have crossed them."""
    shaping = {"on_train_begin": lambda logs: shape(cluster, bits), "on_train_end": lambda logs: shape(cluster, None)}
    options["callbacks"] = [keras.callbacks.LambdaCallback(**shaping)]
    options |= {"redis_url": cluster.redis_url} if hasattr(kind, "redis_url") else {}
    options |= {"num_workers": WORKERS, "batch_size": BATCH, "seed": seed, "verbose": 0}
    keras.utils.set_random_seed(seed)
    return kind(REFERENCE["mlp"](), cluster=ClusterOptions(encrypt=False), **options)


def steps(cluster: Standalone, rows: DataFrame, repeats: int) -> None:
    """The runs are short. So no callback fetches the model, and `on_invalid` makes the workers begin together."""
    turns: dict[str, list[Repeat]] = {link: [{} for _ in range(repeats)] for link in LINKS}
    for turn, (kind, epochs), (link, bits) in product(range(repeats), EPOCHS.items(), LINKS.items()):
        trainer = trainer_on(cluster, bits, kind, num_epoch=epochs, on_invalid="skip")
        trainer.callbacks = []
        shape(cluster, bits)
        trainer.train(rows)
        shape(cluster, None)
        turns[link][turn][f"{kind.__name__}, window {trainer._scheme(WORKERS).window}"] = 1000 * step_seconds(trainer)
    table = Table(turns)
    for name in turns["unshaped"][0]:
        table.row(f"{name}, ms a step", itemgetter(name), ".1f")


def with_and_without(cluster: Standalone, rows: DataFrame, name: str, seed: int) -> Repeat:
    found: Repeat = {}
    remedy, test = REMEDIES[name], datasets.fashion_mnist_arrays()[1]
    augment = partial(sleeping, remedy.sleep) if remedy.sleep else None
    for which, option in (("without", {}), ("with", remedy.option)):
        options = {"num_epoch": 2, "communication_window": 5, "augment": augment, **option}
        trainer = trainer_on(cluster, remedy.bits, remedy.kind, seed, **options)
        accuracy = trainer.train(rows).evaluate(*test, batch_size=len(test[1]), verbose=0)[1]
        spent = trainer.history.workers.sum()
        found |= {
            f"{which} seconds": trainer.history.epochs["seconds"].iloc[-1],
            f"{which} accuracy": accuracy,
            f"{which} exchange": spent["communication_seconds"] + spent["waiting_seconds"],
            f"{which} window": spent["compute_seconds"] + spent["data_seconds"],
        }
    return record("slow_links", name, found)


def remedies(cluster: Standalone, rows: DataFrame, names: list[str], repeats: int) -> None:
    table = Table({name: [with_and_without(cluster, rows, name, seed) for seed in range(repeats)] for name in names})
    line("Gbit/s", *(REMEDIES[name].bits / 1e9 for name in names))
    table.ratio("without it, an exchange's time over a window's", "without exchange", "without window")
    table.ratio("with it over without", "without seconds", "with seconds")
    for which in ("without", "with"):
        table.plain(f"test accuracy {which}", f"{which} accuracy", ".1%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the remedies to measure, and nothing else")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with two_hosts() as (cluster, spark):
        rows = datasets.fashion_mnist(spark)[0]
        if not options.only:
            steps(cluster, rows.limit(50 * WORKERS * BATCH).cache(), options.repeats)
        remedies(cluster, rows, [name for name in REMEDIES if options.only in name], options.repeats)


if __name__ == "__main__":
    main()
