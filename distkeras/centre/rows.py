"""A window's work on the rows of a table, and how it is merged into the centre's rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import all_finite
from distkeras.centre.base import NotFinite, checked_update, read_only
from distkeras.embeddings.ids import LookUp
from distkeras.embeddings.rows import Rows, first_values
from distkeras.protocol.tables import TableSpec
from distkeras.staleness import Commit, Rule, measures
from distkeras.staleness.averaging import Overwrite
from distkeras.staleness.control.gain import with_gain


def at_centre(spec: TableSpec, rule: Rule) -> TableSpec:
    """A table as the centre keeps it: each row also has the rule's state, of which the workers share one copy."""
    if not spec.trains:
        return spec
    names = [*(f"rule:{name}" for name in rule.centre_state), *(f"rule:own:{name}" for name in rule.worker_state)]
    form = replace(spec.format, state=(*spec.format.state, *names))
    return replace(spec, format=form, first_state=(*spec.first_state, *[0.0] * len(names)))


class WindowRows:
    """A worker's copy of the rows that a window looks up. Unlike a `Store`, it needs no index, as no other id comes."""

    def __init__(self, spec: TableSpec, parts: Sequence[Rows]) -> None:
        self._spec, self._rows = spec, Rows.end_to_end(parts)
        self._ends = list(accumulate(map(len, parts), initial=0))
        self._order = np.argsort(self._rows.ids, kind="stable")
        self._ascending = self._rows.ids[self._order]

    def parts(self) -> list[Rows]:
        """The rows as they are now, in the parts in which they came."""
        return [self._rows[start:stop] for start, stop in pairwise(self._ends)]

    def see(self, look_up: LookUp) -> np.ndarray:
        places, rows = self._order[self._ascending.searchsorted(look_up.ids)], self._rows
        if self._spec.trains:
            rows.counts[places] += look_up.counts
            if len(due := places[~rows.made[places] & (rows.counts[places] >= self._spec.min_count)]):
                rows.made[due], rows.values[due] = True, first_values(self._spec, rows.ids[due])
        return places

    def read(self, ids: np.ndarray, places: np.ndarray) -> Rows:
        return Rows(ids, self._rows.counts[places], self._rows.made[places], self._rows.values.take(places, 0))

    def write(self, places: np.ndarray, values: np.ndarray) -> None:
        if self._spec.trains:
            self._rows.values[places] = values
            self._rows.values[places[~self._rows.made[places]]] = 0


class Merged(NamedTuple):
    rows: Rows
    weights: int = 0  # that the rule was applied to
    scale: float = 1.0
    squared_distance: float = 0.0  # by which those had moved since the window began
    squared_step: float = 0.0  # by which the window itself moved them


class RowMerger:
    """The rule is applied to the vectors, the counts add up, and the optimizer's state is the last writer's.

    A row that has yet to be made counts as its first values, so it does not matter how many workers make it at once.
    """

    def __init__(self, spec: TableSpec, rule: Rule, workers: int, window: int) -> None:
        self.spec, self._at_centre = spec, at_centre(spec, rule)
        self._rule, self._workers, self._window = rule, workers, window
        self._published = rule
        self._own = own = spec.format.shape[0]  # arrays of a row that a worker trains with
        self._centre_state = {name: own + i for i, name in enumerate(rule.centre_state)}
        self._worker_state = {name: own + len(self._centre_state) + i for i, name in enumerate(rule.worker_state)}

    def set_gain(self, gain: float) -> None:
        self._rule = with_gain(self._published, gain)

    def pulled(self, centre: Rows) -> Rows:
        """The rows from which a window begins."""
        values = centre.values[:, : self._own]
        if self.spec.trains and type(self._published).pull is not Rule.pull and centre.made.any():
            made, values = centre.values[centre.made], values.copy()
            vectors = self._rule.pull(_flat(made[:, 0]), _state(made, self._centre_state), self._workers)
            values[centre.made, 0] = vectors.reshape(len(made), -1)
        return Rows(centre.ids, centre.counts, centre.made, values)

    def merged(self, centre: Rows, start: Rows, end: Rows, staleness: int, number: int, *, alone: bool) -> Merged:
        """The centre's rows after a window that took the same ids from `start` to `end`."""
        counts = centre.counts + (end.counts - start.counts)
        made = centre.made | end.made | (counts >= self.spec.min_count)
        rows = Rows(centre.ids, counts, made, centre.values.copy())
        if (new := made & ~centre.made).any():
            rows.values[new] = first_values(self._at_centre, rows.ids[new])
        if not end.made.any():
            return Merged(rows)
        begun = start.vectors.copy()
        if (new := end.made & ~start.made).any():
            begun[new] = first_values(self.spec, rows.ids[new])[:, 0]
        trained = slice(None) if end.made.all() else end.made
        before, ended = rows.values[trained], end.values[trained]
        commit = Commit(
            centre=_flat(before[:, 0].copy()),
            start=_flat(begun[trained]),
            end=_flat(ended[:, 0]),
            staleness=staleness,
            number=number,
            workers=self._workers,
            window=self._window,
            centre_state=_state(before, self._centre_state),
            worker_state=_state(before, self._worker_state),
        )
        with np.errstate(all="ignore"):  # the result is checked instead
            update = checked_update(Overwrite() if alone else self._rule, commit)
            arrays = {self._centre_state[name]: array for name, array in update.centre_state.items()}
            arrays |= {self._worker_state[name]: array for name, array in update.worker_state.items()}
            for place, array in {0: update.centre, **arrays}.items():
                rows.values[trained, place] = np.reshape(array, (len(ended), -1))
        rows.values[trained, 1 : self._own] = ended[:, 1:]
        if not all_finite(rows.values.reshape(-1)):
            raise NotFinite
        moved = measures.squared_distance(commit.centre, commit.start) if staleness else 0.0
        own = measures.squared_distance(commit.end, commit.start)
        return Merged(rows, len(commit.centre), float(update.scale), moved, own)


def _flat(vectors: np.ndarray) -> np.ndarray:
    return read_only(np.ascontiguousarray(vectors).reshape(-1))


def _state(values: np.ndarray, places: dict[str, int]) -> dict[str, np.ndarray]:
    return {name: _flat(values[:, place].copy()) for name, place in places.items()}
