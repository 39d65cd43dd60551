"""Checks tables against a model by their first rows, which decide how the tables are read.

A subclassed model does not say which axes may have any length, nor does a loss. So other lengths are tried.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, islice
from typing import Any, Protocol

import keras
import numpy as np
import pyarrow as pa

from distkeras import checks
from distkeras.data.binding import Batch, Binding, Columns, row_count, taken
from distkeras.data.columns.decode import Format, Kind, Reader, decode
from distkeras.data.columns.ragged import Values, expanded
from distkeras.data.columns.shapes import OpenShape, Ranges, extent, is_list, length_ranges
from distkeras.data.holdout import HeldOut
from distkeras.data.invalid_rows import blamed, find_invalid_rows
from distkeras.data.options import listed
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.inputs.codes import check_text, has_keyed_layers, trying
from distkeras.model.inputs.formats import NoUsableRow, axes_of, format_of, with_axes, with_ids_as_text
from distkeras.model.inputs.id_limits import with_id_limits
from distkeras.model.inputs.labels import check_indices
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inputs.padding import Axis, FirstRows, UnequalAxes, with_named_pad_values, with_ragged_inputs
from distkeras.model.inputs.signature import Signature

_TRIES = 16
_SAMPLE_ROWS = 32
_SEARCH_ROWS = 10_000
_VARIED_FROM = 4096  # rows among which the proof looks for unusual ones


class Table(Protocol):
    """The columns that a model is fed, in the order of `Signature.columns`."""

    def head(self, rows: int) -> list[pa.Array]: ...

    def length_ranges(self, columns: Sequence[int]) -> list[Ranges]:
        """For columns of arrays: each axis's least and greatest length in all the rows."""


