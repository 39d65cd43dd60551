"""Reads a table from its segments, of which later ones override earlier ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from distkeras.checkpoints.locations import open_location, without_secrets
from distkeras.embeddings.files.pages import naming
from distkeras.embeddings.files.segments import GROUP, SegmentFile, ids_in_block, write_segment
from distkeras.embeddings.ids import HASHES, hashed
from distkeras.embeddings.rows import Rows, conformed
from distkeras.protocol.tables import RowFormat, StoredTable, TableSpec


class TableFiles:
    """Implements `rows.Table`. It opens nothing until it is read, and several threads may read it.

    `location` is the table folder, if it is one. A pickle has the credentials of a URI, so it must not be stored.
    """

    def __init__(self, stored: StoredTable, location: str | None = None) -> None:
        self.stored, self.location = stored, location

    def __reduce__(self) -> tuple[Any, ...]:
        return TableFiles, (self.stored, self.location)

    def __repr__(self) -> str:
        folders = sorted({without_secrets(segment.folder) for segment in self.stored.segments})
        return f"<TableFiles of {len(self.stored.segments)} segments in {folders}>"

    @property
    def format(self) -> RowFormat:
        return self.stored.format

    @cached_property
    def files(self) -> list[SegmentFile]:
        places = {}
        for folder in {segment.folder for segment in self.stored.segments}:
            with naming("read a table", folder):
                places[folder] = open_location(folder)
        return [SegmentFile(segment, *places[segment.folder]) for segment in self.stored.segments]

    def check(self) -> None:
        """Raise `TableFileError` unless every file is there and has its size."""
        for file in self.files:
            file.check()

    def find(self, ids: np.ndarray, *, state: bool = True) -> Rows:
        rows, hashes = self._unknown(ids, state), hashed(ids)
        pending = np.argsort(hashes)
        hashes = hashes[pending]
        for file in reversed(_overlapping(self.files, HASHES)):
            first = np.searchsorted(hashes, np.uint64(file.segment.start))
            last = np.searchsorted(hashes, np.uint64(file.segment.stop - 1), "right")
            if first == last:
                continue
            places, keys = file.search(ids[pending[first:last]], hashes[first:last])
            self._fill(rows, pending[first + places], file, keys["count"], keys["row"])
            pending, hashes = np.delete(pending, first + places), np.delete(hashes, first + places)
        return rows

    def blocks(self, hashes: range = HASHES, *, state: bool = True) -> Iterator[Rows]:
        files = _overlapping(self.files, hashes)
        if not files:
            return
        length = ids_in_block(self.format)
        groups = max(length // GROUP, 1)
        cuts = np.sort(np.concatenate([file.firsts for file in files]))[groups::groups].tolist()
        for start, stop in pairwise(sorted({hashes.start, hashes.stop, *(cut for cut in cuts if cut in hashes)})):
            if some := _overlapping(files, range(start, stop)):
                yield from self._merged(some, range(start, stop), length, state)

    def _merged(self, files: Sequence[SegmentFile], hashes: range, length: int, state: bool) -> Iterator[Rows]:
        """Only the values that no later segment overrides are read."""
        each = [file.keys_in(hashes) for file in files]
        ids = np.concatenate([file.ids(keys) for file, keys in zip(files, each, strict=True)])
        keys, sources = np.concatenate(each), np.repeat(np.arange(len(files)), [len(keys) for keys in each])
        order = np.arange(len(ids))
        if len(files) > 1:
            order = order[~pd.Index(ids, dtype=ids.dtype).duplicated(keep="last")]
            order = order[np.argsort(keys["hash"][order], kind="stable")]
        for first in range(0, len(order), length):
            chosen = order[first : first + length]
            rows, source, own = self._unknown(ids[chosen], state), sources[chosen], keys[chosen]
            for number in np.unique(source):
                places = np.flatnonzero(source == number)
                self._fill(rows, places, files[number], own["count"][places], own["row"][places])
            yield rows

    def _unknown(self, ids: np.ndarray, state: bool) -> Rows:
        return Rows.unknown(ids, self.format if state else replace(self.format, state=()))

    def _fill(self, rows: Rows, places: np.ndarray, file: SegmentFile, counts: np.ndarray, at: np.ndarray) -> None:
        """Give those places of `rows` their counts, and the values of the file's rows `at`."""
        rows.counts[places], rows.made[places] = counts, at >= 0
        places, state = places[at >= 0], rows.values.shape[1] > 1
        values = file.values(at[at >= 0], state=state)
        if state and file.segment.format != self.format:
            found = Rows(rows.ids[places], rows.counts[places], rows.made[places], values)
            values = conformed(found, file.segment.format, self._spec(file.segment.format)).values
        rows.values[places] = values

    def _spec(self, kept: RowFormat) -> TableSpec:
        state, first = self.format.state, self.stored.first_state
        if not first and not set(state) <= set(kept.state):
            raise ValueError(f"A segment has the state {kept.state}, so the table needs a `first_state` for {state}.")
        return TableSpec("", 0, self.format, first or (0.0,) * len(state))


def compacted(stored: StoredTable, folder: str, *, is_lasting: bool = True) -> StoredTable:
    """The same table as one new segment in that folder."""
    segment = write_segment(folder, stored.format, TableFiles(stored).blocks(), is_lasting=is_lasting)
    return replace(stored, segments=(segment,))


def _overlapping(files: Sequence[SegmentFile], hashes: range) -> list[SegmentFile]:
    return [
        file
        for file in files
        if file.segment.ids and max(file.segment.start, hashes.start) < min(file.segment.stop, hashes.stop)
    ]
