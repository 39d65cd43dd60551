"""Puts rows of equal shape together, for a model whose results would change with padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from distkeras.data import invalid_rows
from distkeras.data.binding import Batch, Binding
from distkeras.data.columns.ragged import Values

_POOL_BYTES = 32 * 2**20


def bound_groups(binding: Binding, columns: Mapping[str, Values], any_row: str) -> list[Batch]:
    """Like `invalid_rows.bound`, with a batch for each shape of row."""
    with invalid_rows.blaming(binding, columns, lambda _: any_row):
        return binding.filled(binding.preprocessed(columns, by_shape=True), training=False)


def merged(batches: Iterable[Batch]) -> list[Batch]:
    """Join the batches whose rows have the same shapes."""
    by_shapes: dict[object, list[Batch]] = {}
    for batch in batches:
        by_shapes.setdefault(tuple(array.shape[1:] for array in batch), []).append(batch)
    return [list(map(np.concatenate, zip(*alike, strict=True))) for alike in by_shapes.values()]


def pooled(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Regroup small batches for evaluation, into batches of one shape with up to `size` rows."""
    pool: list[Batch] = []
    held = 0
    for batch in batches:
        pool.append(batch)
        held += sum(array.nbytes for array in batch)
        if held >= _POOL_BYTES:
            yield from _cut(pool, size)
            pool, held = [], 0
    yield from _cut(pool, size)


def _cut(pool: list[Batch], size: int) -> Iterator[Batch]:
    """What does not fill a batch is cut into powers of two, since XLA compiles anew for each number of rows."""
    for group in merged(pool):
        start = 0
        while rest := len(group[0]) - start:
            rows = size if rest >= size else 1 << (rest.bit_length() - 1)
            yield [array[start : start + rows] for array in group]
            start += rows
