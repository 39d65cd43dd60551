"""Whole calls of `train`: 3 epochs of Fashion-MNIST beside Elephas.

Run nothing beside it.
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from benchmarks.models import BATCH, REFERENCE
from benchmarks.peers import Peer
from benchmarks.ratios import Repeat, Table, flat, heading, line, record
from benchmarks.session import WORKERS, local_session, timed
from distkeras import datasets
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer

EPOCHS, TINY_ROWS = 3, 256


def train(kind: Any, name: str, rows: DataFrame, test: Any) -> Repeat:
    trainer = kind(REFERENCE[name](), num_workers=WORKERS, batch_size=BATCH, num_epoch=EPOCHS, verbose=0)
    seconds, model = timed(lambda: trainer.train(rows))
    return {"seconds": seconds, "accuracy": float(np.mean(np.argmax(model(test[0]), axis=1) == test[1]))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    rows, ((x, y), test) = datasets.fashion_mnist(local_session())[0], datasets.fashion_mnist_arrays()
    few = rows.limit(TINY_ROWS).cache()
    rows.count(), few.count()
    times: dict[str, list[Repeat]] = {"mlp": [], "cnn": []}
    with Peer("elephas", patience=600) as peer:
        elephas = partial(peer.ask, {"x": x, "y": y, "x_test": test[0], "y_test": test[1]})
        once = {
            "Elephas, first call": elephas(model="mlp", mode="synchronous", epochs=EPOCHS, warm=False),
            "AllReduce, first call": train(AllReduce, "mlp", rows, test),
            "DOWNPOUR": train(DOWNPOUR, "mlp", rows, test),
            "Elephas, asynchronous": elephas(model="mlp", mode="asynchronous", epochs=EPOCHS, warm=True),
        }
        heading("mlp, once", "seconds", "accuracy")
        for title, run in once.items():
            note = f" (crashed or hung, and was started again: {run['restarts']} times)" if run.get("restarts") else ""
            line(title + note, f"{run['seconds']:.1f}", f"{run['accuracy']:.1%}")
        for name, repeats in times.items():
            for _ in range(options.repeats):
                runs = {"Elephas": elephas(model=name, mode="synchronous", epochs=EPOCHS, warm=True)}
                AllReduce(REFERENCE[name](), verbose=0).train(few)  # as Elephas is warmed
                runs |= {kind.__name__: train(kind, name, rows, test) for kind in (AllReduce, AveragingTrainer)}
                repeats.append(record("whole_runs", name, flat(runs)))
    table = Table(times)
    for who in ("AllReduce", "AveragingTrainer"):
        table.ratio(f"{who} over Elephas", "Elephas seconds", f"{who} seconds")
    for who in ("Elephas", "AllReduce", "AveragingTrainer"):
        table.plain(f"{who}, seconds", f"{who} seconds", ".1f")
        table.plain(f"{who}, test accuracy", f"{who} accuracy", ".1%")
    table.restarts()


if __name__ == "__main__":
    main()
