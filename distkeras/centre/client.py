"""A worker's dealings with the centre: it pulls, and commits a window shard by shard through a rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import aligned_empty, all_finite, coarsen
from distkeras.centre.base import Centre, Ids, NotFinite, RowsRead, Window, checked_update, read_only
from distkeras.centre.blocks import KEEP_ONLY_THE_START, TAKE_BLOCKS, Block, Pieces, blocks
from distkeras.centre.rows import Merged, RowMerger
from distkeras.embeddings.ids import hashed, parts_of
from distkeras.embeddings.rows import Rows
from distkeras.protocol.centre import CentreState, Shard, Stored, row_shards
from distkeras.staleness import Commit, Rule, Update, measures
from distkeras.staleness.averaging import Overwrite, RunningMean
from distkeras.staleness.control.gain import Gentler, with_gain
from distkeras.staleness.state import MergeState, State

T = TypeVar("T")
Weights = Mapping[str, np.ndarray]  # the flat "trainable" and "moving" weights, and the other "state"
Ended = Mapping[str, np.ndarray | Pieces]  # the same, as a replica has left them
ShardRows = Mapping[int, Sequence[Rows]]  # by the index of a shard of rows, and then for each table
Together = Callable[[Sequence[Callable[[], Any]]], list[Any]]  # makes calls at the same time, and returns their results
_SAMPLE = 2**11  # about how many weights a reach is estimated from
_IDS_AT_ONCE = 2**13  # how many rows a validation reads in one request


@dataclass(frozen=True)
class View:
    """What a worker knows of the centre. It never changes, so a commit in the background may use it."""

    stored: Sequence[Stored]  # each shard, as it was last read or written
    start: Weights  # where a window begins that follows on it
    state: Mapping[str, np.ndarray]  # the rule's, at this worker
    own_starts: frozenset[int] = frozenset()  # the shards at which the rule, and not a pull, gives `start`
    rows: ShardRows = field(default_factory=dict)  # where a window begins in the tables; see `Committer.fetch`
    read: Mapping[int, RowsRead] = field(default_factory=dict)  # what the centre had for those ids

    def start_at(self, shard: Shard) -> np.ndarray:
        return np.empty(0, shard.dtype) if shard.part == "rows" else self.start[shard.part][shard.span]

    def blank(self) -> View:
        """The same view with a new, unfilled `start`."""
        start = {part: aligned_empty(array.shape, array.dtype) for part, array in self.start.items()}
        return View(self.stored, start, self.state, self.own_starts)


@dataclass(frozen=True)
class Trained:
    """A window that is ready to be committed."""

    window: Window
    began: View
    end: Ended
    alone: bool = False  # it replaces the centre, whatever the rule
    rows: ShardRows = field(default_factory=dict)  # those of `began`, as they were at the end


@dataclass(frozen=True)
class Receipt:
    """How a commit went. Counts are those of the first shard."""

    number: int  # of commits before it
    rows_before: int
    staleness_steps: int
    staleness_distance: float
    scale: float
    reach: float


@dataclass(frozen=True)
class _Outcome:
    """How a commit or a read went at one shard."""

    after: Stored
    is_commit: bool = False  # else the shard was only read
    update: Update = field(default_factory=lambda: Update(np.empty(0)))
    squares: np.ndarray | float = 0.0  # see `_squares`
    merged: Sequence[Merged] = ()  # at a shard of rows


class Committer:
    """Pulls and commits for one worker."""

    def __init__(
        self,
        centre: Centre,
        rule: Rule,
        rank: int,
        workers: int,
        window: int,
        together: Together | None = None,
        state: State | None = None,
        mergers: Sequence[RowMerger] = (),
    ) -> None:
        self._centre, self._rank, self._workers, self._window = centre, rank, workers, window

        def rule_at(shard: Shard) -> Rule:
            if shard.part == "trainable":
                return rule
            if shard.part == "rows":  # it has no values of its own
                return Overwrite()
            return RunningMean() if shard.part == "moving" else MergeState(state or State(), shard.span)

        self._rule, self._rules = rule, list(map(rule_at, centre.shards))
        self._stride = sum(shard.shape[1] for shard in centre.shards if shard.part == "trainable") // _SAMPLE | 1
        self._mergers, self._row_shards = mergers, row_shards(centre.shards)
        self._together = together or (lambda calls: [call() for call in calls])
        count = len(centre.shards)  # workers begin at different shards, so that they do not queue
        order = [(rank * count // workers + i) % count for i in range(count)]
        servers = dict.fromkeys(index % centre.servers for index in order)
        self._lanes = [[index for index in order if index % centre.servers == server] for server in servers]

    def set_gain(self, gain: float) -> None:
        """From now on, multiply what each commit adds to the trained weights."""
        pairs, rule = zip(self._centre.shards, self._rules, strict=True), with_gain(self._rule, gain)
        self._rules = [rule if shard.part == "trainable" else other for shard, other in pairs]
        for merger in self._mergers:
            merger.set_gain(gain)

    def first_view(self, like: Weights, state: Mapping[str, np.ndarray]) -> View:
        """Pull for the first time. `state` is the rule's `worker_state`, if a predecessor has left one."""
        zeros = {name: np.zeros_like(like["trainable"]) for name in self._rule.worker_state}
        return self.pull(View([], like, zeros | dict(state)))

    def pull(self, view: View) -> View:
        def read(index: int) -> _Outcome:
            if index in view.own_starts:
                start = view.start_at(self._centre.shards[index])
                return _Outcome(view.stored[index], update=Update(np.empty(0), start=start))
            return _Outcome(self._centre.read(index))

        return self._filled(view.blank(), list(self._at_each(range(len(self._rules)), read).values()))

    def fetch(self, view: View, ids: Ids, outgoing: Trained | None = None) -> View:
        """Add the rows that the next window looks up. They get the work of an `outgoing` one in advance."""
        read, stored, rows = self._read_rows(ids), list(view.stored), {}
        for index, (now, found, *_) in read.items():
            stored[index] = now
            if outgoing and now.windows.get(self._rank, 0) < outgoing.window.number:
                found = self._foreseen_rows(index, outgoing, now, found)
            rows[index] = list(map(RowMerger.pulled, self._mergers, found))
        return dataclasses.replace(view, stored=stored, rows=rows, read=read)

    def vectors(self, ids: Ids) -> list[Rows]:
        """The centre's rows for those ids, which must be ascending, without their state.

        They are read a piece at a time, because a reply has the state too, and is copied as it is parsed.
        """
        count = 1 + sum(map(len, ids)) // _IDS_AT_ONCE
        pieces = zip(*(np.array_split(each, count) for each in ids), strict=True)
        return list(map(Rows.end_to_end, zip(*map(self._vectors_at_once, pieces), strict=True)))

    def _vectors_at_once(self, ids: Ids) -> list[Rows]:
        tables = map(Rows.end_to_end, zip(*(read.rows for read in self._read_rows(ids).values()), strict=True))
        return [dataclasses.replace(rows, values=rows.values[:, :1])[np.argsort(rows.ids)] for rows in tables]

    def commit(self, view: View, trained: Trained) -> tuple[View, Receipt | None]:
        """Apply a window to every shard, which is also the next pull.

        A shard that has the window from an earlier attempt is only read. If that is the first, there is no receipt.
        """
        following = view.blank()

        def commit(index: int) -> _Outcome:
            if index in trained.rows:
                change = partial(self._change_rows, index, trained)
                done = self._centre.commit_rows(index, trained.window, trained.began.read[index], change)
            else:
                start = following.start_at(self._centre.shards[index])
                done = self._centre.commit(index, trained.window, partial(self._change, index, view, trained, start))
            return done or _Outcome(self._centre.read(index))

        outcomes = list(self._at_each(range(len(view.stored)), commit).values())
        return self._filled(following, outcomes), self._receipt(trained, outcomes)

    def foresee(self, view: View, trained: Trained) -> View:
        """Estimate where a window is to begin while `trained` is being committed."""
        ahead, shards = view.blank(), list(view.stored)
        for index, (shard, stored) in enumerate(zip(self._centre.shards, view.stored, strict=True)):
            if stored.windows.get(self._rank, 0) >= trained.window.number:  # from an earlier attempt
                ahead.start_at(shard)[:] = view.start_at(shard)
                continue
            shards[index] = replace(stored, commits=stored.commits + 1)
            commit = Commit(**self._fields(index, view, trained, stored))
            with np.errstate(all="ignore"):  # the commit itself is checked
                ahead.start_at(shard)[:] = self._rule_for(index, trained).foresee(commit)
        return View(shards, ahead.start, view.state, rows=view.rows, read=view.read)

    def as_centre(self, view: View, *, whole: bool) -> CentreState:
        """The centre of `view`, with the rule's state if `whole`."""
        stored = [each if whole else replace(each, values=each.values[:1]) for each in view.stored]
        return CentreState(self._centre.shards, stored)

    def _at_each(self, indices: Container[int], action: Callable[[int], T]) -> dict[int, T]:
        """Run `action` on one server's shards one after another, and on all the servers at once."""
        lanes = filter(None, ([index for index in lane if index in indices] for lane in self._lanes))
        calls = [partial(lambda lane: [(index, action(index)) for index in lane], lane) for lane in lanes]
        results = dict(pair for pairs in self._together(calls) for pair in pairs)
        return {index: results[index] for index in sorted(results)}

    def _read_rows(self, ids: Ids) -> dict[int, RowsRead]:
        parts = [parts_of(hashed(each), len(self._row_shards)) for each in ids]
        wanted = {
            index: [each[own == part] for each, own in zip(ids, parts, strict=True)]
            for part, index in enumerate(self._row_shards)
        }
        return self._at_each(wanted, lambda index: self._centre.read_rows(index, wanted[index]))

    def _foreseen_rows(self, index: int, trained: Trained, stored: Stored, found: Sequence[Rows]) -> list[Rows]:
        """What the shard will have for the ids of `found` after that commit, if nobody else commits meanwhile."""
        foreseen = []
        for table, rows in enumerate(found):
            _, here, there = np.intersect1d(rows.ids, trained.rows[index][table].ids, True, return_indices=True)
            foreseen.append(ahead := rows.copy())
            if self._mergers[table].spec.trains:
                with suppress(NotFinite):  # which the commit itself will find
                    merged = self._merged(index, table, trained, stored, rows[here], there).rows
                    ahead.counts[here], ahead.made[here], ahead.values[here] = merged.arrays[1:]
        return foreseen

    def _merged(self, index: int, table: int, trained: Trained, stored: Stored, rows: Rows, chosen: Any) -> Merged:
        """The centre's `rows` after a window. They are those `chosen` of the window's."""
        start, end = trained.began.rows[index][table][chosen], trained.rows[index][table][chosen]
        staleness = measures.steps(stored.commits, trained.began.stored[index].commits)
        return self._mergers[table].merged(rows, start, end, staleness, stored.commits, alone=trained.alone)

    def _change_rows(
        self, index: int, trained: Trained, stored: Stored, found: Sequence[Rows]
    ) -> tuple[list[Rows], _Outcome]:
        merged = [
            self._merged(index, table, trained, stored, rows, slice(None)) if merger.spec.trains else Merged(rows[:0])
            for table, (merger, rows) in enumerate(zip(self._mergers, found, strict=True))
        ]
        after = self._after(stored, trained.window, stored.values)
        return [each.rows for each in merged], _Outcome(after, True, merged=merged)

    def _after(self, stored: Stored, window: Window, values: np.ndarray) -> Stored:
        windows = stored.windows | {self._rank: window.number}
        return Stored(read_only(values), stored.commits + 1, stored.rows + window.rows, windows)

    def _rule_for(self, index: int, trained: Trained) -> Rule:
        shard = self._centre.shards[index]
        return Overwrite() if trained.alone or shard.start == shard.stop else self._rules[index]

    def _fields(
        self, index: int, view: View, trained: Trained, stored: Stored, block: slice = slice(None)
    ) -> dict[str, Any]:
        """The fields of the `Commit` to a shard, or to a block of it."""
        shard, (centre, *state) = self._centre.shards[index], stored.values[:, block]
        span = slice(first := shard.start + (block.start or 0), first + len(centre))
        own = self._rule_for(index, trained).worker_state
        return {
            "centre": centre,
            "start": read_only(trained.began.start_at(shard)[block]),
            "end": centre if shard.part == "rows" else read_only(trained.end[shard.part][span]),
            "staleness": measures.steps(stored.commits, trained.began.stored[index].commits),
            "number": stored.commits,
            "workers": self._workers,
            "window": self._window,
            "centre_state": dict(zip(self._rules[index].centre_state, state, strict=True)),
            "worker_state": {name: read_only(view.state[name][span]) for name in own},
        }

    def _change(
        self, index: int, view: View, trained: Trained, start: np.ndarray, stored: Stored
    ) -> tuple[np.ndarray, _Outcome]:
        """The shard after a window. `start` is its room in the next view, which may be filled here already."""
        shard, rule = self._centre.shards[index], self._rule_for(index, trained)
        fields, pulled = partial(self._fields, index, view, trained, stored), trained.began.stored[index].values[0]
        with np.errstate(all="ignore"):  # the result is checked instead
            if (kind := type(rule.rule if isinstance(rule, Gentler) else rule)) in TAKE_BLOCKS:
                values = start[None] if kind in KEEP_ONLY_THE_START else np.empty(shard.shape, shard.dtype)
                update, squares = _apply_in_blocks(rule, fields, pulled, values, start, self._stride)
            else:
                commit = Commit(**fields())
                update, squares = checked_update(rule, commit), _squares(commit, pulled, self._stride)
                state = [update.centre_state.get(name, old) for name, old in commit.centre_state.items()]
                values = np.stack([update.centre, *state]) if state else update.centre[None]
                values = values.astype(shard.dtype, copy=False)
                if not all_finite(values.reshape(-1)):
                    raise NotFinite
        if shard.coarse:
            coarsen(values[1:].reshape(-1), stored.commits)
        after = self._after(stored, trained.window, values)
        return after.values, _Outcome(after, True, update, squares)

    def _filled(self, view: View, outcomes: Sequence[_Outcome]) -> View:
        """Fill the `start` of a view that `blank` has made."""
        state = {name: values.copy() for name, values in view.state.items()}
        for shard, rule, outcome in zip(self._centre.shards, self._rules, outcomes, strict=True):
            values = outcome.after.values
            if (weights := outcome.update.start) is None:
                weights = rule.pull(values[0], dict(zip(rule.centre_state, values[1:], strict=True)), self._workers)
            view.start_at(shard)[:] = weights  # which costs nothing if they are there already
            for name, own in outcome.update.worker_state.items():
                state[name][shard.span] = own
        own_starts = frozenset(index for index, outcome in enumerate(outcomes) if outcome.update.start is not None)
        return View([outcome.after for outcome in outcomes], view.start, state, own_starts)

    def _receipt(self, trained: Trained, outcomes: Sequence[_Outcome]) -> Receipt | None:
        if not outcomes[0].is_commit:
            return None
        squares, scale = np.zeros(3), 0.0
        for shard, outcome in zip(self._centre.shards, outcomes, strict=True):
            if outcome.is_commit and shard.part == "trainable":
                scale += float(outcome.update.scale) * (shard.stop - shard.start)
                squares += outcome.squares
        merged = [each for outcome in outcomes for each in outcome.merged]
        squares += np.sum([(each.squared_distance, each.squared_distance, each.squared_step) for each in merged], 0)
        scale += sum(each.scale * each.weights for each in merged)
        weights = len(trained.end["trainable"]) + sum(each.weights for each in merged)
        measured = math.sqrt(squares[0]), scale / max(weights, 1), measures.reach(*squares.tolist())
        number, rows_before = outcomes[0].after.commits - 1, outcomes[0].after.rows - trained.window.rows
        return Receipt(number, rows_before, measures.steps(number, trained.began.stored[0].commits), *measured)


def _apply_in_blocks(
    rule: Rule,
    fields: Callable[[slice], dict[str, Any]],
    pulled: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    stride: int,
) -> tuple[Update, np.ndarray]:
    """Write the shard's new `values`, and the `start` if the rule gives one. Also returns `_squares`."""
    scale, squares = 0.0, np.zeros(3)
    for block in blocks(len(start)):
        commit = Block(**fields(block), out=values[0, block])
        squares += _squares(commit, pulled[block], stride)
        update = rule.apply(commit)
        for row, new in zip(values[:, block], [update.centre, *update.centre_state.values()], strict=True):
            row[:] = new
            if not all_finite(row):
                raise NotFinite
        if update.start is not None:
            start[block] = update.start
        scale += update.scale * (len(commit.centre) / len(start))
    return Update(values[0], scale, None if update.start is None else start), squares


def _squares(commit: Commit, pulled: np.ndarray, stride: int) -> np.ndarray:
    """How far the centre has moved since it was `pulled`, and the other two arguments of `measures.reach`."""
    moved = measures.squared_distance(commit.centre, pulled) if commit.staleness else 0.0
    return np.array([moved, *measures.squared_lengths(commit.centre, commit.start, commit.end, stride)])
