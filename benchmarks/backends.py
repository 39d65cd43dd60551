"""Steady-state steps of two workers on the backend in use, beside its own `fit`. Run nothing beside it."""

from __future__ import annotations

import argparse

import keras

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import WORKERS, local_session
from benchmarks.speed import STEPS, fit, train
from distkeras import datasets
from distkeras.trainers import DOWNPOUR, AllReduce


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=REFERENCE, default=["mlp", "cnn"])
    parser.add_argument("--repeats", type=int, default=7)
    options, backend = parser.parse_args(), keras.config.backend()
    frame, (x, y) = datasets.fashion_mnist(local_session())[0], datasets.fashion_mnist_arrays()[0]
    times: dict[str, list[Repeat]] = {name: [] for name in options.models}
    for name, repeats in times.items():
        size = STEPS[name] * WORKERS * BATCH
        rows = frame.limit(size).repartition(WORKERS).cache()
        for _ in range(options.repeats):
            runs = {kind.__name__: train(kind, name, rows) for kind in (AllReduce, DOWNPOUR)}
            runs["fit"] = fit(name, x[:size], y[:size], tuned=False)
            repeats.append(record(backend, name, {who: run["seconds"] for who, run in runs.items()}))
    table = Table(times)
    for name in ("AllReduce", "DOWNPOUR"):
        table.ratio(f"{backend}: {name} over fit", "fit", name)
    table.row(f"{backend}: fit, ms a step", lambda repeat: 1000 * repeat["fit"], ".1f")


if __name__ == "__main__":
    main()
