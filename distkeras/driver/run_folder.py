"""The folder that holds the segments of a run's tables, each for as long as something needs it."""

from __future__ import annotations

import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from distkeras.checkpoints.files import FAILURES, Files
from distkeras.checkpoints.folder import Folder
from distkeras.checkpoints.locations import absolute, within
from distkeras.embeddings.files import SEGMENT_NAME, TableFileError, compacted, link_segments, write_segment
from distkeras.embeddings.files.pages import naming
from distkeras.embeddings.ids import HASHES
from distkeras.embeddings.rows import Rows
from distkeras.errors import CheckpointError
from distkeras.protocol.tables import RowFormat, Segment, StoredTable, TableSpec

T = TypeVar("T")
_OURS = re.compile(rf"{SEGMENT_NAME.pattern}|\.seen-[0-9a-f]{{16}}\.distkeras")
_DEEPEST = 16  # segments that one id may have to be looked for in
_MOST_BYTES = 3  # of all of a table's segments, in units of what the fullest would take for all hashes


class RunFolder:
    """With checkpoints it is inside their folder, so that each is whole wherever that is moved. Else it is *scratch*: a
    new folder in `table_dir`, or a temporary one, which `close` removes. Nothing is made until a table is written.

    A segment that has been held or pinned is removed once it no longer is. Any other stays until `close`. Segments in
    other folders, such as an earlier result's, are only ever read.
    """

    def __init__(self, table_dir: str | None, checkpoints: Folder | None) -> None:
        self._table_dir, self._checkpoints = table_dir, checkpoints
        self._lasting = checkpoints.segment_folder if checkpoints else None
        self.is_lasting = checkpoints is not None  # whether new segments go to the checkpoints' folder
        self._held: dict[str, Sequence[StoredTable]] = {}
        self._pinned = WeakKeyDictionary[object, list[StoredTable]]()
        self._removable: set[tuple[str, str]] = set()  # by folder and name
        self._marker = f".seen-{secrets.token_hex(8)}.distkeras"
        self._used: set[str] = set()

    @property
    def location(self) -> str:
        """Where new segments go. It may hold credentials."""
        self._used.add(location := self._lasting if self._lasting and self.is_lasting else self._scratch)
        return location

    def write(self, form: RowFormat, blocks: Iterable[Rows], hashes: range = HASHES) -> Segment:
        return write_segment(self.location, form, blocks, hashes, is_lasting=self.is_lasting)

    def mark(self) -> str:
        """Write a file by which a worker can tell that it sees this very folder, and return its name."""
        with naming("write a table's rows", self.location):
            Files(self.location).overwrite(self._marker, [b"marker"], is_lasting=False)
        return self._marker

    def saving(self, save: Callable[[], T]) -> T:
        """Call `save`. If the checkpoints' folder fails it, call it again with scratch: a run outlives that folder."""
        if self.is_lasting:
            try:
                self._confirm()
                return save()
            except (CheckpointError, TableFileError) as error:
                self.is_lasting = False
                warnings.warn(f"{error} Training goes on, and keeps its tables' rows elsewhere.", stacklevel=2)
        try:
            return save()
        except TableFileError as error:
            raise TableFileError(f"{error} Give the trainer a `table_dir` with room for three copies.") from None

    def is_intact(self, stored: StoredTable) -> bool:
        """Whether the table's segments are all still there, and none is in a folder that has failed."""
        for folder in {segment.folder for segment in stored.segments}:
            if folder == self._lasting and not self.is_lasting:
                return False
            try:
                sizes = {name: stamp.size for name, stamp in Files(folder).listing().items()}
            except FAILURES:
                return False
            if any(sizes.get(each.name) != each.nbytes for each in stored.segments if each.folder == folder):
                return False
        return True

    def extended(self, stored: StoredTable, segments: Iterable[Segment]) -> StoredTable:
        """The table with those newer segments. Its latest ones are merged if they have become too many or too large."""
        stored = replace(stored, segments=(*stored.segments, *(each for each in segments if each.ids)))
        self._note([stored])
        if (first := _first_to_merge(stored.segments)) is None:
            return stored
        tail = compacted(replace(stored, segments=stored.segments[first:]), self.location, is_lasting=self.is_lasting)
        return replace(stored, segments=stored.segments[:first] + tail.segments)

    def hold(self, purpose: str, tables: Sequence[StoredTable]) -> None:
        """Keep those tables' segments, in place of those that were held for that purpose."""
        self._held[purpose] = list(tables)
        self._note(tables)

    def pin(self, stored: StoredTable, holder: object) -> None:
        """Keep the table's segments for as long as `holder` lives, but no longer than the run."""
        self._pinned.setdefault(holder, []).append(stored)
        self._note([stored])

    def for_checkpoint(self, stored: StoredTable) -> StoredTable:
        """The same table with all its segments in the checkpoints' folder. Any other is linked or copied there."""
        assert self._lasting is not None
        self._confirm()
        self._used.add(self._lasting)
        own = link_segments(stored, self._lasting)
        self._note([own])
        return own

    def take_over(self) -> None:
        """Call this before anything is written. What earlier runs have left goes once no checkpoint names it."""
        assert self._lasting is not None
        with suppress(*FAILURES):
            names = filter(_OURS.fullmatch, Files(self._lasting).listing())
            self._removable |= {(self._lasting, name) for name in names}

    def clean(self) -> None:
        """Remove the segments that nothing needs any more."""
        tables = [table for each in (*self._held.values(), *self._pinned.values()) for table in each]
        needed = {segment.name for table in tables for segment in table.segments}
        self._remove({(folder, name) for folder, name in self._removable if name not in needed})

    def close(self) -> None:
        """Remove all that no checkpoint needs."""
        for folder in self._used:
            with suppress(*FAILURES):
                files = Files(folder)
                files.discard(self._marker)
                self._remove({(folder, name) for name in files.listing() if SEGMENT_NAME.fullmatch(name)})
                if folder != self._lasting:
                    files.remove_folder()

    @cached_property
    def _scratch(self) -> str:
        if self._table_dir is None:
            return tempfile.mkdtemp(prefix="distkeras-tables-")
        return absolute(within(self._table_dir, f"run-{secrets.token_hex(8)}"))

    def _confirm(self) -> None:
        """Raise if another run has taken the checkpoints' folder."""
        assert self._checkpoints is not None
        with naming("write a table's rows", self._checkpoints.segment_folder):
            self._checkpoints.confirm()

    def _note(self, tables: Sequence[StoredTable]) -> None:
        own = self._used | {self._lasting}
        self._removable |= {(each.folder, each.name) for t in tables for each in t.segments if each.folder in own}

    def _remove(self, files: set[tuple[str, str]]) -> None:
        for folder in {folder for folder, _ in files}:
            names = {name for each, name in files if each == folder}
            with suppress(CheckpointError, *FAILURES):
                if self._checkpoints and folder == self._lasting:
                    names = self._checkpoints.without_needed(names)
                opened = Files(folder)
                for name in names:
                    opened.discard(name)
                    self._removable.discard((folder, name))


