"""Finds by trial how the workers' values of a variable become one: as a mean, a sum, a maximum or a minimum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

import ml_dtypes
import numpy as np

from distkeras.arrays import Merge
from distkeras.staleness.averaging import merged


def merge_of(
    before: np.ndarray, whole: np.ndarray, parts: Sequence[np.ndarray], rows: Sequence[int], tolerance: float = 1e-3
) -> list[Merge]:
    """Return every merge that turns a variable's values after steps on parts of a batch into that after the whole.

    A sum is of the changes: `before + sum(part - before)`. The others are of the values, and a mean counts each part
    by its rows. The order is mean, sum, max, min. A count of steps, on which all parts agree, fits all but the sum.

    Args:
        before: The value from which each of the steps began.
        whole: The value after a step on the whole batch.
        parts: The values after a step on each part.
        rows: The rows of each part.
        tolerance: The rounding allowed in floats, as a fraction of the largest change. Other types must be exact.
    """
    before, whole = np.asarray(before), np.asarray(whole)
    is_float = "float" in before.dtype.name
    wide: Any = np.float64 if is_float else np.int64
    start, wanted, *ends = (np.asarray(each).astype(wide) for each in (before, whole, *parts))
    if not is_float:  # a mean is a float, which holds a change exactly, but not every integer
        start, wanted, *ends = (each - start for each in (start, wanted, *ends))
    with np.errstate(invalid="ignore"):  # a maximum may begin at minus infinity
        slack = _slack(start, wanted, before.dtype, tolerance) if is_float else 0

        def fits(how: Merge) -> bool:
            if how == "sum":
                found = start + merged(how, [np.where(end == start, 0, end - start) for end in ends], rows)
            else:
                found = merged(how, ends, rows)
            is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
            return bool(np.all(is_same | (np.abs(found - wanted) <= slack)))

        return list(filter(fits, get_args(Merge)))


def _slack(start: np.ndarray, wanted: np.ndarray, dtype: np.dtype, tolerance: float) -> np.ndarray:
    """Allow for rounding in the change, and in storing it. A start such as -1e30 is a placeholder, and no change."""
    size = np.nan_to_num(np.abs(wanted), posinf=0)
    change = np.nan_to_num(np.abs(wanted - start), posinf=0)
    is_placeholder = (change > 1e4 * size) & (size > 0)
    scale = np.where(is_placeholder, size, change).max(initial=0)
    return tolerance * scale + 4 * float(ml_dtypes.finfo(dtype).eps) * size
