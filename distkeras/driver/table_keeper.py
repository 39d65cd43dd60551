"""Finds a lasting place for the rows of each trained `DynamicEmbedding`: the driver's memory, or a table folder."""

from __future__ import annotations

import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from distkeras.checkpoints.files import Files
from distkeras.checkpoints.locations import Location, within
from distkeras.embeddings.files import TableFiles, link_folder
from distkeras.embeddings.files.pages import naming
from distkeras.embeddings.ids import HASHES
from distkeras.embeddings.room import Room, free_memory
from distkeras.embeddings.store import Store
from distkeras.errors import RunError
from distkeras.protocol.tables import StoredTable, TableSpec

SMALL_BYTES = 2**28  # of all the tables that come back in memory although there is a `table_dir`
_REMEDY = "Give the trainer a `table_dir` that the driver and the executors reach: large tables then stay there."


def check_table_dir(table_dir: Location) -> None:
    """Raise now, before any training, if tables cannot be left there."""
    with naming("write tables", str(table_dir), "Check `table_dir`."):
        Files(table_dir).probe()


class TableKeeper:
    """Without a `table_dir`, a table that the driver has no room for is an error, and is left in a temporary folder."""

    def __init__(self, table_dir: str | None) -> None:
        self._table_dir, self._taken = table_dir, 0
        self._room = free_memory()  # before workers on this machine take theirs, which they will give back
        self.stranded: list[str] = []  # a sentence on each table that had to be left in a temporary folder

    def check_room(self, tables: Iterable[tuple[TableSpec, StoredTable]]) -> None:
        """Raise if those tables must come back in memory, and are sure not to fit."""
        growing = (stored for spec, stored in tables if spec.size is None and spec.trains)
        if self._table_dir is None and (least := sum(map(_least_bytes, growing))) > self._room:
            raise RunError(
                f"The tables have outgrown the driver: they take at least {least / 2**20:,.0f} MB, and it has "
                f"{self._room / 2**20:,.0f} MB free. {_REMEDY}"
            )

    def check_kept(self) -> None:
        if self.stranded:
            error = RunError(f"The model is trained, but its tables have outgrown the driver. {_REMEDY}")
            for line in self.stranded:
                error.add_note(line)
            raise error

    def shown(self, spec: TableSpec, stored: StoredTable) -> TableFiles:
        """The table for a callback, which reads it from the run's segments."""
        if self._table_dir is not None and _least_bytes(stored) > SMALL_BYTES:
            return _LargeTable(stored, partial(self._in_table_dir, spec, stored))
        return TableFiles(stored)

    def kept(self, spec: TableSpec, table: TableFiles) -> Store | TableFiles:
        """The rows that were `shown`, in a place that outlasts the run's segments."""
        if isinstance(table, _LargeTable):
            return table.in_folder
        if (store := self._in_memory(spec, table)) is not None:
            self._taken += store.nbytes
            return store
        if self._table_dir is not None:
            return self._in_table_dir(spec, table.stored)
        left = link_folder(table.stored, tempfile.mkdtemp(prefix=f"distkeras-{_slug(spec)}-"))
        self.stranded.append(f"The rows of {spec.name!r} are in {left.location}, where `trainer.model` reads them.")
        return left

    def untrained(self, spec: TableSpec, table: TableFiles) -> TableFiles:
        """Files that the run did not write, such as a frozen table's. In `table_dir` they need no earlier folder."""
        return table if self._table_dir is None else self._in_table_dir(spec, table.stored)

    def _in_table_dir(self, spec: TableSpec, stored: StoredTable) -> TableFiles:
        name = f"{_slug(spec)}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        return link_folder(stored, str(within(self._table_dir, name)))

    def _in_memory(self, spec: TableSpec, table: TableFiles) -> Store | None:
        most = self._room if self._table_dir is None else SMALL_BYTES - self._taken
        if _least_bytes(table.stored) > most:
            return None
        room, store = Room("the driver", _REMEDY), Store(spec)
        with suppress(RunError):
            for block in table.blocks():
                room.take(sum(array.nbytes for array in block.arrays))
                store.put(block, is_change=False)
                if store.nbytes > most:
                    return None
            return store
        return None


class _LargeTable(TableFiles):
    """It gets a table folder when its `location` is asked for, so a model that a callback saves refers to that."""

    def __init__(self, stored: StoredTable, make_folder: Callable[[], TableFiles]) -> None:
        self.stored, self._make_folder = stored, make_folder

    def __reduce__(self) -> tuple[Any, ...]:
        return self.in_folder.__reduce__()

    @cached_property
    def in_folder(self) -> TableFiles:
        return self._make_folder()

    @property
    def location(self) -> str | None:  # type: ignore[override]
        return self.in_folder.location


def _slug(spec: TableSpec) -> str:
    return re.sub(r"[^a-z0-9]+", "-", spec.name.lower())[:30]


def _least_bytes(stored: StoredTable) -> float:
    """Segments may repeat each other's ids. But ids are spread evenly over the hashes, so the fullest one tells."""
    each = (segment.rows * HASHES.stop / (segment.stop - segment.start) for segment in stored.segments)
    return max(each, default=0) * stored.format.row_bytes
