"""Finds out from a table's first rows which feeds get padding, and which of that padding the user means.

Padding is meant if `pad_values` names its column, or if the user's own function adds it to a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from distkeras.data.binding import Batch, Binding, Columns, Feed, row_count, taken
from distkeras.data.columns import ragged
from distkeras.data.columns.ragged import Packed, Values, expanded
from distkeras.errors import DataError
from distkeras.model import internals
from distkeras.model.inputs.nesting import as_tensors
from distkeras.seeding import seeded

Axis = tuple[int, int]  # a feed, and an axis of its rows
UnequalAxes = Mapping[str, Mapping[int, tuple[int, int]]]  # by column and axis: the least and the greatest length
_ROWS = 8  # that are tried, beside the smallest and the largest of each column


@dataclass(frozen=True)
class FirstRows:
    """What is known of a table's rows. Each part is computed when it is asked for."""

    columns: Callable[[], Mapping[str, Values]]  # a few good rows
    unequal_axes: Callable[[], UnequalAxes]  # on Spark it may take a job


@dataclass(frozen=True)
class Unequal:
    """Where the batches of a table would get padding that nobody has asked for."""

    axes: frozenset[Axis]
    rows: list[Batch]  # a few, each by itself


def with_named_pad_values(binding: Binding) -> Binding:
    """Give each feed the value that `pad_values` has for its column."""
    feeds = list(binding.feeds)
    for index, feed in enumerate(feeds):
        if len(feed.columns) != 1 or (value := (binding.pad_values or {}).get(feed.columns[0])) is None:
            continue
        try:
            Feed(feed.role, feed.columns, (), feed.dtype).fill({feed.columns[0]: np.array([value])})
        except DataError:
            if not binding.transforms:  # which may turn it into a value that fits
                raise DataError(
                    f"`pad_values` has {value!r} for column {feed.columns[0]!r}, but {feed.role} takes values of "
                    f"type {feed.dtype}. Give one of that type."
                ) from None
        else:
            feeds[index] = replace(feed, pad_value=value)
    return replace(binding, feeds=tuple(feeds))


def with_ragged_inputs(binding: Binding, model: keras.Model, example: Callable[[Binding], Batch]) -> Binding:
    """Give ragged tensors to the inputs that are declared ragged.

    They get dense ones, as other inputs do, if the model fails on ragged ones, returns one, or is compiled by XLA.
    """
    dense, added = replace(binding, as_ragged=None), []
    declared = keras.tree.flatten(internals.input_structure(model))
    for tensor, index in zip(declared, keras.tree.flatten(binding.x), strict=False):
        if getattr(tensor, "ragged", False) and None in (feed := binding.feeds[index]).shape:
            depth = len(feed.shape) - feed.shape[::-1].index(None)
            added.append(Feed(f"the lengths of {feed.role}", (), feed.shape[:depth], "int32", presence_of=index))
    if not added or (model.compiled and model.jit_compile):
        return dense
    binding = replace(binding, feeds=(*binding.feeds, *added))
    try:
        x = keras.utils.unpack_x_y_sample_weight(as_tensors(binding, [array[:2] for array in example(binding)]))[0]
        outputs = keras.tree.flatten(internals.forward(model, x, False))
    except Exception:  # most layers of Keras take only dense tensors
        return dense
    return dense if any(hasattr(output, "ragged_rank") for output in outputs) else binding


def with_own_padding(binding: Binding, first: FirstRows, columns: Collection[str]) -> Binding:
    """Find what meant padding looks like in each feed, once the user's functions have run.

    Batches can then be padded further, to the longest row of several workers. `columns` are those that are read.
    """
    known = [*columns, *(name for feed in binding.feeds for name in feed.columns if name not in columns)]
    if unknown := [name for name in binding.pad_values or {} if name not in known]:
        raise ValueError(f"`pad_values` names {unknown[0]!r}, which the model is not fed. Name one of {known}.")
    if not (binding.transforms or binding.class_weight) or not _open_axes(binding):
        return binding
    feeds = list(binding.feeds)
    unchecked = replace(binding, feeds=tuple(replace(feed, labels=None) for feed in feeds))
    for alone, together in _padded_as_meant(unchecked, first.columns()):
        for index, (own, longer) in enumerate(zip(alone, together, strict=True)):
            if own.shape[1:] != longer.shape[1:] and feeds[index].presence_of is None:
                feeds[index] = _padding_like(feeds[index], own[:1], longer[:1])
    return replace(binding, feeds=tuple(feeds))


