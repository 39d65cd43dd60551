"""The figures of docs/convergence.md on `staleness_control`.

    python -m benchmarks.control rescue dense cnn embedding text   # against the best gain set by hand
    python -m benchmarks.control others dense embedding            # the other trainers, with and without it
    python -m benchmarks.control big
    python -m benchmarks.control healthy                           # false alarms in 100 runs
    python -m benchmarks.control cost                              # on Spark. Run nothing beside it

All but `cost` are simulated. The first three keep each run in benchmarks/results/, and do not make it again. After a
change to the loop, delete the files named controlled*.
"""

from __future__ import annotations

import argparse
import json
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import keras
import numpy as np

from benchmarks import models
from benchmarks.contenders import timed_run, trainer_for
from benchmarks.convergence import FREE
from benchmarks.ratios import RESULTS, Repeat, Table, heading, line
from benchmarks.session import local_session
from benchmarks.tasks import TASKS, fashion, ratings
from benchmarks.workloads import WORKLOADS
from distkeras import backends
from distkeras.errors import DivergedError
from distkeras.staleness import Commit, Rule, Update
from distkeras.trainers import ADAG, AEASGD, AGN, DOWNPOUR, EAMSGD, Asynchronous, DynSGD, Forecast

WINDOW, SEEDS = 5, range(3)
OTHERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (AGN, ADAG, DynSGD, AEASGD, EAMSGD, Forecast)},
    "Forecast, scaled": partial(Forecast, scale_learning_rate=True),
}


@dataclass
class ByHand(Rule):
    """DOWNPOUR or AGN with a fixed gain."""

    factor: float

    def apply(self, commit: Commit) -> Update:
        return Update(commit.centre + self.factor * commit.delta)


class Result(NamedTuple):
    score: float  # NaN for a run that diverged
    steps: float = 1.0  # those taken, over those that the returned model has had
    interventions: int = 0


def run(task_name: str, name: str, kind: Callable[..., Any], workers: int, seed: int) -> Result:
    path, task = RESULTS / task_name / f"{name.replace(', ', '-')}.{workers}.{seed}.json", TASKS[task_name]
    if not path.exists():
        (training, held_out), result = task.data(), Result(math.nan)
        keras.utils.set_random_seed(seed)
        options = {"batch_size": models.BATCH, "num_epoch": task.epochs, "seed": seed, "verbose": 0}
        trainer = kind(task.model(), num_workers=workers, **options)
        try:
            score = trainer.simulate(training, cluster=FREE).test_on_batch(*held_out, return_dict=True)[task.metric]
            totals = trainer.history.workers[["compute_seconds", "steps"]].sum()
            steps = totals["compute_seconds"] / FREE.step_seconds / totals["steps"]
            result = Result(100 * score, steps, trainer.history.num_interventions)
        except DivergedError:
            pass
        keras.backend.clear_session()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return Result(*json.loads(path.read_text()))


