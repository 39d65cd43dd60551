"""Checks before a run whether padding changes a row's outputs, loss or metrics. If so, rows run by shape.

A spare copy of the model takes its steps on a few rows, with and without padding. Its weights are moved at random,
because a weight that starts at zero can hide an effect. The rows are also cut short, so that padding outweighs them.
A check that cannot be made counts as a change.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.data import grouping
from distkeras.data.binding import Batch, Binding
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.checks import stateful_layers
from distkeras.model.inputs.matching import Match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inputs.padding import Axis, Unequal, unequal
from distkeras.model.inspection import overrides, patched
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.variables import as_array, is_seed
from distkeras.replication.pickling import dump, load
from distkeras.replication.trial_step import undoing
from distkeras.seeding import seeded

_SHORT = (2, 4, 8, 16)  # lengths to cut the rows to, until the model takes one
_NOISE = 65521  # values that are drawn for a weight. A larger one repeats them
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2  # of a tensor's largest value; the second for layers of 16 bits


def with_padding_checked(
    matched: Match, opened: Binding, layout: ModelLayout, methods: Sequence[str], batch_rows: int | None
) -> Match:
    """Settle `by_shape` and `evaluates_by_shape`. `opened` is the binding before any of its axes were fixed."""
    fixed_rows = batch_rows if matched.binding.rows or stateful_layers(layout.model) else None
    spare, tables = _Spare(layout, opened, fixed_rows), list(matched.first_rows.values())
    by_shape = evaluates_by_shape = False
    if "train_step" in methods and (found := unequal(opened, tables[0], training=True)):
        by_shape = evaluates_by_shape = _Check(spare, "train_step", found).changes_results()
    if "test_step" in methods and not evaluates_by_shape and (found := unequal(opened, tables[-1], training=False)):
        evaluates_by_shape = _Check(spare, "test_step", found).changes_results()
    if fixed_rows and (by_shape or (evaluates_by_shape and "test_step" in methods)):
        raise ModelError(
            "The rows differ in shape, and padding would change their results, but the model needs batches of exactly "
            f"{fixed_rows} rows, so those of one shape cannot run by themselves. Give the model a mask, or name the "
            "columns in `pad_values` if padding is meant."
        )
    return replace(matched, binding=replace(matched.binding, by_shape=by_shape, evaluates_by_shape=evaluates_by_shape))


@dataclass(frozen=True)
class _Seen:
    """What a step has computed."""

    outputs: list[np.ndarray]
    losses: list[np.ndarray]  # the loss, if it is reported; and the gradients' norms, for a step of the user's own
    metrics: list[np.ndarray]  # their values, and the proportions of their state


class _Check:
    """Pads some rows in one kind of step."""

    def __init__(self, spare: _Spare, method: str, found: Unequal) -> None:
        self._spare, self._method, self._rows, self._binding = spare, method, found.rows, spare.binding
        # What is as long as such an axis in every row is padded with it, and a number that is its length follows it.
        lengths = [self._lengths(axis) for axis in found.axes]
        feeds = list(enumerate(self._binding.feeds))
        meant = [(index, axis) for index, feed in feeds for axis, n in enumerate(feed.shape) if feed.pads and not n]
        self._axes = sorted({*found.axes, *(axis for axis in meant if self._lengths(axis) in lengths)})
        self._counts = {index: axis for index, _ in feeds for axis in self._axes if self._is_count(index, axis)}
        unasked, padded = {feed for feed, _ in found.axes}, {feed for feed, _ in self._axes}
        inputs, labels = (set(keras.tree.flatten(each)) for each in (self._binding.x, self._binding.y))
        self._compares_outputs = bool(inputs & unasked)
        self._compares_loss = bool(labels & unasked or not labels & padded)  # else the labels' padding is meant

    def changes_results(self) -> bool:
        verdicts: list[bool | None] = []
        for limit in (*_SHORT, None):
            verdicts.append(self._changes(self._cut(limit), limit, 1))
            if verdicts[-1] is not None:
                break
        # The opposite weights rank padding differently, and labels of nothing but zeros would hide a loss.
        for own_limit in dict.fromkeys([limit, None]):
            if not any(verdicts):
                batch = self._cut(own_limit)
                verdict = self._changes(self._with_labels(batch), own_limit, -1)
                verdicts.append(self._changes(batch, own_limit, -1) if verdict is None else verdict)
        return any(verdicts) or False not in verdicts

    def _changes(self, batch: Batch, limit: int | None, sign: int) -> bool | None:
        """Whether padding changes a step on the batch. None if the model does not take it even without padding."""
        self._spare.move_weights(sign)
        plain = self._spare.step(self._method, batch)
        if plain is None or not all(np.isfinite(each).all() for each in plain.losses):
            return None
        if (padded := self._spare.step(self._method, self._padded(batch, limit))) is None:
            return True
        if self._compares_outputs and not self._spare.agree(plain.outputs, padded.outputs, at_start=True):
            return True
        if not self._compares_loss and (plain.outputs or not self._compares_outputs):
            return False
        return not self._spare.agree([*plain.losses, *plain.metrics], [*padded.losses, *padded.metrics])

    def _cut(self, limit: int | None) -> Batch:
        """Rows of one shape, cut to the `limit`: as many as possible or, without a limit, the smallest.

        They are shorter than the longest row, since the model may take no row that is longer than that.
        """
        most = {axis: min(max(max(self._lengths(axis)) - 1, 1), limit or math.inf) for axis in self._axes}
        rows = [list(row) for row in self._rows]
        for row in rows:
            for (feed, axis), length in most.items():
                row[feed] = row[feed][(slice(None),) * (1 + axis) + (slice(int(length)),)]
            for feed, counted in self._counts.items():
                row[feed] = np.minimum(row[feed], int(most[counted]))
        groups = grouping.merged(rows)
        return max(groups, key=lambda group: len(group[0])) if limit else min(groups, key=_row_size)

    def _padded(self, batch: Batch, limit: int | None) -> Batch:
        shapes = [list(array.shape[1:]) for array in batch]
        for feed, axis in self._axes:
            longest = max(self._lengths((feed, axis)))
            shapes[feed][axis] = max(min(longest, 4 * limit + 3) if limit else longest, shapes[feed][axis] + 1)
        parts = zip(self._binding.feeds, batch, shapes, strict=True)
        return [feed.padded(array, tuple(shape)) for feed, array, shape in parts]

    def _with_labels(self, batch: Batch) -> Batch:
        """Put a 1 at the start of the labels and weights that are all zero."""
        batch = [array.copy() for array in batch]
        for index in set(keras.tree.flatten([self._binding.y, self._binding.weight])) - {None}:
            flat = batch[index].reshape(len(batch[index]), -1)
            flat[~flat.any(axis=1), 0] = 1
        return batch

    def _lengths(self, axis: Axis) -> list[int]:
        return [row[axis[0]].shape[1 + axis[1]] for row in self._rows]

    def _is_count(self, feed: int, axis: Axis) -> bool:
        """Whether a feed holds the length of that axis. An empty row has a length of 1 here."""
        values = [row[feed] for row in self._rows]
        is_number = None not in self._binding.feeds[feed].shape and values[0].size == 1 and values[0].dtype != object
        return is_number and [max(each.item(), 1) for each in values] == self._lengths(axis)


class _Spare:
    """A copy of the model that the check may spoil. It is made when it is first needed."""

    def __init__(self, layout: ModelLayout, binding: Binding, rows: int | None) -> None:
        self.binding, self._original, self._rows, self._sign = binding, layout, rows, 0

    @cached_property
    def _layout(self) -> ModelLayout:
        return ModelLayout(*load(dump((self._original.model, self._original.parts)))[0])

    def move_weights(self, sign: int) -> None:
        """Make the trainable weights the model's own, plus or minus noise."""
        if sign == self._sign:
            return
        random, self._sign = np.random.default_rng(0), sign
        for weight, original in zip(
            *(each.trainable.variables for each in (self._layout, self._original)), strict=True
        ):
            values = as_array(original)
            if "float" in values.dtype.name and values.size and not weight.overwrite_with_gradient:
                spread = float(values.reshape(-1)[:_NOISE].astype(np.float64).std())
                scale = sign * max(spread, 1 / math.sqrt(math.prod(values.shape[:-1]))) / 2
                noise = (scale * random.normal(size=min(values.size, _NOISE))).astype(values.dtype)
                weight.assign(values + np.resize(noise, values.shape))

    def step(self, method: str, batch: Batch) -> _Seen | None:
        """Take a step that changes nothing, with dropout and the like switched off. None if it raises."""
        layout, engine = self._layout, backends.load().engine
        model, rows = layout.model, self._rows or max(len(batch[0]), 2)  # `squeeze` trips over a batch of one
        data = as_tensors(self.binding, [array.take(range(rows), 0, mode="wrap") for array in batch])
        variables = [*layout.writable, *layout.frozen, *filter(is_seed, model.variables), *layout.parts.seeds]
        outputs: list[Any] = []
        norms: list[Any] = []

        def call(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            outputs.extend(engine.detached(each) for each in keras.tree.flatten(result) if keras.ops.is_tensor(each))
            return result

        def apply(gradients: list[Any], _: list[Any]) -> None:
            if overrides(model, method):  # what it reports need not be what it minimizes
                norms.extend(_norm(each) for each in gradients if each is not None)

        try:
            with ExitStack() as stack:
                for context in (warnings.catch_warnings(action="ignore"), seeded(0), engine.eagerly(variables)):
                    stack.enter_context(context)
                stack.enter_context(internals.eager_float8(model))
                stack.enter_context(undoing(variables))
                for optimizer, known in layout.parts.optimizers:
                    stack.enter_context(intercepted(optimizer, known, apply))
                    stack.enter_context(patched(optimizer, "scale_loss", lambda loss: loss))
                for layer in _random_layers(model):
                    stack.enter_context(patched(layer, "call", partial(_as_in_inference, layer.call)))
                stack.enter_context(patched(model, "call", partial(call, model.call)))
                model.reset_metrics()
                logs, (outputs, norms) = engine.trial(model, method, data, lambda: (outputs, norms))
                logs = dict(logs) if isinstance(logs, dict) else {}
                losses = _numbers([logs.pop("loss", None)]) + ([np.array(_numbers(norms))] if norms else [])
                return _Seen(_numbers(outputs), losses, [*_numbers(logs), *_states(model)])
        except Exception:  # the user's code may raise anything
            return None

    def agree(self, these: list[np.ndarray], those: list[np.ndarray], *, at_start: bool = False) -> bool:
        """Whether arrays are equal but for rounding. If `at_start`, `those` may go on beyond the ends of `these`."""
        is_half = any("16" in layer.compute_dtype for layer in internals.all_layers(self._layout.model))
        if len(these) != len(those):
            return False
        for this, that in zip(these, those, strict=True):
            if at_start and this.ndim == that.ndim:
                that = that[tuple(map(slice, this.shape))]
            largest = np.abs(this[np.isfinite(this)]).max(initial=0)
            bound = largest * (_HALF_TOLERANCE if is_half else _TOLERANCE) + 1e-7
            if this.shape != that.shape or not np.allclose(this, that, 0, bound, equal_nan=True):
                return False
        return True


def _random_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """The layers that draw in training, and keep no statistics. Their draws would differ with the shape."""
    for layer in internals.all_layers(model):
        draws = any(isinstance(each, keras.random.SeedGenerator) for each in vars(layer).values())
        if (draws or isinstance(layer, keras.layers.RNN)) and not layer.non_trainable_weights:
            yield layer


def _as_in_inference(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))


def _norm(gradient: Any) -> Any:
    engine = backends.load().engine
    values = parts[1] if (parts := engine.sparse_parts(gradient)) else gradient
    return engine.detached(keras.ops.sqrt(keras.ops.sum(keras.ops.square(keras.ops.cast(values, "float32")))))


def _states(model: keras.Model) -> Iterator[np.ndarray]:
    """Each metric's state without its scale. Keras divides both sums of a masked accuracy by the padded length."""
    for metric in internals.all_metrics(model):
        state = np.concatenate([np.zeros(0), *(each.reshape(-1) for each in _numbers(metric.variables))])
        yield state / (np.abs(state[np.isfinite(state)]).max(initial=0) or 1)


def _numbers(nested: Any) -> list[np.ndarray]:
    arrays = (as_array(each) for each in keras.tree.flatten(nested) if each is not None)
    return [array.astype(np.float64) for array in arrays if array.dtype.kind not in "OSU"]


def _row_size(batch: Batch) -> int:
    return sum(array[0].size for array in batch)
