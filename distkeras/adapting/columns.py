"""The values of a column that a layer is adapted to, on the driver's side and in the tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras.data.columns.decode import Format, decode
from distkeras.data.columns.ragged import expanded
from distkeras.data.columns.shapes import Shape
from distkeras.errors import DataError
from distkeras.spark.frames.schema import as_it_is, is_vector, readable, resolve, unnested

TABLE = "adaptation"


@dataclass(frozen=True)
class Source:
    """One column, or several scalar ones stacked in an array."""

    names: tuple[str, ...]
    column: Column
    is_missing: Column  # null or NaN
    element: T.DataType
    depth: int

    @classmethod
    def of(cls, frame: DataFrame, names: Sequence[str]) -> Source:
        vectors = [name for name in names if is_vector(resolve(frame, name, TABLE)[1])]
        columns = [(as_it_is if name in vectors else readable)(frame, name, TABLE) for name in names]
        found = [unnested(field.dataType) for field in frame.select(*columns).schema]
        missing = [
            each.isNull() | F.isnan(each) if not depth and isinstance(kind, T.FractionalType) else each.isNull()
            for each, (kind, depth) in zip(columns, found, strict=True)
        ]
        if len(names) == 1:
            return cls(tuple(names), columns[0], missing[0], *found[0])
        if any(depth for _, depth in found):
            raise DataError(f"Only scalar columns can be stacked, but {list(names)} include an array or a vector.")
        if any(isinstance(kind, T.StringType) for kind, _ in found):
            columns = [each.cast("string") for each in columns]
        else:
            columns = [c.cast("int") if k == T.BooleanType() else c for c, (k, _) in zip(columns, found, strict=True)]
        stacked = F.array(*columns)
        return cls(tuple(names), stacked, reduce(or_, missing), *unnested(frame.select(stacked).schema[0].dataType))

    @property
    def name(self) -> str:
        return ", ".join(map(repr, self.names))

    @property
    def present(self) -> Column:
        """The column, with null in place of every missing value."""
        return F.when(~self.is_missing, self.column)


def numbers_of(column: pa.Array, name: str, shape: Shape = (), *, whole: bool = False) -> np.ndarray:
    values, faults = decode(column, Format(shape, whole=whole))
    if faults.first:
        raise DataError(f"Column {name} of the {TABLE} data has a row with {faults.first}. Clean the column first.")
    return expanded(values)
