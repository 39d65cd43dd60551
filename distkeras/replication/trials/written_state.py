"""Finds out, by trial steps on a replica, what kind of state a training step writes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras
import ml_dtypes
import numpy as np

from distkeras.arrays import Merge
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import is_from_keras, patched
from distkeras.model.layout import ModelLayout
from distkeras.model.variables import as_array, assign, is_seed
from distkeras.replication.trial_step import Observation, Subject
from distkeras.replication.trials.merges import merge_of
from distkeras.staleness.state import Kind

Values = dict[int, np.ndarray]  # by a variable's place in `ModelLayout.writable`
_PARTS = (5, 7)  # unequal, so that a mean of means shows
_ROWS = sum(_PARTS)
_WRAPPERS = (keras.layers.TorchModuleWrapper, keras.layers.JaxLayer, keras.layers.Lambda, keras.Model)


def own_state(layout: ModelLayout) -> list[int]:
    """The places of the variables that are not trainable, and that code other than Keras's own layers may write."""
    stock = {id(weight) for layer in _stock_layers(layout.model) for weight in internals.own_weights(layer)}
    stock -= set(map(id, layout.parts.thawed))
    first = len(layout.trainable.variables)
    return [place for place, each in enumerate(layout.writable) if place >= first and id(each) not in stock]


def calm_step(layout: ModelLayout, data: Any) -> Observation:
    """Take a trial step in which Keras's own layers run as in inference: without noise or a batch's statistics."""
    seeds = [*filter(is_seed, layout.model.variables), *layout.parts.seeds]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for layer in filter(internals.takes_training, _stock_layers(layout.model)):
            stack.enter_context(patched(layer, "call", partial(_in_inference, layer.call)))
        return Subject(layout.model, layout.parts.optimizers, [*layout.writable, *seeds]).observe(data)


def kinds_of_state(layout: ModelLayout, binding: Binding, example: Batch) -> dict[int, Kind | None]:
    """The kind of each variable of `own_state` that the step writes. None if it is of no kind that can be merged.

    Two batches in a row are each taken whole and in two parts. Where several merges fit, or none, steps from a very
    high and a very low value decide: a maximum stays at the high one, and a count goes on from both.
    """
    trials, places = _Trials(layout, binding, example), own_state(layout)
    before = {place: as_array(layout.writable[place]) for place in places}
    try:
        with _noticing_additions(layout.writable) as added:
            whole = trials.step(before, range(_ROWS))
        if not trials.written:
            return {}
        parts = trials.parts(before, 0)
        second, later = trials.step(whole, range(_ROWS, 2 * _ROWS)), trials.parts(whole, _ROWS)
    except Exception:  # it takes only batches of a certain size, say
        return dict.fromkeys(sorted(trials.written))
    fits: dict[int, list[Merge]] = {}
    for place in sorted(trials.written):
        first = merge_of(before[place], whole[place], [each[place] for each in parts], _PARTS)
        then = merge_of(whole[place], second[place], [each[place] for each in later], _PARTS)
        fits[place] = [how for how in first if how in then]

    kinds: dict[int, Kind | None] = {place: found[0] for place, found in fits.items() if len(found) == 1}
    floats = [place for place in fits if _is_float(before[place]) and place not in kinds]
    integers = [place for place in fits if not _is_float(before[place]) and kinds.get(place) not in ("max", "min")]
    for doubtful in filter(None, (floats, integers)):
        kinds |= {place: _plainest(before[place], fits[place]) for place in doubtful}
        high, low = ({place: _far(whole[place], sign) for place in doubtful} for sign in (1, -1))
        with suppress(Exception):  # such a value is no valid index, say
            above, below = (trials.step(before | start, range(_ROWS)) for start in (high, low))
            for place in doubtful:
                values = (each[place] for each in (before, whole, high, above, low, below))
                is_count = not _is_float(before[place]) or id(layout.writable[place]) in added
                kinds[place] = _kind_from_afar(fits[place], is_count, [each[place] for each in parts], *values)
    return dict(sorted(kinds.items()))


