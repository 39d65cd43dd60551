"""Chooses the shape of scalar columns for a model that does not declare its inputs.

`fit` would give it arrays of shape (rows,). Some models need (rows, 1) instead, as a Dense layer does, and only
running them tells which.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice
from typing import Any

import keras

from distkeras.data.binding import Batch, Binding, Columns
from distkeras.model import internals
from distkeras.model.inputs.nesting import as_tensors

_TRIES = 16
_ROWS = 2, 5  # with one size of batch, a mistake could go unnoticed because another axis has that length too


@dataclass(frozen=True)
class Spare:
    """A model to try inputs on. A try may build it for the wrong shapes."""

    model: keras.Model
    rehearse: Callable[[Binding, Batch], object] | None = None  # goes through its steps, and raises where they would


Spares = Callable[[], AbstractContextManager[Spare]]


def alternatives(inputs: Binding, scalars: Sequence[int]) -> list[Binding]:
    """List the ways to give an axis of length 1 to some of the feeds in `scalars`, the likeliest first.

    The first way adds none. The second adds it to floats, which usually go to a Dense layer, and the third to all.
    """
    floats = tuple(index for index in scalars if "float" in inputs.feeds[index].dtype)
    others = chain.from_iterable(combinations(scalars, size) for size in range(1, len(scalars)))
    subsets = dict.fromkeys([(), floats, tuple(scalars), *islice(others, _TRIES)])
    return [_with_axis(inputs, subset) for subset in islice(subsets, _TRIES)]


def _with_axis(inputs: Binding, chosen: Sequence[int]) -> Binding:
    feeds = [replace(feed, shape=(1,)) if index in chosen else feed for index, feed in enumerate(inputs.feeds)]
    return replace(inputs, feeds=tuple(feeds))


def best_of(
    ways: Sequence[Binding], columns: Columns, spares: Spares, with_labels: Callable[[Binding, keras.Model], Binding]
) -> Binding:
    """Return the first of the `ways` to feed the inputs that the model takes, or else the one that gets furthest."""
    if len(ways) == 1:
        return ways[0]
    outcomes = []
    for inputs in ways:
        with spares() as spare, warnings.catch_warnings(action="ignore"):
            misshapen = _misshapen_outputs(spare.model, inputs, columns)
            takes_steps = _takes_steps(spare, inputs, columns, with_labels)
        if not misshapen and (takes_steps if spare.rehearse else misshapen is not None):
            return inputs
        outcomes.append((takes_steps, misshapen is not None, -(misshapen or 0)))
    if not any(takes_steps or is_called for takes_steps, is_called, _ in outcomes):
        # The fault lies elsewhere. Avoid an error that hides it by saying that a Dense layer got only one axis.
        return next(
            (way for way in ways if all(feed.shape or "float" not in feed.dtype for feed in way.feeds)), ways[0]
        )
    return ways[outcomes.index(max(outcomes))]


def _batches(binding: Binding, columns: Columns) -> Iterator[Batch]:
    unchecked = replace(binding, feeds=tuple(replace(feed, labels=None) for feed in binding.feeds))
    batch = unchecked.bind(columns, training=False)
    for rows in _ROWS:
        yield [array.take(range(rows), 0, mode="wrap") for array in batch]


def _misshapen_outputs(model: keras.Model, inputs: Binding, columns: Columns) -> int | None:
    """Count the outputs whose shape suggests a mistake. None if the model cannot be called.

    A wrong shape need not raise: the sum of arrays of shapes (rows,) and (rows, 1) has shape (rows, rows).
    """
    shapes = []
    try:
        for batch in _batches(inputs, columns):
            x = keras.utils.unpack_x_y_sample_weight(as_tensors(inputs, batch))[0]
            outputs = keras.tree.flatten(internals.forward(model, x, False))
            shapes.append([tuple(getattr(output, "shape", ())) for output in outputs])
    except Exception:  # the user's code may raise anything
        return None
    if len(shapes[0]) != len(shapes[1]):
        return len(shapes[1])
    return sum(not _is_by_row(*pair) for pair in zip(*shapes, strict=True))


def _is_by_row(few: tuple[Any, ...], more: tuple[Any, ...]) -> bool:
    """Whether an output has rows of one shape. Rows of (1, 1) are what is left of scores between all pairs of rows."""
    return (few[:1] + more[:1]) == _ROWS and few[1:] == more[1:] != (1, 1)


def _takes_steps(
    spare: Spare, inputs: Binding, columns: Columns, with_labels: Callable[[Binding, keras.Model], Binding]
) -> bool:
    if spare.rehearse is None:
        return False
    with suppress(Exception):  # the user's code may raise anything
        binding = with_labels(inputs, spare.model)
        for batch in _batches(binding, columns):
            spare.rehearse(replace(binding, rows=len(batch[0])), batch)
        return True
    return False
