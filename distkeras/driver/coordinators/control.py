"""Takes an asynchronous run that collapses back to a good state, and sets the gain with which it goes on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from copy import copy, deepcopy
from dataclasses import asdict, astuple, dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import packed, raw, spilled, unpacked
from distkeras.driver.coordinators.supervisor import CentreSupervisor, Kept
from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.reporting.recorder import Recorder
from distkeras.errors import DivergedError
from distkeras.history.history import COLLAPSE, INTERVENTION
from distkeras.protocol.centre import CentreState, CommitRecord
from distkeras.protocol.commands import GoBack, LendOptimizer, SetGain
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.reports import Commits, Diverged, Event, FromWorker, LentOptimizer, Readings
from distkeras.protocol.snapshots import ControlState, GoodState, OptimizerState
from distkeras.staleness.control.pace import MOST_STRIKES, Pace
from distkeras.staleness.control.watch import Levels, Reading, Verdict, Watch, round_of

_COST = 0.005  # the part of the time that the driver may spend on keeping states
_AT_RISK = 1 / 16  # the part of the run so far that may lie between two states, for at most so many seconds:
_AT_RISK_SECONDS = 20.0
_FIRST_ROUNDS = 2  # no state is kept of these. Their commits can do lasting harm while the loss still falls
_UNJUDGED = 3  # states that may wait for the loss to show whether they were good
_COLLAPSED = (
    "The run has collapsed: {}. The returned model may be far worse than an earlier one. Leave `staleness_control` "
    "on, use fewer workers, or choose a trainer that allows for staleness, such as Forecast."
)
_FULL_PACE = "The loss has stayed calm, so commits have their full gain again."
_FALSE_ALARM = (
    "The loss rose alike with the lower gain, so the rows are the cause. Commits have their earlier gain again."
)
_GIVING_UP = (
    "The run keeps collapsing, although it went back {} times and lowered the gain of its commits to {:.2g}: {}. So "
    "staleness is not the cause. Lower the learning rate, clip the gradients (`clipnorm`), scale the inputs, or "
    "check the data, the loss and the rule. If the loss is meant to rise, pass `staleness_control=False`."
)


@dataclass(eq=False)
class State:
    """All that the run needs to go on from an earlier moment."""

    kept: Kept
    position: RunPosition  # the driver's
    optimizer: OptimizerState | None  # of one worker, which stands for all. None until that has answered

    @property
    def commits(self) -> int:
        return self.kept.snapshot.centre.commits


class _Doubt(NamedTuple):
    """A runaway for which the run went back, and the pace before that."""

    commits: int
    loss: float
    pace: Pace


class Control:
    """Shows the commits to a `Watch`, and keeps a snapshot now and then. The last one that was good is `good`.

    Until a collapse it waits for no worker and changes nothing that they do, so a healthy run has the same bits.
    Unless it `acts`, it only says that the run has collapsed. `went_back` is called just before the workers go on.
    """

    _looks_at: int  # the commit before which no state is due

    def __init__(
        self,
        group: WorkerGroup,
        recorder: Recorder,
        supervisor: CentreSupervisor,
        first: State,
        stored: ControlState | None,
        went_back: Callable[[State], None],
        *,
        acts: bool,
        is_steady: bool,
        last_row: int,
        snapshot_seconds: float,
    ) -> None:
        self._group, self._recorder, self._supervisor, self._went_back = group, recorder, supervisor, went_back
        self.acts, self._is_steady, self._last_row = acts, is_steady, last_row
        self._round, self._is_watching = round_of(group.size), group.size > 1
        self.good, self._unjudged = first, list[State]()
        self._pace = Pace(**stored.pace) if stored and acts else Pace()
        self._doubt: _Doubt | None = None
        self._collapsed_at = 0  # commits. A calm loss before that does not show that the run is saved
        self._kept_at, self._cost = recorder.elapsed(), snapshot_seconds
        self._watch_anew(Levels(*stored.levels) if stored else Levels())

    def stored(self, commits: int) -> ControlState:
        """What a checkpoint needs. Its own centre may yet turn out to be collapsing, so it has the good one too."""
        levels, state, good = self._levels_at(commits), self.good, None
        if self.acts and state.optimizer:
            snapshot, rows, logged = state.kept
            good = GoodState(snapshot.centre, snapshot.stream, rows.tables, logged, state.position, state.optimizer)
        return ControlState(asdict(self._pace), astuple(levels), good)

    def handle(self, event: Event) -> None:
        match event.report if isinstance(event, FromWorker) else None:
            case Commits(commits=commits) | Readings(commits=commits):
                self.hear(commits)
            case LentOptimizer() as lent:
                for state in self._unjudged:
                    state.optimizer = lent.optimizer if state.commits == lent.commits else state.optimizer
            case Diverged(text=text):
                if not self._watch.is_bold(self._later_reaches()):
                    raise DivergedError(text)
                self._collapse(text.partition(". ")[0])  # without its advice

    def hear(self, commits: Iterable[CommitRecord]) -> None:
        """Commits may come in any order, and more than once."""
        if not self._is_watching:
            return
        if self._supervisor.rebuilds != self._rebuilds:  # a fault has undone some
            self._watch_anew(self._levels_at(self._supervisor.made_from[0]))
        watch = self._watch
        self._arrived.update((commit.number, commit) for commit in commits if commit.number >= watch.next)
        while commit := self._arrived.pop(watch.next, None):
            self._rows += commit.rows
            began = commit.number - commit.staleness_steps
            reading = Reading(began, commit.loss, commit.rows, commit.reach, commit.owners_window, commit.setting)
            verdict = watch.see(reading)
            if not verdict and self._rows == self._last_row and watch.ends_badly():
                verdict = Verdict.COLLAPSING
            if verdict and not self._blames_the_rows(verdict):
                return self._collapse(f"The loss rose from {watch.levels.best[1]:.3g} to {watch.loss:.3g}", verdict)
            if self._pace.is_wary and watch.next > self._collapsed_at:
                self._recover_pace(commit)
        if good := [each for each in self._unjudged if each.optimizer and each.commits <= watch.good_until]:
            self.good, self._unjudged = good[-1], self._unjudged[self._unjudged.index(good[-1]) + 1 :]
        self._unjudged = [each for each in self._unjudged if each.commits > watch.good_until - self._round]

    def keep_state(self) -> bool:
        """Take a snapshot if one is due. Call this between commits, when all that have been followed are counted."""
        supervisor, began = self._supervisor, self._recorder.elapsed()
        if not (self.acts and self._group.ready and supervisor.rebuilds == self._rebuilds and self._is_due(began)):
            return False
        supervisor.take_snapshot()
        if supervisor.rebuilds == self._rebuilds:
            snapshot = replace(supervisor.snapshot, centre=_spilled(supervisor.snapshot.centre))
            supervisor.kept = supervisor.kept._replace(snapshot=snapshot)
            self._unjudged.append(state := State(supervisor.kept, self._recorder.position, None))
            self._group.launcher.send(self._lender(), LendOptimizer(state.commits))
        self._kept_at, self._cost = self._recorder.elapsed(), self._recorder.elapsed() - began
        return True

    def _is_due(self, now: float) -> bool:
        """States are kept only by the clock if the run is unlikely to go back, or has tables, whose rows cost much."""
        commits, waited = self._watch.next, now - self._kept_at
        since = commits - (self._unjudged or [self.good])[-1].commits
        if commits < max(_FIRST_ROUNDS * self._round, self._looks_at) or since < self._round:
            return False
        if waited * _COST < self._cost or len(self._unjudged) >= _UNJUDGED:
            return False
        if waited >= _AT_RISK_SECONDS:
            return True
        if since < _AT_RISK * commits or self._supervisor.rows.tables:
            return False
        if not (is_bold := self._watch.is_bold()):
            self._looks_at = commits + self._round
        return is_bold

    def _later_reaches(self) -> list[float]:
        """Those of the commits that wait for an earlier one to be reported."""
        return [commit.reach for commit in self._arrived.values()]

    def _lender(self) -> int:
        last = self._supervisor.stream.last
        return last.worker if last and last.worker in self._group.ready else min(self._group.ready)

    def _levels_at(self, commits: int) -> Levels:
        """Those for a run that goes on from that centre. If it was good, the best loss is of a later one."""
        levels = self._watch.levels
        return levels.without_best() if commits <= self._watch.good_until else levels

    def _watch_anew(self, levels: Levels) -> None:
        """Begin at the snapshot that the centre was last made from."""
        self._rebuilds, (commits, self._rows) = self._supervisor.rebuilds, self._supervisor.made_from
        self._watch = Watch(
            self._group.size, commits, deepcopy(levels), is_steady=self._is_steady, is_wary=self._pace.is_wary
        )
        self._arrived = dict[int, CommitRecord]()
        self._looks_at = 0

    def _recover_pace(self, commit: CommitRecord) -> None:
        pace, before = self._pace, self._pace.gain
        left = (self._last_row - self._rows) / (commit.rows * self._round)
        pace.go_on(1 / self._round, left, is_worse=self._watch.is_worse)
        if pace.gain != before:
            self._send_gain()
        if before < pace.gain == 1:
            self._recorder.event("full_pace", _FULL_PACE)

    def _send_gain(self) -> None:
        self._supervisor.gain = self._pace.gain
        self._group.broadcast(SetGain(self._pace.gain))

    def _blames_the_rows(self, verdict: Verdict) -> bool:
        """A runaway that comes again at the same rows, although the gain is safe now, was no collapse."""
        watch, doubt = self._watch, self._doubt
        if not (doubt and verdict is Verdict.RUNAWAY and watch.next <= doubt.commits + 2 * self._round):
            return False
        self._pace, self._doubt, watch.levels.explained = doubt.pace, None, max(watch.loss, doubt.loss)
        watch.is_wary = self._pace.is_wary
        self._send_gain()
        self._recorder.event("false_alarm", _FALSE_ALARM)
        return True

    def _collapse(self, what: str, verdict: Verdict = Verdict.COLLAPSING) -> None:
        supervisor, watch, pace, good = self._supervisor, self._watch, self._pace, self.good
        cause = what[0].lower() + what[1:]
        if not self.acts:
            self._is_watching = False
            self._recorder.event(COLLAPSE, _COLLAPSED.format(cause))
            warnings.warn(_COLLAPSED.format(cause), stacklevel=2)
            return
        assert good.optimizer is not None
        supervisor.kept, self._unjudged = good.kept, []
        self._went_back(good)
        if pace.strikes == MOST_STRIKES:
            raise DivergedError(_GIVING_UP.format(pace.strikes, pace.gain, cause))
        is_sure, self._collapsed_at = verdict is Verdict.COLLAPSING, watch.next
        self._doubt = None if is_sure else _Doubt(watch.next, watch.loss, copy(pace))
        pace.collapsed(watch.reach(self._later_reaches()), watch.lasted / self._group.size if is_sure else 0)
        self._recorder.event(
            INTERVENTION,
            f"{what} by commit {watch.next:,}. Staleness control takes the run back to commit "
            f"{good.commits:,}, and lowers the gain of its commits to {pace.gain:.2g}.",
        )
        supervisor.gain = pace.gain
        supervisor.go_back(GoBack(good.optimizer))
        self._watch_anew(watch.levels.without_best())


def _spilled(centre: CentreState) -> CentreState:
    """The same centre, in a temporary file if it is large."""
    buffers = unpacked(spilled(packed([raw(each.values) for each in centre.stored])))
    stored = [
        replace(each, values=np.frombuffer(buffer, each.values.dtype).reshape(each.values.shape))
        for each, buffer in zip(centre.stored, buffers, strict=True)
    ]
    return replace(centre, stored=stored)
