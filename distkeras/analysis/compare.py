"""Runs several trainers on one task."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

from distkeras import checks
from distkeras.analysis.comparison import OTHER_LOSSES, Comparison, choose_metric
from distkeras.analysis.results.names import logged_names, renamed
from distkeras.analysis.storage import Run, conditions_of, options_of, text_of
from distkeras.checkpoints.files import FAILURES, Files
from distkeras.checkpoints.locations import Location, within
from distkeras.driver.reporting.progress import Progress, describe
from distkeras.errors import DistKerasError, DivergedError
from distkeras.history.history import COLLAPSE, History
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.frames.caching import cache_for_training, is_cached
from distkeras.spark.frames.collect import LocalData
from distkeras.spark.frames.holdout import is_column, mark
from distkeras.spark.frames.row_ids import keeping
from distkeras.spark.frames.schema import check_frame, is_frame
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.settings import at_most
from distkeras.trainers import EnsembleTrainer
from distkeras.trainers.base import BaseTrainer, batch_of, compiled_with, global_batch_of, signature_of

if TYPE_CHECKING:
    from distkeras.analysis.results.keeper import Keeper
    from distkeras.analysis.start import FirstWeights

_VALIDATIONS_AN_EPOCH = 4
_CACHE_ROWS, _ROWS_AT_ONCE = "spark.sql.inMemoryColumnarStorage.batchSize", 64  # few, since rows may be images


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
    """Train with each trainer and each seed, compare how they converge, and say which to use.

    The models may differ. Those of one architecture all start from the weights of the first. The trainers, their
    models and their callbacks are left as they are. A trainer that diverges is a row that says so.

    Args:
        trainers: By the names to show. The first is the reference for `temporal_efficiency`.
        data, validation: As `train` takes them or, in a simulation, as `simulate` does.
        simulate: True or a `SimulatedCluster` to run in virtual time instead of on Spark.
        seeds: A run for each, in place of the trainers' own `seed`. A verdict takes at least three.
        metric: What to compare, such as "accuracy". By default the first metric that all have, or else the loss.
        target: The level of the metric to time. By default 98 % of the first trainer's gain.
        results_dir: A path or a URI that keeps each run as it ends. A later call takes from it the runs that it would
            make, and the weights that were drawn at random.

    Returns:
        A `Comparison`. docs/comparing.md explains its `table` and its `verdict`.
    """
    checks.instance("seeds", seeds, Iterable, "a list of integers")
    seeds = list(seeds)
    _check(trainers, data, validation, simulate, seeds)
    checks.instance("metric", metric, str, "a metric's name", optional=True)
    checks.number("target", target, "(-inf, inf)", optional=True)
    checks.instance("results_dir", results_dir, str | os.PathLike, "a folder's path", optional=True)
    if results_dir == "":
        raise ValueError("`results_dir` names no folder. Give a path or a URI, or leave it out.")
    cluster = SimulatedCluster() if simulate is True else simulate or None
    runs: dict[str, list[Run]] = {name: [] for name in trainers}
    validated: dict[str, History] = {}
    with _in_one_order(data, validation, trainers), keeping():
        race, taken, total = _Race(trainers, data, validation, cluster, results_dir), [], len(trainers) * len(seeds)
        for number, (seed, (name, trainer)) in enumerate(product(map(int, seeds), trainers.items()), 1):
            began = time.monotonic()
            run, why = race.run(name, seed)
            runs[name].append(run)
            if why is not None:
                taken.append(time.monotonic() - began)
            left = timedelta(seconds=round(sum(taken) / max(len(taken), 1) * (total - number)))
            where = " (from `results_dir`)" if why is None else " (simulated)" if cluster else ""
            line = f"Run {number} of {total}: {name}, seed {seed}{where}: {_outcome(run)}"
            notes = [
                _control_note(run.history),
                f"run again, as {why}" if why else "",
                f"about {left} left" if left else "",
            ]
            Progress(trainer.verbose, trainer.num_epoch).say("; ".join(filter(None, [line, *notes])))
            if len(run.history.validations):  # a wrong `metric` shows after one run, not after all
                validated[name] = run.history
                column = choose_metric(validated, metric)
    if not validated:
        raise DistKerasError(f"Every run diverged at once. The last said: {run.divergence}")
    return Comparison(runs, column, target, conditions_of(cluster) | _other_losses(trainers, column))


def picks_rows(validation: Any) -> bool:
    """Whether it holds out some rows of the data, and does not bring its own."""
    return isinstance(validation, Real) or is_column(validation)


class _Race:
    """Makes or finds the runs. All that decides them is read before the first, which may change some of it."""

    def __init__(
        self,
        trainers: Mapping[str, BaseTrainer],
        data: Any,
        validation: Any,
        cluster: SimulatedCluster | None,
        results_dir: str | os.PathLike[str] | None,
    ) -> None:
        from distkeras.analysis.start import first_weights

        local = LocalData.of(data, "data")
        held_out = validation if picks_rows(validation) else LocalData.of(validation, "validation")
        if is_column(validation):
            rows = local.rows - data.where(mark(data, validation)).count()
        else:
            rows = local.rows * (1 - float(validation) if isinstance(validation, Real) else 1)
        self._every = {name: _rows_between_validations(trainer, data, rows) for name, trainer in trainers.items()}
        self._trainers, self._cluster = trainers, cluster
        self._data: Any = local if cluster else data
        self._validation: Any = held_out if cluster else validation
        self._weights = first_weights(trainers)
        self._names = {name: logged_names(trainer) for name, trainer in trainers.items()}
        self._keepers: dict[str, Keeper] = {}
        if results_dir is not None or any(trainer.checkpoint_dir is not None for trainer in trainers.values()):
            self._keepers = self._make_keepers(data, validation, results_dir)

    def run(self, name: str, seed: int) -> tuple[Run, str | None]:
        """As `Keeper.run`. A metric that Keras has numbered gets the name that it has in the first model with one."""
        train = partial(self._train, self._trainers[name], self._weights[name], self._every[name], seed)
        run, why = self._keepers[name].run(seed, train) if self._keepers else (train(None), "")
        first = {role: each for own in reversed(self._names.values()) for role, each in own.items()}
        return replace(run, history=renamed(run.history, self._names[name], first)), why

    def _make_keepers(self, data: Any, validation: Any, results_dir: Any) -> dict[str, Keeper]:
        from distkeras.analysis.results.folder import ResultsFolder
        from distkeras.analysis.results.keeper import Keeper
        from distkeras.analysis.results.key import Key, Task

        folder = None if results_dir is None else ResultsFolder(results_dir, _digest(data, validation))
        if folder:
            for weights in dict.fromkeys(self._weights.values()):
                weights.values = folder.first_draw(weights.architecture, weights.values, weights.drawn)
        task, keepers = Task(data, validation, self._cluster), {}
        for name, trainer in self._trainers.items():
            key = Key.of(trainer, self._weights[name].values, self._weights[name].drawn, task)
            keepers[name] = Keeper(name, trainer, key, self._names[name], folder)
        return keepers

    def _train(self, given: BaseTrainer, weights: FirstWeights, every: int, seed: int, checkpoints: str | None) -> Run:
        """Only the history outlives this call: the copy of the trainer goes, with the model that it has trained."""
        from distkeras.analysis.start import starting

        trainer = replace(
            given,
            seed=seed,
            validation_every=every,
            checkpoint_dir=checkpoints,
            table_dir=within(given.table_dir, f"compared-{secrets.token_hex(8)}"),
            verbose=0 if given.verbose == "auto" else given.verbose,  # a line a run, unless asked for more
        )
        trainer._is_compared, divergence = True, None  # noqa: SLF001
        with _removing(trainer.table_dir), starting(trainer, weights):
            try:
                if self._cluster:
                    trainer.simulate(self._data, validation=self._validation, cluster=self._cluster)
                else:
                    trainer.train(self._data, validation=self._validation)
            except DivergedError as error:
                divergence = str(error)
        return Run(trainer.history, divergence, options_of(given))


def _rows_between_validations(trainer: BaseTrainer, data: Any, training_rows: float) -> int:
    """The trainer's own `validation_every`, or else a part of its epoch."""
    rows = training_rows
    if trainer.steps_per_epoch and not trainer.validation_every:
        workers = trainer.num_workers or _default_workers(trainer, data)
        rows = trainer.steps_per_epoch * (global_batch_of(trainer) or workers * batch_of(trainer, workers))
    return trainer.validation_every or max(1, round(rows / _VALIDATIONS_AN_EPOCH))


