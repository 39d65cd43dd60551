"""A table folder: segments, and a file `table.json` that lists them. It names no path, so it can be moved or copied."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, suppress

import msgspec
from msgspec.structs import replace

from distkeras.checkpoints.files import Files
from distkeras.checkpoints.locations import Location, absolute
from distkeras.embeddings.files.pages import naming
from distkeras.embeddings.files.segments import SEGMENT_NAME, SegmentFile, write_segment
from distkeras.embeddings.files.table import TableFiles
from distkeras.embeddings.rows import Table
from distkeras.protocol.tables import StoredTable

_LISTING = "table.json"  # is written last, so a folder that has it is whole
_VERSION = 1
_REMEDY = (
    "A table folder must be in a place that the driver and every executor can read. Credentials in a URI are not "
    "saved with a model: give them through the environment."
)


def write_folder(table: Table, location: Location) -> TableFiles:
    """Write all that a table has to a folder that holds no table yet."""
    folder = absolute(location)
    with naming("write a table", folder), ExitStack() as unless_whole:
        files = _without_table(folder)
        segment = write_segment(folder, table.format, table.blocks())
        unless_whole.callback(files.discard, segment.name)
        written = _listed(StoredTable(table.format, (segment,)), files, folder)
        unless_whole.pop_all()
    return written


def link_folder(stored: StoredTable, location: Location) -> TableFiles:
    """Make a table folder of finished segments, without writing them anew. See `link_segments`."""
    folder = absolute(location)
    with naming("write a table", folder):
        files = _without_table(folder)
        return _listed(link_segments(stored, folder), files, folder)


def link_segments(stored: StoredTable, folder: str) -> StoredTable:
    """The same table with all its segments in that folder. They also stay where they are.

    Those that are not in the folder yet get a hard link there, or else are copied. A failure leaves none of those.
    """
    with naming("write a table's rows", folder), ExitStack() as unless_whole:
        files = Files(folder)
        sizes = {name: stamp.size for name, stamp in files.listing().items()}
        for file in TableFiles(stored).files:
            if sizes.get(file.segment.name) != file.segment.nbytes:
                file.check()
                unless_whole.callback(files.discard, file.segment.name)
                _bring(file, files)
        unless_whole.pop_all()
    return _moved(stored, folder)


def open_folder(location: Location) -> TableFiles:
    """Raises `TableFileError` unless the folder has a whole table."""
    folder = absolute(location)
    with naming("read a table", folder, _REMEDY):
        text = Files(folder).read(_LISTING)
        try:
            listing = json.loads(text)
            if listing["version"] > _VERSION:
                raise OSError("a later release of distkeras has written it, so upgrade to that")
            stored = msgspec.convert(listing["table"], StoredTable)
            if not all(SEGMENT_NAME.fullmatch(segment.name) for segment in stored.segments):
                raise ValueError("it names a file that is not a segment")
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"{_LISTING} is damaged ({error})") from None
    table = TableFiles(_moved(stored, folder), folder)
    table.check()
    return table


def _without_table(folder: str) -> Files:
    files = Files(folder)
    if _LISTING in files.listing():
        raise OSError("it holds a table already, which a model may be using. Choose another folder")
    return files


def _bring(file: SegmentFile, files: Files) -> None:
    name = file.segment.name
    if files.is_local and (source := Files(file.segment.folder)).is_local:
        with suppress(OSError):  # another device, or a file system without links
            os.makedirs(files.path, exist_ok=True)
            os.link(os.path.join(source.path, name), os.path.join(files.path, name))
            with open(os.path.join(files.path, name), "rb+") as linked:
                os.fsync(linked.fileno())
            return
    files.discard(name)  # writing through a link would destroy the source
    files.overwrite(name, file.contents())


def _listed(stored: StoredTable, files: Files, folder: str) -> TableFiles:
    listing = {"version": _VERSION, "table": msgspec.to_builtins(_moved(stored, ""))}
    files.put(_LISTING, [json.dumps(listing, indent=1).encode()])
    return TableFiles(_moved(stored, folder), folder)


def _moved(stored: StoredTable, folder: str) -> StoredTable:
    return replace(stored, segments=tuple(replace(segment, folder=folder) for segment in stored.segments))
