"""Runs several trainers on one task."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from distkeras import checks
from distkeras.analysis.comparison import Comparison, Run, choose_metric
from distkeras.checkpoints.locations import within
from distkeras.data.local import LocalData
from distkeras.data.numbering import keeping
from distkeras.driver.progress import Progress, describe
from distkeras.errors import DistKerasError, DivergedError
from distkeras.simulation.cluster import SimulatedCluster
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

    Returns:
        A `Comparison`. Its `table` has `status`; the `final` and `best` metric, each with its standard deviation
        over the seeds; `seconds_to_target` and `rows_to_target` (NaN unless every seed gets there);
        `temporal_efficiency`; `seconds`; `rows_per_second`; `bytes_moved` in and out of all workers;
        `mean_staleness` in steps; and whether the `clock` is real or simulated.
    """
    checks.instance("seeds", seeds, Iterable, "a list of integers")
    seeds = list(seeds)
    _check(trainers, validation, simulate, seeds)
    checks.instance("metric", metric, str, "a metric's name", optional=True)
    checks.number("target", target, "(-inf, inf)", optional=True)
    local = LocalData.of(data, "data")
    every = max(1, round(local.rows * (1 - validation if isinstance(validation, float) else 1) / _VALIDATIONS_AN_EPOCH))
    if simulate:
        data = local
        validation = validation if isinstance(validation, Real) else LocalData.of(validation, "validation")

    reference = next(iter(trainers.values())).keras_model
    models = {name: _with_weights_of(reference, name, trainer) for name, trainer in trainers.items()}
    runs: dict[str, list[Run]] = {name: [] for name in trainers}
    column = None
    for name, trainer in trainers.items():
        for seed in seeds:
            copy = replace(
                trainer,
                keras_model=models[name],
                seed=seed,
                validation_every=trainer.validation_every or every,
                checkpoint_dir=within(trainer.checkpoint_dir, name, f"seed-{seed}"),
            )
            runs[name].append(_run(name, copy, data, validation, simulate))
            if len(copy.history.validations):  # a wrong `metric` shows after one run, not after all
                column = choose_metric(copy.history, column or metric)
    if column is None:
        raise DistKerasError(f"Every run diverged at once. The last said: {runs[name][-1].divergence}")
    return Comparison(runs, column, target)


def _run(name: str, trainer: BaseTrainer, data: Any, validation: Any, simulate: bool | SimulatedCluster) -> Run:
    progress = Progress(trainer.verbose, trainer.num_epoch)
    trainer.verbose = 0 if trainer.verbose == "auto" else trainer.verbose  # a line a run, unless asked for more
    trainer._validates_first = True  # noqa: SLF001
    try:
        if simulate:
            trainer.simulate(data, validation=validation, cluster=None if simulate is True else simulate)
        else:
            trainer.train(data, validation=validation)
    except DivergedError as error:
        progress.say(f"{name}, seed {trainer.seed}: diverged. {error}")
        return Run(trainer.history, str(error))
    last = trainer.history.validations.iloc[-1].filter(like="val_").to_dict()
    progress.say(f"{name}, seed {trainer.seed}{' (simulated)' * bool(simulate)}: {describe(last)}")
    return Run(trainer.history)


def _with_weights_of(reference: Any, name: str, trainer: BaseTrainer) -> Any:
    """The trainer's model or, if that is another object, a copy of it with the reference's weights."""
    from distkeras.sending.copying import copy_of

    model = trainer.keras_model
    if model is reference:
        return model
    if [weight.shape for weight in model.weights] != [weight.shape for weight in reference.weights]:
        raise ValueError(
            f"The model of {name!r} differs from the first trainer's, so they cannot start from the same weights."
        )
    copy = copy_of(model, {}).model
    copy.set_weights(reference.get_weights())
    return copy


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
