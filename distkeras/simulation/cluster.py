"""The cluster that a simulation pretends to run on."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from distkeras import checks
from distkeras.history.history import History


@dataclass(frozen=True, kw_only=True)
class SimulatedCluster:
    """Speeds and costs, in virtual time. Validation and the driver's own work cost nothing.

    Args:
        step_seconds: One training step on a worker of speed 1.
        speeds: Of each worker. A short list repeats: `[1, 1, 1, 0.2]` slows every fourth worker five times.
        jitter: The spread (standard deviation over mean) of the time of a window, or of a step under AllReduce
            or with tables.
        start_times: When each worker is ready, in seconds. A short list repeats.
        latency: Of one message, in seconds.
        bandwidth: Of each worker's and each server's link, in bytes a second. May be `math.inf`.
        servers: How many Redis servers share the centre. Commits queue at each.
        replay: The history of an asynchronous run, whose order of commits is then followed exactly.
    """

    step_seconds: float = 0.01
    speeds: Sequence[float] = (1.0,)
    jitter: float = 0.2
    start_times: Sequence[float] = (0.0,)
    latency: float = 1e-4
    bandwidth: float = 1.25e9
    servers: int = 1
    replay: History | None = None

    def __post_init__(self) -> None:
        checks.number("step_seconds", self.step_seconds)
        checks.number("jitter", self.jitter, "[0, 3]")
        checks.number("latency", self.latency, "[0, inf)")
        checks.number("bandwidth", self.bandwidth, "(0, inf]")
        checks.integer("servers", self.servers)
        checks.instance("replay", self.replay, History, "a `History`", optional=True)
        for name, interval in (("speeds", "(0, inf)"), ("start_times", "[0, inf)")):
            values = getattr(self, name)
            checks.instance(name, values, Collection, "a list of numbers")
            if not len(values):
                raise ValueError(f"`{name}` must hold at least one number.")
            for value in values:
                checks.number(name, value, interval)

    @classmethod
    def from_history(cls, history: History, **given: Any) -> SimulatedCluster:
        """The cluster on which a run was made: its workers' speeds, jitter and start times, and its links.

        The run should have a few dozen exchanges or commits, without `overlap`, which hides their time.

        Args:
            history: The history of a run that has ended.
            given: Arguments of the class, such as `servers`, in place of what is measured or assumed.
        """
        checks.instance("history", history, History, "a `History`, such as `trainer.history`")
        workers = history.workers
        if "step_seconds" not in workers or not (workers["step_seconds"] > 0).all():
            raise ValueError(
                "`history` does not tell the speed of every worker. It must be of a run that has ended, in which "
                "each took several steps or windows (with `jit_compile`, on shapes of batch that it had met before), "
                "and be made with this release."
            )
        step = workers["step_seconds"].min()
        measured: dict[str, Any] = {
            "step_seconds": float(step),
            "speeds": tuple(step / workers["step_seconds"]),
            "jitter": float(min(workers["step_jitter"].median(), 3)),
            "start_times": tuple(workers["ready_seconds"]),
        }
        if "bandwidth" not in given:
            measured["bandwidth"] = _bandwidth(history, given.get("latency", 0.0), measured["jitter"])
        return cls(**{"latency": 0.0, **measured, **given})


def _bandwidth(history: History, latency: float, jitter: float) -> float:
    """One run cannot tell latency from bandwidth, so any latency beyond the given one lowers the bandwidth."""
    workers, window = history.workers, history.settings["window"]
    seconds = workers["communication_seconds"]
    if history.num_commits:  # a commit's two directions follow each other; fetched rows cost no wait, but swell one
        moved, messages = 2 * workers[["bytes_in", "bytes_out"]].min(axis=1), 4 * history.num_commits / len(workers)
    else:
        moved = workers["bytes_out"]
        messages = 2 * (history.settings["epochs"] if window == "epoch" else workers["steps"].max() / window)
        # A link that allows bursts makes an exchange's halves unequal, and workers book the difference as waiting.
        for_the_unlucky = jitter * math.sqrt(2 * math.log(len(workers))) * workers["compute_seconds"]
        seconds = seconds + max((workers["waiting_seconds"] - for_the_unlucky).min(), 0)
    if not moved.all():
        raise ValueError("`history` is of a run that sent nothing. Use two workers, or give `bandwidth`.")
    seconds = (seconds - messages * latency).clip(lower=0)
    # A slow worker finds its peers' slices there already, so it tells too little.
    pace = (seconds / moved).quantile(0.5, interpolation="higher")
    return float(1 / pace) if pace else math.inf