def unequal(binding: Binding, first: FirstRows, *, training: bool) -> Unequal | None:
    """Find the axes along which rows can differ, other than those of ragged inputs and those that may be padded."""
    if not (open_axes := _open_axes(binding)):
        return None
    by_column = first.unequal_axes()
    unasked = {name: axes for name, axes in by_column.items() if name not in (binding.pad_values or {})}
    if not (unasked or binding.transforms):
        return None
    columns = first.columns()
    bound = _each_alone(binding, columns, training)
    if not bound:
        return None  # the workers name the rows that fail
    rows, number = list(bound.values()), next(iter(bound))
    row = _row(binding, columns, number)
    apart = _attempts(binding, _resized(row, unasked), training)
    together = _attempts(binding, _resized(row, by_column), training) if by_column != unasked else []

    def differing(batches: Sequence[Batch]) -> set[Axis]:
        return {(feed, axis) for feed, axis in open_axes if len({each[feed].shape[1 + axis] for each in batches}) > 1}

    axes = open_axes if unasked and not (apart or together) else differing([*rows, *together])
    axes = {axis for axis in axes if not binding.feeds[axis[0]].pads} | differing([rows[0], *apart])
    return Unequal(frozenset(axes), rows) if axes else None


def _open_axes(binding: Binding) -> set[Axis]:
    """The open axes in which the model can see padding. That of a ragged input is taken off again."""
    hidden = {
        each for i, feed in enumerate(binding.feeds) if feed.presence_of is not None for each in (i, feed.presence_of)
    }
    feeds = [(index, feed) for index, feed in enumerate(binding.feeds) if index not in hidden]
    return {(index, axis) for index, feed in feeds for axis, length in enumerate(feed.shape) if length is None}


def _row(binding: Binding, columns: Mapping[str, Values], number: int) -> Columns:
    """A row twice, as `squeeze` in the user's function would trip over a batch of one."""
    pad_values = binding.pad_values or {}
    return {name: expanded(each, pad_values.get(name)) for name, each in taken(columns, np.full(2, number)).items()}


def _each_alone(binding: Binding, columns: Mapping[str, Values], training: bool) -> dict[int, Batch]:
    """A few rows by their numbers, each bound by itself."""
    numbers = list(range(min(_ROWS, row_count(columns))))
    for values in columns.values():
        if isinstance(values, Packed):
            numbers += [int(values.lengths.argmin()), int(values.lengths.argmax())]
    found = {}
    with seeded(0):
        for number in dict.fromkeys(numbers):
            with suppress(Exception):  # the workers skip or name such a row
                batch = binding.bind(taken(columns, np.full(2, number)), training=training)
                found[number] = [array[:1] for array in batch]
    return found


def _attempts(binding: Binding, made_up: Iterable[Mapping[str, Values]], training: bool) -> list[Batch]:
    """Bind rows that are not in the data. The user's functions may refuse them."""
    found = []
    with seeded(0):
        for columns in made_up:
            with suppress(Exception):
                found.append(binding.bind(columns, training=training))
    return found


def _resized(row: Columns, axes: UnequalAxes) -> Iterator[Columns]:
    """The row as short and as long as any in the table, since the first rows may all have one length."""
    if not axes:
        return
    for end in (min, max):
        resized = dict(row)
        for name, own in axes.items():
            for axis, lengths in own.items():
                resized[name] = resized[name].take(np.arange(max(end(lengths), 1)), 1 + axis, mode="wrap")
        yield resized


def _padded_as_meant(binding: Binding, columns: Mapping[str, Values]) -> Iterator[tuple[Batch, Batch]]:
    """Yield a row by itself, and the same row first in a batch in which it has nothing but meant padding."""
    training = binding.augment is None  # class weights count only in training, but `augment` is random
    if not (alone := _each_alone(binding, columns, training)):
        return
    short, *_, long = sorted([*alone, *alone], key=lambda number: sum(array.size for array in alone[number]))
    row, pad_values = _row(binding, columns, short), binding.pad_values or {}
    lists = {name: shapes.shape[1] for name, each in columns.items() if (shapes := ragged.shapes(each)) is not None}
    made_up: list[Mapping[str, Values]] = []
    if named := lists.keys() & pad_values:
        longer = dict(row)
        for name in named:
            rest = row[name].shape[2:]
            padding = ragged.blank((2, 2, *rest), row[name].dtype, pad_values[name])
            longer[name] = np.concatenate([row[name], padding], axis=1)
        made_up.append(longer)
    if short != long:  # a function may pad what it makes of texts, for one
        made_up.append(taken(columns, np.array([short, long])) | {name: row[name] for name in lists})
    for together in _attempts(binding, made_up, training):
        yield alone[short], together


def _padding_like(feed: Feed, own: np.ndarray, longer: np.ndarray) -> Feed:
    """Have the feed pad as was done to make the row `longer` of the row `own`, if that was padding."""
    if any(before > after for before, after in zip(own.shape, longer.shape, strict=True)):
        return feed
    depth = max(axis for axis, length in enumerate(feed.shape, 1) if length is None)
    for in_front in (False, True):
        step = longer.reshape(-1, *longer.shape[1 + depth :])[0 if in_front else -1, ...]
        value = step.flat[0] if (step == step.flat[0]).all() else step
        found = replace(feed, pad_value=_hashable(np.asarray(value).tolist()), pads_in_front=in_front)
        padded = found.padded(own, longer.shape[1:])
        if np.allclose(padded, longer, equal_nan=True) if own.dtype.kind == "f" else np.array_equal(padded, longer):
            return found
    return feed


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
