"""Has synchronous workers load and save the rows that they own. The driver never holds more than a block of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

from distkeras.driver.coordinators.worker_group import WorkerGroup
from distkeras.driver.run_folder import RunFolder, in_format_of
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import hashes_of
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.saving import from_block, to_block
from distkeras.protocol.commands import CountRows, GiveRows, LoadRows, PutRows, SaveRows
from distkeras.protocol.reports import RowsCounted, RowsGiven, RowsLoaded, RowsSaved
from distkeras.protocol.tables import Segment, StoredTable, TableSpec


class Owners:
    """A fault may cut any call short. The workers must then be made to `load` again, after `forget`."""

    def __init__(self, specs: Sequence[TableSpec], group: WorkerGroup, folder: RunFolder) -> None:
        self._specs, self._group, self._folder = specs, group, folder
        self._saved: list[StoredTable] = []  # what the workers have, but for the rows that they count as changed

    def forget(self) -> None:
        self._saved = []

    def load(self, tables: Sequence[StoredTable]) -> None:
        if not self._specs:
            return
        same = [table for table, stored in enumerate(self._saved) if stored == tables[table]]
        for rank, answer in self._group.ask(LoadRows(dict(enumerate(tables)), same), RowsLoaded).items():
            for table in answer.lacking:
                for block in TableFiles(tables[table]).blocks(hashes_of(rank, self._group.size)):
                    self._group.launcher.send(rank, PutRows(table, tables[table].format, to_block(block)))
                    self._group.ask(LoadRows({}, []), RowsLoaded)  # so that blocks do not pile up on their way
        self._keep(tables)

    def save(self) -> list[StoredTable]:
        """The tables as they are now. Unless they are held, their files may go when this is next called."""
        if self._specs:
            self._keep(self._folder.saving(self._save))
        return self._saved

    def _save(self) -> list[StoredTable]:
        tables, wanted = list(self._saved), self._wanted()
        if not wanted:
            return tables
        question = SaveRows(self._folder.location, self._folder.mark(), self._folder.is_lasting, wanted)
        self._saved = []  # the workers forget their changes, so after a failure from here on they must save everything
        answers = self._group.ask(question, RowsSaved)
        for table, is_whole in wanted.items():
            own = [each.segments.get(table) or self._relayed(rank, table, is_whole) for rank, each in answers.items()]
            spec = self._specs[table]
            earlier = in_format_of(StoredTable(spec.format) if is_whole else tables[table], spec)
            assert earlier is not None
            tables[table : table + 1] = [self._folder.extended(earlier, own)]
        return tables

    def _wanted(self) -> dict[int, bool]:
        """The tables to save, and whether to save all their rows: that is so when half of the files would be stale."""
        if not self._saved:
            return dict.fromkeys(range(len(self._specs)), True)
        answers, wanted = self._group.ask(CountRows(), RowsCounted).values(), {}
        for table, (spec, stored) in enumerate(zip(self._specs, self._saved, strict=True)):
            ids, changed = sum(each.ids[table] for each in answers), sum(each.changed[table] for each in answers)
            if changed:
                is_stale = sum(segment.ids for segment in stored.segments) + changed >= 2 * ids
                wanted[table] = is_stale or not (in_format_of(stored, spec) and self._folder.is_intact(stored))
            elif not self._folder.is_intact(stored):
                wanted[table] = True
        return wanted

    def _relayed(self, rank: int, table: int, is_whole: bool) -> Segment:
        form = self._specs[table].format

        def blocks() -> Iterator[Rows]:
            for number in count():
                block = self._group.ask(GiveRows(rank, table, is_whole, not number), RowsGiven)[rank].block
                if block is None:
                    return
                yield from_block(block, form)

        return self._folder.write(form, blocks(), hashes_of(rank, self._group.size))

    def _keep(self, tables: Sequence[StoredTable]) -> None:
        self._saved = list(tables)
        self._folder.hold("workers", tables)
