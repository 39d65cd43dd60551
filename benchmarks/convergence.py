"""The tables of docs/convergence.md: final accuracy by trainer and number of workers, simulated.

    python -m benchmarks.convergence dense cnn --workers 32 64 --rows "scaled|^AllReduce"

Each run is kept in benchmarks/results/ and not made again, so the command can be stopped, or run several times
at once. Delete that folder after changing a rule.
"""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import keras
import numpy as np

from benchmarks import rivals
from benchmarks.models import BATCH
from benchmarks.ratios import RESULTS, heading, line
from benchmarks.tasks import TASKS
from distkeras import SimulatedCluster, backends
from distkeras.errors import DivergedError
from distkeras.model.optimizers.lr_constants import COMBINED, WITH_OUTER_MOMENTUM, Growth
from distkeras.model.optimizers.momentum import without_momentum
from distkeras.staleness import Rule
from distkeras.trainers import ADAG, AGN, DOWNPOUR, AllReduce, Asynchronous, AveragingTrainer, DiLoCo, DynSGD, Forecast

FREE = SimulatedCluster(latency=0, bandwidth=math.inf)


@dataclass(frozen=True)
class Row:
    trainer: Callable[..., Any]
    rate: float = 1  # times the task's learning rate
    growth: Growth | None = None  # scales the rate by this, and not by the trainer's own rule
    speeds: tuple[float, ...] = (1,)
    worker_momentum: bool = True


def rival(rule: Rule, adaptive: float, sgd: float, embeddings: float = 1) -> Row:
    """With the help that Forecast gives itself: no momentum in the workers, a scaled rate and a short window."""
    growth = replace(WITH_OUTER_MOMENTUM, adaptive=adaptive, sgd=sgd, embeddings=embeddings)
    return Row(partial(Asynchronous, rule=rule, communication_window=2), growth=growth, worker_momentum=False)


_SCALED: dict[str, Any] = {
    "AveragingTrainer": partial(AveragingTrainer, communication_window=5),
    "DiLoCo": DiLoCo,
    "Forecast": Forecast,
}
ROWS = {
    **{f"AllReduce, {rate}x": Row(AllReduce, rate) for rate in (1, 2, 4, 8, 16)},
    "AllReduce, scaled": Row(AllReduce, growth=COMBINED),
    **{name: Row(kind) for name, kind in _SCALED.items()},
    **{f"{name}, scaled": Row(partial(kind, scale_learning_rate=True)) for name, kind in _SCALED.items()},
    "Forecast, scaled, slow workers": Row(partial(Forecast, scale_learning_rate=True), speeds=(1, 1, 1, 0.2)),
    **{kind.__name__: Row(kind) for kind in (DOWNPOUR, DynSGD, AGN, ADAG)},
    **{name: rival(*tuned) for name, tuned in rivals.TUNED.items()},
}


def run(task_name: str, row: Row, workers: int, seed: int) -> float:
    """The task's score; NaN for a run that diverged."""
    task = TASKS[task_name]
    training, held_out = task.data()
    keras.utils.set_random_seed(seed)
    model, batch, growth = task.model(), BATCH, row.growth
    model.optimizer.learning_rate = float(model.optimizer.learning_rate.numpy()) * row.rate
    if row.trainer is AllReduce and not model.non_trainable_weights:  # the same steps, in a fraction of the time
        powers = {name: math.log2(workers) * getattr(growth, name, 0) for name in ("adaptive", "sgd", "embeddings")}
        workers, batch, growth = (
            (2, workers * BATCH // 2, replace(growth, **powers)) if growth else (1, workers * BATCH, None)
        )
    options = {"num_epoch": task.epochs, "sparse_updates": task.sparse_updates, "seed": seed, "verbose": 0}
    trainer = row.trainer(model, num_workers=workers, batch_size=batch, **options)
    if growth:
        trainer._growth, trainer.scale_learning_rate = growth, True
    if not row.worker_momentum:
        trainer._adapt_optimizer = lambda workers: without_momentum
    try:
        trained = trainer.simulate(training, cluster=replace(FREE, speeds=row.speeds))
        return 100 * trained.test_on_batch(*held_out, return_dict=True)[task.metric]
    except DivergedError:
        return math.nan
    finally:
        keras.backend.clear_session()


def score(task: str, name: str, row: Row, workers: int, seed: int, *, stored_only: bool = False) -> float | None:
    path = RESULTS / task / f"{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.{workers}.{seed}.txt"
    if not path.exists() and not stored_only:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(run(task, row, workers, seed)))
    return float(path.read_text()) if path.exists() else None


def cell(scores: list[float | None]) -> str:
    values = [value for value in scores if value is not None]
    if not values or np.isnan(values).any():
        return "diverged" if values else "not run"
    return f"{np.mean(values):.1f}" + f" ({len(values)})" * (len(values) < len(scores))


def main(rows: dict[str, Row] = ROWS) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 32, 64])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", default="", help="a regular expression for the names of the rows to make")
    parser.add_argument("--stored-only", action="store_true", help="print what has been run so far")
    options = parser.parse_args()
    backends.load().configure(1)
    columns, spreads = list(product(options.tasks, options.workers)), []
    heading("task, workers", *(f"{task}, {workers}" for task, workers in columns))
    for name in (name for name in rows if re.search(options.rows, name)):
        of = partial(score, name=name, row=rows[name], stored_only=options.stored_only)
        scores = [[of(task, workers=n, seed=seed) for seed in range(options.seeds)] for task, n in columns]
        line(name, *map(cell, scores))
        spreads += [np.std(np.array(each), ddof=1) for each in scores if None not in each and len(each) > 1]
    if spreads:
        print(f"\nMedian standard deviation over seeds: {np.nanmedian(spreads):.2f}")


if __name__ == "__main__":
    main()
