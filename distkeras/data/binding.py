"""How named columns become the tensors of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distkeras.data.columns import numbers, ragged
from distkeras.data.columns.decode import LabelRange
from distkeras.data.columns.ragged import PadValue, Values, blank, expanded
from distkeras.data.columns.shapes import OpenShape, Shape, fit_shape
from distkeras.errors import DataError

Columns = dict[str, np.ndarray]
Transform = Callable[[Columns], Columns]
Batch = list[np.ndarray]  # an array for each feed of the binding


class RefusedRows(DataError):
    """A batch holds values that the model cannot take. `rows` flags the rows at fault, if they are known."""

    rows: np.ndarray | None = None


class Part(NamedTuple):
    """Rows of a batch that go through the user's functions together."""

    rows: np.ndarray  # their numbers in the batch
    given: Mapping[str, Values]
    preprocessed: Columns


class IdLimit(NamedTuple):
    """An `Embedding` that takes values of a feed as they are."""

    layer: str
    size: int
    places: tuple[int, ...] | None  # in a flat row, unless it takes them all


@dataclass(frozen=True)
class Feed:
    """Says which columns feed one tensor of a batch: a model input, a label or the sample weight."""

    role: str  # as errors name it: "input 'image'"
    columns: tuple[str, ...]  # several scalar columns are stacked
    shape: OpenShape  # of one row
    dtype: str  # as Keras names it
    labels: LabelRange | None = None
    one_hot: int | None = None  # the number of classes, if the feed holds indices and the loss takes one-hot rows
    pad_value: Any = None  # if the user means the rows to be padded: a number, a text, or nested tuples for a step
    pads_in_front: bool = False  # as the user's own function does
    presence_of: int | None = None  # a ragged input's feed, if this feed says which of its values are no padding
    id_limits: tuple[IdLimit, ...] = ()

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "string" else self.dtype)

    @property
    def pads(self) -> bool:
        """Whether the user means the rows to be padded."""
        return self.pad_value is not None

    def padded(self, array: np.ndarray, row_shape: Shape) -> np.ndarray:
        """Pad each axis of the rows up to `row_shape`."""
        if array.shape[1:] == tuple(row_shape):
            return array
        result = blank((len(array), *row_shape), array.dtype, self.pad_value)
        result[tuple(slice(-n, None) if self.pads_in_front else slice(n) for n in array.shape)] = array
        return result

    def gather(self, columns: Columns) -> np.ndarray:
        """This feed's columns as one array, in the shape and type that they came in."""
        if missing := [name for name in self.columns if name not in columns]:
            raise DataError(
                f"`preprocess` and `augment` must return every column that the model is fed, but {missing} is "
                f"missing from {list(columns)}. Return it, or name another in `features_col` and `label_col`."
            )
        parts = [np.asarray(columns[name]) for name in self.columns]
        if len(parts) == 1:
            return parts[0]
        for name, part in zip(self.columns, parts, strict=True):
            if part.size != len(part):
                raise DataError(
                    f"Only scalar columns can be stacked for {self.role}, but {name!r} has rows of shape "
                    f"{part.shape[1:]}. Join the columns first, with VectorAssembler for example."
                )
        return np.stack([self._cast(part.reshape(-1)) for part in parts], axis=1)

    def fill(self, columns: Columns) -> np.ndarray:
        values = self.gather(columns)
        shape = fit_shape(values.shape[1:], self.shape)
        if shape is None:
            raise DataError(
                f"Column {', '.join(map(repr, self.columns))} has rows of shape {values.shape[1:]}, but "
                f"{self.role} expects {self.shape}. Change the column or the model, or pass `preprocess`."
            )
        values = self._cast(values.reshape(len(values), *shape))
        if self.labels:
            bad, found = self.labels.violations(np.where(values == self.pad_value, 0, values) if self.pads else values)
            if bad.any():
                raise self._refusal(found, bad)
        for limit in self.id_limits:
            self._check_ids(values, limit)
        return values

    def _check_ids(self, values: np.ndarray, limit: IdLimit) -> None:
        """An `Embedding` counts negative ids from its end, and drops fractions."""
        ids = values if limit.places is None else values.reshape(len(values), -1)[:, limit.places]
        if (bad := (ids >= limit.size) | (ids <= -limit.size - 1)).any():
            raise self._refusal(
                f"the id {ids[bad][0]:.0f} after `preprocess`, but layer {limit.layer!r} has {limit.size} rows. If "
                "`adapt` has grown a lookup, give that lookup `max_tokens`, or use a `DynamicEmbedding`",
                bad,
            )

    def _cast(self, values: np.ndarray) -> np.ndarray:
        """Rounding to a float type is the only change allowed: no overflow, and no id that turns into another."""
        if self.dtype == "string":
            if values.dtype.kind not in "OSU":
                raise self._refusal(f"{values.dtype} numbers where {self.role} takes text")
            if values.dtype == object and (others := [v for v in values.flat if not isinstance(v, str | bytes)]):
                raise self._refusal(f"{others[0]!r:.40} where {self.role} takes text")
            return values.astype(object, copy=False)
        if values.dtype.kind in "mM":
            raise self._refusal(f"{values.dtype} values where {self.role} takes numbers")
        if values.dtype.kind in "OSU":
            values = self._parsed(values)
        if np.can_cast(values.dtype, self.dtype):
            return values.astype(self.dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            cast = values.astype(self.dtype)
        changed = np.isinf(cast) & np.isfinite(values) if "float" in self.dtype else cast != values
        if changed.any():
            raise self._refusal(f"{values[changed][0]}, which does not fit {self.dtype}, the type of {self.role}")
        return cast

    def _parsed(self, texts: np.ndarray) -> np.ndarray:
        flat, whole = texts.reshape(-1).tolist(), "int" in self.dtype
        if others := [each for each in flat if not isinstance(each, str | Number | np.bool_)]:
            raise self._refusal(f"{type(others[0]).__name__} objects where {self.role} takes numbers")
        flat = list(map(str, flat))  # which keeps decimals and long integers exact
        values, bad = numbers.parse(pa.array(flat, pa.string()), whole=whole)
        if bad.any():
            raise self._refusal(numbers.why_not(flat[bad.argmax()], whole=whole))
        return values.reshape(texts.shape)

    def check_finite(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and (bad := ~np.isfinite(values)).any():
            raise self._refusal("NaN or infinity, as `preprocess` returned it (it is given a null number as NaN)", bad)

    def _refusal(self, found: str, bad: np.ndarray | None = None) -> DataError:
        names = ", ".join(map(repr, self.columns))
        error = RefusedRows(f"Column {names} holds {found}. Change the column, `preprocess` or the model.")
        error.rows = None if bad is None else np.asarray(bad.reshape(len(bad), -1).any(axis=1))
        return error


@dataclass(frozen=True)
class Binding:
    """The feeds of a batch, and how Keras wants them nested.

    `x` and `y` are nested like the model's inputs and outputs, with an index into `feeds` at each leaf. `weight` is one
    index for all the outputs, or is nested like `y`.
    """

    feeds: tuple[Feed, ...]
    x: Any
    y: Any = None
    weight: Any = None
    class_weight: Mapping[int, float] | None = None
    preprocess: Transform | None = None
    augment: Transform | None = None
    preprocessor: Transform | None = None  # the model's own, which comes last
    unchecked: bool = False  # whether the columns were read raw, so that they may still hold nulls
    rows: int | None = None  # the size of every batch, if the model must know that when it is compiled
    by_shape: bool = False  # whether padding would change a row's result, so that only rows of one shape run together
    evaluates_by_shape: bool = False  # the same for validation and evaluation. `by_shape` is for training
    pad_values: Mapping[str, PadValue] | None = None  # by column
    as_ragged: Callable[[Any, Any], Any] | None = None  # makes the backend's ragged tensor of values and their presence

    @property
    def transforms(self) -> bool:
        """Whether the user's functions need the columns as they came, a batch at a time."""
        return any(function is not None for function in (self.preprocess, self.augment, self.preprocessor))

    def __str__(self) -> str:
        return "; ".join(f"{list(feed.columns)} as {feed.role}, {feed.dtype} {feed.shape}" for feed in self.feeds)

    def ever_more_fixed(self, batch: Batch, rows: int | None) -> list[Binding]:
        """Bindings to try on code that compiles only for known lengths: this, with fixed axes, with fixed `rows`."""
        feeds = tuple(replace(feed, shape=array.shape[1:]) for feed, array in zip(self.feeds, batch, strict=True))
        bindings = [self] if feeds == self.feeds else [self, replace(self, feeds=feeds)]
        return [*bindings, replace(self, feeds=feeds, rows=rows)] if rows else bindings

    def bind(self, rows: Mapping[str, Values], *, training: bool) -> Batch:
        """The rows as one batch, padded to the longest."""
        parts = self.preprocessed(rows)
        return self.joined(parts, self.filled(parts, training=training))

    def preprocessed(self, rows: Mapping[str, Values], *, by_shape: bool = False) -> list[Part]:
        """Run `preprocess`. The user's functions get rows of one shape at a time, so they see no unasked padding."""
        is_split = by_shape or self.transforms or self.class_weight
        groups = ragged.alike(rows, self.pad_values) if is_split else [np.arange(row_count(rows))]
        pad_values, parts = self.pad_values or {}, []
        for group in groups:
            given = rows if len(groups) == 1 else {name: values[group] for name, values in rows.items()}
            columns = {name: expanded(values, pad_values.get(name)) for name, values in given.items()}
            parts.append(Part(group, given, transform(columns, self.preprocess, "preprocess")))
        return parts

    def filled(self, parts: Sequence[Part], *, training: bool) -> list[Batch]:
        """Make a batch of each of the `preprocessed` parts."""
        try:
            return [self._filled(part, training) for part in parts]
        except RefusedRows as error:
            if len(parts) > 1:
                error.rows = None  # they are those of one part
            raise

    def joined(self, parts: Sequence[Part], batches: Sequence[Batch]) -> Batch:
        """Pad the `filled` parts to the longest row, and put their rows back in order."""
        if len(batches) == 1:
            return batches[0]
        order = np.argsort(np.concatenate([part.rows for part in parts]))
        return [array[order] for array in self.concatenated(batches)]

    def concatenated(self, batches: Sequence[Batch]) -> Batch:
        """Put batches end to end, padded to the longest row."""
        result = []
        for feed, arrays in zip(self.feeds, zip(*batches, strict=True), strict=True):
            longest = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))
            result.append(np.concatenate([feed.padded(array, longest) for array in arrays]))
        return result

    def _filled(self, part: Part, training: bool) -> Batch:
        columns = transform(part.preprocessed, self.augment if training else None, "augment")
        columns = transform(columns, self.preprocessor, "preprocessor")
        batch = [feed.fill(columns) for feed in self.feeds if feed.columns]
        if self.unchecked:
            for feed, values in zip(self.feeds, batch, strict=False):
                feed.check_finite(values)
        if self.class_weight:
            batch.append(self._class_weights(batch[self.y], self.class_weight if training else {}))
        for feed in self.feeds:
            if feed.presence_of is not None:
                column = part.given.get(self.feeds[feed.presence_of].columns[0])
                batch.append(_presence(feed, batch[feed.presence_of], column))
        return batch

    def _class_weights(self, labels: np.ndarray, by_class: Mapping[int, float]) -> np.ndarray:
        """A weight for each row or, where the labels are per position, for each position."""
        assert self.weight is not None
        feed = self.feeds[self.weight]
        labels = labels.reshape(*labels.shape[: 1 + len(feed.shape)], -1)
        classes = labels.argmax(axis=-1) if labels.shape[-1] > 1 else np.round(labels[..., 0])
        weights = np.ones(classes.shape, feed.dtype)
        for label, weight in by_class.items():
            weights[classes == label] = weight
        return weights