def _default_workers(trainer: BaseTrainer, data: Any) -> int:
    check_frame(data)
    return cluster_of(data.sparkSession).workers(None, trainer.cluster.start_timeout)


@contextmanager
def _removing(folder: Location | None) -> Iterator[None]:
    """No one gets a compared run's model, so the tables that it leaves would only fill the disk."""
    try:
        yield
    finally:
        if folder is not None:
            with suppress(*FAILURES):
                Files(folder).remove_folder()


@contextmanager
def _in_one_order(data: Any, validation: Any, trainers: Mapping[str, BaseTrainer]) -> Iterator[None]:
    """Cache a DataFrame of which trainers read different columns, so that they all hold out the same rows.

    The order in which Spark gives rows after a shuffle depends on the columns that are asked for.
    """
    with ExitStack() as stack:
        is_split = is_frame(data) and picks_rows(validation)
        if is_split and len({_columns(trainer, data) for trainer in trainers.values()}) > 1 and not is_cached(data):
            with at_most(data.sparkSession, _CACHE_ROWS, _ROWS_AT_ONCE):
                cache_for_training(data, stack)
                data.count()
        yield


def _columns(trainer: BaseTrainer, data: Any) -> tuple[Any, ...]:
    signature = signature_of(trainer).for_table(LocalData(data, "data").has_column)
    return signature.is_raw, *signature.columns


