"""A worker's dealings with the centre: it pulls, and commits a window shard by shard through a rule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import aligned_copy, all_finite
from distkeras.errors import DistKerasError
from distkeras.protocol.centre import CentreState, Stored
from distkeras.staleness import Commit, Rule, Update, measures
from distkeras.staleness.averaging import Overwrite, RunningMean
from distkeras.transport.centre import Centre, Window

Weights = Mapping[str, np.ndarray]  # the flat "trainable" and "moving" weights


class NotFinite(Exception):
    """A commit was held back because it would have put NaN or infinity in the centre."""


@dataclass(frozen=True)
class Receipt:
    """How a commit went. Counts are those of the first shard."""

    number: int  # of commits before it
    rows_before: int
    staleness_steps: int
    staleness_distance: float
    scale: float


@dataclass(frozen=True)
class _Outcome:
    """How a commit went at one shard."""

    before: Stored
    values: np.ndarray
    update: Update
    staleness: int
    squared_distance: float


class Committer:
    """Keeps `start`, where the next window begins, and all that a rule needs to know of the last pull."""

    def __init__(self, centre: Centre, like: Weights, rule: Rule, rank: int, workers: int, window: int) -> None:
        self._centre, self._rank, self._workers, self._window = centre, rank, workers, window
        self._rules = {"trainable": rule, "moving": RunningMean()}
        self.start = {part: aligned_copy(weights) for part, weights in like.items()}
        self._state = {name: np.zeros_like(like["trainable"]) for name in rule.worker_state}
        self._pulled: dict[int, Stored] = {}
        self._keeps_own_start: set[int] = set()
        self.windows = 0
        count = len(centre.shards)  # workers begin at different shards, so that they do not queue
        self._order = [(rank * count // workers + i) % count for i in range(count)]

    @property
    def pulled_at(self) -> int:
        """The commits that the first shard had when it was last read."""
        return self._pulled[0].commits

    @property
    def rows_seen(self) -> int:
        """The rows that it had then."""
        return self._pulled[0].rows

    def go_on(self, windows: int, state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Follow an earlier committer. Returns the rule's state at this worker, which commits change in place."""
        self.windows = windows
        self._state.update(state)
        return self._state

    def pull(self) -> None:
        for index in self._order:
            if index not in self._keeps_own_start:
                self._adopt(index, self._centre.read(index), None)

    def commit(self, end: Weights, rows: int, summary: bytes = b"", *, alone: bool = False) -> Receipt | None:
        """Commit a window, which is also the next pull. `alone`: it replaces the centre, whatever the rule.

        A shard that has the window from an earlier attempt is only read. If the first one has, there is no receipt.
        """
        if not all(map(all_finite, end.values())):
            raise NotFinite
        self.windows += 1
        window, first = Window(self._rank, self.windows, rows, summary), None
        squared_distance = scale = 0.0
        for index in self._order:
            shard = self._centre.shards[index]
            change = partial(self._change, index, Overwrite() if alone else self._rules[shard.part], end)
            if (outcome := self._centre.commit(index, window, change)) is None:
                self._adopt(index, self._centre.read(index), None)
                continue
            before, update = outcome.before, outcome.update
            windows = before.windows | {self._rank: self.windows}
            self._adopt(index, Stored(outcome.values, before.commits + 1, before.rows + rows, windows), update)
            if shard.part == "trainable":
                squared_distance += outcome.squared_distance
                scale += float(update.scale) * shard.shape[1]
            if index == 0:
                first = (before.commits, before.rows, outcome.staleness)
        return None if first is None else Receipt(*first, math.sqrt(squared_distance), scale / len(end["trainable"]))

    def last_seen(self, *, whole: bool) -> CentreState:
        """The centre as this worker's last commit left it. Unless `whole`, without the rule's state."""
        stored = [self._pulled[index] for index in range(len(self._pulled))]
        return CentreState(self._centre.shards, stored if whole else [replace(s, values=s.values[:1]) for s in stored])

    def _change(self, index: int, rule: Rule, end: Weights, stored: Stored) -> tuple[np.ndarray, _Outcome]:
        shard, pulled = self._centre.shards[index], self._pulled[index]
        names = self._rules[shard.part].centre_state
        commit = Commit(
            centre=stored.values[0],
            start=_read_only(self.start[shard.part][shard.span]),
            end=_read_only(end[shard.part][shard.span]),
            staleness=measures.steps(stored.commits, pulled.commits),
            number=stored.commits,
            workers=self._workers,
            window=self._window,
            centre_state=dict(zip(names, stored.values[1:], strict=True)),
            worker_state={name: _read_only(self._state[name][shard.span]) for name in rule.worker_state},
        )
        with np.errstate(all="ignore"):  # the result is checked instead
            update = _checked(rule, rule.apply(commit), commit)
            moved = measures.squared_distance(commit.centre, pulled.values[0]) if commit.staleness else 0.0
            arrays = [update.centre, *({**commit.centre_state, **update.centre_state}[name] for name in names)]
            values = np.stack(arrays) if names else update.centre[None]
            values = _read_only(values.astype(shard.dtype, copy=False))
        if not all_finite(values.reshape(-1)):
            raise NotFinite
        if np.may_share_memory(values, self.start[shard.part]):
            values = _read_only(values.copy())  # `start` is about to be overwritten
        return values, _Outcome(stored, values, update, commit.staleness, moved)

    def _adopt(self, index: int, stored: Stored, update: Update | None) -> None:
        shard = self._centre.shards[index]
        rule = self._rules[shard.part]
        self._pulled[index] = stored
        if update is not None and update.start is not None:
            start = update.start
            self._keeps_own_start.add(index)
        else:
            state = dict(zip(rule.centre_state, stored.values[1:], strict=True))
            start = rule.pull(stored.values[0], state, self._workers)
        # Copies first: a rule may return views of the very arrays that are written to here.
        own = {name: np.array(values) for name, values in (update.worker_state if update else {}).items()}
        self.start[shard.part][shard.span] = start
        for name, values in own.items():
            self._state[name][shard.span] = values


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(rule: Rule, update: Update, commit: Commit) -> Update:
    name = type(rule).__name__
    if not isinstance(update, Update):
        raise DistKerasError(f"`{name}.apply` must return an `Update`. It returned {type(update).__name__}.")
    for kind in ("centre_state", "worker_state"):
        if unknown := set(getattr(update, kind)) - set(getattr(rule, kind)):
            raise DistKerasError(f"`{name}` returned {sorted(unknown)}: list that in `{name}.{kind}` first.")
    arrays = [update.centre, *update.centre_state.values(), *update.worker_state.values()]
    for array in arrays if update.start is None else [*arrays, update.start]:
        if np.shape(array) != commit.centre.shape:
            raise DistKerasError(
                f"`{name}` must return arrays of the shape it is given, {commit.centre.shape}. "
                f"It returned {np.shape(array)}."
            )
    return update
