"""Compares the steps of two workers with those of the combined batch, and says what would make them equal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import keras
import numpy as np

from distkeras.arrays import Merge
from distkeras.backends.protocols import SparseGradient
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import moment_of
from distkeras.model.step import Split
from distkeras.model.variables import name_of
from distkeras.proof.probe import Call, Rows
from distkeras.proof.trials import Taken, Trials
from distkeras.replication.trial_step import is_identical
from distkeras.replication.trials.merges import merge_of

_MARGIN = 4  # times the difference that slightly other weights make
_GATHER = "Give it the combined batch with `distkeras.all_gather`."
_LOG = "Log means or sums over rows, and compute other values from those in a callback."
_RANDOM = "If it only draws random numbers, draw them with `keras.random`."


class Mismatch(NamedTuple):
    cause: str
    remedy: str
    is_final: bool = False  # whether no treatment of the loss can help


class Values(NamedTuple):
    """One quantity in one step: on the combined batch, the same from slightly other weights, and on each worker."""

    whole: Any
    noisy: Any
    parts: Sequence[Any]


@dataclass
class Judge:
    """`verdict` is the same way if the steps are equal, another way that may be, or what no way that it knows mends."""

    layout: ModelLayout
    trials: Trials
    split: Split
    parts: list[list[Taken]]
    tolerance: float  # of a value's size, beside what the noise shows
    written: frozenset[int]  # see `Checked`
    may_gather: bool

    def verdict(self) -> Split | Mismatch:
        if found := next(self._layers(early=True), None):
            return found
        tried, found = self.split, None
        for stage in ([self._losses, self._added], [self._gradients], [self._look_ups, self._state, self._metrics]):
            found = next((mismatch for check in stage for mismatch in check()), None)
            # What comes later may be wrong only because of what was just mended. Metrics' powers need no new trial.
            if (mended := replace(self.split, metric_powers={})) != tried:
                return mended
            if found:
                break
        return found or next(self._layers(early=False), None) or next(self._weights(), None) or self.split

    def doubts_still(self) -> bool:
        """Whether a weight that was not stepped has a wrong gradient, though too faint to count beside the others.

        Adam would make a full step of it. Only such a step can tell that from rounding.
        """
        firsts = islice(self._applications(0), 1)
        own = (_under(given, place, None) for given in firsts for place in self.trials.still if place in given.whole)
        return any(self._gap(each, sum(each.parts), 0, self._wide_tolerance) > 1 for each in map(_as_vectors, own))

    @property
    def _wide_tolerance(self) -> float:
        return max(0.02, 10 * self.tolerance)

    def _each(self, get: Callable[[Taken], Any]) -> list[Values]:
        steps = zip(self.trials.whole, self.trials.noisy, self.parts, strict=True)
        return [Values(get(whole), get(noisy), list(map(get, parts))) for whole, noisy, parts in steps]

    def _gap(self, values: Values, found: Any, size: float = 0.0, tolerance: float | None = None) -> float:
        """How far `found` is from the combined batch's value. Up to 1 is rounding. What is not finite is left out."""
        whole, noisy, found = (np.asarray(each, float) for each in (values.whole, values.noisy, found))
        if not whole.shape == noisy.shape == found.shape:
            return np.inf
        with np.errstate(all="ignore"):
            allowed = (tolerance or self.tolerance) * max(_norm(whole), size) + _MARGIN * _norm(whole - noisy)
            gap = _norm(whole - found)
        return gap / allowed if allowed else np.inf if gap else 0.0

    def _power_gap(self, values: Values, power: int, floor: float = 0.0) -> float:
        if any(np.shape(part) != np.shape(values.whole) for part in values.parts):
            return np.inf
        fractions = np.array(self.trials.rows) / sum(self.trials.rows)
        with np.errstate(all="ignore"):
            terms = [fraction**power * np.asarray(part) for fraction, part in zip(fractions, values.parts, strict=True)]
            return self._gap(values, sum(terms), max(sum(map(_norm, terms)), floor))

    def _power(self, steps: Iterable[Values], powers: Sequence[int]) -> int | None:
        """The first of those powers that fits every step."""
        steps = list(steps)
        return next((power for power in powers if all(self._power_gap(each, power) <= 1 for each in steps)), None)

    def _rows_differ(self, values: Values) -> bool | None:
        """Whether a row's values depend on its batch. None if the first axis is not the batch's."""
        whole: Rows = values.whole
        shapes = [(rows, *whole.shape[1:]) for rows in (len(self.trials.owners), *self.trials.rows)]
        if [each.shape for each in (whole, *values.parts)] != shapes:
            return None
        found = np.empty_like(whole.sketch)
        for rank, part in enumerate(values.parts):
            found[self.trials.owners == rank] = part.sketch
        return self._gap(Values(whole.sketch, values.noisy.sketch, ()), found) > 1

    def _layers(self, *, early: bool) -> Iterator[Mismatch]:
        layers = internals.all_layers(self.layout.model)
        for outputs in self._each(lambda taken: taken.notes.outputs):
            for call in outputs.whole:
                if (call in self.trials.findings.early) == early and (own := _single(outputs, call)):
                    tensors = zip(own.whole, own.noisy, *own.parts, strict=False)
                    if any(self._rows_differ(Values(whole, noisy, parts)) for whole, noisy, *parts in tensors):
                        cause = (
                            f"layer {layers[call.layer].name!r}, or an operation just before it, looks at other rows"
                        )
                        yield Mismatch(cause, f"{_GATHER} {_RANDOM}", is_final=early)

    def _losses(self) -> Iterator[Mismatch]:
        """Gather a compiled loss whose value for a row depends on other rows."""
        losses, steps = internals.compiled_losses(self.layout.model), self._each(lambda taken: taken.notes.losses)
        for index in set(range(len(losses))) - self.split.gathered_losses:
            own = [_single(step, index) for step in steps]
            if any(each and self._rows_differ(each) for each in own):
                if not self.may_gather:
                    yield Mismatch(f"the loss {losses[index].name!r} looks at other rows", "")
                self.split = replace(self.split, gathered_losses=self.split.gathered_losses | {index})

    def _added(self) -> Iterator[Mismatch]:
        layers, steps = internals.all_layers(self.layout.model), self._each(lambda taken: taken.notes.added)
        for call in dict.fromkeys(call for step in steps for call in step.whole):
            own = [_mapped(_under(step, call, ()), sum) for step in steps]
            layer, power = layers[call.layer], self._power(own, (1, 0, 2))
            named = f"the loss that layer {layer.name!r} adds"
            if power is None:
                yield Mismatch(f"{named} is neither a mean nor a sum over rows", _GATHER)
            elif not any(each.whole for each in own) and not is_from_keras(type(layer.activity_regularizer)):
                yield Mismatch(f"{named} is 0 on the first rows, so it cannot be checked", _GATHER)
            elif power != 1:
                self.split = replace(self.split, added_powers={**self.split.added_powers, tuple(call): power})

    def _applications(self, index: int) -> Iterator[Values]:
        """For each time that the optimizer was applied, the gradients by variable."""
        for step in self._each(lambda taken: taken.notes.gradients.get(index, [])):
            if len(step.whole) == len(step.noisy):
                yield from (
                    Values(w, n, parts) for w, n, *parts in zip(step.whole, step.noisy, *step.parts, strict=True)
                )

    def _gradients(self) -> Iterator[Mismatch]:
        model, is_own = self.layout.model, overrides(self.layout.model, "train_step")
        for index in range(len(self.layout.optimizers)):
            step = f"the `train_step` of {type(model).__name__}{self.trials.findings.lines.get(index, '')}"
            counts = [_mapped(_under(step, index, []), len) for step in self._each(attrgetter("notes.gradients"))]
            if any(set(each.parts) != {each.whole} for each in counts):
                yield Mismatch(
                    f"{step} lets the rows decide whether it applies an optimizer", "Let the count of steps decide."
                )
            pairs = [pair for given in self._applications(index) for pair in self._by_variable(given)]
            if not any(_norm(values.whole) for values, _ in pairs):
                yield Mismatch("an optimizer gets no gradient on the first rows, so the step cannot be checked", "")
            powers = (1, 0) if is_own else (0,)  # Keras's own step has multiplied its loss by the fraction
            gaps = {p: max(self._power_gap(values, p, floor) for values, floor in pairs) for p in powers}
            power, left = min(gaps, key=gaps.__getitem__), self._not_gathered()
            if gaps[power] <= 1:
                if is_own and power != self.split.step_powers.get(index, 1):
                    self.split = replace(self.split, step_powers={**self.split.step_powers, index: power})
            elif left and self.may_gather:
                self.split = replace(self.split, gathered_losses=self.split.gathered_losses | left)
                return
            elif is_own and self.split.waits_for_peers and not self.split.step_powers:
                # The backward pass between workers has taken the loss for a mean, so a sum could not fit.
                self.split = replace(self.split, step_powers=dict.fromkeys(range(len(self.layout.optimizers)), 0))
                return
            elif is_own:
                remedy = "Clip in the optimizer, with `clipnorm` or `global_clipnorm`, and take rows of the whole batch"
                cause = f"{step} gives its optimizer gradients that are neither a mean nor a sum over rows"
                yield Mismatch(cause, f"{remedy} with `distkeras.all_gather`.")
            else:
                own = (
                    f"the `compute_loss` of {type(model).__name__}" if overrides(model, "compute_loss") else "the loss"
                )
                yield Mismatch(f"the gradient of {own} is no mean over rows", _GATHER)

    def _not_gathered(self) -> frozenset[int]:
        called = {index for taken in self.trials.whole for index in taken.notes.losses}
        return frozenset(called if self.split.compute_loss_gets == "own rows" else ()) - self.split.gathered_losses

    def _by_variable(self, given: Values) -> Iterator[tuple[Values, float]]:
        """Yield each variable's gradient as vectors, with a size below which it is lost in the others' rounding."""
        found = []
        for place in {place for each in (given.whole, *given.parts) for place in each}:
            if not getattr(self.layout.writable[place], "overwrite_with_gradient", False):
                found.append(_as_vectors(_under(given, place, None)))
        floor = 0.01 * _norm([_norm(each.whole) for each in found])
        return ((each, floor) for each in found)

    def _look_ups(self) -> Iterator[Mismatch]:
        """Find the look-ups that every worker makes alike. Most optimizers square the rows of a sparse gradient."""
        for index, optimizer in enumerate(self.layout.optimizers):
            steps = list(self._applications(index)) if moment_of(optimizer) != "sum" else []
            for place in {place for step in steps for place, each in step.whole.items() if isinstance(each, list)}:
                own = [_under(step, place, []) for step in steps]
                pieces = [set(_pieces_of_the_batch(each)) for each in own if each.whole]
                shared = {(place, piece) for piece in set.intersection(*pieces)}
                self.split = replace(self.split, shared_look_ups=self.split.shared_look_ups | shared)
                if not all(_counts_agree(each, {piece for _, piece in shared}) for each in own):
                    cause = f"the look-ups in {name_of(self.layout.writable[place])!r} depend on other rows"
                    yield Mismatch(cause, "Look up the ids of each row, or take them from `distkeras.all_gather`.")

    def _state(self) -> Iterator[Mismatch]:
        """Find how to merge each variable that the step writes."""
        layout, merges = self.layout, dict(self.split.merges)
        averaged = set(map(id, layout.statistics()))
        trained = set(map(id, (*layout.applied(), *layout.trainable.variables)))
        for place, variable in enumerate(layout.writable):
            is_written = place in self.trials.findings.assigned or place in self.written
            if id(variable) in averaged or (id(variable) in trained and not is_written):
                continue
            steps = self._each(partial(_before_and_after, place))
            steps = [step for step in steps if step.whole[0] is not None]
            named = f"the step writes {name_of(variable)!r}"
            unknown = f"{named} in a way that is no mean, sum, maximum or minimum over rows"
            if all(is_identical(old, new) for step in steps for old, new in (step.whole, *step.parts)):
                if is_written and steps:
                    yield Mismatch(f"{named}, but does not change it on the first rows, so that cannot be checked", "")
            elif place in merges:
                if any(self._gap(_change(step), _change(step).parts[0], _ulp(step), 0.02) > 1 for step in steps):
                    yield Mismatch(unknown, _GATHER)
            elif how := self._merge(steps):
                merges[place] = how
            else:
                yield Mismatch(unknown, _GATHER)
        self.split = replace(self.split, merges=merges)

    def _merge(self, steps: Sequence[Values]) -> Merge | None:
        """The merge that fits every step. A value that rounding has moved further may still be a mean."""
        fitting = set(get_args(Merge))
        for (before, whole), _, parts in steps:
            fitting &= set(
                merge_of(before, whole, [after for _, after in parts], self.trials.rows, 10 * self.tolerance)
            )
        agree = all(is_identical(step.parts[0][1], step.parts[1][1]) for step in steps)  # as for a teacher's weights
        if not fitting and (agree or self._power(map(_change, steps), [1])):
            return "mean"
        return next((how for how in get_args(Merge) if how in fitting), None)

    def _metrics(self) -> Iterator[Mismatch]:
        """Find how much of each worker's state counts. A metric for which no power fits is given the combined batch."""
        layout, tally, powers = self.layout, self.layout.tally, dict[int, int]()
        places = {id(variable): place for place, variable in enumerate(layout.metrics.variables)}
        compiled = set(map(id, internals.compiled_metrics(layout.model)))
        for number, metric in enumerate(layout.step_metrics()):
            is_gathered = number in self.split.gathered_metrics
            own = [places[id(variable)] for variable in metric.variables if id(variable) in places]
            choices = (1,) if is_gathered else (0,) if id(metric) in compiled else (0, 1, -1, 2)
            found = {place: self._metric_power(place, metric, choices) for place in own}
            if None not in found.values():
                powers |= {place: power for place, power in found.items() if power}
            elif self.may_gather and not is_gathered:
                self.split = replace(self.split, gathered_metrics=self.split.gathered_metrics | {number})
            elif id(metric) in compiled and is_gathered:  # it has had the right arguments, so this is rounding
                powers |= dict.fromkeys(own, 1)
            elif self.may_gather:
                yield Mismatch(f"the value {metric.name!r} that the step logs is no mean or sum over rows", _LOG)
        self.split = replace(
            self.split,
            metric_powers={place: p for place, p in powers.items() if tally.sums[layout.metrics.spans[place]].any()},
        )

    def _metric_power(self, place: int, metric: keras.Metric, choices: Sequence[int]) -> int | None:
        tally, span = self.layout.tally, self.layout.metrics.spans[place]
        states, sums = self._each(lambda taken: taken.metrics), tally.sums[span]
        is_replayed = any(metric is each for each in tally.replayed)
        for step in states:
            found = step.parts[0] if is_replayed else tally.merged(step.parts)
            if self._gap(_mapped(step, lambda state: state[span][~sums]), found[span][~sums]) > 1:
                return None
        return self._power(
            (_mapped(step, lambda state: state[span][sums] - tally.start[span][sums]) for step in states), choices
        )

    def _weights(self) -> Iterator[Mismatch]:
        """The last word: the weights themselves. An optimizer can blow rounding up, so the bound is wide."""
        for step in self._each(lambda taken: np.concatenate([np.zeros(0), *taken.changes.values()])):
            if any(self._gap(step, part, self.trials.rounding, self._wide_tolerance) > 1 for part in step.parts):
                yield Mismatch("the weights after a split step are not those after a step on the whole batch", "")


