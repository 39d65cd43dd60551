"""Suggests a trainer and its options for a cluster, by racing the candidates in a simulation of it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from distkeras import checks
from distkeras.analysis.compare import compare
from distkeras.analysis.comparison import Comparison
from distkeras.errors import DistKerasError, ModelError
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.frames.collect import LocalData
from distkeras.spark.frames.schema import check_frame
from distkeras.trainers import AllReduce, AveragingTrainer, DiLoCo, Forecast, SingleTrainer
from distkeras.trainers.base import BaseTrainer, compiled_with, sized

_PROBE_STEPS, _PROBE_WINDOW = 200, 5
_SERIAL_GAIN = 0.95  # of one worker's gain, for the default target
_REFINEMENTS: dict[str, dict[str, Any]] = {
    "scaled rate": {"scale_learning_rate": True},
    "overlap": {"overlap": True},
    "int8": {"compression": "int8"},
    "bfloat16": {"compression": "bfloat16"},
}


@dataclass(frozen=True)
class Costs:
    """What training a model costs on a cluster."""

    step_seconds: float
    weight_bytes: float
    bandwidth: float  # bytes a second
    latency: float  # seconds


@dataclass(frozen=True, repr=False)
class Advice:
    """The result of `advise`.

    Attributes:
        trainer: The one that is expected to reach the target first, ready to `train`.
        table: A row a candidate, best first: its `window`, the `rounds` it needs, the `exchange_seconds` for which
            each holds a worker up, its `seconds` to the target (NaN if never), and its `speed_up` over one worker.
            With compression or overlap, `exchange_seconds` includes the wait for slower workers.
        costs: The `step_seconds`, `weight_bytes`, `bandwidth` and `latency` of the simulation.
        cluster: All that it assumed.
    """

    trainer: BaseTrainer
    table: pd.DataFrame
    costs: Costs
    metric: str
    target: float
    cluster: SimulatedCluster

    def __repr__(self) -> str:
        return (
            f"Use {self.table.index[0]}: about {self.table['speed_up'].iloc[0]:.1f}x one worker's speed to "
            f"{self.metric} {self.target:.4g}.\nA step takes {self.costs.step_seconds * 1e3:.3g} ms, and links carry "
            f"{self.costs.bandwidth / 1e6:.4g} MB/s. The runs are simulated.\n"
            + self.table.to_string(float_format="{:.3g}".format)
        )


def advise(
    trainer: BaseTrainer,
    dataframe: Any,
    *,
    validation: Any,
    num_workers: int,
    windows: Iterable[int] = (5, 20, 50),
    bandwidth: float | None = None,
    latency: float = 0.0,
    metric: str | None = None,
    target: float | None = None,
    cluster: SimulatedCluster | None = None,
) -> Advice:
    """Set the simulator to a short real run, and rank the candidates by their time to a target there.

    The best window of each trainer is then tried with a scaled rate, with overlap and with compression, in turn.

    Args:
        trainer: Gives the model and the options that all trainers share. Each candidate has `num_epoch` passes.
        dataframe, validation: As in `train`. They are collected for the simulation, so pass a sample of big data.
        num_workers: In the cluster to advise on, which need not be this one.
        windows: To try with AveragingTrainer, DiLoCo and Forecast. AllReduce and one worker are always tried.
        bandwidth: Of that cluster's links, in bytes a second. By default what the real run measures.
        latency: Of one message, in seconds. A measured bandwidth already includes this cluster's.
        metric, target: As in `compare`. By default the target is 95 % of one worker's gain.
        cluster: To simulate instead, with no real run: one with uneven speeds, or `SimulatedCluster.from_history`.
    """
    checks.instance("trainer", trainer, BaseTrainer, "a trainer")
    checks.integer("num_workers", num_workers, 2)
    checks.number("bandwidth", bandwidth, "(0, inf]", optional=True)
    checks.number("latency", latency, "[0, inf)")
    checks.instance("cluster", cluster, SimulatedCluster, "a `SimulatedCluster`", optional=True)
    if cluster and (bandwidth is not None or latency):
        raise ValueError("`cluster` has a bandwidth and a latency of its own. Set them there.")
    shared = {f.name: getattr(trainer, f.name) for f in fields(BaseTrainer) if f.init} | sized(trainer, num_workers)
    for_the_advised: dict[str, Any] = {name: shared.pop(name) for name in ("checkpoint_dir", "resume", "min_workers")}
    candidates = _candidates(shared, windows)
    cluster = cluster or _measured(shared, dataframe, bandwidth, latency)
    data = LocalData.of(dataframe, "dataframe")
    validation = validation if isinstance(validation, Real) else LocalData.of(validation, "validation")
    race = partial(
        compare, data=data, validation=validation, simulate=cluster, seeds=[trainer.seed or 0], metric=metric
    )

    runs = race(candidates)
    (serial,) = runs.curves["SingleTrainer"]
    if target is None:
        target = float(serial.values[0] + _SERIAL_GAIN * (serial.best - serial.values[0]))
    if not (serial_seconds := serial.reaches(target)[0]) > 0:
        raise DistKerasError(
            f"One worker takes {runs.metric} from {serial.values[0]:.4g} to {serial.best:.4g}, so there is no time "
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
    weight_bytes = _weight_bytes(trainer, runs.histories["SingleTrainer"][0].settings["weights"])
    costs = Costs(cluster.step_seconds, weight_bytes, cluster.bandwidth, cluster.latency)
    return Advice(replace(best, **for_the_advised), table, costs, runs.metric, target, cluster)


def _weight_bytes(trainer: BaseTrainer, count: int) -> int:
    """The `count` is a run's, since the trainer's own model may be unbuilt."""
    from distkeras.model.layout import FlatLayout

    return count * np.dtype(FlatLayout(trainer.keras_model.trainable_weights).dtype).itemsize


def _rows(runs: Comparison, target: float) -> dict[str, dict[str, float]]:
    rows = {}
    for name, (history,) in runs.histories.items():
        settings, workers, curves = history.settings, history.workers, runs.curves[name]
        seconds, needed = curves[0].reaches(target) if curves and len(workers) else (math.nan, math.nan)
        held_up = workers["communication_seconds"].sum() / workers["steps"].sum() if len(workers) else math.nan
        rows[name] = {
            "window": settings["window"],
            "rounds": needed / (settings["workers"] * settings["window"] * settings["batch_size"]),
            "exchange_seconds": held_up * settings["window"],
            "seconds": seconds,
            "shortfall": abs(curves[0].best - target) if curves else math.inf,
        }
    return rows


def _ranked(rows: dict[str, dict[str, float]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").sort_values(["seconds", "shortfall"], kind="stable")


def _with(trainer: BaseTrainer, options: dict[str, Any]) -> BaseTrainer | None:
    """None if it has those set already, or cannot take them."""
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


def _candidates(shared: dict[str, Any], windows: Iterable[int]) -> dict[str, BaseTrainer]:
    from distkeras.model.inspection import overrides

    alone: dict[str, Any] = dict(shared, num_workers=1)
    candidates: dict[str, BaseTrainer] = {"SingleTrainer": SingleTrainer(**alone)}
    if not overrides(shared["keras_model"], "train_step"):
        candidates["AllReduce"] = AllReduce(**shared)
    for window in windows:
        for kind in (AveragingTrainer, DiLoCo, Forecast):
            candidates[f"{kind.__name__}, window {window}"] = kind(**shared, communication_window=window)
    return candidates


def _measured(shared: dict[str, Any], dataframe: Any, bandwidth: float | None, latency: float) -> SimulatedCluster:
    """From a few hundred steps of two workers on Spark; of one, if the bandwidth is given."""
    check_frame(dataframe)
    workers = 2 if bandwidth is None else 1
    wanted = _PROBE_STEPS * workers * shared["batch_size"]
    sample = dataframe.limit(wanted)
    epochs = min(_PROBE_STEPS, wanted // max(sample.count(), 1))
    brief: dict[str, Any] = dict(shared, num_workers=workers, num_epoch=epochs, callbacks=None, validation_every=None)
    probe = AveragingTrainer(**brief, communication_window=_PROBE_WINDOW)
    probe.verbose = 0
    probe.train(sample)
    link = {"bandwidth": bandwidth} if bandwidth else {}
    return replace(SimulatedCluster.from_history(probe.history, start_times=(0.0,), **link), latency=latency)