def _kind_from_afar(
    fits: Sequence[Merge], is_count: bool, parts: Sequence[np.ndarray], *values: np.ndarray
) -> Kind | None:
    """`values` are three pairs from before and after a step: from where the variable is, from high up, from low down.

    `is_count` says whether it is taken for a sum if it never changes, as a count of rare rows does not.
    """
    before, whole, high, above, low, below = (each.astype(np.float64) for each in values)
    stays_high, stays_low = np.array_equal(high, above), np.array_equal(low, below)
    if list(fits) == ["sum"]:  # unless it wraps around, as the position in a ring buffer does
        return "sum" if np.all(np.abs(above - high) <= np.abs(high) / 2) else None
    if stays_high != stays_low:
        return "max" if stays_high else "min"
    if stays_high and np.array_equal(before, whole):
        return "sum" if is_count else "mean"
    if not np.isfinite(before).all():
        return _plainest(values[0], fits)
    change = whole - before
    rounding = 4 * float(ml_dtypes.finfo(values[0].dtype).eps) if _is_float(values[0]) else 0.0
    if np.any(np.abs(above - high - change) > 1e-2 * np.abs(change).max() + rounding * np.abs(high)):
        return _plainest(values[0], fits)
    if fits:  # a count for each id is also a maximum, for as long as no id comes twice
        return "sum" if "sum" in fits else "steps"
    total = sum(part.astype(np.float64) - before for part in parts)  # it accumulates, but of rows with noise in them
    is_sum = np.abs(total - change).sum() <= np.abs(total / len(parts) - change).sum()
    return "sum" if is_sum or not _is_float(values[0]) else "mean"


def _plainest(value: np.ndarray, fits: Sequence[Merge]) -> Kind | None:
    """The kind of a variable that neither accumulates nor is an extreme, such as a teacher's weight."""
    if "mean" not in fits:
        return None
    return "mean" if _is_float(value) else "steps"


def _far(value: np.ndarray, sign: int) -> np.ndarray:
    """An array like `value`, far above or below all its finite values."""
    if value.dtype.kind == "b":
        return np.full_like(value, sign > 0)
    size = float(np.nan_to_num(np.abs(value.astype(np.float64)), posinf=0, neginf=0).max(initial=1))
    if _is_float(value):
        return np.full_like(value, sign * min(1e3 * size, float(ml_dtypes.finfo(value.dtype).max) / 4))
    limits = np.iinfo(value.dtype)
    distance = min(max(int(1e3 * size), 2**20), limits.max - limits.max // 4, 2**50)
    return np.full_like(value, max(sign * distance, limits.min))


def _is_float(value: np.ndarray) -> bool:
    return "float" in value.dtype.name


class _Trials:
    def __init__(self, layout: ModelLayout, binding: Binding, example: Batch) -> None:
        self._layout, self._binding, self._example = layout, binding, example
        self.written: set[int] = set()

    def step(self, start: Mapping[int, np.ndarray], rows: range) -> Values:
        """The values after a step on those rows of the example, if the variables begin at `start`."""
        for place, value in start.items():
            assign(self._layout.writable[place], value)
        batch = [array.take(rows, 0, mode="wrap") for array in self._example]
        written = calm_step(self._layout, as_tensors(self._binding, batch)).written
        self.written |= written.keys() & start.keys()
        return {place: written.get(place, value) for place, value in start.items()}

    def parts(self, start: Mapping[int, np.ndarray], first: int) -> list[Values]:
        cut = first + _PARTS[0]
        return [self.step(start, range(first, cut)), self.step(start, range(cut, first + _ROWS))]


@contextmanager
def _noticing_additions(variables: Sequence[Any]) -> Iterator[set[int]]:
    """Yield a set that gains the `id` of each Keras variable whose `assign_add` is called."""
    added: set[int] = set()

    def add(variable: keras.Variable, real: Callable[[Any], Any], value: Any) -> Any:
        added.add(id(variable))
        return real(value)

    with ExitStack() as stack:
        for each in variables:
            if isinstance(each, keras.Variable):
                stack.enter_context(patched(each, "assign_add", partial(add, each, each.assign_add)))
        yield added


def _stock_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers that run only Keras's own code."""

    def is_stock(layer: keras.Layer) -> bool:
        return is_from_keras(type(layer)) and not isinstance(layer, _WRAPPERS)

    return [layer for layer in internals.all_layers(model) if all(map(is_stock, internals.all_layers(layer)))]


def _in_inference(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "training" in kwargs or len(args) == 1:
        kwargs["training"] = False
    return call(*args, **kwargs)
