"""Decides when an asynchronous worker takes windows over from another, and how many.

The run is cut into *rounds* of whole epochs. A worker that nears the end of one takes from whoever would end it last,
so that all shares go through their epochs together. If it waited for the end of the run instead, that would be spent on
a slow worker's rows alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median

from distkeras.protocol.centre import CommitRecord
from distkeras.protocol.reports import REPORT_SECONDS
from distkeras.protocol.schedules import WindowRange, length, split
from distkeras.work_stealing.schedule import ScheduleTable

_ROUND_WINDOWS = 32  # the fewest windows in a round
_TOLERATED = 0.5  # the fraction of a round by which a worker may lag, except in the last round
_MEMORY = 10  # commits over which a pace is averaged


@dataclass
class _Pace:
    """A running worker, as its reports show it."""

    position: int
    heard: float  # the time at which it reached that position
    step_seconds: float | None = None
    commits: int = 0


@dataclass(frozen=True)
class Move:
    giver: int
    taker: int
    windows: int
    epoch: int  # the windows that move are the giver's last ones before this epoch


class Balance:
    """Plans moves; a wrong guess costs only time. A worker may have begun `ahead` windows beyond its commits."""

    def __init__(self, schedules: ScheduleTable, window: int, ahead: int, last_epoch: int) -> None:
        self._schedules, self._window, self._ahead, self._last_epoch = schedules, window, ahead, last_epoch
        self.running: dict[int, _Pace] = {}

    def start(self, rank: int, position: int, now: float) -> None:
        pace = self.running.setdefault(rank, _Pace(position, now))
        pace.position, pace.heard = position, now

    def hear(self, commit: CommitRecord) -> None:
        if pace := self.running.get(commit.worker):
            if not (commit.pulled and pace.commits):  # a worker that pulled has waited, which is not its pace
                steps = self._schedules.windows[commit.owner].steps(commit.owners_window, commit.owners_window + 1)
                pace.commits, before = pace.commits + 1, pace.step_seconds or 0.0
                seconds = max((commit.seconds - pace.heard) / len(steps), 1e-9)
                pace.step_seconds = before + (seconds - before) / min(pace.commits, _MEMORY)
            pace.position, pace.heard = commit.window, commit.seconds

    def move_to(self, taker: int, now: float, can_serve: Callable[[int], bool]) -> Move | None:
        if not (own := self.running[taker].step_seconds):
            return None
        epoch, round_steps = self._round_of(taker)
        ends, window = self._end(taker, epoch, now, own)[0], own * self._window
        if ends > now + 2 * REPORT_SECONDS + (self._ahead + 1) * window:
            return None
        usual = median(pace.step_seconds for pace in self.running.values() if pace.step_seconds)
        outlook = {rank: self._end(rank, epoch, now, usual) for rank in self.running}
        fair = sum(end / pace for end, pace in outlook.values()) / sum(1 / pace for _, pace in outlook.values())
        margin = window if epoch == self._last_epoch else max(_TOLERATED * round_steps * own, 2 * REPORT_SECONDS)
        for giver, (end, pace) in sorted(outlook.items(), key=lambda item: -item[1][0]):
            if end < ends + margin:
                break
            free = self._schedules.rest(giver, self.running[giver].position + self._ahead)
            offered = self.offered(free, epoch, lambda owner: owner == taker or can_serve(owner))
            if giver != taker and offered:
                steps = self._schedules.steps(offered) / length(offered)
                even = max(1, min(math.ceil((end - fair) / (steps * pace)), int((fair - ends) / (steps * own))))
                gainful = int((end - ends - window + steps * pace) / (steps * (own + pace)))
                if count := min(even, gainful, length(offered)):
                    return Move(giver, taker, count, epoch)
        return None

    def offered(self, spans: Sequence[WindowRange], epoch: int, can_go: Callable[[int], bool]) -> list[WindowRange]:
        return [span for span in self.parted(spans, epoch)[0] if can_go(span.owner)]

    def parted(self, spans: Sequence[WindowRange], epoch: int) -> tuple[list[WindowRange], list[WindowRange]]:
        """The windows that begin before an epoch, and the others."""
        before, after = [], []
        for span in spans:
            windows = self._schedules.windows[span.owner]
            head, tail = split([span], windows.number_at(epoch * windows.epoch_steps) - span.first)
            before += head
            after += tail
        return before, after

    def stop(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            self.running.pop(rank, None)

    def _round_of(self, rank: int) -> tuple[int, int]:
        """The epoch at which the round that a worker is in ends, and a round's steps."""
        epoch_steps = self._schedules.windows[rank].epoch_steps
        epochs = -(-_ROUND_WINDOWS * self._window // epoch_steps)
        if rest := self._schedules.rest(rank, self.running[rank].position):
            windows = self._schedules.windows[rest[0].owner]
            epoch = windows.steps(rest[0].first, rest[0].stop).start // windows.epoch_steps
            return min((epoch // epochs + 1) * epochs, self._last_epoch), epochs * epoch_steps
        return self._last_epoch, epochs * epoch_steps

    def _end(self, rank: int, epoch: int, now: float, usual: float) -> tuple[float, float]:
        """When a worker will have trained on its windows before an epoch, and its seconds for a step."""
        pace = self.running[rank]
        steps = self._schedules.steps(self.parted(self._schedules.rest(rank, pace.position), epoch)[0])
        seconds, silence = pace.step_seconds or usual, now - pace.heard - REPORT_SECONDS
        if steps and silence > (self._ahead + 1) * self._window * seconds:  # it has stalled
            return now + steps * silence / self._window, silence / self._window
        return max(pace.heard + steps * seconds, now), seconds
