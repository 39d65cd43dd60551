"""The rows that a worker holds, and the batches that it draws from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from distkeras.data import culprits, loans
from distkeras.data.assignment import RowAssignment, derive_seed, xxhash64
from distkeras.data.binding import Batch, Binding
from distkeras.data.digests import row_hashes, total
from distkeras.data.reader import Reader
from distkeras.data.stores import Space, Store, store_for
from distkeras.errors import DataError, MissingRowsError
from distkeras.seeding import seeded

_CHUNK_BYTES = 32 * 2**20
_CHUNK_STEPS = 128


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one shape, end to end: batch `i` is rows `bounds[i]` to `bounds[i + 1]`."""

    arrays: Batch
    bounds: np.ndarray

    def batches(self) -> Iterator[Batch]:
        for start, stop in pairwise(self.bounds.tolist()):
            yield [array[start:stop] for array in self.arrays]


def chunked(batches: Iterable[Batch]) -> Iterator[Chunk]:
    """Join batches for as long as they have one shape and the chunk stays small."""
    group: list[Batch] = []
    size = 0
    for batch in batches:
        alike = not group or all(a.shape[1:] == b.shape[1:] for a, b in zip(batch, group[0], strict=True))
        if group and (not alike or size >= _CHUNK_BYTES or len(group) == _CHUNK_STEPS):
            yield _joined(group)
            group, size = [], 0
        group.append(batch)
        size += sum(array.nbytes for array in batch)
    if group:
        yield _joined(group)


def _joined(group: list[Batch]) -> Chunk:
    arrays = group[0] if len(group) == 1 else [np.concatenate(parts) for parts in zip(*group, strict=True)]
    return Chunk(arrays, _bounds([batch[0] for batch in group]))


