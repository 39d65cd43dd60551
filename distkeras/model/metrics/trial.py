"""Finds by trial whether each value of a metric's state is a sum, a maximum or a minimum.

An update from any state must give that state, merged with what the same update gives after `reset_state`.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from distkeras.model.metrics import saving
from distkeras.model.metrics.plain_data import NotPlain, Outline, packed
from distkeras.model.metrics.tally import MAXIMUM, MINIMUM, SUM, Rule
from distkeras.model.variables import as_array, distinct
from distkeras.seeding import seeded

Update = Callable[[], object]  # updates the metric, always with the same rows
_MERGES = np.array([SUM, MAXIMUM, MINIMUM])
_ROUNDING = 16  # units in the last place by which a sum may be off
_HUGE = 2.0**30  # more rows than a metric would wait for, or stop at
_MOST_VARIABLES = 8  # that are varied alone
_GROUPS = 16  # of the variables that a metric can reach; each group is tried as one


class Call(NamedTuple):
    """The arguments of a call of `update_state`."""

    outline: Outline
    arrays: list[np.ndarray]


def updates(metric: keras.Metric, calls: Sequence[Call]) -> list[Update]:
    """The updates of a real step, and then some with other values. An untrained model may never be right, say."""

    def update(variant: Sequence[Sequence[np.ndarray]]) -> None:
        for call, arrays in zip(calls, variant, strict=True):
            args, kwargs = call.outline.filled([array.copy() for array in arrays])
            metric.update_state(*args, **kwargs)

    return [partial(update, variant) for variant in zip(*(_variants(call.arrays) for call in calls), strict=True)]


def rules_of(metric: keras.Metric, tried: Sequence[Update], *, needs_evidence: bool = True) -> list[Rule] | None:
    """How each variable merges. None if one merges in no known way, or if the metric has other state too.

    A variable that no update changes is a sum, unless the caller `needs_evidence`.
    """
    try:
        return _Trial(metric).rules(tried, needs_evidence) if tried and metric.variables else None
    except Exception:  # the user's code may raise anything, above all from a state that it never meets
        return None


def is_savable(metric: keras.Metric, tried: Sequence[Update]) -> bool:
    """Whether `saving.saved` has all of the metric's state. Some may be in other objects, or outside the metric."""
    if not tried or any(saving.attributes(each)[1] for each in saving.family(metric)):
        return False
    try:
        metric.reset_state()
        tried[0]()
        data, results = saving.saved(metric), []
        for interrupt in (tuple, metric.reset_state):
            interrupt()
            saving.load(metric, data)
            first = _result(metric)
            attempt(tried[-1])
            results.append((first, _result(metric)))
    except Exception:  # the user's code may raise anything
        return False
    return results[0] == results[1]


