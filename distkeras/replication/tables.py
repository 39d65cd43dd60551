"""The tables of `DynamicEmbedding` layers on their way to executors, or into a predictor's file.

A table folder goes as a reference. Any other table goes as its vectors, without the optimizer's state.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import HASHES, from_bytes, to_bytes
from distkeras.embeddings.rows import Rows, Table
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import RowFormat, TableSpec

if TYPE_CHECKING:
    from distkeras.embeddings.versions import Version

_received: WeakValueDictionary[bytes, Version] = WeakValueDictionary()  # by name


@dataclass(frozen=True)
class Vectors:
    """Implements `rows.Table`, with only what a prediction reads of another."""

    table: Table

    @property
    def format(self) -> RowFormat:
        return msgspec.structs.replace(self.table.format, state=())

    def find(self, ids: np.ndarray, *, state: bool = True) -> Rows:
        rows = self.table.find(ids, state=False)
        return Rows(ids, rows.counts * rows.made, rows.made, rows.values)

    def blocks(self, hashes: range = HASHES, *, state: bool = True) -> Iterator[Rows]:
        return (block[block.made] for block in self.table.blocks(hashes, state=False) if block.made.any())


@dataclass(frozen=True)
class SentTable:
    """It travels with a task, as a folder's URI may hold credentials. Its blocks are broadcast."""

    name: bytes
    format: RowFormat
    blocks: int = 0
    folder: bytes | None = None  # a pickled `TableFiles`


def sent_tables(things: Any) -> tuple[tuple[SentTable, ...], list[bytes]]:
    """The tables of all layers that those things hold, and the blocks of each, end to end."""
    from distkeras.embeddings.versions import VersionWeight
    from distkeras.replication.pickling import dump

    weights = [each for each in dump(things, values=False).contents if isinstance(each, VersionWeight)]
    versions = filter(None, (weight.named(weight.numpy()) for weight in weights))
    tables, blocks = [], []
    for name, table in {version.name: version.table for version in versions}.items():
        if isinstance(table, TableFiles) and table.location is not None:
            table.check()
            tables.append(SentTable(name, table.format, folder=pickle.dumps(table)))
        else:
            vectors = Vectors(table)
            own = list(map(_encoded, vectors.blocks()))
            tables.append(SentTable(name, vectors.format, len(own)))
            blocks += own
    return tuple(tables), blocks


def received_tables(tables: Sequence[SentTable], blocks: Iterable[bytes]) -> list[Version]:
    """While the result is held, the layers that are unpickled find their tables."""
    from distkeras.embeddings.versions import Version

    versions, rest = [], iter(blocks)
    for sent in tables:
        if sent.folder is None:
            table: Any = Store(TableSpec("", 0, sent.format, trains=False))
            table.load(_decoded(block, sent.format) for block in islice(rest, sent.blocks))
        else:
            table = pickle.loads(sent.folder)
        versions.append(version := _received.get(sent.name) or Version(sent.name, table))
        _received[sent.name], version.table = version, table  # a folder may have moved since it was last sent
    return versions


@contextmanager
def without_state() -> Iterator[None]:
    """Inside, the tables that this thread saves have only their vectors. The models stay as they are."""
    from distkeras.embeddings.versions import saved_in_place

    token = saved_in_place.set(lambda table: table if getattr(table, "location", None) else Vectors(table))
    try:
        yield
    finally:
        saved_in_place.reset(token)


def share_folders(originals: Sequence[Any], loaded: Sequence[Any]) -> None:
    """Let models that have just been saved and loaded use the originals' credentials, which no file holds."""
    for own, other in zip(keyed_layers(originals), keyed_layers(loaded), strict=True):
        if getattr(own.table, "location", None) is not None:
            other.set_table(own.table)


def keyed_layers(models: Sequence[Any]) -> list[Any]:
    from distkeras.model.internals import all_layers
    from distkeras.model.keyed import KeyedLayer

    return [layer for model in models for layer in all_layers(model) if isinstance(layer, KeyedLayer)]


def _encoded(block: Rows) -> bytes:
    return msgspec.msgpack.encode([array.tobytes() for array in (to_bytes(block.ids), block.counts, block.values)])


def _decoded(data: bytes, form: RowFormat) -> Rows:
    ids, counts, values = (np.frombuffer(each, np.uint8) for each in msgspec.msgpack.decode(data))
    vectors = values.view(form.dtype).reshape(-1, *form.shape)
    return Rows(from_bytes(ids, form.has_texts), counts.view(np.int64), np.ones(len(vectors), bool), vectors)