def _bounds(batches: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([0, *map(len, batches)], np.int32).cumsum(dtype=np.int32)


@dataclass(frozen=True)
class Share:
    """Stored as the model takes them where that is possible; else as columns, and bound a batch at a time."""

    binding: Binding
    assignment: RowAssignment
    training: bool
    columns: tuple[str, ...] | None  # what the stores hold; None if they hold the binding's slots
    stores: list[Store]
    places: np.ndarray  # of the usable rows, ascending
    positions: np.ndarray  # where each of them is in the stores
    skipped: int
    hashes: np.ndarray  # of the values of each row in the stores
    name_row: Callable[[int], str]  # given its place
    turn: AbstractContextManager[Any] = field(default_factory=nullcontext)  # in which the user's functions are called

    def __len__(self) -> int:
        return len(self.places)

    def digests(self) -> tuple[int, int]:
        """Of its rows, and of its rows in their places. The first of all shares adds up to the table's."""
        hashes = self.hashes[self.positions]
        return total(hashes), total(xxhash64(self.places, hashes))

    def part(self, places: np.ndarray) -> Share:
        """The share that holds just `places`, in the same stores."""
        found = np.intersect1d(self.places, places, assume_unique=True, return_indices=True)[1]
        skipped = len(places) - len(found)
        return replace(self, places=self.places[found], positions=self.positions[found], skipped=skipped)

    def batches(self, epoch: int = 0) -> list[np.ndarray]:
        """The positions of the rows of each batch of an epoch."""
        order = self.positions[self.assignment.order(self.places, epoch)] if self.training else self.positions
        size = self.assignment.batch_size
        return [order[start : start + size] for start in range(0, len(order), size)]

    def chunks(self, batches: Sequence[np.ndarray], rank: int = 0, step: int = 0) -> Iterator[Chunk]:
        """The rows of `batches` in few pieces of bounded size. `rank` and the first `step` seed `augment`."""
        if self.columns is not None:
            yield from chunked(
                self._bound(self._take(batch), self._places_at(batch), rank, step + i)
                for i, batch in enumerate(batches)
            )
            return
        steps = (
            min(_CHUNK_STEPS, max(1, _CHUNK_BYTES // (self.assignment.batch_size * self._row_bytes())))
            if batches
            else 1
        )
        for first in range(0, len(batches), steps):
            group = batches[first : first + steps]
            yield Chunk(self._take(np.concatenate(group)), _bounds(group))

    def lend(self, batch: np.ndarray) -> tuple[np.ndarray, list[loans.Lent]]:
        """The places of a batch's rows, and its columns. Any thread may call it."""
        return self._places_at(batch), [loans.lend(store.packed(batch)) for store in self.stores]

    def borrowed(self, places: np.ndarray, columns: Sequence[loans.Lent], owner: int, step: int) -> Batch:
        """What another's `lend` gave, as that worker would have trained on it. This share must have a row."""
        own = (store.packed(self.positions[:1]) for store in self.stores)
        arrays = [loans.take_in(column, like) for column, like in zip(columns, own, strict=True)]
        return arrays if self.columns is None else self._bound(arrays, places, owner, step)

    def _places_at(self, positions: np.ndarray) -> np.ndarray:
        return self.places[np.searchsorted(self.positions, positions)]

    def _row_bytes(self) -> int:
        return sum(array.nbytes for array in self._take(self.positions[:1]))

    def _take(self, positions: np.ndarray) -> list[np.ndarray]:
        return [store.take(positions) for store in self.stores]

    def _bound(self, arrays: list[np.ndarray], places: np.ndarray, rank: int, step: int) -> Batch:
        columns = dict(zip(self.columns or (), arrays, strict=True))
        augments = self.training and self.binding.augment
        with self.turn, seeded(derive_seed(self.assignment.seed, rank, step)) if augments else nullcontext():
            return culprits.bound(
                self.binding, columns, lambda i: self.name_row(int(places[i])), training=self.training
            )


class ShareBuilder:
    """Puts rows that arrive in any order in their places, and checks that they are the expected ones."""

    def __init__(
        self,
        reader: Reader,
        binding: Binding,
        assignment: RowAssignment,
        places: np.ndarray,
        space: Space,
        *,
        training: bool,
        is_split: bool = False,
    ) -> None:
        """`is_split`: the validation rows are held out of the training table."""
        self._reader, self._binding, self._assignment, self._space = reader, binding, assignment, space
        self._places, self._training, self._is_split = places, training, is_split
        self._binds_now = reader.is_dense and not binding.transforms
        self._stores: list[Store] = []
        self._arrived = 0
        self._seen = np.zeros(len(places), bool)
        self._usable = np.zeros(len(places), bool)
        self._hashes = np.zeros(len(places), np.int64)

    def add(self, places: np.ndarray, arrays: Sequence[pa.Array]) -> None:
        if not len(places):
            return
        positions = np.searchsorted(self._places, places)
        if positions.max() >= len(self._places) or (self._places[positions] != places).any():
            raise self._changed(DataError)
        columns, good = self._reader.read(arrays)
        if self._reader.skip_invalid:
            columns, good = culprits.without_culprits(self._binding, columns, good, self._assignment.batch_size)
        self._arrived += len(places)
        self._seen[positions], self._usable[positions] = True, good
        if good.any():
            self._hashes[positions[good]] = row_hashes(columns.values())
            stored = self._binding.bind(columns, training=self._training) if self._binds_now else list(columns.values())
            self._stores = self._stores or [store_for(values, len(self._places), self._space) for values in stored]
            for store, values in zip(self._stores, stored, strict=True):
                store.put(positions[good], values)

    def finish(self) -> Share:
        if self._arrived != len(self._places) or not self._seen.all():
            raise self._changed(MissingRowsError if self._arrived < len(self._places) else DataError)
        positions, columns = np.flatnonzero(self._usable), None if self._binds_now else tuple(self._reader.formats)
        places, skipped = self._places[positions], len(self._places) - len(positions)
        stored = self._stores, places, positions, skipped, self._hashes, self._name_row
        return Share(self._binding, self._assignment, self._training, columns, *stored)

    def _name_row(self, row: int) -> str:
        if self._is_split:
            row = self._assignment.id_before_split(row, held_out=not self._training)
        return f"row {row} (from 0) of the {self._reader.table} data"

    def _changed(self, kind: type[DataError]) -> DataError:
        return kind(
            f"The {self._reader.table} DataFrame gave other rows when it was read than when it was counted: "
            "its source is not deterministic, or its cache was cleared during the run. Write it to a table or "
            "checkpoint it, and train on that."
        )
