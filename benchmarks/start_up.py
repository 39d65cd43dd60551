"""What a call of `train` costs before its steps: a tiny DataFrame beside Keras, the check, and the proof.

Run nothing beside it.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

from pyspark.sql import DataFrame

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import WORKERS, local_session, timed
from distkeras import datasets
from distkeras.driver import planning
from distkeras.trainers import AllReduce

ROWS = 256


def tiny(name: str, rows: DataFrame, x: Any, y: Any) -> Repeat:
    """Both sides build and compile their model inside the time."""
    times = {}

    def timing(name: str, function: Callable[..., Any]) -> Any:
        def call(*args: Any) -> Any:
            times[name], result = timed(lambda: function(*args))
            return result

        return mock.patch.object(planning, name, call)

    with timing("check", planning.check), timing("prove", planning.prove):
        ours = timed(lambda: AllReduce(REFERENCE[name](), num_workers=WORKERS, batch_size=BATCH, verbose=0).train(rows))
    return times | {"train": ours[0], "fit": timed(lambda: REFERENCE[name]().fit(x, y, WORKERS * BATCH, verbose=0))[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    session, (x, y) = local_session(), (part[:ROWS] for part in datasets.fashion_mnist_arrays()[0])
    rows = datasets.fashion_mnist(session)[0].limit(ROWS).cache()
    tiny("mlp", rows, x, y)  # starts the Python workers
    table = Table(
        {name: [record("start_up", name, tiny(name, rows, x, y)) for _ in range(repeats)] for name in REFERENCE}
    )
    table.ratio(f"time for {ROWS} rows, over Keras's", "train", "fit")
    table.plain("the check before a run, seconds", "check", ".2f")
    table.plain("the proof, seconds", "prove", ".2f")


if __name__ == "__main__":
    main()
