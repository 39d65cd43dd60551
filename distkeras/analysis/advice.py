"""Suggests a trainer and its options for a cluster, by racing the candidates in a simulation of it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import pandas as pd

from distkeras import checks
from distkeras.analysis.compare import compare, picks_rows
from distkeras.analysis.comparison import Comparison
from distkeras.driver.spec import DEFAULT_BATCH
from distkeras.errors import DistKerasError, ModelError
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.frames.collect import LocalData
from distkeras.spark.frames.holdout import is_column
from distkeras.spark.frames.schema import check_frame
from distkeras.trainers import AllReduce, AveragingTrainer, DiLoCo, Forecast, SingleTrainer
from distkeras.trainers.base import BaseTrainer, batch_of, compiled_with, sized

_PROBE_STEPS, _PROBE_WINDOW = 200, 5
_SERIAL_GAIN = 0.95  # of one worker's gain, for the default target
_REFINEMENTS: dict[str, dict[str, Any]] = {
    "scaled rate": {"scale_learning_rate": True},
    "overlap": {"overlap": True},
    "int8": {"compression": "int8"},
    "bfloat16": {"compression": "bfloat16"},
}


@dataclass(frozen=True, repr=False)
class Advice:
    """The result of `advise`.

    Attributes:
        trainer: The one that is expected to reach the target first, ready to `train`.
        table: A row a candidate, best first: its `window`, the `rounds` it needs, the `exchange_seconds` for which
            each holds a worker up, its `seconds` to the target (NaN if never), its `speed_up` over one worker, and
            the `interventions` of staleness control, whose time is in `seconds`.
            With compression or overlap, `exchange_seconds` includes the wait for slower workers.
        cluster: The cluster that was simulated.
    """

    trainer: BaseTrainer
    table: pd.DataFrame
    metric: str
    target: float
    cluster: SimulatedCluster

    def __repr__(self) -> str:
        return (
            f"Use {self.table.index[0]}: about {self.table['speed_up'].iloc[0]:.1f}x one worker's speed to "
            f"{self.metric} {self.target:.4g}.\nA step takes {self.cluster.step_seconds * 1e3:.3g} ms, and links carry "
            f"{self.cluster.bandwidth / 1e6:.4g} MB/s. The runs are simulated.\n"
            + self.table.to_string(float_format="{:.3g}".format)
        )


def advise(
    trainer: BaseTrainer,
    dataframe: Any,
    *,
    validation: Any,
    num_workers: int,
    windows: Iterable[int] = (5, 20, 50),
    metric: str | None = None,
    target: float | None = None,
    cluster: SimulatedCluster | None = None,
) -> Advice:
    """Rank trainers and their options by their time to a target in a simulation of the cluster.

    The best window of each trainer is then tried with a scaled rate, with overlap and with compression, in turn.

    Args:
        trainer: Gives the model and the options that all trainers share. Each candidate has `num_epoch` epochs.
            With `steps_per_epoch`, the lone worker takes as many more steps as give it the others' rows.
            A `global_batch_size` that is given is shared out among each candidate's workers.
        dataframe, validation: As in `train`. They are collected for the simulation, so pass a sample of big data.
        num_workers: In the cluster to advise on, which need not be this one.
        windows: To try with AveragingTrainer, DiLoCo and Forecast. AllReduce and one worker are always tried.
        metric, target: As in `compare`. By default the target is 95 % of one worker's gain.
        cluster: The cluster to simulate. By default it is measured in a short real run of two workers.
    """
    checks.instance("trainer", trainer, BaseTrainer, "a trainer")
    checks.integer("num_workers", num_workers, 2)
    checks.instance("cluster", cluster, SimulatedCluster, "a `SimulatedCluster`", optional=True)
    shared = {f.name: getattr(trainer, f.name) for f in fields(BaseTrainer) if f.init} | sized(trainer, num_workers)
    combined = getattr(trainer, "global_batch_size", None)
    shared["batch_size"] = batch_of(trainer, num_workers) if combined else trainer.batch_size or DEFAULT_BATCH
    for_the_advised: dict[str, Any] = {name: shared.pop(name) for name in ("checkpoint_dir", "resume", "min_workers")}
    candidates = _candidates(shared, windows, combined)
    cluster = cluster or _measured(shared, dataframe)
    data = dataframe if is_column(validation) else LocalData.of(dataframe, "dataframe")
    if not picks_rows(validation):
        validation = LocalData.of(validation, "validation")
    race = partial(
        compare, data=data, validation=validation, simulate=cluster, seeds=[trainer.seed or 0], metric=metric
    )

    runs = race(candidates)
    (serial,) = runs.curves["SingleTrainer"]
    if target is None:
        target = float(serial.values[0] + _SERIAL_GAIN * (serial.held - serial.values[0]))
    if not (serial_seconds := serial.reaches(target)[0]) > 0:
        raise DistKerasError(
            f"One worker takes {runs.metric} from {serial.values[0]:.4g} to {serial.held:.4g}, so there is no time "
            f"to a target of {target:.4g} to improve on. Choose a `target` between those, or raise `num_epoch`."
        )
    rows = _rows(runs, target)
    for label, option in _REFINEMENTS.items():
        leaders = {type(candidates[name]): name for name in _ranked(rows).index[::-1]}
        more = {f"{name}, {label}": each for name in leaders.values() if (each := _with(candidates[name], option))}
        if more:
            candidates, rows = candidates | more, rows | _rows(race(more, metric=runs.metric), target)
    table = _ranked(rows).drop(columns="shortfall")
    table.insert(3, "speed_up", serial_seconds / table["seconds"])
    best = candidates[table.index[0]]
    if isinstance(best, SingleTrainer):
        del for_the_advised["min_workers"]
    return Advice(replace(best, **for_the_advised), table, runs.metric, target, cluster)


def _rows(runs: Comparison, target: float) -> dict[str, dict[str, float]]:
    rows = {}
    for name, (history,) in runs.histories.items():
        settings, workers, curves = history.settings, history.workers, runs.curves[name]
        seconds, needed = curves[0].reaches(target) if curves and len(workers) else (math.nan, math.nan)
        held_up = workers["communication_seconds"].sum() / workers["steps"].sum() if len(workers) else math.nan
        step_rows = settings.get("global_batch_size", settings["workers"] * settings["batch_size"])
        rows[name] = {
            "window": settings["window"],
            "rounds": needed / (step_rows * settings["window"]),
            "exchange_seconds": held_up * settings["window"],
            "seconds": seconds,
            "interventions": history.num_interventions,
            "shortfall": abs(curves[0].held - target) if curves else math.inf,
        }
    return rows


def _ranked(rows: dict[str, dict[str, float]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").sort_values(["seconds", "shortfall"], kind="stable")


def _with(trainer: BaseTrainer, options: dict[str, Any]) -> BaseTrainer | None:
    """A copy of the trainer with those options. None if it has them already, or cannot take them."""
    import keras

    from distkeras.model.optimizers.lr_scaling import check_scalable

    if trainer.num_workers == 1 or any(getattr(trainer, name, True) for name in options):
        return None
    try:
        if "scale_learning_rate" in options:
            check_scalable(keras.optimizers.get(compiled_with(trainer).get("optimizer")))
        return replace(trainer, **options)
    except (ValueError, ModelError):
        return None


def _candidates(shared: dict[str, Any], windows: Iterable[int], combined: int | None) -> dict[str, BaseTrainer]:
    from distkeras.model.inspection import overrides

    alone: dict[str, Any] = dict(shared, num_workers=1, batch_size=combined or shared["batch_size"])
    if shared["steps_per_epoch"] and not combined:
        alone["steps_per_epoch"] *= shared["num_workers"]
    together: dict[str, Any] = dict(shared, batch_size=None, global_batch_size=combined) if combined else shared
    candidates: dict[str, BaseTrainer] = {"SingleTrainer": SingleTrainer(**alone)}
    if not overrides(shared["keras_model"], "train_step"):
        candidates["AllReduce"] = AllReduce(**together)
    for window in windows:
        for kind in (AveragingTrainer, DiLoCo, Forecast):
            candidates[f"{kind.__name__}, window {window}"] = kind(**shared, communication_window=window)
    return candidates


def _measured(shared: dict[str, Any], dataframe: Any) -> SimulatedCluster:
    """Measure the cluster in a few hundred steps of two workers on Spark."""
    check_frame(dataframe)
    wanted = _PROBE_STEPS * 2 * shared["batch_size"]
    sample = dataframe.limit(wanted)
    epochs = min(_PROBE_STEPS, wanted // max(sample.count(), 1))
    brief: dict[str, Any] = dict(shared, num_workers=2, num_epoch=epochs, callbacks=None, validation_every=None)
    probe = AveragingTrainer(**brief, communication_window=_PROBE_WINDOW)
    probe.verbose, probe.steps_per_epoch = 0, None
    probe.train(sample)
    return SimulatedCluster.from_history(probe.history, start_times=(0.0,))
