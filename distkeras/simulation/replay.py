"""Makes simulated workers pull and commit in the order of a recorded run."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from distkeras.errors import RunError
from distkeras.history.history import History
from distkeras.protocol.schedules import Recorded, WindowRange, joined
from distkeras.simulation.scheduler import Scheduler

_MISMATCH = "The replayed run made other commits than this one does. Use its data and its options."


class Replay:
    """The order is that of the first shard. When a worker pulled is found from its next commit's staleness."""

    def __init__(self, history: History, workers: int, scheduler: Scheduler) -> None:
        commits = history.commits
        if commits.empty or len(commits) != history.num_commits or commits["worker"].max() >= workers:
            raise ValueError(f"`replay` must hold every commit of an asynchronous run of {workers} workers.")
        if history.num_interventions:
            raise ValueError(
                "`replay` cannot repeat a run that staleness control took back, as its gain changed on the way. "
                "Record one with `staleness_control=False`."
            )
        firsts = commits[commits["pulled"]]
        pulls = zip(firsts.index - firsts["staleness_steps"], firsts["worker"], strict=True)
        events = [(number, 0, "pull", worker) for number, worker in pulls]
        events += [(number, 1, "commit", worker) for number, worker in enumerate(commits["worker"])]
        self._script = deque((action, worker) for _, _, action, worker in sorted(events))
        own = [commits[commits["worker"] == worker] for worker in range(workers)]
        windows = [zip(each["owner"].tolist(), each["owners_window"].tolist(), strict=True) for each in own]
        schedules = [joined(WindowRange(owner, number, number + 1) for owner, number in each) for each in windows]
        self.recorded = Recorded(schedules, [np.flatnonzero(each["pulled"]).tolist() for each in own])
        self._scheduler, self._waiters = scheduler, list[Any]()

    def await_pull(self, worker: int) -> None:
        self._await(("pull", worker))

    def await_commit(self, worker: int) -> None:
        if next((action for action, who in self._script if who == worker), None) == "pull":
            self._script.remove(("pull", worker))  # an elastic worker goes on from its own weights, and reads nothing
            self._scheduler.notify(self._waiters)
        self._await(("commit", worker))

    def leave(self, worker: int) -> None:
        if ("commit", worker) in self._script:
            raise RunError(_MISMATCH)

    def _await(self, event: tuple[str, int]) -> None:
        if event not in self._script:
            raise RunError(_MISMATCH)
        while self._script[0] != event:
            self._scheduler.wait(self._waiters)
        self._script.popleft()
        self._scheduler.notify(self._waiters)
