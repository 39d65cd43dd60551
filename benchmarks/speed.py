"""Steady-state steps of two workers, beside PyTorch DDP, Keras `fit` and the ceiling. Run nothing beside it."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from pyspark.sql import DataFrame

from benchmarks.models import BATCH, REFERENCE
from benchmarks.peers import peer
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import WORKERS, local_session, step_seconds
from distkeras import datasets
from distkeras.trainers import ADAG, AGN, DOWNPOUR, AllReduce, AveragingTrainer
from distkeras.workers.allreduce import AllReduceScheme

STEPS = {"mlp": 300, "cnn": 50, "big": 25}  # in an epoch
EPOCHS = 2
WINDOWED = {DOWNPOUR: 5, AGN: 5, ADAG: 5, AveragingTrainer: 50}


class _WithoutSharedMemory(AllReduceScheme):
    def worker(self, context: Any) -> Any:
        worker: Any = super().worker(context)
        worker.exchange._neighbourhood.address = ""
        return worker


class OverTcp(AllReduce):
    """As between hosts, and as DDP's Gloo does on one."""

    def _scheme(self, workers: int) -> Any:
        return _WithoutSharedMemory()


def fit(name: str, x: Any, y: Any, *, tuned: bool) -> Repeat:
    """On the combined batch and all cores. The first epochs are slow, so it is the median of three more."""
    model, ends = REFERENCE[name](), []
    if tuned:
        model.compile("adam", model.loss, metrics=["accuracy"], steps_per_execution=25, jit_compile=name != "cnn")
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    logs = model.fit(x, y, batch_size=WORKERS * BATCH, epochs=4, callbacks=[clock], verbose=0).history
    return {"seconds": float(np.median(np.diff(ends))) / STEPS[name], "accuracy": logs["accuracy"][EPOCHS - 1]}


def train(kind: Any, name: str, rows: DataFrame, **options: Any) -> Repeat:
    trainer = kind(REFERENCE[name](), num_workers=WORKERS, batch_size=BATCH, num_epoch=EPOCHS, verbose=0, **options)
    trainer.train(rows)
    totals = trainer.history.workers.sum()
    return {
        "seconds": step_seconds(trainer),
        "accuracy": trainer.history.epochs["accuracy"].iloc[-1],
        "compute": totals["compute_seconds"] / totals["steps"],
    }


def report(times: dict[str, list[Repeat]]) -> None:
    table = Table(times)
    for name in ("DDP", "fit", "tuned fit"):
        table.ratio(f"AllReduce over {name}", f"{name} seconds", "AllReduce seconds")
    table.ratio("AllReduce with TCP over DDP", "DDP seconds", "TCP seconds")
    ours = ["AllReduce", *(kind.__name__ for kind in WINDOWED)]
    for name in ours:
        table.ratio(f"{name}, share of the ceiling", "ceiling", f"{name} seconds", ".0%")
    table.row("the ceiling, ms a step", lambda repeat: 1000 * repeat["ceiling"], ".1f")
    for name in ("DDP", "fit", *ours):
        table.plain(f"{name}, training accuracy", f"{name} accuracy", ".1%")


def beside_the_ceiling(name: str, rows: DataFrame, longer: DataFrame, kinds: Iterable[Any]) -> Repeat:
    """The ceiling is two replicas side by side. Only the time inside their compiled steps counts."""
    found = {"ceiling": train(AveragingTrainer, name, rows, communication_window="epoch")["compute"]}
    for kind in kinds:
        data = rows if WINDOWED[kind] < STEPS[name] else longer  # a window of AveragingTrainer ends with its epoch
        found |= flat({kind.__name__: train(kind, name, data, communication_window=WINDOWED[kind])})
    return found


def flat(runs: dict[str, Repeat]) -> Repeat:
    return {f"{who} {what}": value for who, run in runs.items() for what, value in run.items()}


def asynchronous_alone(frame: DataFrame, models: list[str], repeats: int) -> None:
    kinds, times = (DOWNPOUR, AGN, ADAG), {}
    for name in models:
        rows = frame.limit(STEPS[name] * WORKERS * BATCH).repartition(WORKERS).cache()
        times[name] = [record("ceiling", name, beside_the_ceiling(name, rows, rows, kinds)) for _ in range(repeats)]
    table = Table(times)
    for name in (kind.__name__ for kind in kinds):
        table.ratio(f"{name}, share of the ceiling", "ceiling", f"{name} seconds", ".0%")
    table.row("the ceiling, ms a step", lambda repeat: 1000 * repeat["ceiling"], ".1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=REFERENCE, default=list(REFERENCE))
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--asynchronous", action="store_true", help="only those trainers, and the ceiling")
    options = parser.parse_args()
    frame, (x, y) = datasets.fashion_mnist(local_session())[0], datasets.fashion_mnist_arrays()[0]
    if options.asynchronous:
        return asynchronous_alone(frame, options.models, options.repeats)
    times: dict[str, list[Repeat]] = {name: [] for name in options.models}
    with peer("torch") as ddp:
        for name, repeats in times.items():
            size = STEPS[name] * WORKERS * BATCH
            rows, longer = (
                frame.limit(n).repartition(WORKERS).cache() for n in (size, max(size, 50 * WORKERS * BATCH))
            )
            for _ in range(options.repeats):
                runs = {"DDP": ddp(model=name, steps=STEPS[name], epochs=EPOCHS)}
                runs["TCP"], runs["AllReduce"] = train(OverTcp, name, rows), train(AllReduce, name, rows)
                runs["fit"], runs["tuned fit"] = (fit(name, x[:size], y[:size], tuned=tuned) for tuned in (False, True))
                repeats.append(record("speed", name, flat(runs) | beside_the_ceiling(name, rows, longer, WINDOWED)))
    report(times)


if __name__ == "__main__":
    main()
