"""dist-keras's transformers, as Spark column expressions: no row goes through Python.

Where one reads a vector it takes an array too. A null stays null.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras import checks
from distkeras.errors import DataError
from distkeras.spark.frames.schema import is_vector, resolve
from distkeras.spark.session.versions import place_of_largest


class _ColumnTransformer(ABC):
    """Adds one column that is a function of another."""

    input_col: str
    output_col: str

    def transform(self, dataframe: DataFrame) -> DataFrame:
        column, kind = resolve(dataframe, self.input_col, "input")
        return dataframe.withColumn(self.output_col, F.when(column.isNotNull(), self._apply(column, kind)))

    @abstractmethod
    def _apply(self, column: Column, kind: T.DataType) -> Column: ...

    def _numbers(self, column: Column, kind: T.DataType) -> Column:
        if is_vector(kind):
            return vector_to_array(column)
        if isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.AtomicType):
            return column.cast("array<double>")
        raise DataError(f"Column {self.input_col!r} has type {kind.simpleString()}. Expected a vector or a flat array.")

    def _only_if(self, holds: Column, result: Column, expected: str, found: Column) -> Column:
        message = F.concat(
            F.lit(f"Column {self.input_col!r} should hold {expected}, but a row has "), found.cast("string")
        )
        return F.when(holds, result).otherwise(F.raise_error(message))


@dataclass
class MinMaxTransformer(_ColumnTransformer):
    """Maps the range from `o_min` to `o_max` linearly to that from `n_min` to `n_max`."""

    o_min: float
    o_max: float
    n_min: float
    n_max: float
    input_col: str
    output_col: str
    is_vector: bool = True

    def __post_init__(self) -> None:
        for name in ("o_min", "o_max", "n_min", "n_max"):
            checks.number(name, getattr(self, name), "(-inf, inf)")
        if self.o_min == self.o_max:
            raise ValueError(f"`o_min` and `o_max` must differ. Received {self.o_min} for both.")

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        def mapped(value: Column) -> Column:
            fraction = (value - float(self.o_min)) / float(self.o_max - self.o_min)
            return fraction * float(self.n_max - self.n_min) + float(self.n_min)

        if self.is_vector:
            return array_to_vector(F.transform(self._numbers(column, kind), mapped))
        return mapped(column.cast("double"))


@dataclass
class StandardTransformer:
    """Adds each scalar column less its mean, over its population standard deviation. A constant one becomes 0.

    The statistics are those of the DataFrame that `transform` is given, and take one job.
    """

    columns: Sequence[str]
    suffix: str = "_normalized"

    def __post_init__(self) -> None:
        checks.instance("columns", self.columns, list | tuple, "a list of names")

    def transform(self, dataframe: DataFrame) -> DataFrame:
        values = [resolve(dataframe, name, "input")[0].cast("double") for name in self.columns]
        if not values:
            return dataframe
        statistics = dataframe.select(*(F.array(F.avg(value), F.stddev_pop(value)) for value in values)).collect()[0]
        scaled = {}
        for name, value, (mean, spread) in zip(self.columns, values, statistics, strict=True):
            scaled[name + self.suffix] = (value - (mean or 0.0)) / (spread or 1.0)
        return dataframe.withColumns(scaled)


@dataclass
class DenseTransformer(_ColumnTransformer):
    """Makes a dense vector of a sparse one."""

    input_col: str
    output_col: str

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        return array_to_vector(self._numbers(column, kind))


@dataclass
class ReshapeTransformer(_ColumnTransformer):
    """Folds a vector into nested arrays of `shape`, in row-major order."""

    input_col: str
    output_col: str
    shape: Sequence[int]

    def __post_init__(self) -> None:
        checks.instance("shape", self.shape, list | tuple, "a tuple of lengths")
        for length in self.shape or [0]:
            checks.integer("shape", length)

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        def fold(flat: Column, shape: Sequence[int], first: Any) -> Column:
            if len(shape) == 1:
                return F.slice(flat, first + 1, int(shape[0]))
            stride = int(math.prod(shape[1:]))
            return F.transform(
                F.sequence(F.lit(0), F.lit(int(shape[0]) - 1)), lambda i: fold(flat, shape[1:], first + i * stride)
            )

        def checked(flat: Column) -> Column:
            size = int(math.prod(self.shape))
            return self._only_if(F.size(flat) == size, fold(flat, self.shape, 0), f"{size} values", F.size(flat))

        return _once(self._numbers(column, kind), checked)


@dataclass
class OneHotTransformer(_ColumnTransformer):
    """Turns a class index into a vector of `output_dim` zeros with one 1."""

    output_dim: int
    input_col: str
    output_col: str

    def __post_init__(self) -> None:
        checks.integer("output_dim", self.output_dim)

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        index, last = column.cast("double"), int(self.output_dim) - 1
        ones = F.transform(F.sequence(F.lit(0), F.lit(last)), lambda i: (i == index).cast("double"))
        valid = index.between(0, last) & (index == F.floor(index))
        return array_to_vector(self._only_if(valid, ones, f"classes from 0 to {last}", column))


class BinaryLabelTransformer(_ColumnTransformer):
    """The vector [1, 0] where the column equals `label`, and else [0, 1]."""

    def __init__(self, input_column: str, output_column: str, label: Any) -> None:
        self.input_col, self.output_col, self.label = input_column, output_column, label

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        matches = (column == F.lit(self.label)).cast("double")
        return array_to_vector(F.array(matches, 1 - matches))


@dataclass
class LabelIndexTransformer(_ColumnTransformer):
    """Turns scores into a class, as a double.

    It is the first index at or over the threshold; else that of the largest positive score; else the default.
    """

    output_dim: int
    input_col: str = "prediction"
    output_col: str = "prediction_index"
    default_index: int = 0
    activation_threshold: float = 0.55

    def __post_init__(self) -> None:
        checks.integer("output_dim", self.output_dim)
        checks.number("activation_threshold", self.activation_threshold, "[-inf, inf]")

    def _apply(self, column: Column, kind: T.DataType) -> Column:
        def index(scores: Column) -> Column:
            first = F.array_position(F.transform(scores, lambda score: score >= float(self.activation_threshold)), True)
            largest = place_of_largest(scores)
            return (
                F.when(first > 0, first - 1)
                .when(F.array_max(scores) > 0, largest - 1)
                .otherwise(int(self.default_index))
            )

        # Spark takes NaN to be larger than any number.
        scores = F.transform(
            F.slice(self._numbers(column, kind), 1, int(self.output_dim)), lambda s: F.nanvl(s, F.lit(-math.inf))
        )
        return _once(scores, index).cast("double")


def _once(value: Column, function: Any) -> Column:
    """`function(value)`, with `value` computed once: Spark would compute it anew at each use inside a lambda."""
    return F.transform(F.array(value), function)[0]
