"""A synchronous worker's part in snapshots of tables: it loads and saves the rows that it owns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from distkeras.checkpoints.files import FAILURES, Files
from distkeras.embeddings.files import TableFileError, TableFiles, write_segment
from distkeras.embeddings.ids import from_bytes, to_bytes
from distkeras.embeddings.rows import Rows, conformed
from distkeras.embeddings.store import Store
from distkeras.protocol.commands import GiveRows, LoadRows, PutRows, SaveRows
from distkeras.protocol.reports import RowsCounted, RowsGiven, RowsLoaded, RowsSaved
from distkeras.protocol.snapshots import RowBlock
from distkeras.protocol.tables import RowFormat, Segment


class RowSaver:
    """Replaces and reads `stores`. What it cannot read or write itself goes through the driver, a block at a time.

    `go_on` is called for each block, and may raise.
    """

    def __init__(
        self, stores: list[Store], hashes: range, before_growing: Callable[[int], None], go_on: Callable[[], None]
    ) -> None:
        self._stores, self._hashes, self._before_growing, self._go_on = stores, hashes, before_growing, go_on
        self._unreachable: set[str] = set()  # folders. A store may take long to refuse, so each is tried once
        self._giving: Iterator[Rows] = iter(())

    def load(self, question: LoadRows) -> RowsLoaded:
        lacking = []
        for table, stored in question.tables.items():
            if table in question.same and not self._stores[table].count_changes():
                continue
            self._stores[table] = store = Store(self._stores[table].spec, self._before_growing)
            folders = {segment.folder for segment in stored.segments}
            if folders & self._unreachable:
                lacking.append(table)
                continue
            try:
                blocks = self._watched(TableFiles(stored).blocks(self._hashes))
                store.load(conformed(block, stored.format, store.spec) for block in blocks)
            except TableFileError:  # if the files are damaged, the driver will say so
                self._unreachable |= folders
                lacking.append(table)
        return RowsLoaded(lacking)

    def put(self, command: PutRows) -> None:
        store = self._stores[command.table]
        store.load([conformed(from_block(command.block, command.format), command.format, store.spec)])

    def count(self) -> RowsCounted:
        return RowsCounted(list(map(len, self._stores)), [store.count_changes() for store in self._stores])

    def save(self, question: SaveRows) -> RowsSaved:
        segments: dict[int, Segment] = {}
        for table, is_whole in question.tables.items():
            if self._sees(question):
                form, blocks = self._stores[table].format, self._blocks(table, is_whole)
                try:
                    segment = write_segment(question.folder, form, blocks, self._hashes, is_lasting=question.is_lasting)
                except TableFileError:
                    self._unreachable.add(question.folder)
                else:
                    segments[table] = segment
                    self._stores[table].forget_changes()
        return RowsSaved(segments)

    def give(self, question: GiveRows) -> RowsGiven:
        if question.is_first:
            self._giving = self._blocks(question.table, question.is_whole)
        if (rows := next(self._giving, None)) is None:
            self._stores[question.table].forget_changes()
            return RowsGiven()
        return RowsGiven(to_block(rows))

    def _sees(self, question: SaveRows) -> bool:
        """Another machine may have a folder of the same name."""
        if question.folder not in self._unreachable:
            try:
                Files(question.folder).read(question.marker)
            except FAILURES:
                self._unreachable.add(question.folder)
        return question.folder not in self._unreachable

    def _blocks(self, table: int, is_whole: bool) -> Iterator[Rows]:
        store = self._stores[table]
        return self._watched(store.blocks() if is_whole else store.changes())

    def _watched(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        for block in blocks:
            self._go_on()
            yield block


def to_block(rows: Rows) -> RowBlock:
    return RowBlock(to_bytes(rows.ids), rows.counts, rows.made, rows.values)


def from_block(block: RowBlock, form: RowFormat) -> Rows:
    return Rows(from_bytes(block.ids, form.has_texts), block.counts, block.made, block.values)