class CountedTable(Table, Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def content(self) -> str | None:
        """A digest of all the rows in any order, if their order is not in the user's hands."""


@dataclass(frozen=True)
class Tables:
    """The data of a run."""

    signature: Signature
    training: CountedTable
    validation: CountedTable | HeldOut | None


@dataclass(frozen=True)
class Match:
    binding: Binding
    readers: dict[str, Reader]  # by table
    example: Batch  # a few good rows of the first table
    first_rows: dict[str, FirstRows]  # by table
    varied: Callable[[Binding], Batch] | None = None  # other rows of the first table, the most unusual first


def fraction(validation: Any) -> float | None:
    checks.number("validation", validation, "(0, 1)", optional=True)
    return None if validation is None else float(validation)


@trying()
def match(
    signature: Signature,
    copy: keras.Model,
    tables: Mapping[str, Table],
    skip_invalid: bool,
    search: int = _SEARCH_ROWS,
    as_ragged: Callable[[Any, Any], Any] | None = None,
) -> Match:
    """Work out how to feed the tables to the model, from up to `search` rows of each. Its `copy` may be called.

    `as_ragged` is the backend's `Binding.as_ragged`, if it has ragged tensors.
    """

    def attempt(signature: Signature, rows: int) -> Match:
        samples = [_Sample(signature, table, name, rows, skip_invalid) for name, table in tables.items()]
        first = samples[0].alike_rows()
        binding = with_named_pad_values(signature.bind(first, copy))
        if as_ragged:
            binding = with_ragged_inputs(replace(binding, as_ragged=as_ragged), copy, partial(samples[0].bound, first))
        binding = _with_open_axes(signature, binding, copy, samples, first)
        if copy.built:  # else it may yet make a DynamicEmbedding
            check_text(binding, copy)
        binding = with_id_limits(binding, copy, partial(samples[0].bound, first, binding))
        readers = {sample.name: sample.reader(binding) for sample in samples}
        example, *_ = [sample.example(readers[sample.name], binding) for sample in samples]  # each one is checked
        first_rows = {each.name: each.first_rows(readers[each.name]) for each in samples}
        return Match(binding, readers, example, first_rows, partial(samples[0].varied, readers[samples[0].name]))

    def searching(*, takes_ids: bool) -> Match:
        try:
            return attempt(replace(signature, takes_ids=takes_ids), _SAMPLE_ROWS)
        except NoUsableRow:
            return attempt(replace(signature, takes_ids=takes_ids), search)

    if not has_keyed_layers(copy):  # but building it may make one
        try:
            found = searching(takes_ids=False)
            if not has_keyed_layers(copy):
                return found
        except (DataError, ModelError):
            if not has_keyed_layers(copy):
                raise
    return searching(takes_ids=True)


def _with_open_axes(
    signature: Signature, binding: Binding, copy: keras.Model, samples: Sequence[_Sample], rows: Columns
) -> Binding:
    """Open the undeclared axes whose length the model leaves free, and the data does or may vary."""
    inputs = set(keras.tree.flatten(binding.x)) if internals.input_structure(signature.model) is not None else set()
    candidates = [
        (index, axis)
        for index, feed in enumerate(binding.feeds)
        if index not in inputs
        and len(feed.columns) == 1
        and (binding.transforms or feed.columns[0] in samples[0].lists)
        for axis, length in enumerate(feed.shape)
        if length is not None and (feed.shape != (1,) or feed.columns[0] in samples[0].lists or binding.preprocessor)
    ]
    if not candidates:
        return binding

    def varies(feed: int, axis: int) -> bool:
        lengths = {sample.extents[binding.feeds[feed].columns[0]][axis : axis + 1] for sample in samples}
        return (None,) in lengths or len(lengths) > 1

    free = _free_axes(copy, binding, samples[0].bound(rows, binding), candidates)
    return _opened(binding, [axis for axis in free if binding.transforms or varies(*axis)])


def _free_axes(model: keras.Model, binding: Binding, batch: Batch, candidates: Iterable[Axis]) -> list[Axis]:
    """Find the axes that may have another length. Equally long ones may have to change together, as with a mask."""
    by_length = defaultdict(list)
    for feed, axis in candidates:
        by_length[batch[feed].shape[1 + axis]].append((feed, axis))
    free: list[Axis] = []
    for length, axes in by_length.items():
        subsets = (subset for size in range(len(axes), 0, -1) for subset in combinations(axes, size))
        for subset in islice(subsets, _TRIES):
            others = [other for other in (2 * length, length // 2) if other > 1]  # 1 would be broadcast
            if any(_runs(model, binding, batch, subset, other) for other in others):
                free += subset
                break
    return free


def _opened(binding: Binding, axes: Collection[Axis]) -> Binding:
    feeds = [
        replace(feed, shape=tuple(None if (index, axis) in axes else n for axis, n in enumerate(feed.shape)))
        for index, feed in enumerate(binding.feeds)
    ]
    if binding.class_weight and (weight := binding.weight) is not None:
        feeds[weight] = replace(feeds[weight], shape=feeds[binding.y].shape[: len(feeds[weight].shape)])
    return replace(binding, feeds=tuple(feeds))


def _runs(model: keras.Model, binding: Binding, batch: Batch, axes: Collection[Axis], length: int) -> bool:
    resized = [array[:2] for array in batch]
    for feed, axis in axes:
        resized[feed] = resized[feed].take(np.arange(length), 1 + axis, mode="wrap")
    x, y, weight = keras.utils.unpack_x_y_sample_weight(as_tensors(binding, resized))
    try:
        outputs = internals.forward(model, x, False)
        if y is not None:
            internals.total_loss(model, x, y, outputs, None if binding.class_weight else weight, False)
    except Exception:
        return False
    # A label that has a value for each of the output's must change with it, although a loss would broadcast it.
    sizes = {
        math.prod(shape[1:]) for output in keras.tree.flatten(outputs) if len(shape := getattr(output, "shape", ()))
    }
    return all(feed in keras.tree.flatten(binding.x) or batch[feed][0].size not in sizes for feed, _ in axes)


def _traits(values: Values) -> list[np.ndarray]:
    """For each row: its length if that varies, or else its least value, its greatest, and its number of zeros."""
    if not isinstance(values, np.ndarray):
        return [values.lengths]
    if values.dtype.kind not in "biuf" or not values.size:
        return []
    rows = values.reshape(len(values), -1)
    return [np.nan_to_num(each.astype(float)) for each in (rows.min(axis=1), rows.max(axis=1), (rows == 0).sum(axis=1))]


class _Sample:
    """The first rows of a table."""

    def __init__(self, signature: Signature, table: Table, name: str, rows: int, skip_invalid: bool) -> None:
        self.name, self._signature, self._table, self._skip_invalid = name, signature, table, skip_invalid
        self._arrays = dict(zip(signature.columns, table.head(rows), strict=True))
        if not row_count(self._arrays):
            raise DataError(f"The {name} data is empty. Check the filters and joins that made it.")
        self._formats = dict.fromkeys(self._arrays, Format(kind=Kind.RAW))
        self.lists = [name for name, array in self._arrays.items() if is_list(array.type) and not signature.is_raw]
        if not signature.is_raw:
            ports = {column: port for port in reversed(signature.ports()) for column in port.columns}
            for column, array in self._arrays.items():
                port = with_ids_as_text(ports[column], array) if signature.takes_ids else ports[column]
                self._formats[column] = format_of(column, array, port, name, indirect=signature.is_indirect)

    @cached_property
    def _ranges(self) -> dict[str, Ranges]:
        """On Spark this takes a job, so ask only where the answer matters."""
        indices = [index for index, name in enumerate(self._arrays) if name in self.lists]
        return dict(zip(self.lists, self._table.length_ranges(indices), strict=True))

    @property
    def extents(self) -> dict[str, OpenShape]:
        return {name: extent(ranges) for name, ranges in self._ranges.items()}

    def alike_rows(self) -> Columns:
        """Good rows of the commonest shapes. Where no row has them all, each column gives one of its own."""
        decoded = {name: decode(array, self._formats[name]) for name, array in self._arrays.items()}
        good = [np.flatnonzero(~faults.bad) for _, faults in decoded.values()]
        common = np.flatnonzero(~np.any([faults.bad for _, faults in decoded.values()], axis=0))
        if not len(common) and not all(map(len, good)):
            self._read(Reader(self._formats, self._skip_invalid, self.name))  # raises
        chosen = [common if len(common) else rows[:1] for rows in good]
        columns = {name: values[rows] for (name, (values, _)), rows in zip(decoded.items(), chosen, strict=True)}
        usable = self._surviving(columns, lambda rows: self._signature.transformed(self._expanded(rows)), chosen[0])
        return self._expanded(usable)

    def _expanded(self, columns: Mapping[str, Values]) -> Columns:
        pad_values = (self._signature.pad_values or {}) if self._signature.is_indirect else {}
        return {name: expanded(values, pad_values.get(name)) for name, values in columns.items()}

    def reader(self, binding: Binding) -> Reader:
        """Make a reader that pads the open axes that vary, and checks labels unless a function may change them."""
        formats = dict(self._formats)
        for feed in binding.feeds:
            for name in formats.keys() & feed.columns:
                axes = axes_of(formats[name])
                free = {i for i, (own, wanted) in enumerate(zip(axes, feed.shape, strict=False)) if own and not wanted}
                if free and name in self.lists:
                    opened = (None if i in free and self.extents[name][i] is None else n for i, n in enumerate(axes))
                    formats[name] = with_axes(formats[name], tuple(opened))
                if feed.labels and not self._signature.is_indirect:
                    check_indices(feed, self._arrays[name])
                    formats[name] = replace(formats[name], labels=feed.labels)
        for name in self._open_before_preprocessor(binding):
            if self.extents[name][0] is None:
                formats[name] = with_axes(formats[name], (None, *axes_of(formats[name])[1:]))
        return Reader(formats, self._skip_invalid, self.name)

    def _open_before_preprocessor(self, binding: Binding) -> list[str]:
        """The label columns that may differ in length, such as a detector's boxes. No feed has their names."""
        if binding.preprocessor is None or binding.y is None:
            return []
        is_open = any(binding.feeds[index].shape[:1] == (None,) for index in keras.tree.flatten(binding.y))
        return [name for name in listed(self._signature.label_col) if is_open and name in self.lists]

    def example(self, reader: Reader, binding: Binding) -> Batch:
        columns, numbers = self._read(reader)
        return self.bound(columns, binding, numbers)

    def varied(self, reader: Reader, binding: Binding) -> Batch:
        """Rows from further on: those that are extreme in some column, then some at even distances. It takes a job."""
        columns, good = replace(reader, skip_invalid=True).read(self._table.head(_VARIED_FROM))
        if not good.any():
            raise NoUsableRow(f"Each of the first {len(good)} rows of the {self.name} data is invalid.")
        traits = [trait for values in reversed(columns.values()) for trait in _traits(values)]  # the labels' first
        extremes = [int(pick(trait)) for trait in traits if np.ptp(trait) for pick in (np.argmax, np.argmin)]
        spread = np.linspace(0, good.sum() - 1, _SAMPLE_ROWS).astype(int)[
            np.argsort(np.arange(_SAMPLE_ROWS) * 0.618 % 1)
        ]
        chosen = list(dict.fromkeys([*extremes[: _SAMPLE_ROWS // 2], *spread.tolist()]))[:_SAMPLE_ROWS]
        return self.bound(taken(columns, np.array(chosen)), binding)

    def first_rows(self, reader: Reader) -> FirstRows:
        return FirstRows(lambda: self._read(reader)[0], partial(self._unequal_axes, reader))

    def _unequal_axes(self, reader: Reader) -> UnequalAxes:
        """The first rows may show that all open axes vary. That is enough, unless a function may even some rows out."""
        found, is_direct = {}, not (self._signature.is_indirect or self._signature.augment)
        for name in self.lists:
            if axes := [axis for axis, length in enumerate(axes_of(reader.formats[name])) if length is None]:
                ranges = length_ranges(self._arrays[name])
                if not is_direct or any(ranges[axis][0] == ranges[axis][1] for axis in axes):
                    ranges = self._ranges[name]
                ends = {axis: (ranges[axis][0] or 0, ranges[axis][1] or 0) for axis in axes}
                found[name] = {axis: (least, most) for axis, (least, most) in ends.items() if least < most}
        return {name: axes for name, axes in found.items() if axes}

    def bound(self, columns: Mapping[str, Values], binding: Binding, numbers: np.ndarray | None = None) -> Batch:
        bind = partial(binding.bind, training=False)
        return bind(self._surviving(columns, bind, numbers))

    def _read(self, reader: Reader) -> tuple[dict[str, Values], np.ndarray]:
        columns, good = reader.read(list(self._arrays.values()))
        if not good.any():
            raise NoUsableRow(
                f"Each of the first {len(good)} rows of the {self.name} data is invalid. Clean the data first."
            )
        return columns, np.flatnonzero(good)

    def _surviving(
        self, columns: Mapping[str, Values], attempt: Callable[[dict[str, Values]], Any], numbers: np.ndarray | None
    ) -> dict[str, Values]:
        """The first rows on which `attempt` does not fail. The workers skip or name the others."""
        count, errors = row_count(columns), []
        for first in range(0, count, _SAMPLE_ROWS):
            rows = np.arange(first, min(first + _SAMPLE_ROWS, count))
            failed = dict(find_invalid_rows(attempt, columns, rows))
            if len(good := np.setdiff1d(rows, list(failed))):
                with suppress(Exception):
                    attempt(together := taken(columns, good))
                    return together
                return taken(columns, good[:1])  # they fail only together, as images of several sizes do in `np.stack`
            errors.append(failed[first])
        row = "a row" if numbers is None or self.name == "input" else f"row {numbers[0]} (from 0)"  # input is in parts
        error = blamed(f"{row} of the {self.name} data", taken(columns, np.arange(1)), errors[0])
        raise (NoUsableRow(f"None of the first {count} rows is usable. {error}") if self._skip_invalid else error)
