"""Finds the rows on which the user's functions fail, to skip them or to name them."""

from __future__ import annotations

import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from distkeras.data.binding import Batch, Binding, RefusedRows, row_count, taken
from distkeras.data.columns.ragged import Values, expanded
from distkeras.errors import DataError

_SHOWN = reprlib.Repr()
_SHOWN.maxstring = _SHOWN.maxother = 80


def find_invalid_rows(
    attempt: Callable[[dict[str, Values]], Any], columns: Mapping[str, Values], rows: np.ndarray
) -> Iterator[tuple[int, Exception]]:
    """Yield each of `rows` that fails by itself, with its error. Unless the error names them, halving finds them."""
    try:
        attempt(taken(columns, rows if len(rows) > 1 else rows.repeat(2)))  # `squeeze` trips over a batch of one
        return
    except Exception as error:
        failure = error
    if len(rows) == 1:
        yield int(rows[0]), failure
    elif isinstance(failure, RefusedRows) and (bad := failure.rows) is not None:
        yield from ((row, failure) for row in rows[bad].tolist())
        if not bad.all():
            yield from find_invalid_rows(attempt, columns, rows[~bad])
    else:
        for half in np.array_split(rows, 2):
            yield from find_invalid_rows(attempt, columns, half)


def without_invalid_rows(
    binding: Binding, columns: dict[str, Values], good: np.ndarray, batch_size: int
) -> tuple[dict[str, Values], np.ndarray]:
    """Drop from the result of `Reader.read` the rows that fail in `preprocess`, or then do not fit the model."""
    if binding.preprocess is None and binding.preprocessor is None:
        return columns, good
    kept, good = np.ones(row_count(columns), bool), good.copy()
    for first in range(0, len(kept), batch_size):
        rows = np.arange(first, min(first + batch_size, len(kept)))
        kept[[row for row, _ in find_invalid_rows(partial(binding.bind, training=False), columns, rows)]] = False
    good[good] = kept
    return columns if kept.all() else {name: values[kept] for name, values in columns.items()}, good


def bound(binding: Binding, columns: Mapping[str, Values], any_row: str) -> Batch:
    """Bind a batch for inference. Its rows have no numbers, so an error calls each of them `any_row`."""
    with blaming(binding, columns, lambda _: any_row):
        return binding.bind(columns, training=False)


@contextmanager
def blaming(binding: Binding, columns: Mapping[str, Values], name: Callable[[int], str]) -> Iterator[None]:
    """If binding `columns` fails inside because of one row, raise an error that names and shows that row."""
    try:
        yield
    except Exception:
        rows = np.arange(row_count(columns))
        if invalid := next(find_invalid_rows(partial(binding.bind, training=False), columns, rows), None):
            row, error = invalid
            raise blamed(name(row), taken(columns, rows[row : row + 1]), error) from error
        raise


def blamed(name: str, row: Mapping[str, Values], error: Exception) -> DataError:
    values = ", ".join(f"{column}={_shown(expanded(values)[0])}" for column, values in row.items())
    if isinstance(error, DataError):
        return DataError(f"{error} This was on {name} ({values}).")
    return DataError(
        f'`preprocess` raised on {name} ({values}). Mend the one or the other, or pass `on_invalid="skip"` to skip '
        f"such rows.\n\n{''.join(traceback.format_exception(error))}"
    )


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value)} bytes from {value[:12]!r}"
    if isinstance(value, np.datetime64):
        return str(value)
    return _SHOWN.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
