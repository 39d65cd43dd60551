"""What AllReduce gains by sending buckets during the backward pass, on a link where an exchange takes as long as it.

The ResNet-18 trains on two hosts. Start it with scripts/isolated.sh, and run nothing beside it.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import Mock, patch

import keras
from pyspark.sql import SparkSession

from benchmarks.contenders import timed_run, trainer_for
from benchmarks.ratios import Repeat, Table, flat, line, record
from benchmarks.session import WORKERS, at_least, timed
from benchmarks.slow_links import shape, two_hosts
from benchmarks.workloads import WORKLOADS, Workload
from distkeras import backends
from distkeras.backends.common.engine import Engine
from distkeras.trainers import AllReduce
from distkeras.workers.allreduce import AllReduceScheme

_PAYLOAD = 1448 / 1514  # of a full Ethernet frame with TCP. `tc` counts the headers too


class _NothingEarly(AllReduceScheme):
    def worker(self, context: Any) -> Any:
        """The engine serves this process's later runs too, so it is changed only while this worker is made and runs."""
        engine = backends.load().engine
        early = Mock(side_effect=partial(Engine.early, engine))
        unmoved = patch.multiple(engine, early=early, backward_pass=None)
        worker: Any = unmoved(super().worker)(context)
        assert early.called or engine.backward_pass, "This step sends nothing early, so there is nothing to compare."
        worker.run = unmoved(worker.run)
        return worker


class AfterTheBackwardPass(AllReduce):
    def _scheme(self, workers: int) -> Any:
        return _NothingEarly()


class AsInTraining(keras.Model):
    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.model = model

    def call(self, inputs: Any) -> Any:
        return self.model(inputs, training=True)


def backward_seconds(workload: Workload) -> float:
    """On one thread: a step of plain SGD, whose update costs little, less a forward pass."""

    def seconds(call: Callable[[], Any]) -> float:
        return median([timed(call)[0] for _ in range(7)][2:])

    model, (x, y) = workload.model(), (array[: workload.batch] for array in workload.arrays())
    model.compile("sgd", model.loss)
    return seconds(partial(model.train_on_batch, x, y)) - seconds(partial(AsInTraining(model).predict_on_batch, x))


def exchanged_bits(workload: Workload) -> float:
    """That a worker sends in a step: its gradient but for its own slice, and its new slice to each of the others."""
    weights = sum(math.prod(weight.shape) for weight in workload.model().trainable_weights)
    return 2 * (WORKERS - 1) / WORKERS * 32 * weights


def run(kind: Any, workload: Workload, spark: SparkSession, seed: int, encrypt: bool) -> tuple[Repeat, list[bytes]]:
    """Returns the figures, and the bits of the final weights."""
    keras.utils.set_random_seed(seed)
    trainer = trainer_for(kind, workload, workload.model(), encrypt=encrypt, seed=seed)
    seconds, found = timed(lambda: timed_run(trainer, workload, spark))
    print(f"{kind.__name__}: {1000 * found['seconds']:.1f} ms a step, measured in {seconds:.0f} s", flush=True)
    totals = trainer.history.workers.sum()
    found["bits"] = 8 * totals["bytes_out"] / totals["steps"]
    return found, [array.tobytes() for array in trainer.model.get_weights()]


def report(name: str, turns: list[Repeat], backward: float, bits: float) -> None:
    table = Table({name: turns}, f"{keras.config.backend()}, median (95 % interval)")
    line("Gbit/s", f"{bits / 1e9:.2f}")
    line("the backward pass, ms", f"{1000 * backward:.0f}")
    table.row(
        "the bytes sent in a step, ms on the link", lambda turn: 1000 * turn["early bits"] / bits / _PAYLOAD, ".0f"
    )
    table.milliseconds("buckets leave after the backward pass, ms a step", "late seconds")
    table.milliseconds("during it, ms a step", "early seconds")
    table.ratio("during over after", "late seconds", "early seconds")
    line("the final weights have the same bits", f"{sum(turn['same'] for turn in turns)} of {len(turns)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, default="resnet")
    parser.add_argument("--repeats", type=at_least(1), default=3)
    parser.add_argument("--steps", type=at_least(1), help="in an epoch, in place of the model's own")
    parser.add_argument(
        "--backward", type=float, help="the seconds of a backward pass, if an earlier run has told them"
    )
    parser.add_argument("--encrypt", action="store_true")
    options = parser.parse_args()
    backends.load().configure(1)
    workload = replace(WORKLOADS[options.model], steps=options.steps or WORKLOADS[options.model].steps)
    backward = options.backward or backward_seconds(workload)
    bits, kinds = exchanged_bits(workload) / _PAYLOAD / backward, {"early": AllReduce, "late": AfterTheBackwardPass}
    print(f"A backward pass takes {backward:.3f} s.", flush=True)
    turns: list[Repeat] = []
    with two_hosts() as (cluster, spark):
        shape(cluster, bits)
        for seed in range(options.repeats):
            runs, weights = {}, {}
            for name in list(kinds)[:: -1 if seed % 2 else 1]:
                runs[name], weights[name] = run(kinds[name], workload, spark, seed, options.encrypt)
            turns.append(record("buckets", workload.name, flat(runs) | {"same": weights["early"] == weights["late"]}))
            report(workload.name, turns, backward, bits)


if __name__ == "__main__":
    main()
