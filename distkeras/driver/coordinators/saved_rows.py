"""Moves the rows of an asynchronous run's tables between the centre and the run's folder, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from distkeras.centre.base import Centre
from distkeras.centre.rows import at_centre
from distkeras.driver.run_folder import RunFolder, in_format_of
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import hashes_of
from distkeras.embeddings.rows import Rows, conformed
from distkeras.protocol.centre import CentreState, Stored, row_shards
from distkeras.protocol.tables import Segment, StoredTable, TableSpec
from distkeras.staleness import Rule

_LONG_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class SavedRows:
    """The tables at one moment, and the counts that each shard of rows had then. Their files last while this does."""

    tables: list[StoredTable]
    stored: dict[int, Stored]

    def within(self, centre: CentreState) -> CentreState:
        """That centre with these shards of rows."""
        return replace(centre, stored=[self.stored.get(index, each) for index, each in enumerate(centre.stored)])


class CentreRowSaver:
    """After the first time it copies only the rows that have changed.

    Workers may commit meanwhile, for which the centre keeps their rows twice. `when_long` is called once a copy has
    become so large that they had better wait.
    """

    def __init__(
        self, folder: RunFolder, specs: Sequence[TableSpec], rule: Rule, when_long: Callable[[], None]
    ) -> None:
        self._folder, self._own_specs, self._when_long = folder, specs, when_long
        self._specs = [at_centre(spec, rule) for spec in specs]
        self.formats = [spec.format for spec in self._specs]
        self._last: SavedRows | None = None  # that the centre's changes build on; None while a copy is unfinished
        self._copied = 0  # bytes

    def first(self, tables: Sequence[StoredTable], centre: CentreState, *, is_resumed: bool) -> SavedRows:
        """The rows that a run begins with. The rule's state starts afresh, as it does for the other weights."""
        if not is_resumed:
            tables = list(map(_without_other_state, tables, self._own_specs))
        fitted = self._folder.saving(lambda: list(map(self._fitted, tables, self._specs))) if tables else []
        return self._pinned(fitted, {index: centre.stored[index] for index in row_shards(centre.shards)})

    def fill(self, centre: Centre, saved: SavedRows) -> None:
        """Give a new centre those rows."""
        for part, index in enumerate(saved.stored):
            for number, table in enumerate(saved.tables):
                for block in TableFiles(table).blocks(hashes_of(part, len(saved.stored))):
                    centre.load_rows(index, number, block)
            centre.end_loading(index)
        self._last = saved

    def save(self, centre: Centre) -> SavedRows:
        if not self._specs:
            return SavedRows([], {})
        saved = self._folder.saving(partial(self._save, centre))
        self._folder.clean()
        return saved

    def _save(self, centre: Centre) -> SavedRows:
        last, self._last, self._copied = self._last, None, 0
        indices = row_shards(centre.shards)
        if last and all(map(self._folder.is_intact, last.tables)):
            tables, is_whole = last.tables, False
        else:
            tables, is_whole = [StoredTable(spec.format, (), spec.first_state) for spec in self._specs], True
            for index in indices:
                centre.thaw(index)
        stored = {index: centre.freeze(index, whole=is_whole) for index in indices}
        segments: list[list[Segment]] = [[] for _ in tables]
        for part, index in enumerate(indices):
            hashes = hashes_of(part, len(indices))
            for number, blocks in centre.frozen_rows(index):
                segments[number].append(self._folder.write(self.formats[number], self._counted(blocks), hashes))
            centre.thaw(index)
        self._last = self._pinned(list(map(self._folder.extended, tables, segments)), stored)
        return self._last

    def _counted(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        for block in blocks:
            self._copied += block.values.nbytes
            if self._copied > _LONG_BYTES:
                self._when_long()
            yield block

    def _fitted(self, table: StoredTable, spec: TableSpec) -> StoredTable:
        if fitted := in_format_of(table, spec):
            return fitted
        blocks = (conformed(block, table.format, spec) for block in TableFiles(table).blocks())
        return StoredTable(spec.format, (self._folder.write(spec.format, blocks),), spec.first_state)

    def _pinned(self, tables: list[StoredTable], stored: dict[int, Stored]) -> SavedRows:
        saved = SavedRows(tables, stored)
        for table in tables:
            self._folder.pin(table, saved)
        return saved


def _without_other_state(table: StoredTable, spec: TableSpec) -> StoredTable:
    kept = [place for place, name in enumerate(table.format.state) if name in spec.format.state]
    form = replace(table.format, state=tuple(table.format.state[place] for place in kept))
    return StoredTable(form, table.segments, tuple(table.first_state[place] for place in kept if table.first_state))
