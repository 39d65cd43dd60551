"""When a run with `min_workers` changes its number of tasks.

Its workers stay the same: with fewer tasks, each runs several in turn. Slots are not asked for but counted, as the
tasks that call in, so it also works over Spark Connect and beside other jobs.
"""

from __future__ import annotations

import math

from distkeras.cluster.slots import patience


class Elasticity:
    def __init__(self, workers: int, least: int | None, tasks: int, start_timeout: float) -> None:
        self.workers, self.least, self.tasks = workers, least or workers, tasks
        self._patience, self._not_before, self._pause = patience(start_timeout), -math.inf, patience(start_timeout)
        self._seen, self._since = 0, 0.0
        self.shares_rows = False  # if not, the busiest task sets the pace

    def observe(self, slots: int, now: float) -> None:
        """Those that the run holds, spare ones included."""
        if slots != self._seen:
            self._seen, self._since = slots, now

    def wanted(self, now: float) -> int:
        """The tasks to run."""
        slots, is_settled = self._seen, now >= self._since + self._patience
        if slots < self.tasks:
            return slots if is_settled and slots >= self.least else self.tasks
        helps = slots > self.tasks if self.shares_rows else -(-self.workers // slots) < -(-self.workers // self.tasks)
        return slots if helps and now >= self._not_before and (is_settled or slots == self.workers) else self.tasks

    def resize(self, tasks: int, now: float) -> str:
        """Returns what to tell the user. It grows less and less often, as others may snatch the slots each time."""
        grows, self.tasks = tasks > self.tasks, tasks
        if grows:
            self._not_before, self._pause = now + self._pause, 2 * self._pause
        return f"The run has {'grown' if grows else 'shrunk'} to {self}."

    def relaunched(self) -> None:
        self._seen = 0

    def __str__(self) -> str:
        return f"{self.tasks} task slot{'s' * (self.tasks > 1)} for its {self.workers} workers"
