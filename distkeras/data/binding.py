"""How named columns become the tensors of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distkeras.data import numbers
from distkeras.data.columns import LabelRange
from distkeras.data.packed import Values, expanded
from distkeras.data.shapes import OpenShape, fit_shape
from distkeras.errors import DataError

Columns = dict[str, np.ndarray]
Transform = Callable[[Columns], Columns]
Batch = list[np.ndarray]  # an array for each slot of the binding


@dataclass(frozen=True)
class Slot:
    """One tensor of a batch: a model input, a label or the sample weight."""

    role: str  # as errors name it: "input 'image'"
    columns: tuple[str, ...]  # several scalar columns are stacked
    shape: OpenShape  # of one row
    dtype: str  # as Keras names it
    labels: LabelRange | None = None
    one_hot: int | None = None  # the number of classes, if the slot holds indices and the loss takes one-hot rows

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "string" else self.dtype)

    def gather(self, columns: Columns) -> np.ndarray:
        """This slot's columns as one array, in the shape and type that they came in."""
        if missing := [name for name in self.columns if name not in columns]:
            raise DataError(
                f"`preprocess` and `augment` must return every column they are given, but {missing} is "
                f"missing from {list(columns)}."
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
        if self.labels and (found := self.labels.violations(values))[0].any():
            raise self._refusal(found[1])
        return values

    def _cast(self, values: np.ndarray) -> np.ndarray:
        """Rounding to a float type is the only change allowed: no overflow, and no id that turns into another."""
        if self.dtype == "string":
            if values.dtype.kind not in "OSU":
                raise self._refusal(f"{values.dtype} numbers where {self.role} takes text")
            return values.astype(object, copy=False)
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
        if not all(isinstance(text, str) for text in flat):
            raise self._refusal(f"{type(flat[0]).__name__} objects where {self.role} takes numbers")
        values, bad = numbers.parse(pa.array(flat, pa.string()), whole=whole)
        if bad.any():
            raise self._refusal(numbers.why_not(flat[bad.argmax()], whole=whole))
        return values.reshape(texts.shape)

    def _refusal(self, found: str) -> DataError:
        names = ", ".join(map(repr, self.columns))
        return DataError(f"Column {names} holds {found}. Change the column, `preprocess` or the model.")


@dataclass(frozen=True)
class Binding:
    """The slots of a batch, and how Keras wants them nested.

    `x` and `y` are nested like the model's inputs and outputs, with an index into `slots` at each leaf.
    """

    slots: tuple[Slot, ...]
    x: Any
    y: Any = None
    weight: int | None = None
    class_weight: Mapping[int, float] | None = None
    preprocess: Transform | None = None
    augment: Transform | None = None

    @property
    def transforms(self) -> bool:
        """Whether the user's functions need the columns as they came, a batch at a time."""
        return self.preprocess is not None or self.augment is not None

    def __str__(self) -> str:
        return "; ".join(f"{list(slot.columns)} as {slot.role}, {slot.dtype} {slot.shape}" for slot in self.slots)

    def bind(self, rows: Mapping[str, Values], *, training: bool) -> Batch:
        columns = transform({name: expanded(values) for name, values in rows.items()}, self.preprocess, "preprocess")
        if training:
            columns = transform(columns, self.augment, "augment")
        count = len(next(iter(columns.values())))
        batch = [slot.fill(columns) if slot.columns else np.ones(count, slot.dtype) for slot in self.slots]
        if training and self.class_weight and self.weight is not None:
            batch[self.weight] = self._class_weights(batch[self.y]).astype(batch[self.weight].dtype)
        return batch

    def _class_weights(self, labels: np.ndarray) -> np.ndarray:
        assert self.class_weight is not None
        labels = labels.reshape(len(labels), -1)
        classes = labels.argmax(axis=1) if labels.shape[1] > 1 else np.round(labels[:, 0])
        weights = np.ones(len(labels))
        for label, weight in self.class_weight.items():
            weights[classes == label] = weight
        return weights


def transform(columns: Columns, function: Transform | None, name: str) -> Columns:
    """Run one of the user's functions, which must keep every row."""
    if function is None:
        return columns
    rows = len(next(iter(columns.values())))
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
