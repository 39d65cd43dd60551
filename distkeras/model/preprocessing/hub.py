"""A keras-hub task carries a preprocessor, which its `fit` applies to each batch before the model sees it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from distkeras.data.binding import Columns, Feed
from distkeras.data.options import ColumnNames, WeightNames
from distkeras.model.variables import as_array

INPUT, LABEL, WEIGHT = "the preprocessor's output", "the preprocessor's label", "the preprocessor's weight"


def preprocessor_of(model: keras.Model) -> Any:
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def columns_of(part: str, columns: Columns) -> Any:
    """Name the columns that hold a `part` of a preprocessor's result, nested as it was. None if there are none."""
    if part in columns:
        return part
    by_key = {name.removeprefix(f"{part} "): name for name in columns if name.startswith(f"{part} ")}
    return by_key or [name for name in columns if name.startswith(f"{part}[")] or None


def _as_columns(part: str, values: Any) -> Columns:
    if isinstance(values, Mapping):
        found = {f"{part} {key}": each for key, each in values.items()}
    elif isinstance(values, list | tuple) and values and all(hasattr(each, "shape") for each in values):
        found = {f"{part}[{index}]": each for index, each in enumerate(values)}
    else:
        found = {part: values}
    return {name: as_array(each) for name, each in found.items() if each is not None}


@dataclass(frozen=True)
class Preprocessor:
    """A preprocessor as a function of columns. `columns_of` finds the inputs, labels and weights in its result."""

    layer: Any
    features_col: ColumnNames
    label_col: ColumnNames | None
    weight_col: WeightNames | None

    def __call__(self, columns: Columns) -> Columns:
        given = self.features_col, self.label_col, self.weight_col
        x, y, weight = (_taken(columns, names) for names in given)
        x = keras.tree.map_structure(_as_in_fit, x)
        if "y" in inspect.signature(getattr(self.layer, "call", self.layer)).parameters:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(self.layer(x, y=y, sample_weight=weight))
        else:
            x = self.layer(x)
        return _as_columns(INPUT, x) | _as_columns(LABEL, y) | _as_columns(WEIGHT, weight)


def _as_in_fit(values: np.ndarray) -> Any:
    """Outside `tf.data`, Keras would round the pixels of an integer image after resizing it."""
    if values.dtype.kind in "OSU":
        return values.tolist()
    return values.astype(keras.config.floatx()) if values.ndim == 4 and values.dtype.kind in "iu" else values


def _taken(columns: Columns, names: ColumnNames | None) -> Any:
    """Several columns make a tuple, as a pair of sentences does."""
    if names is None:
        return None
    if isinstance(names, Mapping):
        return {key: _taken(columns, each) for key, each in names.items()}
    if not isinstance(names, str):
        return tuple(_taken(columns, name) for name in names) if len(names) > 1 else _taken(columns, names[0])
    return Feed("the preprocessor", (names,), (), "").gather(columns)