def in_format_of(stored: StoredTable, spec: TableSpec) -> StoredTable | None:
    """The same table, ready to be extended by the spec's rows. None if that would bring back state that was dropped."""
    if replace(stored.format, state=spec.format.state) != spec.format:
        return None
    dropped = {name for segment in stored.segments for name in segment.format.state} - set(stored.format.state)
    if dropped & set(spec.format.state):
        return None
    known = dict(zip(stored.format.state, stored.first_state, strict=False))
    firsts = tuple(map(known.get, spec.format.state, spec.first_state))
    return StoredTable(spec.format, stored.segments, firsts)


def _first_to_merge(segments: Sequence[Segment]) -> int | None:
    """Where the latest segments begin that are to become one, if any are.

    A merge takes in no segment that is larger than all those after it, so a row is seldom written again.
    """
    shares = [(each.stop - each.start) / HASHES.stop for each in segments]
    sizes = [each.nbytes / share for each, share in zip(segments, shares, strict=True)]
    if sum(each.nbytes for each in segments) > _MOST_BYTES * max(sizes, default=0) and sum(shares) > _MOST_BYTES:
        return 0
    if sum(shares) <= _DEEPEST:
        return None
    first, depth, nbytes = len(segments), 0.0, 0
    while first and (depth < _DEEPEST / 2 or sizes[first - 1] <= nbytes):
        first -= 1
        depth, nbytes = depth + shares[first], nbytes + segments[first].nbytes
    return first
