"""Counts faults against `max_failures`."""

from __future__ import annotations

from collections import Counter

from distkeras.errors import RunError

_FREE_LOSSES = 2  # of one worker in one recovery: Spark's first re-run dies too if its shuffle files are gone


class Failures:
    """One fault has many signs: a dead executor takes its workers, their connections and often the job.

    So all that goes wrong until the run has recovered counts once, unless it keeps happening.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._count = limit, 0
        self._signs: Counter[int | str] = Counter()

    def add(self, what: int | str, text: str) -> None:
        """`what` was lost: a worker's rank, "connection", "centre" or "job"."""
        first = not self._signs
        if what == "job":
            self._signs = Counter({what: self._signs[what]})
        self._signs[what] += 1
        self._count += first or self._signs[what] > (_FREE_LOSSES if isinstance(what, int) else 1)
        if self._count > self._limit:
            raise RunError(f"The run gave up at failure {self._count}, as `max_failures` is {self._limit}. {text}")

    def end_recovery(self) -> bool:
        """Whether there was anything to recover from."""
        signs, self._signs = self._signs, Counter()
        return bool(signs)
