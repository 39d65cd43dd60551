"""Suggests a trainer and a window for a cluster, by SparkNet's speed-up formula (Moritz et al., 2015)."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from distkeras import checks
from distkeras.analysis.compare import compare
from distkeras.data.schema import check_frame
from distkeras.errors import DistKerasError
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.trainers import AllReduce, AveragingTrainer, DiLoCo, Forecast, SingleTrainer
from distkeras.trainers.base import BaseTrainer, sized

_PROBE_STEPS, _PROBE_WINDOW = 200, 5
_SERIAL_GAIN = 0.95  # of one worker's gain, for the default target


def speed_up(serial_steps: float, rounds: float, window: int, step: float, exchange: float) -> float:
    """N * C / ((k * C + S) * M): one worker needs N steps of C seconds; many need M rounds of k steps and S seconds."""
    return serial_steps * step / ((window * step + exchange) * rounds)


@dataclass(frozen=True)
class Costs:
    """What training a model costs on a cluster."""

    step_seconds: float
    weight_bytes: float
    bandwidth: float  # bytes a second
    latency: float  # seconds

    def exchange_seconds(self, workers: int, *, through_centre: bool, window: int) -> float:
        """S: a shuffle and a broadcast or, `through_centre`, a commit and its wait in the server's queue."""
        if not through_centre:
            return 2 * (self.latency + self.weight_bytes * (workers - 1) / workers / self.bandwidth)
        transfer = 3 * self.weight_bytes / self.bandwidth  # Forecast's weights and its 16-bit velocity, both ways
        return max(4 * self.latency + transfer, workers * transfer - window * self.step_seconds)


@dataclass(frozen=True, repr=False)
class Advice:
    """The result of `advise`.

    Attributes:
        trainer: The one that is expected to reach the target first, ready to `train`.
        table: A row a candidate, best first: its `window`, the `rounds` it needs, the `exchange_seconds` of each,
            and its `speed_up` over one worker (NaN if it did not reach the target).
        costs: The `step_seconds`, `weight_bytes`, `bandwidth` and `latency` that went into the formula.
    """

    trainer: BaseTrainer
    table: pd.DataFrame
    costs: Costs
    metric: str
    target: float

    def __repr__(self) -> str:
        return (
            f"Use {self.table.index[0]}: about {self.table['speed_up'].iloc[0]:.1f}x one worker's speed to "
            f"{self.metric} {self.target:.4g}.\nA step takes {self.costs.step_seconds * 1e3:.3g} ms, and links carry "
            f"{self.costs.bandwidth / 1e6:.4g} MB/s. Rounds are simulated.\n"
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
) -> Advice:
    """Time a short real run, simulate how many rounds each candidate needs, and rank them by their speed-up.

    Args:
        trainer: Gives the model and the options that all trainers share. Each candidate has `num_epoch` passes.
        dataframe, validation: As in `train`. They are collected for the simulation, so pass a sample of big data.
        num_workers: In the cluster to advise on, which need not be this one.
        windows: To try with AveragingTrainer, DiLoCo and Forecast. AllReduce and one worker are always tried.
        bandwidth: Of that cluster's links, in bytes a second. By default what the real run measures.
        latency: Of one message, in seconds. A measured bandwidth already includes this cluster's.
        metric, target: As in `compare`. By default the target is 95 % of one worker's gain.
    """
    checks.instance("trainer", trainer, BaseTrainer, "a trainer")
    checks.integer("num_workers", num_workers, 2)
    checks.number("bandwidth", bandwidth, "(0, inf]", optional=True)
    checks.number("latency", latency, "[0, inf)")
    shared = {f.name: getattr(trainer, f.name) for f in fields(BaseTrainer) if f.init} | sized(trainer, num_workers)
    for_the_advised: dict[str, Any] = {name: shared.pop(name) for name in ("checkpoint_dir", "resume", "min_workers")}
    candidates = _candidates(shared, windows)
    costs = _measure(shared, dataframe, bandwidth, latency)

    free = SimulatedCluster(latency=0, bandwidth=math.inf)
    runs = compare(
        candidates, dataframe, validation=validation, simulate=free, seeds=[trainer.seed or 0], metric=metric
    )
    (serial,) = runs.curves["SingleTrainer"]
    if target is None:
        target = float(serial.values[0] + _SERIAL_GAIN * (serial.best - serial.values[0]))
    serial_steps = serial.reaches(target)[1] / trainer.batch_size
    if not serial_steps > 0:
        raise DistKerasError(
            f"One worker takes {runs.metric} from {serial.values[0]:.4g} to {serial.best:.4g}, so there is no time "
            f"to a target of {target:.4g} to improve on. Choose a `target` between those, or raise `num_epoch`."
        )
    rows = {}
    for name, candidate in candidates.items():
        workers, window = candidate.num_workers or 1, getattr(candidate, "communication_window", 1)
        needed = min((curve.reaches(target)[1] for curve in runs.curves[name]), default=math.nan)
        rounds = needed / (workers * window * trainer.batch_size)
        exchange = costs.exchange_seconds(workers, through_centre=isinstance(candidate, Forecast), window=window)
        exchange = exchange if workers > 1 else 0.0
        gain = speed_up(serial_steps, rounds, window, costs.step_seconds, exchange)
        rows[name] = {"window": window, "rounds": rounds, "exchange_seconds": exchange, "speed_up": gain}
    table = pd.DataFrame.from_dict(rows, orient="index").sort_values("speed_up", ascending=False)
    best = candidates[table.index[0]]
    if isinstance(best, SingleTrainer):
        del for_the_advised["min_workers"]
    return Advice(replace(best, **for_the_advised), table, costs, runs.metric, target)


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


def _measure(shared: dict[str, Any], dataframe: Any, bandwidth: float | None, latency: float) -> Costs:
    """From a few hundred steps of two workers on Spark; of one, if the bandwidth is given."""

    from distkeras.model.layout import FlatLayout

    check_frame(dataframe)
    workers = 2 if bandwidth is None else 1
    wanted = _PROBE_STEPS * workers * shared["batch_size"]
    sample = dataframe.limit(wanted)
    epochs = min(_PROBE_STEPS, wanted // max(sample.count(), 1))
    brief: dict[str, Any] = dict(shared, num_workers=workers, num_epoch=epochs, callbacks=None, validation_every=None)
    probe = AveragingTrainer(**brief, communication_window=_PROBE_WINDOW)
    probe.verbose = 0
    weight_bytes = FlatLayout(probe.train(sample).trainable_weights).read().nbytes
    totals = probe.history.workers.sum()
    step = (totals["data_seconds"] + totals["compute_seconds"]) / totals["steps"]
    return Costs(float(step), weight_bytes, bandwidth or totals["bytes_out"] / totals["communication_seconds"], latency)