@dataclass(frozen=True)
class Restricted:
    """Calls `preprocess` with only the columns in `preprocess_cols`."""

    function: Transform
    given: tuple[str, ...]
    passing: tuple[str, ...]  # label and weight columns that go to the model unchanged

    def __call__(self, columns: Columns) -> Columns:
        result = transform({name: columns[name] for name in self.given}, self.function, "preprocess")
        return {name: columns[name] for name in self.passing} | result


def _presence(feed: Feed, values: np.ndarray, column: Values | None) -> np.ndarray:
    """`ragged.presence` along the feed's axes. Rows that have taken another shape than in `column` have no padding."""
    depth = len(feed.shape)
    found = None if column is None else ragged.presence(column)
    if found is None or found.shape[: 1 + depth] != values.shape[: 1 + depth]:
        return np.full(values.shape[: 1 + depth], depth, feed.dtype)
    return np.minimum(found.reshape(*found.shape[: 1 + depth], -1)[..., 0], depth).astype(feed.dtype)


def row_count(columns: Mapping[str, Values]) -> int:
    return len(next(iter(columns.values())))


def taken(columns: Mapping[str, Values], rows: np.ndarray) -> dict[str, Values]:
    return {name: values[rows] for name, values in columns.items()}


def transform(columns: Columns, function: Transform | None, name: str) -> Columns:
    """Run one of the user's functions, which must keep every row."""
    if function is None:
        return columns
    rows = row_count(columns)
    result = function(dict(columns))
    if not isinstance(result, Mapping) or not result:
        raise DataError(f"`{name}` must return a dict of NumPy columns. It returned {type(result).__name__}.")
    for column, values in result.items():
        if np.shape(values)[:1] != (rows,):
            raise DataError(
                f"`{name}` was given {rows} rows but returned shape {np.shape(values)} for column "
                f"{column!r}. It must keep every row: filter the DataFrame instead."
            )
    return dict(result)
