"""A table among a layer's arrays in a `.keras` or `.weights.h5` file: its rows, or a reference to its table folder."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from distkeras.checkpoints.locations import without_secrets
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import from_bytes, to_bytes
from distkeras.embeddings.rows import Rows, Table
from distkeras.embeddings.store import Store
from distkeras.errors import ModelError
from distkeras.protocol.codec import Record
from distkeras.protocol.tables import StoredTable, TableSpec

_HEADER = "table"
_VERSION = 1
_ARRAYS = "ids", "counts", "made", "values"  # of each block


class _Header(Record, frozen=True):
    version: int
    table: StoredTable  # it has segments only if they are in a folder
    folder: str | None = None
    blocks: int = 0


def write_table(table: Table, arrays: Any) -> None:
    """Add a table to the arrays, a block at a time. No credentials are stored."""
    if isinstance(table, TableFiles) and table.location is not None:
        folder = without_secrets(table.location)
        segments = tuple(replace(segment, folder=folder) for segment in table.stored.segments)
        header = _Header(_VERSION, replace(table.stored, segments=segments), folder)
    else:
        count = 0
        for block in table.blocks():
            for name, array in zip(_ARRAYS, (to_bytes(block.ids), *block.arrays[1:]), strict=True):
                arrays[f"{name}_{count}"] = array
            count += 1
        header = _Header(_VERSION, StoredTable(table.format), blocks=count)
    arrays[_HEADER] = np.frombuffer(msgspec.json.encode(header), np.uint8)


def read_table(arrays: Any) -> Table | None:
    """The reverse of `write_table`. A folder is not opened yet, so a model loads also after its folder has moved."""
    if _HEADER not in set(arrays.keys()):
        return None
    fields = msgspec.json.decode(np.asarray(arrays[_HEADER]).tobytes())
    if fields["version"] > _VERSION:
        raise ModelError("A later release of distkeras has saved this DynamicEmbedding. Upgrade to that release.")
    header = msgspec.convert(fields, _Header)
    if header.folder is not None:
        return TableFiles(header.table, header.folder)
    form = header.table.format
    store = Store(TableSpec("", 0, form, trains=False))
    for block in range(header.blocks):
        ids, counts, made, values = (np.asarray(arrays[f"{name}_{block}"]) for name in _ARRAYS)
        store.load([Rows(from_bytes(ids, form.has_texts), counts, made, values)])
    return store
