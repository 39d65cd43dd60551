"""Some rows of a table, the values that a new row starts from, and what every kind of table can give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from distkeras.embeddings.ids import HASHES, hashed, mixed, no_ids
from distkeras.protocol.tables import RowFormat, TableSpec

BLOCK_BYTES = 2**23  # about the most that is held at once of a table that is read from end to end
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


@dataclass(frozen=True, eq=False)
class Rows:
    """What a table has for some ids, each of which is here once."""

    ids: np.ndarray
    counts: np.ndarray  # int64: how often training has looked each up
    made: np.ndarray  # whether each has a row. The values of one that has none are zeros
    values: np.ndarray  # for each, its vector and then its state: see `RowFormat.shape`

    @classmethod
    def unknown(cls, ids: np.ndarray, form: RowFormat) -> Rows:
        count = len(ids)
        return cls(ids, np.zeros(count, np.int64), np.zeros(count, bool), np.zeros((count, *form.shape), form.dtype))

    @classmethod
    def empty(cls, form: RowFormat) -> Rows:
        return cls.unknown(no_ids(form.has_texts), form)

    @classmethod
    def end_to_end(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: Any) -> Rows:
        return Rows(*(array[chosen] for array in self.arrays))

    def copy(self) -> Rows:
        """One whose arrays can be written."""
        return Rows(*map(np.array, self.arrays))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.ids, self.counts, self.made, self.values

    @property
    def vectors(self) -> np.ndarray:
        return self.values[:, 0]


class Table(Protocol):
    """A table that can be read, in memory or in files."""

    @property
    def format(self) -> RowFormat: ...

    def find(self, ids: np.ndarray, *, state: bool = True) -> Rows:
        """The rows of those ids, in their order. Without `state`, the values have just the vectors."""

    def blocks(self, hashes: range = HASHES, *, state: bool = True) -> Iterator[Rows]:
        """Yield all that it has in that range of hashes, in their order, about `BLOCK_BYTES` at a time."""


def first_values(spec: TableSpec, ids: np.ndarray) -> np.ndarray:
    """The values of new rows. They follow from the seed and the id, so whoever makes a row makes the same one."""
    form, drawn = spec.format, spec.first_values
    values = np.empty((len(ids), *form.shape), form.dtype)
    values[:, 1:] = np.reshape(spec.first_state, (-1, 1))
    starts = mixed(hashed(ids) ^ mixed(np.array([drawn.seed % 2**64], np.uint64) + _GOLDEN))
    bits = mixed(starts[:, None] + np.arange(1, form.width + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(32)).astype(np.uint32) + 0.5) / 2**32
    if drawn.distribution == "normal":  # Box and Muller
        standard = np.sqrt(-2 * np.log(uniform)) * np.cos(bits.astype(np.uint32) * (2 * np.pi / 2**32))
    else:
        standard = 2 * uniform - 1
    values[:, 0] = drawn.centre + drawn.spread * standard
    return values


def conformed(rows: Rows, form: RowFormat, spec: TableSpec) -> Rows:
    """Rows that were kept in another format, in the spec's. State that they lack starts afresh."""
    if form == spec.format:
        return rows
    values = np.zeros((len(rows), *spec.format.shape), spec.format.dtype)
    values[:, 0] = rows.vectors
    for array, (name, first) in enumerate(zip(spec.format.state, spec.first_state, strict=True), 1):
        if name in form.state:
            values[:, array] = rows.values[:, 1 + form.state.index(name)]
        else:
            values[rows.made, array] = first
    return Rows(rows.ids, rows.counts, rows.made, values)
