"""Keeps tables from growing until the operating system kills the process, which would say nothing of the cause."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from distkeras.errors import RunError

_UNCHECKED_BYTES = 2**25  # of growth between two looks at the free memory
_RESERVE_BYTES = 2**28  # for steps and snapshots, and for others on the machine that grow at the same moment
_GROUPS = {  # by version of Linux's control groups: the folder, the limit, the use, and the cache's lines in that
    "": ("", "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
}


class Room:
    """Its `take` is a `Store`'s `before_growing`. The error says that `whose` tables do not fit, and the `remedy`."""

    def __init__(self, whose: str, remedy: str) -> None:
        self._whose, self._remedy, self._unchecked = whose, remedy, 0

    def take(self, nbytes: int) -> None:
        self._unchecked += nbytes
        if self._unchecked >= _UNCHECKED_BYTES:
            self._unchecked = 0
            if (free := free_memory()) < nbytes + _RESERVE_BYTES:
                raise RunError(
                    f"The tables have outgrown the memory of {self._whose}: they need {nbytes / 2**20:,.0f} MB more, "
                    f"and {free / 2**20:,.0f} MB are free, of which training needs {_RESERVE_BYTES >> 20}. "
                    f"{self._remedy}"
                )


def free_memory(root: Path = Path("/")) -> float:
    """The bytes that this process can still take, on its machine and in its container. Only Linux tells."""
    return min(_limits(root), default=math.inf)


def _limits(root: Path) -> Iterator[int]:
    with suppress(OSError, IndexError):
        yield int((root / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with suppress(OSError, IndexError, ValueError):  # as `spark.executor.pyspark.memory` sets it; else "unlimited"
        limit = int((root / "proc/self/limits").read_text().split("Max address space")[1].split()[0])
        yield limit - int((root / "proc/self/status").read_text().split("VmSize:")[1].split()[0]) * 1024
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _GROUPS:
                top, most, use, cache = _GROUPS[controllers]
                own = Path(path.lstrip("/"))
                for group in (root / "sys/fs/cgroup" / top / each for each in (own, *own.parents)):
                    with suppress(OSError, ValueError):  # a group without a limit says "max"
                        free = int((group / most).read_text()) - int((group / use).read_text())
                        yield free + sum(map(int, re.findall(cache, (group / "memory.stat").read_text(), re.M)))
