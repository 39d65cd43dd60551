"""What each trainer costs, what snapshots cost, and what a slow worker does. Run nothing beside it."""

from __future__ import annotations

import argparse
import time
from itertools import product
from typing import Any
from unittest.mock import patch

import psutil
from pyspark import TaskContext

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import heading, line
from benchmarks.session import WORKERS, local_session, step_seconds, timed
from distkeras import ClusterOptions, datasets
from distkeras.driver.coordinators.synchronous import SynchronousCoordinator
from distkeras.trainers import ADAG, AEASGD, AGN, DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, DynSGD, Forecast

OPTIONS: dict[str, Any] = {"num_workers": WORKERS, "batch_size": BATCH, "seed": 0, "verbose": 0}
SLOW_ROW_SECONDS = 60e-6  # about three times what a row of the mlp takes


def each_trainer(train: Any, test: Any) -> None:
    heading("mlp, 2 epochs", "1000 rows a second", "test accuracy", "cores busy", "peak MB a worker", "MB sent a step")
    for kind in (AllReduce, AveragingTrainer, DiLoCo, DOWNPOUR, AGN, ADAG, DynSGD, AEASGD, Forecast):
        trainer = kind(REFERENCE["mlp"](), num_epoch=2, **OPTIONS)
        psutil.cpu_percent()
        trainer.train(train, validation=test)
        cores, workers = psutil.cpu_percent() / 100 * psutil.cpu_count(), trainer.history.workers
        line(
            kind.__name__,
            f"{WORKERS * BATCH / step_seconds(trainer) / 1000:.0f}",
            f"{trainer.history.epochs['val_accuracy'].iloc[-1]:.1%}",
            f"{cores:.1f}",
            f"{workers['peak_memory'].max() / 1e6:.0f}",
            f"{workers['bytes_out'].sum() / workers['steps'].sum() / 1e6:.2f}",
        )


def slow_down(columns: Any) -> Any:
    if (context := TaskContext.get()) and context.partitionId() == 1:
        time.sleep(SLOW_ROW_SECONDS * len(columns["label"]))
    return columns


def a_slow_worker(train: Any, test: Any) -> None:
    heading("mlp, 3 epochs, one slow worker", "seconds", "rows trained on", "test accuracy")
    shares: list[dict[str, Any]] = [{}, {"min_share": 0.1}]
    for kind, share in product((AllReduce, AveragingTrainer), shares):
        trainer = kind(REFERENCE["mlp"](), num_epoch=3, augment=slow_down, **OPTIONS, **share)
        trainer.train(train, validation=test)
        epochs = trainer.history.epochs
        last, title = epochs.iloc[-1], kind.__name__ + ", `min_share=0.1`" * bool(share)
        line(title, f"{last['seconds']:.1f}", f"{epochs['rows'].sum() / 180_000:.0%}", f"{last['val_accuracy']:.1%}")


def snapshots(train: Any) -> None:
    def capture(self: SynchronousCoordinator) -> Any:
        seconds, result = timed(lambda: original(self))
        costs.append(seconds)
        return result

    heading("one snapshot of the big model", "ms", "of 20 s")
    costs: list[float] = []
    original = SynchronousCoordinator.take_snapshot
    for kind in (AllReduce, AveragingTrainer):
        trainer = kind(REFERENCE["big"](), num_epoch=4, cluster=ClusterOptions(snapshot_seconds=0.2), **OPTIONS)
        with patch.object(SynchronousCoordinator, "take_snapshot", capture):
            trainer.train(train.limit(10 * WORKERS * BATCH))
        cost, costs = sum(costs[1:]) / len(costs[1:]), []  # the first includes assembling the workers
        line(kind.__name__, f"{1000 * cost:.0f}", f"{cost / 20:.1%}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    train, test = datasets.fashion_mnist(local_session())
    AllReduce(REFERENCE["mlp"](), **OPTIONS).train(test)
    each_trainer(train, test)
    a_slow_worker(train, test)
    snapshots(train)


if __name__ == "__main__":
    main()
