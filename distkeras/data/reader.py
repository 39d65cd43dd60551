"""Reads the columns of one table, and refuses or marks its bad rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distkeras.data.columns import Format, Kind, decode
from distkeras.data.packed import Values
from distkeras.errors import DataError


@dataclass(frozen=True)
class Reader:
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
