"""The task slots that an application has asked for, which its executors may not have brought yet."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

_PATIENCE_SECONDS = 10.0  # for a slot to come or to come back, before the run goes on without it
Settings = Callable[[str], str]  # by name, without "spark."; empty if not set


@dataclass(frozen=True)
class Request:
    """None where the settings do not say."""

    slots: int | None = None  # once the first executors have started
    most: int | None = None
    on_demand: bool = False  # executors come only when tasks wait for them


def task_cpus(setting: Settings) -> Fraction:
    return Fraction(setting("task.cpus") or 1)


def request(setting: Settings) -> Request:
    master, cores = setting("master"), int(setting("executor.cores") or 0)
    is_standalone = master.startswith(("spark://", "local"))  # it is asked for cores, and the others for executors
    cores = cores if is_standalone else cores or 1
    budget = int(setting("cores.max") or 0) if is_standalone else 0
    if match := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*", master):
        machines, each = map(int, match.groups())
        cores = cores or each
        there = machines * (each // cores) * cores
        budget = min(budget or there, there)

    def slots(executors: int) -> int | None:
        return executors * per_executor(setting, cores) if executors and cores else None

    if budget and cores:
        rest = 0 if setting("executor.cores") else budget % cores  # an executor of no fixed size takes what is left
        limit: int | None = budget // cores * per_executor(setting, cores) + per_executor(setting, rest)
    else:
        limit = budget // task_cpus(setting) if budget else None
    if setting("dynamicAllocation.enabled").lower() == "true":
        names = "dynamicAllocation.initialExecutors", "dynamicAllocation.minExecutors", "executor.instances"
        first = max(1, *(int(setting(name) or 0) for name in names))
        most = _least(slots(int(setting("dynamicAllocation.maxExecutors") or 0)), limit)
        return Request(_least(slots(first) or first, most), most, on_demand=True)
    if not is_standalone:
        limit = slots(int(setting("executor.instances") or 0))
    return Request(limit, limit)


def per_executor(setting: Settings, cores: int) -> int:
    slots, gpus = cores // task_cpus(setting), Fraction(setting("task.resource.gpu.amount") or 0)
    return min(slots, Fraction(setting("executor.resource.gpu.amount") or 0) // gpus) if gpus else slots


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def patience(start_timeout: float) -> float:
    return min(_PATIENCE_SECONDS, start_timeout / 4)