def by_hand(task: str, kind: Any, workers: int) -> tuple[int, float]:
    """The best power of two to divide commits by, and its mean score.

    The first seed climbs from where the workers together are as bold as one. The best two get all the seeds.
    """
    own, sign = WINDOW if kind is AGN else 1, -1 if TASKS[task].metric == "loss" else 1

    def merit(divisor: int, seed: int = 0) -> float:
        options: dict[str, Any] = {
            "rule": ByHand(1 / divisor / own),
            "communication_window": WINDOW,
            "staleness_control": False,
        }
        score = run(task, f"{kind.__name__}-by-{divisor}", partial(Asynchronous, **options), workers, seed).score
        return -math.inf if math.isnan(score) else sign * score

    best, tried = 2 ** round(math.log2(workers / own)), set[int]()
    while new := {max(best // 2, 1), best, 2 * best} - tried:
        tried |= new
        best = max(tried, key=merit)
    means = {each: float(np.mean([merit(each, seed) for seed in SEEDS])) for each in sorted(tried, key=merit)[-2:]}
    best = max(means, key=means.__getitem__)
    return best, sign * means[best]


def cells(results: list[Result]) -> list[str]:
    scores, steps, interventions = zip(*results, strict=True)
    spread = f"{np.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"
    return [spread, f"{np.mean(steps):.2f} (at most {max(steps):.2f})", str(sum(interventions))]


def rescue(tasks: list[str], sizes: list[int], *, only_by_hand: bool = False) -> None:
    heading("task, rule, workers", "best by hand", "controlled", "steps", "interventions")
    for task, kind, workers in product(tasks, (DOWNPOUR, AGN), sizes):
        (divisor, score), trainer = by_hand(task, kind, workers), partial(kind, communication_window=WINDOW)
        name, seeds = f"controlled-{kind.__name__}-{WINDOW}", () if only_by_hand else SEEDS
        results = [run(task, name, trainer, workers, seed) for seed in seeds]
        line(f"{task}, {kind.__name__}, {workers}", f"{score:.1f} at 1/{divisor}", *cells(results) if results else ())


def others(tasks: list[str], sizes: list[int]) -> None:
    """One seed. A run that had no intervention is the same without the control, so that one is not made."""
    heading("task, trainer, workers", "controlled", "interventions", "not controlled")
    for task, (name, kind), workers in product(tasks, OTHERS.items(), sizes):
        result = published = run(task, f"controlled-{name}", kind, workers, 0)
        if result.interventions or math.isnan(result.score):
            published = run(task, f"published-{name}", partial(kind, staleness_control=False), workers, 0)
        line(f"{task}, {name}, {workers}", f"{result.score:.1f}", str(result.interventions), f"{published.score:.1f}")


def big() -> None:
    heading("big, AGN, 40 workers", "accuracy", "steps", "interventions")
    for window in (None, 10):
        trainer = partial(AGN, communication_window=window)
        results = [run("big", f"controlled-AGN-{window}", trainer, 40, seed) for seed in SEEDS]
        line(f"window {window or 40}", *cells(results))


def healthy_runs() -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    """Yield each run's description, its trainer, and the arguments of `simulate`."""
    (x, y), (ids, liked) = fashion()[0], ratings()[0]
    pooled = x[:12_000].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196)
    bold = [(DOWNPOUR, 2), (DOWNPOUR, 3), (DOWNPOUR, 4), (AGN, 2), (ADAG, 8), (DynSGD, 16), (Forecast, 2)]
    trainers = [*bold, (Forecast, 16), (AEASGD, 4), (AGN, 32)]
    tables = ["shuffled", "sorted by label", "sorted by brightness", "noisy labels in the second half", "ratings"]
    for seed, ((kind, workers), table, batch) in enumerate(product(trainers, tables, (8, 32))):
        keras.utils.set_random_seed(seed)
        random, rows, labels = np.random.default_rng(seed), pooled, y[:12_000].copy()
        order = {"sorted by label": labels, "sorted by brightness": rows.mean(1)}.get(table, np.arange(len(rows)))
        if table.startswith("noisy"):
            labels[6000::2] = random.integers(0, 10, 3000)
        order = np.argsort(order, kind="stable")
        restarts = keras.optimizers.schedules.CosineDecayRestarts(1e-3, 6000 // batch // workers + 1, 1.0)
        optimizer = [keras.optimizers.Adam(), keras.optimizers.Adam(restarts), keras.optimizers.SGD(0.05)][seed % 3]
        model = keras.Sequential([keras.Input((196,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        data: Any = rows[order], labels[order]
        if table == "ratings":  # one user after another
            order = np.argsort(ids[0], kind="stable")[:12_000]
            model, data = models.recommender(671, 9066), ([each[order] for each in ids], liked[order])
        trainer = kind(model, num_workers=workers, batch_size=batch, num_epoch=3, seed=seed, verbose=0)
        cluster = replace(FREE, speeds=(1, 1, 0.3) if seed % 4 == 1 else (1,))
        text = f"{kind.__name__}, {workers} workers, batches of {batch}, {table}, seed {seed}"
        yield text, trainer, data, {"cluster": cluster, "shuffle": table == "shuffled"}


def healthy() -> None:
    runs = touched = 0
    for text, trainer, data, options in healthy_runs():
        trainer.simulate(data, **options)
        runs, touched = runs + 1, touched + bool(trainer.history.num_interventions)
        if trainer.history.num_interventions:
            print(text, *trainer.history.events["detail"], sep="\n  ", flush=True)
        keras.backend.clear_session()
    print(f"The control intervened in {touched} of {runs} runs.")


def cost(turns: int = 9) -> None:
    """From 4 workers on, each commit is also reported at once. Each way goes first in every other turn."""
    spark, columns = local_session(4), dict[str, list[Repeat]]()
    for name, kind, workers in (("mlp", DOWNPOUR, 2), ("mlp", AGN, 4), ("big", AGN, 2)):
        workload, column = WORKLOADS[name], columns.setdefault(f"{name}, {kind.__name__}, {workers} workers", [])
        for turn in range(turns):
            column.append({})
            for control in (True, False) if turn % 2 else (False, True):
                trainer = trainer_for(kind, workload, workload.model(), workers, staleness_control=control, seed=turn)
                column[-1][str(control)] = timed_run(trainer, workload, spark)["seconds"]
                assert not trainer.history.num_interventions
    table = Table(columns)
    table.ratio("a step, controlled over not", "True", "False", ".3f")
    table.milliseconds("ms a step, not controlled", "False")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["rescue", "by-hand", "others", "big", "healthy", "cost"])
    parser.add_argument("tasks", nargs="*", default=["dense"])
    parser.add_argument("--workers", type=int, nargs="+", default=[32, 64])
    options = parser.parse_args()
    backends.load().configure(1)
    warnings.filterwarnings("ignore", "The run has collapsed")
    parts: dict[str, Callable[[], None]] = {
        "rescue": partial(rescue, options.tasks, options.workers),
        "by-hand": partial(rescue, options.tasks, options.workers, only_by_hand=True),
        "others": partial(others, options.tasks, options.workers),
        "big": big,
        "healthy": healthy,
        "cost": cost,
    }
    parts[options.part]()


if __name__ == "__main__":
    main()
