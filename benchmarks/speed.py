"""Steady-state steps on the backend in use, beside PyTorch DDP, Keras `fit` and the ceiling. Run nothing beside it.

Each figure is printed when it is taken, and the table after each turn.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras
from pyspark.sql import SparkSession

from benchmarks.contenders import Ceiling, OverTcp, ddp, fit, timed_run, train, trainer_for, tuned
from benchmarks.peers import Peer
from benchmarks.ratios import Repeat, Table, flat, record
from benchmarks.session import WORKERS, at_least, local_session, timed
from benchmarks.workloads import WORKLOADS, Workload
from distkeras.trainers import ADAG, AGN, DOWNPOUR, AllReduce, AveragingTrainer

WINDOWS = {DOWNPOUR: 5, AGN: 5, ADAG: 5, AveragingTrainer: 50}
TITLES = {  # by the contender's name in --contenders, in the order of a turn
    "DDP": "DDP",
    "encrypted": "AllReduce with encrypted TCP",
    "TCP": "AllReduce with plain TCP",
    "AllReduce": "AllReduce",
    "ceiling": "the ceiling",
    **{kind.__name__: kind.__name__ for kind in WINDOWS},
    "alone": "one worker",
    "alone-tuned": "one worker with the tuned model",
    "tuned": "tuned fit",
    "fit": "fit",
}
RATIOS = [
    *(("AllReduce", other) for other in ("DDP", "fit", "tuned")),
    *((name, "DDP") for name in ("encrypted", "TCP")),
    ("DOWNPOUR", "fit"),
    *((name, "tuned") for name in ("alone", "alone-tuned")),
]
OF_ONE_WORKER = ["AllReduce", "ceiling", "DOWNPOUR", "tuned", "fit"]


def contenders(workload: Workload, spark: SparkSession, peer: Peer, workers: int) -> dict[str, Callable[[], Repeat]]:
    ours = partial(train, workload=workload, spark=spark, workers=workers)
    return {
        "DDP": partial(ddp, workload, peer),
        "encrypted": partial(ours, OverTcp, encrypt=True),
        "TCP": partial(ours, OverTcp),
        "AllReduce": partial(ours, AllReduce),
        "ceiling": partial(ours, Ceiling),
        **{kind.__name__: partial(ours, kind, communication_window=window) for kind, window in WINDOWS.items()},
        "alone": partial(ours, AllReduce, workers=1),
        "alone-tuned": lambda: timed_run(trainer_for(AllReduce, workload, tuned(workload), 1), workload, spark),
        "tuned": lambda: fit(workload, tuned(workload)),
        "fit": lambda: fit(workload, workload.model()),
    }


def report(times: dict[str, list[Repeat]], names: list[str]) -> None:
    """Prints the rows that those contenders give."""
    table = Table(times, f"{keras.config.backend()}, median (95 % interval)")
    for name, other in RATIOS:
        if name in names and other in names:
            table.ratio(f"{TITLES[name]} over {TITLES[other]}", f"{other} seconds", f"{name} seconds")
    for name in ("AllReduce", *(kind.__name__ for kind in WINDOWS)):
        if name in names and "ceiling" in names:
            table.ratio(f"{name}, share of the ceiling", "ceiling seconds", f"{name} seconds", ".0%")
    for name in names:
        table.milliseconds(f"{TITLES[name]}, ms a step", f"{name} seconds")
    for name in names:
        if name in ("DDP", "AllReduce", "AveragingTrainer", "fit"):
            table.plain(f"{name}, training accuracy", f"{name} accuracy", ".1%")
    table.restarts()


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=TITLES, help="by default all that suit the workers")
    parser.add_argument("--workers", type=int, choices=[1, WORKERS], default=WORKERS, help="1 suits a single GPU")
    parser.add_argument("--repeats", type=at_least(1), default=5)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no turn that would end later")
    parser.add_argument("--steps", type=at_least(1), help="in an epoch, in place of each model's own")
    parser.add_argument("--epochs", type=at_least(2), help="in place of each model's own. The first is not timed")
    options = parser.parse_args()
    suited = OF_ONE_WORKER if options.workers == 1 else TITLES
    if unsuited := set(options.contenders or ()) - set(suited):
        parser.error(f"With one worker, choose among {', '.join(suited)}. Received: {', '.join(sorted(unsuited))}.")
    options.contenders = [name for name in TITLES if name in (options.contenders or suited)]
    return options


def main() -> None:
    options, backend, began = parsed(), keras.config.backend(), time.monotonic()
    lengths = {name: length for name in ("steps", "epochs") if (length := getattr(options, name))}
    times: dict[str, list[Repeat]] = {name: [] for name in options.models}
    with Peer("torch", needed="DDP" in options.contenders) as peer:
        spark = local_session(options.workers)
        for turn in range(1, options.repeats + 1):
            turn_began = time.monotonic()
            for model, repeats in times.items():
                calls, runs = contenders(replace(WORKLOADS[model], **lengths), spark, peer, options.workers), {}
                for name in options.contenders[:: 1 if turn % 2 else -1]:  # so that a drift favours none
                    seconds, runs[name] = timed(calls[name])
                    step = f"{1000 * runs[name]['seconds']:.2f} ms a step"
                    print(f"turn {turn}, {model}, {TITLES[name]}: {step}, measured in {seconds:.0f} s", flush=True)
                repeats.append(record(f"speed-{backend}", model, flat(runs)))
            report(times, options.contenders)
            if 2 * time.monotonic() - turn_began > began + 60 * options.minutes:
                break


if __name__ == "__main__":
    main()
