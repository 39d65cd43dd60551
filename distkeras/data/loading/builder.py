"""Takes in rows as they arrive, in any order, hashes them, and makes the workers' shares of them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from distkeras.data import invalid_rows
from distkeras.data.binding import Binding
from distkeras.data.columns.decode import Reader
from distkeras.data.columns.ragged import Packed, Values, digested
from distkeras.data.loading.blocks import Block
from distkeras.data.loading.dataset import Share
from distkeras.data.loading.store import Space, StoreBuilder
from distkeras.data.partitioning import RowAssignment, xxhash64
from distkeras.errors import DataError, MissingRowsError

_WRAP = 2**64


@dataclass
class _Arrivals:
    """The rows that have arrived for one worker, with the two digests of its `Share`."""

    expected: int
    usable: int = 0
    content: int = 0
    placed: int = 0
    store: StoreBuilder | None = None
    skipped: list[np.ndarray] = field(default_factory=list)  # their places


class ShareBuilder:
    """Builds the shares of some `ranks`. It checks by a count and a digest that the expected rows arrive."""

    def __init__(
        self,
        reader: Reader,
        binding: Binding,
        assignment: RowAssignment,
        ranks: Sequence[int],
        space: Space,
        *,
        training: bool,
        is_split: bool = False,
    ) -> None:
        """If `is_split`, the validation rows are held out of the training table."""
        self._reader, self._binding, self._assignment, self._space = reader, binding, assignment, space
        self._training, self._is_split = training, is_split
        self._binds_now = reader.is_dense and not binding.transforms
        self._workers = {rank: _Arrivals(0) for rank in ranks}
        self._missing = self._digest = 0  # of the places that have yet to arrive
        for rank, own in self._workers.items():
            for places in assignment.places(rank, training=training):
                own.expected += len(places)
                self._missing, self._digest = self._missing + len(places), self._digest + _total(xxhash64(places))

    def add(self, places: np.ndarray, arrays: Sequence[pa.Array]) -> None:
        if not len(places):
            return
        self._missing, self._digest = self._missing - len(places), self._digest - _total(xxhash64(places))
        if self._missing < 0:
            raise self._changed(DataError)
        columns, good = self._reader.read(arrays)
        if self._reader.skip_invalid:
            columns, good = invalid_rows.without_invalid_rows(self._binding, columns, good, self._assignment.batch_size)
        if self._training and self._assignment.global_batch_size and not good.all():
            self._note_skipped(places[~good])
        if not good.any():
            return
        stored = self._binding.bind(columns, training=self._training) if self._binds_now else columns.values()
        block, hashes = Block([places[good], *stored]), xxhash64(*map(_hashes, columns.values()))
        if len(self._workers) == 1:
            return self._keep(next(iter(self._workers.values())), block, hashes)
        worker_of = self._assignment.training_worker if self._training else self._assignment.validation_worker
        owners = worker_of(block.places)
        for rank, own in self._workers.items():
            if len(rows := np.flatnonzero(owners == rank)):
                self._keep(own, block[rows], hashes[rows])

    def finish(self) -> dict[int, Share]:
        if self._missing or self._digest % _WRAP:
            raise self._changed(MissingRowsError if self._missing else DataError)
        columns = None if self._binds_now else tuple(self._reader.formats)
        share = partial(Share, self._binding, self._assignment, self._training, columns, self._name_row)
        return {
            rank: share(
                own.store.finish() if own.store else None,
                own.usable,
                self._assignment.first_epoch(own.usable, rank) if self._training else range(own.usable),
                own.expected - own.usable,
                (own.content % _WRAP, own.placed % _WRAP),
                self._assignment.own_batch_size(rank, training=self._training),
                np.concatenate([np.zeros(0, np.int64), *own.skipped]),
            )
            for rank, own in self._workers.items()
        }

    def _note_skipped(self, places: np.ndarray) -> None:
        owners = self._assignment.training_worker(places)
        for rank, own in self._workers.items():
            own.skipped.append(places[owners == rank])

    def _keep(self, own: _Arrivals, block: Block, hashes: np.ndarray) -> None:
        keys = partial(self._assignment.keys, training=self._training)
        own.store = own.store or StoreBuilder(block, own.expected, keys, self._space, len(self._workers))
        own.store.add(block)
        own.usable += len(block)
        counted = block.places < self._assignment.digested_rows if self._training else slice(None)
        own.content += _total(hashes[counted])
        own.placed += _total(xxhash64(block.places, hashes)[counted])

    def _name_row(self, row: int) -> str:
        if self._training:
            row = self._assignment.place_in_table(row)
        if self._is_split:
            row = self._assignment.id_before_split(row, held_out=not self._training)
        return f"row {row} (from 0) of the {self._reader.table} data"

    def _changed(self, kind: type[DataError]) -> DataError:
        return kind(
            f"The {self._reader.table} DataFrame gave other rows when it was read than when it was counted: "
            "its source is not deterministic, or its cache was cleared during the run. Write it to a table or "
            "checkpoint it, and train on that."
        )


def _total(hashes: np.ndarray) -> int:
    """A digest of hashes that is the same in any order."""
    return int(hashes.view(np.uint64).sum())


def _hashes(values: Values) -> np.ndarray:
    """Hash each row, against mistakes and not forgery. Checkpoints hold the digests, so this must never change."""
    if isinstance(values, Packed):
        values = digested(values)
        data = np.ascontiguousarray(values.items).view(np.uint8).data
        ends = (np.cumsum(values.lengths) * values.items.itemsize).tolist()
        return np.array([zlib.crc32(data[start:stop]) for start, stop in pairwise([0, *ends])], np.int64)
    rows = np.ascontiguousarray(values).reshape(len(values), -1)
    words = rows.view(f"u{min(rows.itemsize, 4)}")
    return np.einsum("ij,j->i", words, _factors(words.shape[1]), dtype=np.uint64).view(np.int64)


@lru_cache(16)
def _factors(count: int) -> np.ndarray:
    return xxhash64(np.arange(count)).view(np.uint64) | np.uint64(1)