def _digest(data: Any, validation: Any) -> str:
    """What a results folder knows its data by. Folders of every version hold this text."""
    held_out = data.where(mark(data, validation)) if is_column(validation) else validation
    own = held_out if isinstance(held_out, Real) else LocalData.of(held_out, "validation").digest()
    return f"{LocalData.of(data, 'data').digest()} {own}"


def _other_losses(trainers: Mapping[str, BaseTrainer], column: str) -> dict[str, str]:
    """A line for the reader, if the comparison is by a loss that is not the same for all."""
    import keras

    def name_of(loss: Any) -> str:
        found = keras.losses.get(loss) if isinstance(loss, str) else loss
        if isinstance(found, keras.Loss) and type(found).__name__ == "LossFunctionWrapper":
            found = found.fn
        return text_of(found).replace("_", "").lower()

    if not column.endswith("loss"):
        return {}
    losses = {name: keras.tree.flatten(compiled_with(trainer).get("loss")) for name, trainer in trainers.items()}
    if len({tuple(map(name_of, own)) for own in losses.values()}) == 1:
        return {}
    return {OTHER_LOSSES: "; ".join(f"{name} has {text_of(own)}" for name, own in losses.items())}


def _outcome(run: Run) -> str:
    if run.divergence:
        return f"diverged. {run.divergence}"
    return describe(run.history.validations.iloc[-1].filter(regex="^val_").to_dict())


def _control_note(history: History) -> str:
    if count := history.num_interventions:
        return f"{count} intervention{'s' if count > 1 else ''} of staleness control"
    return "collapsed without staleness control" if history.seconds_of(COLLAPSE) else ""


def _check(trainers: Mapping[str, BaseTrainer], data: Any, validation: Any, simulate: Any, seeds: list[int]) -> None:
    checks.instance("trainers", trainers, Mapping, "a dict from names to trainers")
    checks.instance("simulate", simulate, bool | SimulatedCluster, "True, False or a `SimulatedCluster`")
    if not trainers or not seeds or validation is None:
        raise ValueError("`compare` needs at least one trainer, at least one seed, and `validation`.")
    if isinstance(validation, Real):
        checks.number("validation", validation, "(0, 1)")
    if is_column(validation) and not is_frame(data):
        raise TypeError("`validation` is a Column, so `data` must be a DataFrame. For arrays give `(x, y)`.")
    for seed in seeds:
        checks.integer("seeds", seed, 0)
    for name, trainer in trainers.items():
        checks.instance("trainers", name, str, "a dict whose keys are names")
        checks.instance(f"trainers[{name!r}]", trainer, BaseTrainer, "a trainer")
        if isinstance(trainer, EnsembleTrainer):
            raise ValueError(f"{name!r} is an ensemble, which has no one central model to compare. Use `seeds`.")
        if simulate and trainer.num_workers is None:
            raise ValueError(f"A simulation needs to know how many workers to run: give {name!r} `num_workers`.")
