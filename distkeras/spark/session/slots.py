"""Works out from Spark's settings how many task slots an application has asked for.

Counting cannot replace this: a count does not say whether more executors are on their way, a Connect client has
none, and under dynamic allocation executors come only once the job, and so the number of workers, is there.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

DEFAULT_WORKERS_AT_MOST = 8
_PATIENCE_SECONDS = 10.0
Settings = Callable[[str], str]  # takes a name without "spark.", and gives "" if it is not set


@dataclass(frozen=True)
class Request:
    """The slots that an application has asked for. A count is None where the settings do not say."""

    slots: int | None = None  # once the first executors have started
    most: int | None = None  # that it can ever have
    on_demand: bool = False  # executors come only when tasks wait for them


def is_one_process(master: str) -> bool:
    """Whether tasks run in the driver's own JVM."""
    return master.startswith("local") and not master.startswith("local-cluster")


def task_cpus(setting: Settings) -> Fraction:
    return Fraction(setting("task.cpus") or 1)


def request(setting: Settings) -> Request:
    master, cores = setting("master"), int(setting("executor.cores") or 0)
    is_standalone = master.startswith(("spark://", "local"))  # which is asked for cores, not for executors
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


def extra_tasks(setting: Settings, slots: int) -> int:
    """How many more tasks than `slots` must run or wait for dynamic allocation to ask for that many slots.

    It asks for the tasks times `executorAllocationRatio`, rounded up.
    """
    if setting("dynamicAllocation.enabled").lower() != "true":
        return 0
    return (slots - 1) // Fraction(setting("dynamicAllocation.executorAllocationRatio") or 1) + 1 - slots


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def patience(start_timeout: float) -> float:
    """How long a run with `min_workers` waits for a slot before it goes on without it."""
    return min(_PATIENCE_SECONDS, start_timeout / 4)
