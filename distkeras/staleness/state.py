"""What workers that step apart must merge beside their weights: counts, extremes and the average of `use_ema`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import Merge, aligned_copy
from distkeras.protocol.snapshots import ModelState
from distkeras.staleness.averaging import merged
from distkeras.staleness.rule import Arrays, Commit, Rule, Update

# Beside the four merges: "steps" changes alike on every worker, as a count of steps does. "trained" is a variable
# that an optimizer updates, outside the model's trainable weights. "float8" is a scale or a history of such a layer.
Kind = Merge | Literal["steps", "trained", "float8"]
_LAG = "lag of the average"


@dataclass(frozen=True)
class StateVariable:
    kind: Kind
    part: Literal["trainable", "moving", "counters"]  # of a `ModelState`
    start: int  # in the flat weights, or its index among the counters
    size: int
    # Whether workers go on from the merged value after every window. State that is used together with a variable
    # that has no exact merge, as a count is with a running variance, stays each worker's own for as long as it can.
    is_shared: bool = True

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class State:
    """Some variables of a model, as one float64 vector. It holds an infinite value as the largest finite one."""

    variables: tuple[StateVariable, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.variables)

    def where(self, keeps: Callable[[StateVariable], bool]) -> State:
        return State(tuple(filter(keeps, self.variables)))

    def by_kind(self) -> Iterator[tuple[Kind, State]]:
        for kind in dict.fromkeys(each.kind for each in self.variables):
            yield kind, State(tuple(each for each in self.variables if each.kind == kind))

    def read(self, model: ModelState) -> np.ndarray:
        values = [
            model.counters[each.start].reshape(-1) if each.part == "counters" else getattr(model, each.part)[each.span]
            for each in self.variables
        ]
        return np.nan_to_num(np.concatenate([np.zeros(0), *(each.astype(np.float64) for each in values)]), nan=np.nan)

    def written(self, model: ModelState, vector: np.ndarray) -> ModelState:
        """A copy of `model` in which the variables have these values."""
        flat = {part: aligned_copy(getattr(model, part)) for part in {v.part for v in self.variables} - {"counters"}}
        counters, first = list(model.counters), 0
        for each in self.variables:
            values, first = vector[first : first + each.size], first + each.size
            with np.errstate(over="ignore"):  # which gives infinity back
                if each.part == "counters":
                    counters[each.start] = _like(counters[each.start], values)
                else:
                    flat[each.part][each.span] = values
        return replace(model, counters=counters, **flat)

    def other_moving(self, model: ModelState) -> np.ndarray:
        """The model's moving weights, with zeros in place of these variables. Those may be infinite."""
        among = self.where(lambda each: each.part == "moving")
        return among.written(model, np.zeros_like(among.read(model))).moving


def _like(old: np.ndarray, values: np.ndarray) -> np.ndarray:
    if old.dtype.kind == "b":
        values = values > 0
    elif old.dtype.kind in "iu":  # a step that only some workers have taken counts as one
        limits = np.iinfo(old.dtype)
        values = np.clip(np.ceil(values - 1e-6), limits.min, np.nextafter(limits.max + 1.0, 0))
    return values.astype(old.dtype).reshape(old.shape)


def merged_state(kind: Kind, values: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """Merge the values of synchronous workers that have trained on `rows`. For a sum, all but one give their change."""
    if kind == "steps":
        return values[int(np.argmax(rows))]
    if kind == "sum":
        return merged("sum", values, [1] * len(values))
    return merged("mean" if kind == "trained" else "max" if kind == "float8" else kind, values, rows)


class MergeState(Rule):
    """The rule of an asynchronous centre for a `span` of a `State`'s vector.

    sum: c += d.  max, min: c = max(c, w), min(c, w).  steps, trained: c += d / n.  mean: as `RunningMean`.
    float8: c = w, since a maximum over all commits could never fall again.
    """

    def __init__(self, state: State, span: slice) -> None:
        self._pieces: list[tuple[StateVariable, slice]] = []
        first = -span.start
        for each in state.variables:
            self._pieces.append((each, slice(max(first, 0), max(first + each.size, 0))))
            first += each.size

    def apply(self, commit: Commit) -> Update:
        centre, start = commit.end.copy(), commit.end.copy()
        for variable, piece in self._pieces:
            old, end = commit.centre[piece], commit.end[piece]
            match variable.kind:
                case "sum":
                    centre[piece] = old + (end - commit.start[piece])
                case "steps" | "trained":
                    centre[piece] = old + (end - commit.start[piece]) / commit.workers
                case "max":
                    centre[piece] = np.maximum(old, end)
                case "min":
                    centre[piece] = np.minimum(old, end)
                case "mean":
                    centre[piece] = old + (end - old) / min(commit.number + 1, commit.workers)
            if variable.is_shared and variable.kind in ("sum", "max", "min", "trained"):
                start[piece] = centre[piece]
        return Update(centre, start=start)


@dataclass(frozen=True)
class Average:
    """An optimizer's moving average of one variable, under `use_ema`. The keys are those of its state."""

    key: str
    steps_key: str  # of that optimizer's count of steps
    momentum: float
    span: slice | None  # of the variable in the flat weights, if it is among them
    shape: tuple[int, ...]


class WithAverage(Rule):
    """Another rule, and beside it a moving average of the centre, which is kept as its lag: e - c.

    A commit is k / n steps of the average, so that it covers as much of the run as under a synchronous trainer. The
    centre is taken to move evenly over those steps.
    """

    def __init__(self, rule: Rule, momentum: float) -> None:
        self.rule, self.momentum = rule, momentum
        self.centre_state, self.worker_state = (*rule.centre_state, _LAG), rule.worker_state
        self.whole_variables = rule.whole_variables

    def apply(self, commit: Commit) -> Update:
        update = self.rule.apply(self._without_lag(commit))
        if not isinstance(update, Update) or np.shape(update.centre) != commit.centre.shape:
            return update  # the committer says what is wrong with it
        momentum, steps = self.momentum, commit.window / commit.workers
        kept = momentum**steps
        missed = momentum * (1 - kept) / (steps * (1 - momentum)) if momentum < 1 else 1.0
        lag = kept * commit.centre_state[_LAG] - missed * (update.centre - commit.centre)
        return dataclasses.replace(update, centre_state={**update.centre_state, _LAG: lag})

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        return self.rule.pull(centre, {name: state[name] for name in self.rule.centre_state}, workers)

    def foresee(self, commit: Commit) -> np.ndarray:
        return self.rule.foresee(self._without_lag(commit))

    def _without_lag(self, commit: Commit) -> Commit:
        state = {name: commit.centre_state[name] for name in self.rule.centre_state}
        return dataclasses.replace(commit, centre_state=state)
