"""The cluster that a simulation pretends to run on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from distkeras import checks
from distkeras.history.history import History


@dataclass(frozen=True, kw_only=True)
class SimulatedCluster:
    """Speeds and costs, in virtual time. Validation and the driver's own work cost nothing.

    Args:
        step_seconds: One training step on a worker of speed 1.
        speeds: Of each worker. A short list repeats: `[1, 1, 1, 0.2]` slows every fourth worker five times.
        jitter: The spread (standard deviation over mean) of the time of a window, or of a step of AllReduce.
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
