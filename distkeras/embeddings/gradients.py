"""How AllReduce combines the sparse gradients of small embeddings, which every worker steps whole.

A sparse gradient has a row for each token of a batch. For long sequences over a small vocabulary, that is a hundred
times the embedding's size. Yet the rows of one id cannot just be added up: most of Keras's optimizers square each
first. All that an optimizer makes of them follows from their sum and one more sum, its *moment*. So the workers add up
those two, and make up a few rows that have the same sums, and so give the same step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from distkeras.arrays import Moment
from distkeras.embeddings.sharding.messages import INDEX, SparseGradient, all_gather_rows
from distkeras.transport.collectives import Exchange


def combined(
    exchange: Exchange,
    gradients: Sequence[SparseGradient],
    lengths: Sequence[int],
    moment: Moment | None,
    summed: Callable[[np.ndarray], np.ndarray],
) -> list[SparseGradient]:
    """Combine all workers' gradients for embeddings of those `lengths`. `summed` adds a vector up over the workers.

    Each travels as it is, or as sums for the whole embedding, whichever takes fewer bytes.
    """
    if not gradients or exchange.workers == 1:
        return list(gradients)
    counts = exchange.all_gather(np.array([len(ids) for ids, _ in gradients])).reshape(exchange.workers, -1)
    results: dict[int, SparseGradient] = {}
    for index, ((ids, rows), length) in enumerate(zip(gradients, lengths, strict=True)):
        row_bytes, sums_a_row = rows.shape[1] * rows.itemsize, 1 if moment == "sum" else 2
        as_rows = counts[:, index].max() * (row_bytes + INDEX.itemsize) * exchange.workers
        if moment and as_rows > 2 * length * row_bytes * sums_a_row:
            ids, own = folded(ids, rows, moment)
            sums = np.zeros((length, own.shape[1]), rows.dtype)
            sums[ids] = own
            sums = summed(sums.reshape(-1)).reshape(sums.shape)
            touched = np.flatnonzero(sums.any(axis=1))
            results[index] = unfolded(touched, sums[touched], moment, int(counts[:, index].sum()))
    if rest := [index for index in range(len(gradients)) if index not in results]:
        results.update(zip(rest, all_gather_rows(exchange, [gradients[index] for index in rest]), strict=True))
    return [results[index] for index in range(len(gradients))]


def folded(ids: np.ndarray, rows: np.ndarray, moment: Moment) -> SparseGradient:
    """Each id once, with the sum of its rows and their `moment` side by side."""
    order = np.argsort(ids, kind="stable")
    ids, rows = ids[order], rows[order]
    firsts = np.flatnonzero(np.diff(ids, prepend=-1))
    with np.errstate(all="ignore"):  # the optimizer's loss scaling, or the driver, sees what is not finite
        terms = rows if moment == "sum" else np.hstack([rows, rows * rows if moment == "square" else np.abs(rows)])
        return ids[firsts], np.add.reduceat(terms, firsts)


def unfolded(ids: np.ndarray, sums: np.ndarray, moment: Moment, most: int) -> SparseGradient:
    """Make up a sparse gradient that has those sums. The real one had at most `most` rows for an id."""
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