def _norm(values: Any) -> float:
    values = np.asarray(values, float)
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(values).sum(where=np.isfinite(values)))


def _mapped(values: Values, change: Callable[[Any], Any]) -> Values:
    return Values(change(values.whole), change(values.noisy), list(map(change, values.parts)))


def _under(values: Values, key: Any, default: Any) -> Values:
    return _mapped(values, lambda each: each.get(key, default))


def _before_and_after(place: int, taken: Taken) -> tuple[Any, Any]:
    return taken.before.get(place), taken.after.get(place)


def _single(notes: Values, key: Call | int) -> Values | None:
    """The notes under a key, if every run has exactly one."""
    own = _under(notes, key, [])
    return (
        _mapped(own, lambda each: each[0])
        if {len(each) for each in (own.whole, own.noisy, *own.parts)} == {1}
        else None
    )


def _change(step: Values) -> Values:
    with np.errstate(invalid="ignore"):
        return _mapped(step, lambda pair: np.where(pair[0] == pair[1], 0, np.subtract(pair[1], pair[0], dtype=float)))


def _ulp(step: Values) -> float:
    """A size whose tolerance covers the rounding of the stored value."""
    return 1e-4 * _norm(step.whole[1]) if "float" in step.whole[1].dtype.name else 0.0


def _as_vectors(gradients: Values) -> Values:
    """Gradients, dense or sparse or missing, as vectors of one length."""
    everyone = [each for each in (gradients.whole, gradients.noisy, *gradients.parts) if each is not None]
    if not all(isinstance(each, list) for each in everyone):
        return _mapped(gradients, lambda each: np.zeros_like(everyone[0]) if each is None else each)
    known = np.unique(np.concatenate([ids for pieces in everyone for ids, _ in pieces]))
    width = int(np.prod(everyone[0][0][1].shape[1:]))

    def dense(pieces: list[SparseGradient] | None) -> np.ndarray:
        sums = np.zeros((len(known), width))
        for ids, rows in pieces or ():
            np.add.at(sums, np.searchsorted(known, ids), rows.reshape(len(ids), width))
        return sums.reshape(-1)

    return _mapped(gradients, dense)


def _pieces_of_the_batch(step: Values) -> Iterator[int]:
    """Yield the pieces for which each worker has looked up just the ids that the combined batch has."""
    for number, ((ids, _), *others) in enumerate(zip(*step.parts, strict=False)):
        is_alike = len(ids) and all(np.array_equal(ids, own) for own, _ in others)
        if is_alike and any(np.array_equal(ids, own) for own, _ in step.whole):
            yield number


def _counts_agree(step: Values, shared: set[int]) -> bool:
    """Whether the workers' look-ups together are those of the combined batch."""
    first, *others = step.parts
    own = [*first, *(piece for part in others for number, piece in enumerate(part) if number not in shared)]
    whole, found = (np.sort(np.concatenate([[], *(ids for ids, _ in pieces)])) for pieces in (step.whole, own))
    return np.array_equal(whole, found)
