"""Whole runs in which every fourth worker is four times slower, on Spark and in the simulator; and 64 equal workers.

On Spark the steps sleep, so that two cores can stand for four machines. Run nothing beside that part.
"""

from __future__ import annotations

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import keras
from pyspark import TaskContext

from benchmarks.models import BATCH, dense
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import local_session, timed
from distkeras import SimulatedCluster, compare, datasets
from distkeras.trainers import ADAG, DOWNPOUR, AllReduce, Forecast

KINDS: dict[str, Any] = {kind.__name__: kind for kind in (AllReduce, Forecast, ADAG)}
STEP_SECONDS, SPEEDS = 0.02, (1, 1, 1, 0.25)
PLOT = Path(__file__).parent.parent / "docs" / "convergence.png"


def sleep(columns: Any) -> Any:
    if context := TaskContext.get():
        time.sleep(STEP_SECONDS / SPEEDS[context.partitionId()])
    return columns


def seeded_model(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    return dense(128, 64)


def race(run: Any, seed: int, workers: int, epochs: int, **options: Any) -> Repeat:
    """`run` trains, and returns the seconds and the model."""
    found, test = {}, datasets.fashion_mnist_arrays()[1]
    for name, kind in KINDS.items():
        options |= {"num_workers": workers, "batch_size": BATCH, "num_epoch": epochs, "seed": seed, "verbose": 0}
        trainer = kind(seeded_model(seed), **options)
        found[f"{name} seconds"], trained = run(trainer)
        found[f"{name} accuracy"] = trained.evaluate(*test, batch_size=len(test[1]), verbose=0)[1]
        assert trainer.history.workers["rows"].sum() == epochs * 60_000
    return record("stragglers", f"{workers} workers", found)


def on_spark(repeats: int) -> list[Repeat]:
    rows = datasets.fashion_mnist(local_session(len(SPEEDS)))[0]
    AllReduce(seeded_model(0), num_workers=len(SPEEDS), verbose=0).train(rows.limit(1000))  # starts the Python workers

    def run(trainer: Any) -> tuple[float, keras.Model]:
        return timed(partial(trainer.train, rows))

    return [race(run, seed, len(SPEEDS), 3, augment=sleep) for seed in range(repeats)]


def simulated(repeats: int) -> list[Repeat]:
    def run(trainer: Any) -> tuple[float, keras.Model]:
        trained = trainer.simulate(rows, cluster=SimulatedCluster(speeds=SPEEDS, servers=4))
        return trainer.history.epochs["seconds"].iloc[-1], trained

    rows = datasets.fashion_mnist_arrays()[0]
    return [race(run, seed, 32, 5) for seed in range(repeats)]


def equal_workers(repeats: int) -> None:
    """The README's comparison, and its plot."""
    train, test = datasets.fashion_mnist_arrays()
    keras.utils.set_random_seed(0)
    model, options = dense(256), {"num_workers": 64, "batch_size": BATCH, "num_epoch": 5, "verbose": 0}
    trainers = {kind.__name__: kind(model, **options) for kind in (AllReduce, DOWNPOUR, ADAG, Forecast)}  # type: ignore[arg-type]
    result = compare(trainers, train, validation=test, simulate=SimulatedCluster(servers=4), seeds=range(repeats))
    print(result)
    result.plot().savefig(PLOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["spark", "simulated", "equal"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.part == "equal":
        return equal_workers(options.repeats)
    table = Table({options.part: (on_spark if options.part == "spark" else simulated)(options.repeats)})
    for name in list(KINDS)[1:]:
        table.ratio(f"{name} over AllReduce", "AllReduce seconds", f"{name} seconds")
    table.plain("AllReduce, seconds", "AllReduce seconds", ".1f")
    for name in KINDS:
        table.plain(f"{name}, test accuracy", f"{name} accuracy", ".1%")


if __name__ == "__main__":
    main()