def reads(metric: keras.Metric, tried: Sequence[Update], variables: Sequence[Any]) -> tuple[list[Any], bool]:
    """Those of some other `variables` that the metric depends on, and whether its `result` reads any itself."""

    def outcome(in_update: Sequence[Any], in_result: Sequence[Any]) -> Any:
        try:
            with seeded(0), saving.keeping([metric]):
                metric.reset_state()
                with _moved(in_update):
                    any(map(attempt, tried))
                with _moved(in_result):
                    return fingerprint(metric), _result(metric)
        except Exception:  # the user's code may raise anything
            return None

    if not variables:
        return [], False
    usual, size = outcome((), ()), -(-len(variables) // _GROUPS)
    groups = [variables[first : first + size] for first in range(0, len(variables), size)]
    found = [variable for group in groups if outcome(group, group) != usual for variable in group]
    return found, bool(found) and outcome((), found) != usual


def _moved(variables: Sequence[Any]) -> AbstractContextManager[None]:
    def moved(values: np.ndarray) -> np.ndarray:
        return np.asarray(-3 * values - 1 if "float" in values.dtype.name else values + 100, values.dtype)

    return saving.holding(variables, [moved(as_array(variable)) for variable in variables])


class _Trial:
    def __init__(self, metric: keras.Metric) -> None:
        self._metric, self._variables = metric, distinct(metric.variables)
        self._random = np.random.default_rng(0)
        metric.reset_state()
        self._start = self._read()
        # For each variable, merge and value: whether all updates so far agree with that merge.
        self._fits = [np.ones((len(_MERGES), len(each)), bool) for each in self._start]
        self._changed = [np.zeros(len(each), bool) for each in self._start]

    def rules(self, tried: Sequence[Update], needs_evidence: bool) -> list[Rule] | None:
        if self._has_other_state(tried[0]):
            return None
        for update in tried:
            self._metric.reset_state()
            if not attempt(update):
                continue
            alone = self._read()
            for state in self._states(alone, thorough=update is tried[0]):
                self._write(state)
                before = self._read()
                update()
                self._judge(before, alone, self._read())
                if not all(fits.any(axis=0).all() for fits in self._fits):
                    return None
        self._metric.reset_state()
        if not all(map(partial(np.array_equal, equal_nan=True), self._read(), self._start)):
            return None
        rules = []
        for variable, start, fits, changed in zip(self._variables, self._start, self._fits, self._changed, strict=True):
            merges = _merges(fits, changed) if needs_evidence or changed.any() else np.full(len(start), SUM)
            if merges is None:
                return None
            rules.append(Rule(variable, merges, start))
        return rules

    def _has_other_state(self, update: Update) -> bool:
        """Whether updates change an attribute, or the result depends on anything but the variables."""
        update()  # the first may build something
        state, result, attributes = self._read(), _result(self._metric), fingerprint(self._metric)
        update()
        self._write(state)
        if (_result(self._metric), fingerprint(self._metric)) != (result, attributes):
            return True
        self._metric.reset_state()
        self._write(state)
        return (_result(self._metric), fingerprint(self._metric)) != (result, attributes)

    def _states(self, alone: list[np.ndarray], *, thorough: bool) -> Iterator[list[np.ndarray]]:
        """States to update from. The first is one that the metric reaches by itself, so it is safe to try."""
        sizes = [1 + np.abs(np.nan_to_num(each, posinf=0, neginf=0)) for each in alone]
        above = [size * self._random.uniform(2, 4, len(size)) for size in sizes]
        if thorough:
            yield alone
        yield above
        yield [-each for each in above]
        if not thorough:
            return
        # One value may depend on another, as the id of the worst row does on its error.
        for chosen in range(min(len(above), _MOST_VARIABLES)):
            yield [each + _HUGE if place == chosen else each for place, each in enumerate(above)]
            yield [-each if place == chosen else each for place, each in enumerate(above)]
        for signs in ([1, -1], [-1, 1]):
            yield [each * np.resize(signs, len(each)) for each in above]

    def _judge(self, before: list[np.ndarray], alone: list[np.ndarray], after: list[np.ndarray]) -> None:
        for place, variable in enumerate(self._variables):
            start, old, own, new = self._start[place], before[place], alone[place], after[place]
            unit = _ROUNDING * float(np.spacing(np.ones((), variable.dtype))) if "float" in variable.dtype else 0.0
            with np.errstate(all="ignore"):
                error = np.abs(new - (old + own - start))
                adds = (error <= unit * (np.abs(old) + np.abs(own) + np.abs(start))) & np.isfinite(error)
                rises = np.isclose(np.maximum(new, start), np.maximum(old, own), unit, 0)
                falls = np.isclose(np.minimum(new, start), np.minimum(old, own), unit, 0)
            is_judged = ~(np.isnan(own) & np.isnan(new))  # these rows give no number
            self._fits[place] &= np.stack([adds, rises, falls]) | ~is_judged
            self._changed[place] |= (new != old) & is_judged

    def _read(self) -> list[np.ndarray]:
        return [as_array(variable).astype(np.float64).ravel() for variable in self._variables]

    def _write(self, state: Sequence[np.ndarray]) -> None:
        for variable, values in zip(self._variables, state, strict=True):
            variable.assign(_within(values, variable.dtype).reshape(variable.shape))


def _merges(fits: np.ndarray, changed: np.ndarray) -> np.ndarray | None:
    """A value that never changed, such as the count of a rare class, merges as all the others of its variable do."""
    is_known = changed & (fits.sum(axis=0) == 1)
    places = fits.argmax(axis=0)
    if is_known.all():
        return _MERGES[places]
    seen = np.unique(places[is_known])
    return np.full(len(places), _MERGES[seen[0]]) if len(seen) == 1 and fits[seen[0]].all() else None


def _within(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert to `dtype`, with room left for an update."""
    if dtype == "bool":
        return values > 0
    limits: Any = np.finfo(dtype.replace("bfloat16", "float32")) if "float" in dtype else np.iinfo(dtype)
    return np.where(np.isinf(values), values, np.clip(values, limits.min / 2, limits.max / 2)).astype(dtype)


def _variants(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    """The first array is taken for labels and the second for predictions. Values within [0, 1] stay so."""
    random = np.random.default_rng(0)

    def drawn(draw: Callable[[np.ndarray], np.ndarray], first: int) -> list[np.ndarray]:
        chosen = [first <= place < 2 and "float" in array.dtype.name for place, array in enumerate(arrays)]
        return [np.asarray(draw(a), a.dtype) if is_drawn else a for a, is_drawn in zip(arrays, chosen, strict=True)]

    def spread(array: np.ndarray) -> np.ndarray:
        return random.normal(0, 100, array.shape) if np.any((array < 0) | (array > 1)) else 1 - array

    right, of_model = list(arrays), min(1, len(arrays) - 1)
    if len(arrays) > 1 and arrays[0].size == arrays[1].size and object not in (arrays[0].dtype, arrays[1].dtype):
        right[1] = arrays[0].reshape(arrays[1].shape).astype(arrays[1].dtype)
    zeros_and_ones = drawn(lambda array: random.integers(2, size=array.shape), 0)
    return [arrays, right, zeros_and_ones, drawn(spread, of_model), drawn(lambda a: random.random(a.shape), of_model)]


def attempt(update: Update) -> bool:
    """A metric may refuse values that were made up."""
    try:
        update()
    except Exception:  # the user's code may raise anything
        return False
    return True


def _result(metric: keras.Metric) -> list[bytes]:
    return [as_array(value).tobytes() for value in keras.tree.flatten(metric.result())]


def fingerprint(metric: keras.Metric) -> list[bytes]:
    """A value that changes with the metric's variables and attributes."""
    found = [as_array(variable).tobytes() for variable in metric.variables]
    for plain, opaque in map(saving.attributes, saving.family(metric)):
        with suppress(NotPlain):
            found.append(packed(plain))
        for value in opaque.values():
            with suppress(Exception):  # then only the result can tell
                found.append(pickle.dumps(value))
    return found
