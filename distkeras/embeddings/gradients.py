"""An embedding's gradient as the rows that were looked up, or as two sums for each row.

Keras's optimizers treat two look-ups of one row differently from their sum: most square each. All that they make of
a row's look-ups follows from their sum and one more *moment*, so any others with the same two give the same step.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distkeras.arrays import Moment
from distkeras.embeddings.rows import SparseGradient


def sums_a_row(moment: Moment) -> int:
    return 1 if moment == "sum" else 2


def folded(ids: np.ndarray, rows: np.ndarray, moment: Moment) -> SparseGradient:
    """Each id once, with its sums side by side."""
    if not len(ids):
        return ids, np.zeros((0, rows.shape[1] * sums_a_row(moment)), rows.dtype)
    order = np.argsort(ids, kind="stable")
    ids, rows = ids[order], rows[order]
    firsts = np.flatnonzero(np.diff(ids, prepend=-1))
    with np.errstate(all="ignore"):  # the optimizer's loss scaling, or the driver, sees what is not finite
        terms = rows if moment == "sum" else np.hstack([rows, rows * rows if moment == "square" else np.abs(rows)])
        return ids[firsts], np.add.reduceat(terms, firsts)


def unfolded(ids: np.ndarray, sums: np.ndarray, moment: Moment, most: int) -> SparseGradient:
    """Look-ups that have those sums, which no more than `most` for a row have made."""
    if moment == "sum":
        return ids, sums
    total, second = np.hsplit(sums.astype(np.float64), 2)
    with np.errstate(all="ignore"):
        if moment == "absolute":
            return np.tile(ids, 2), (np.vstack([total + second, total - second]) / 2).astype(sums.dtype)
        needed = np.nan_to_num(total**2 / second, posinf=0).max(axis=1, initial=0)  # equal ones have the least squares
        counts = np.clip(np.ceil(needed), 2, max(most, 2)).astype(np.int64)
        mean = total / counts[:, None]
        spread = np.sqrt(np.maximum(second - total * mean, 0) / 2)
        rows, firsts = np.repeat(mean, counts, axis=0), np.cumsum(counts) - counts
        rows[firsts] += spread
        rows[firsts + 1] -= spread
        return np.repeat(ids, counts), rows.astype(sums.dtype)


def packed(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """As one message: their lengths in bytes, and then each, padded to a multiple of 8."""
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    padded = (piece for each in data for piece in (each, np.zeros(-len(each) % 8, np.uint8)))
    return np.concatenate([np.array(list(map(len, data)), np.int64).view(np.uint8), *padded])


def unpacked(message: np.ndarray, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    """Flat views."""
    arrays, at = [], 8 * len(dtypes)
    for length, dtype in zip(message[:at].view(np.int64).tolist(), dtypes, strict=True):
        arrays.append(message[at : at + length].view(dtype))
        at += length + -length % 8
    return arrays
