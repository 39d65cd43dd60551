"""What encryption adds to a step of two workers: over TCP, and with a private Redis. Run nothing beside it."""

from __future__ import annotations

import argparse

from pyspark.sql import SparkSession

from benchmarks.contenders import OverTcp, train
from benchmarks.ratios import Repeat, Table, record
from benchmarks.session import local_session
from benchmarks.workloads import WORKLOADS
from distkeras.trainers import DOWNPOUR

KINDS = {"AllReduce over TCP": OverTcp, "DOWNPOUR": DOWNPOUR}


def with_and_without(kind: type, name: str, spark: SparkSession, turn: int) -> Repeat:
    """Each goes first in every other turn."""
    order = (True, False) if turn % 2 else (False, True)
    runs = {encrypt: train(kind, WORKLOADS[name], spark, encrypt=encrypt) for encrypt in order}
    return {"encrypted": runs[True]["seconds"], "plain": runs[False]["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["big"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--synchronous", action="store_true", help="only AllReduce")
    options = parser.parse_args()
    spark, times = local_session(), dict[str, list[Repeat]]()
    for name in options.models:
        for title, kind in KINDS.items():
            if kind is OverTcp or not options.synchronous:
                column, turns = f"{name}, {title}", range(options.repeats)
                times[column] = [record("encryption", column, with_and_without(kind, name, spark, n)) for n in turns]
    table = Table(times)
    table.ratio("a step, encrypted over plain", "encrypted", "plain")
    table.milliseconds("ms a step, plain", "plain")
    table.milliseconds("ms a step, encrypted", "encrypted")


if __name__ == "__main__":
    main()
