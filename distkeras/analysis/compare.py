"""Runs several trainers on one task."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from distkeras import checks
from distkeras.analysis.comparison import Comparison, choose_metric
from distkeras.analysis.storage import ResultsFolder, Run, conditions_of, options_of
from distkeras.checkpoints.folder import within
from distkeras.driver.reporting.progress import Progress, describe
from distkeras.errors import DistKerasError, DivergedError
from distkeras.history.history import History
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.frames.collect import LocalData
from distkeras.spark.frames.row_ids import keeping
from distkeras.trainers import EnsembleTrainer
from distkeras.trainers.base import BaseTrainer

_VALIDATIONS_AN_EPOCH = 4


@keeping()
def compare(
    trainers: Mapping[str, BaseTrainer],
    data: Any,
    *,
    validation: Any,
    simulate: bool | SimulatedCluster = False,
    seeds: Iterable[int] = (0,),
    metric: str | None = None,
    target: float | None = None,
    results_dir: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Train with each trainer and each seed, from the first trainer's weights, and compare how they converge.

    The trainers are left as they are: copies of them run. One that diverges is a row that says so.

    Args:
        trainers: By the names to show. The first is the reference for `temporal_efficiency`.
        data, validation: As `train` takes them or, in a simulation, as `simulate` does.
        simulate: True or a `SimulatedCluster` to run in virtual time instead of on Spark.
        seeds: A run for each, in place of the trainers' own `seed`.
        metric: What to compare, such as "accuracy". By default the model's first metric, or else its loss.
        target: The level of the metric to time. By default 98 % of the first trainer's gain.
        results_dir: A local folder that keeps each run as it ends. A later call takes from it the runs that it would
            make, and the first weights.

    Returns:
        A `Comparison`. docs/comparing.md explains its `table`.
    """
    checks.instance("seeds", seeds, Iterable, "a list of integers")
    seeds = list(seeds)
    _check(trainers, validation, simulate, seeds)
    checks.instance("metric", metric, str, "a metric's name", optional=True)
    checks.number("target", target, "(-inf, inf)", optional=True)
    checks.instance("results_dir", results_dir, str | os.PathLike, "a folder's path", optional=True)
    local = LocalData.of(data, "data")
    every = max(1, round(local.rows * (1 - validation if isinstance(validation, float) else 1) / _VALIDATIONS_AN_EPOCH))
    held_out = validation if isinstance(validation, Real) else LocalData.of(validation, "validation")
    cluster = SimulatedCluster() if simulate is True else simulate or None
    data, validation = (local, held_out) if cluster else (data, validation)

    weights, folder = next(iter(trainers.values())).keras_model.get_weights(), None
    if results_dir is not None:
        digest = f"{local.digest()} {held_out.digest() if isinstance(held_out, LocalData) else held_out}"
        folder = ResultsFolder(results_dir, digest, weights, cluster)
    models = _with_weights(folder.weights if folder else weights, trainers)
    runs: dict[str, list[Run]] = {name: [] for name in trainers}
    column, taken, total = None, [], len(trainers) * len(seeds)
    for number, (seed, (name, trainer)) in enumerate(product(seeds, trainers.items()), 1):
        copy = replace(
            trainer,
            keras_model=models[id(trainer.keras_model)],
            seed=seed,
            validation_every=trainer.validation_every or every,
            checkpoint_dir=within(trainer.checkpoint_dir, name, f"seed-{seed}"),
        )
        began, kept = time.monotonic(), folder.find(copy) if folder else None
        run = kept or Run(*_run(copy, data, validation, cluster), options_of(trainer))
        runs[name].append(run)
        if not kept:
            taken.append(time.monotonic() - began)
            if folder:
                folder.keep(copy, run)
        left = timedelta(seconds=round(sum(taken) / max(len(taken), 1) * (total - number)))
        where = " (from `results_dir`)" if kept else " (simulated)" if cluster else ""
        line = f"Run {number} of {total}: {name}, seed {seed}{where}: {_outcome(run)}"
        Progress(trainer.verbose, trainer.num_epoch).say(f"{line}; about {left} left" if left else line)
        if len(run.history.validations):  # a wrong `metric` shows after one run, not after all
            column = choose_metric(run.history, column or metric)
    if column is None:
        raise DistKerasError(f"Every run diverged at once. The last said: {run.divergence}")
    return Comparison(runs, column, target, conditions_of(cluster))


def _run(
    trainer: BaseTrainer, data: Any, validation: Any, cluster: SimulatedCluster | None
) -> tuple[History, str | None]:
    """Train once. Returns the history and, if the run diverged, the reason."""
    trainer.verbose = 0 if trainer.verbose == "auto" else trainer.verbose  # a line a run, unless asked for more
    trainer._is_compared = True  # noqa: SLF001
    try:
        if cluster:
            trainer.simulate(data, validation=validation, cluster=cluster)
        else:
            trainer.train(data, validation=validation)
    except DivergedError as error:
        return trainer.history, str(error)
    return trainer.history, None


def _outcome(run: Run) -> str:
    if run.divergence:
        return f"diverged. {run.divergence}"
    return describe(run.history.validations.iloc[-1].filter(regex="^val_").to_dict())


def _with_weights(weights: list[np.ndarray], trainers: Mapping[str, BaseTrainer]) -> dict[int, Any]:
    """Maps the `id` of each trainer's model to that model, or to a copy with `weights` if its own differ."""
    from distkeras.replication.clone import copy_of

    models = {}
    for name, trainer in trainers.items():
        if (key := id(trainer.keras_model)) in models:
            continue
        models[key], own = trainer.keras_model, trainer.keras_model.get_weights()
        if list(map(np.shape, own)) != list(map(np.shape, weights)):
            raise ValueError(
                f"The model of {name!r} differs from the first trainer's, so they cannot start from the same weights."
            )
        if not all(map(np.array_equal, own, weights)):
            models[key] = copy_of(trainer.keras_model, {}).model
            models[key].set_weights(weights)
    return models


def _check(trainers: Mapping[str, BaseTrainer], validation: Any, simulate: Any, seeds: list[int]) -> None:
    checks.instance("trainers", trainers, Mapping, "a dict from names to trainers")
    checks.instance("simulate", simulate, bool | SimulatedCluster, "True, False or a `SimulatedCluster`")
    if not trainers or not seeds or validation is None:
        raise ValueError("`compare` needs at least one trainer, at least one seed, and `validation`.")
    if isinstance(validation, Real):
        checks.number("validation", validation, "(0, 1)")
    for seed in seeds:
        checks.integer("seeds", seed, 0)
    for name, trainer in trainers.items():
        checks.instance("trainers", name, str, "a dict whose keys are names")
        checks.instance(f"trainers[{name!r}]", trainer, BaseTrainer, "a trainer")
        if isinstance(trainer, EnsembleTrainer):
            raise ValueError(f"{name!r} is an ensemble, which has no one central model to compare. Use `seeds`.")
        if simulate and trainer.num_workers is None:
            raise ValueError(f"A simulation needs to know how many workers to run: give {name!r} `num_workers`.")
