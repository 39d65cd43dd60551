"""Data that is in this process's memory, for the simulator."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from distkeras.data.columns.decode import from_numpy
from distkeras.data.columns.shapes import Ranges, length_ranges
from distkeras.data.holdout import Roles, content_hashes, content_order
from distkeras.data.options import listed
from distkeras.errors import DataError
from distkeras.spark.frames import holdout
from distkeras.spark.frames.holdout import Order
from distkeras.spark.frames.projection import collect, frame_total, project
from distkeras.spark.frames.schema import has_column, is_frame

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature


@dataclass(frozen=True)
class LocalTable:
    table: pa.Table
    marked: int = 0  # how many of its last rows a condition holds out
    positions: np.ndarray | None = None  # of its rows in the source, if they were put in another order
    content = None  # see `CountedTable`

    @property
    def rows(self) -> int:
        return self.table.num_rows

    def position_of(self, id_: int) -> int:
        return id_ if self.positions is None else int(self.positions[id_])

    def head(self, rows: int) -> list[pa.Array]:
        return [column.combine_chunks() for column in self.table.slice(0, rows).columns]

    def length_ranges(self, columns: Sequence[int]) -> list[Ranges]:
        return [length_ranges(self.table.column(index).combine_chunks()) for index in columns]


class LocalData:
    """A DataFrame or `(x, y)`. A DataFrame is collected once, however many runs read it."""

    def __init__(self, data: Any, argument: str) -> None:
        if not is_frame(data) and not (isinstance(data, tuple | list) and len(data) in (2, 3)):
            raise TypeError(
                f"`{argument}` must be a Spark DataFrame, `(x, y)` or `(x, y, sample_weight)`. "
                f"Received: {type(data).__name__}."
            )
        self._data: Any = data
        self._collected: dict[tuple[Any, ...], tuple[LocalTable, Order]] = {}

    @classmethod
    def of(cls, data: Any, argument: str) -> LocalData:
        return data if isinstance(data, cls) else cls(data, argument)

    @property
    def rows(self) -> int:
        if is_frame(self._data):
            return self._data.count()
        x = self._data[0]
        return len(next(iter(_by_name(_names(x, None, "features"), x).values())))

    def digest(self) -> str:
        """A hash of the rows. For a DataFrame it does not depend on their order."""
        if is_frame(self._data):
            frame = self._data.toDF(*map(str, range(len(self._data.columns))))
            columns = [F.to_json(F.struct(name)) if "map<" in kind else F.col(name) for name, kind in frame.dtypes]
            return frame_total(frame, columns)
        digest = hashlib.sha256()
        for part in self._data:
            for array in _by_name(_names(part, None, "part"), part).values():
                digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
        return digest.hexdigest()

    def has_column(self, name: str) -> bool:
        return is_frame(self._data) and has_column(self._data, name)

    def column_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`features_col`, `label_col` and `weight_col` for this data. Arrays take the given names where they fit."""
        if is_frame(self._data):
            return dict(given)
        parts = [*self._data, None][:3]
        return {option: _names(part, given[option], option) for option, part in zip(given, parts, strict=True)}

    def table(self, signature: Signature, name: str, order: Order = None) -> LocalTable:
        """The columns that the model is fed, with the rows in that order."""
        if not is_frame(self._data):
            if holdout.is_column(order):
                raise TypeError("`validation` is a Column, so `data` must be a DataFrame. For arrays give `(x, y)`.")
            arrays = self._arrays(signature, name)
            table = pa.table({column: from_numpy(array) for column, array in arrays.items()})
            if order is None:
                return LocalTable(table)
            rows = content_order(*content_hashes(list(arrays.values()), Roles.of(signature)))
            return LocalTable(table.take(rows), positions=rows)
        if (key := (signature.is_raw, holdout.key_of(order, signature), *signature.columns)) not in self._collected:
            self._collected[key] = self._collect(signature, name, order), order  # no other object may get its id
        return self._collected[key][0]

    def _collect(self, signature: Signature, name: str, order: Order) -> LocalTable:
        projected = project(self._data, signature.columns, name, raw=signature.is_raw)
        if order is None:
            return LocalTable(collect(projected))
        if holdout.is_column(order):
            table = collect(holdout.marked(self._data, signature, order))
            marks = table[holdout.MARK].to_numpy()
            rows, marked = np.argsort(marks, kind="stable"), int(marks.sum())
        else:
            table = collect(holdout.hashed(self._data, signature))
            rows, marked = content_order(*(table[column].to_numpy() for column in holdout.HASHES)), 0
        return LocalTable(table.select(projected.columns).take(rows), marked, rows)

    def _arrays(self, signature: Signature, name: str) -> dict[str, np.ndarray]:
        if signature.is_raw:
            raise ValueError(f"`preprocess_cols` names columns, so the {name} data must be a DataFrame.")
        options, columns = (signature.features_col, signature.label_col, signature.weight_col), signature.columns
        arrays: dict[str, np.ndarray] = {}
        for names, part in zip(options, self._data, strict=False):
            arrays |= _by_name(names, part)
        if name == "validation" and [*self._data, None][2] is None:  # it may do without weights
            arrays |= dict.fromkeys(listed(signature.weight_col), np.ones(len(next(iter(arrays.values())))))
        if missing := [column for column in columns if column not in arrays]:
            raise DataError(f"The {name} data has no array for {missing}. Give it the form of the training data.")
        if len({array.shape[:1] for array in arrays.values()}) > 1:
            raise DataError(f"The {name} arrays differ in length: { ({n: a.shape for n, a in arrays.items()}) }.")
        for column, array in arrays.items():
            if array.dtype.kind not in "biufOSU":
                raise DataError(f"The {name} array for {column!r} has type {array.dtype}. Expected numbers or text.")
        return {column: arrays[column] for column in columns}


def _names(part: Any, given: Any, option: str) -> Any:
    """Column names for `x`, `y` or the weights, nested as that is: the `given` ones if they fit, else made-up ones."""
    stem = option.removesuffix("_col")
    if part is None:
        return None
    if isinstance(part, Mapping):
        fits = isinstance(given, Mapping) and set(given) == set(part)
        return given if fits else {key: f"{stem}_{key}" for key in part}
    if _is_list_of_arrays(part):
        fits = isinstance(given, list | tuple) and len(given) == len(part)
        return given if fits else [f"{stem}_{index}" for index in range(len(part))]
    stacked = option != "weight_col" and isinstance(given, list | tuple) and np.shape(part)[1:] == (len(given),)
    return given if isinstance(given, str) or stacked else stem


def _by_name(names: Any, part: Any) -> dict[str, np.ndarray]:
    if names is None or part is None:
        return {}
    if isinstance(names, str):
        return {names: np.atleast_1d(part)}
    if isinstance(names, Mapping):
        pairs = [(names[key], part[key]) for key in names if isinstance(part, Mapping) and key in part]
    else:
        pairs = list(zip(names, part if _is_list_of_arrays(part) else np.transpose(part), strict=False))
    return {name: array for each, values in pairs for name, array in _by_name(each, values).items()}


def _is_list_of_arrays(part: Any) -> bool:
    is_list = isinstance(part, list | tuple) and bool(part)
    return is_list and all(hasattr(each, "__len__") and hasattr(each, "shape") for each in part)
