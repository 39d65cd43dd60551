"""Decodes Arrow columns into NumPy, and refuses or marks the rows that cannot be used."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkeras.arrays import all_finite
from distkeras.data.columns import numbers, ragged
from distkeras.data.columns.ragged import Packed, Values, expanded
from distkeras.data.columns.shapes import SPARSE, OpenShape, Shape, is_text, vector_sizes
from distkeras.errors import DataError


class Kind(Enum):
    DENSE = auto()
    SEQUENCE = auto()  # any number of steps of the format's shape
    SPARSE = auto()
    TEXT = auto()
    BINARY = auto()
    RAGGED = auto()  # arrays of numbers that fit the format's `axes`
    TEXTS = auto()  # arrays of text or binary that fit the format's `axes`
    RAW = auto()  # anything, as it is


@dataclass(frozen=True)
class LabelRange:
    """The labels that a loss takes: class indices up to `largest` or, if not `whole`, any number up to it."""

    largest: int
    whole: bool
    ignored: int | None = None

    def violations(self, values: np.ndarray) -> tuple[np.ndarray, str]:
        """Which values are outside, and what to say of the first."""
        outside = (values < 0) | (values > self.largest)
        if self.whole and values.dtype.kind == "f":
            outside |= values != np.round(values)
        if self.ignored is not None:
            outside &= values != self.ignored
        takes = "class indices" if self.whole else "labels"
        first = values[outside][0] if outside.any() else None
        return outside, f"the label {first}, where the loss takes {takes} from 0 to {self.largest}"


@dataclass(frozen=True)
class Format:
    """What the rows of a column should be."""

    shape: Shape = ()
    kind: Kind = Kind.DENSE
    whole: bool = False  # whether decimals, and numbers stored as text, are read as integers
    labels: LabelRange | None = None
    axes: OpenShape = ()


class Faults:
    """The bad rows of a column, and what is wrong with the first."""

    def __init__(self, rows: int) -> None:
        self.bad = np.zeros(rows, bool)
        self.first: str | None = None
        self._first_row = rows

    def add(self, wrong: np.ndarray, fault: str | None, lengths: np.ndarray | None = None) -> None:
        """`wrong` has as many flags for each row as `lengths` says; by default the same number for all."""
        if wrong.any():
            flagged = np.flatnonzero(wrong)
            if lengths is None:
                rows = flagged // (wrong.size // len(self.bad))
            else:
                rows = np.searchsorted(np.cumsum(lengths), flagged, "right")
            self.bad[rows] = True
            if rows[0] < self._first_row:
                self._first_row, self.first = rows[0], fault


def from_numpy(array: np.ndarray) -> pa.Array:
    """The column that holds one row of `array` in each of its own."""
    if array.dtype.kind in "OSU":
        return pa.array((array[:, 0] if array.shape[1:] == (1,) else array).tolist())
    column = pa.array(np.ascontiguousarray(array).reshape(-1))
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


def decode(column: pa.Array, form: Format) -> tuple[Values, Faults]:
    """The rows of a column. Those that have a fault hold filler."""
    faults = Faults(len(column))
    if form.kind is Kind.RAW:
        return ragged.pack_raw(column), faults
    _note_nulls(column, faults)
    if form.kind in (Kind.TEXT, Kind.BINARY):
        return _bytes(column, form), faults
    if form.kind in (Kind.RAGGED, Kind.TEXTS):
        return _ragged(column, form, faults), faults
    if form.kind is Kind.SEQUENCE:
        lengths = _lengths(column)
        steps, inner = decode(column.flatten(), Format(form.shape, Kind.DENSE, form.whole, form.labels))
        faults.add(inner.bad, inner.first, lengths)
        items = expanded(steps).reshape(-1)
        return Packed(items, lengths * math.prod(form.shape), ragged.Sequences(form.shape)), faults
    if form.kind is Kind.SPARSE:
        rows = _sparse_vectors(column, form.shape[0], faults)
        _check(rows.items["value"], form, faults, rows.lengths)
        return rows, faults
    is_vector = pa.types.is_struct(column.type)
    values = _dense_vectors(column, form, faults) if is_vector else _nested(column, form.shape, form, faults)
    _check(values, form, faults)
    return values.reshape(len(column), *form.shape), faults


def _check(values: np.ndarray, form: Format, faults: Faults, lengths: np.ndarray | None = None) -> None:
    if values.dtype.kind == "f" and not all_finite(values.reshape(-1)):
        faults.add(np.isnan(values), "NaN", lengths)
        faults.add(np.isinf(values), "infinity", lengths)
    if form.labels:
        faults.add(*form.labels.violations(values), lengths)


def _note_nulls(column: pa.Array, faults: Faults) -> None:
    if column.null_count:
        faults.add(column.is_null().to_numpy(zero_copy_only=False), "null (in a CSV file, an empty cell)")


def _lengths(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


def _nested(column: pa.Array, shape: Shape, form: Format, faults: Faults) -> np.ndarray:
    """The values, flat. A list that is null or of another length counts as that many zeros."""
    _note_nulls(column, faults)
    if shape:
        lengths, items = _lengths(column), column.flatten()
        if (wrong := lengths != shape[0]).any():
            faults.add(wrong, f"{lengths[wrong][0]} values where {shape[0]} are expected")
            positions = ((np.cumsum(lengths) - lengths)[:, None] + np.arange(shape[0])).ravel()
            items = items.take(pa.array(positions, mask=np.repeat(wrong, shape[0])))
        return _nested(items, shape[1:], form, faults)
    if is_text(column.type):
        values, wrong = numbers.parse(column, whole=form.whole)
        if wrong.any():
            faults.add(wrong, numbers.why_not(column[int(wrong.argmax())].as_py(), whole=form.whole))
        return values
    if pa.types.is_decimal(column.type):
        values, wrong = numbers.from_decimals(column, whole=form.whole)
        if wrong.any():
            found = f"{column[int(wrong.argmax())].as_py():f}, which is not a whole number of at most 64 bits"
            faults.add(wrong, f"{found} (to read the column as floats, cast it to a double)")
        return values
    filled = column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column
    return filled.to_numpy(zero_copy_only=False)


def _ragged(column: pa.Array, form: Format, faults: Faults) -> Packed:
    levels, items = [], np.ones(len(column), np.int64)  # how many items each row has at the depth reached
    for wanted in form.axes:
        levels.append(lengths := _lengths(column))
        if wanted is not None and (wrong := lengths != wanted).any():
            faults.add(wrong, f"{lengths[wrong][0]} values where {wanted} are expected", items)
        items = np.diff(np.concatenate([[0], np.cumsum(lengths)])[np.cumsum(items)], prepend=0)
        column = column.flatten()
        if column.null_count:
            faults.add(np.asarray(column.is_null()), "null", items)
    if form.kind is Kind.TEXTS:
        values = _decimals_as_text(column).to_numpy(zero_copy_only=False)
    else:
        found, inner = decode(column, Format(whole=form.whole, labels=form.labels))
        values = expanded(found)
        faults.add(inner.bad, inner.first, items)
    return ragged.pack_nested(values, levels)


def _decimals_as_text(column: pa.Array) -> pa.Array:
    return column.cast(pa.string()) if pa.types.is_decimal(column.type) else column


def _bytes(column: pa.Array, form: Format) -> Packed:
    filled = _decimals_as_text(column).cast(pa.large_binary()).fill_null(b"")
    _, offsets, data = filled.buffers()
    ends = np.frombuffer(offsets, np.int64)[filled.offset : filled.offset + len(filled) + 1]
    items = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]
    return Packed(items, np.diff(ends), ragged.as_text if form.kind is Kind.TEXT else ragged.as_bytes)


def _dense_vectors(column: pa.StructArray, form: Format, faults: Faults) -> np.ndarray:
    kind, _, _, values = column.flatten()
    if pc.any(pc.equal(kind, SPARSE)).as_py():
        return expanded(_sparse_vectors(column, form.shape[0], faults))
    return _nested(values, form.shape, form, faults)


def _sparse_vectors(column: pa.StructArray, size: int, faults: Faults) -> Packed:
    """Spark ML vectors, dense ones among them too, as their entries."""
    sizes = vector_sizes(column)
    if (wrong := sizes != size).any():
        faults.add(wrong, f"{sizes[wrong][0]} values where {size} are expected")
    kind, _, indices, values = column.flatten()
    is_sparse = kind.fill_null(SPARSE).to_numpy() == SPARSE
    lengths = np.where(wrong, 0, _lengths(values))
    entries, listed = np.empty(lengths.sum(), ragged.ENTRY), np.repeat(is_sparse, lengths)
    entries["value"] = values.filter(pa.array(~wrong)).flatten().to_numpy()
    entries["index"][listed] = indices.filter(pa.array(is_sparse & ~wrong)).flatten().to_numpy()
    entries["index"][~listed] = np.arange((~listed).sum()) % size
    return Packed(entries, lengths, partial(ragged.scattered, size))


@dataclass(frozen=True)
class Reader:
    """Decodes the columns of one table."""

    formats: Mapping[str, Format]  # by column, in the order in which they arrive
    skip_invalid: bool
    table: str  # as errors name it

    @property
    def is_dense(self) -> bool:
        return all(form.kind is Kind.DENSE for form in self.formats.values())

    def read(self, arrays: Sequence[pa.Array]) -> tuple[dict[str, Values], np.ndarray]:
        """The good rows of each column, and which of the given rows those are."""
        columns, good = {}, np.ones(len(arrays[0]), bool)
        for (name, form), array in zip(self.formats.items(), arrays, strict=True):
            columns[name], faults = decode(array, form)
            if faults.first and not self.skip_invalid:
                raise DataError(
                    f"Column {name!r} of the {self.table} data has a row with {faults.first}. Expected "
                    f'{_expected(form)} in every row. Clean the column, or pass `on_invalid="skip"` to skip such rows.'
                )
            good &= ~faults.bad
        return (columns if good.all() else {name: values[good] for name, values in columns.items()}), good


def _expected(form: Format) -> str:
    if form.kind in (Kind.TEXT, Kind.BINARY):
        return "a value"
    if form.kind in (Kind.RAGGED, Kind.TEXTS):
        return f"{'texts' if form.kind is Kind.TEXTS else 'finite numbers'} of shape {form.axes}"
    if form.kind is Kind.SEQUENCE:
        return "a sequence of finite numbers" + (f", with steps of shape {form.shape}" if form.shape else "")
    return f"finite numbers of shape {form.shape}" if form.shape else "a valid, finite number"
