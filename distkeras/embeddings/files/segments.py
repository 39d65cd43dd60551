"""One file with some ids of a table, in the order of their hashes.

Its pages hold, end to end: `_HEADER`; the values of each row; a *key* for each id; the hash of every `GROUP`th id,
which a reader keeps in memory; and the ids themselves if they are texts. A `Segment` has the numbers of each.
"""

from __future__ import annotations

import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import IO

import numpy as np
from pyarrow import fs

from distkeras.arrays import all_finite, raw
from distkeras.checkpoints.files import Files
from distkeras.embeddings.files.pages import PagedFile, covered, naming, paged, ranges
from distkeras.embeddings.ids import HASHES, hashed
from distkeras.embeddings.rows import BLOCK_BYTES, Rows
from distkeras.protocol.tables import RowFormat, Segment

SEGMENT_NAME = re.compile(r"rows-[0-9a-f]{16}\.distkeras")
GROUP = 64  # keys that are read together
_HEADER = b"distkeras rows 1"  # the last word is the format's version
_KEY = [("hash", "<u8"), ("count", "<i8"), ("row", "<i8")]  # the row is -1 for an id that has none
_KEYS = {False: np.dtype([*_KEY, ("id", "<i8")]), True: np.dtype([*_KEY, ("start", "<i8"), ("length", "<i8")])}
_IDS_AT_ONCE = 2**12
_REMEDY = (
    "A table's files must stay as they were written, in a place that the driver and every executor can read. If its "
    "folder has moved, give the new place to the layer's `set_table`. Credentials in a URI are not saved with a model: "
    "give them through the environment."
)


def write_segment(
    folder: str, form: RowFormat, blocks: Iterable[Rows], hashes: range = HASHES, *, is_lasting: bool = True
) -> Segment:
    """Write those blocks, which are in the order of their hashes, to a file with a new name. A failure leaves none.

    If it `is_lasting`, this waits until the file would survive a power cut.
    """
    name = f"rows-{secrets.token_hex(8)}.distkeras"
    with (
        naming("write a table's rows", folder),
        tempfile.SpooledTemporaryFile(BLOCK_BYTES) as keys,
        tempfile.SpooledTemporaryFile(BLOCK_BYTES) as texts,
    ):
        files, writer = Files(folder), _Writer(form, hashes, keys, texts)
        try:
            files.overwrite(name, writer.pages(blocks), is_lasting=is_lasting)
        except BaseException:
            files.discard(name)
            raise
    sizes = writer.ids, writer.rows, writer.nbytes
    return Segment(folder, name, form, hashes.start, hashes.stop, *sizes, writer.is_finite)


class _Writer:
    """The values are written as they come. The keys and the texts wait in temporary files."""

    def __init__(self, form: RowFormat, hashes: range, keys: IO[bytes], texts: IO[bytes]) -> None:
        self._form, self._keys, self._texts = form, keys, texts
        self._lowest, self._stop = hashes.start, hashes.stop  # of the hashes that are still to come
        self._firsts: list[bytes] = []
        self.ids = self.rows = self.nbytes = 0
        self.is_finite = True

    def pages(self, blocks: Iterable[Rows]) -> Iterator[bytes]:
        for pages in paged(self._pieces(blocks)):
            self.nbytes += len(pages)
            yield pages

    def _pieces(self, blocks: Iterable[Rows]) -> Iterator[bytes | memoryview]:
        yield _HEADER
        length = ids_in_block(self._form)
        for block in blocks:
            for first in range(0, len(block), length):
                yield self._add(block[first : first + length])
        yield from _contents(self._keys)
        yield b"".join(self._firsts)
        yield from _contents(self._texts)

    def _add(self, block: Rows) -> memoryview:
        form = self._form
        has_texts = block.ids.dtype == object
        if block.values.shape[1:] != form.shape or block.values.dtype != form.dtype or has_texts != form.has_texts:
            raise ValueError(f"Values of shape {block.values.shape} and type {block.values.dtype} are not of {form}.")
        hashes = hashed(block.ids)
        if int(hashes[0]) < self._lowest or int(hashes[-1]) >= self._stop or (hashes[1:] < hashes[:-1]).any():
            raise ValueError("A segment's ids must be in its range of hashes, and in their order.")
        keys = np.empty(len(block), _KEYS[form.has_texts])
        keys["hash"], keys["count"] = hashes, block.counts
        keys["row"] = np.where(block.made, self.rows + np.cumsum(block.made) - 1, -1)
        if form.has_texts:
            keys["length"] = lengths = np.fromiter(map(len, block.ids), np.int64, len(block))
            keys["start"] = self._texts.tell() + np.cumsum(lengths) - lengths
            self._texts.write(b"".join(block.ids))
        else:
            keys["id"] = block.ids
        self._keys.write(keys.tobytes())
        self._firsts.append(hashes[-self.ids % GROUP :: GROUP].tobytes())
        values = block.values if block.made.all() else block.values[block.made]
        self._lowest, self.ids, self.rows = int(hashes[-1]), self.ids + len(block), self.rows + len(values)
        self.is_finite &= all_finite(values[:, 0].reshape(-1))
        return raw(values)


class SegmentFile:
    """Reads a segment. Every method raises `TableFileError` if the file is missing or damaged."""

    def __init__(self, segment: Segment, system: fs.FileSystem, path: str) -> None:
        self.segment, self._key = segment, _KEYS[segment.format.has_texts]
        self._file = PagedFile(system, f"{path.rstrip('/')}/{segment.name}", segment.nbytes, segment.folder)
        self._groups = -(-segment.ids // GROUP)
        self._keys_at = len(_HEADER) + segment.rows * segment.format.row_bytes
        self._firsts_at = self._keys_at + segment.ids * self._key.itemsize
        self._texts_at = self._firsts_at + self._groups * 8

    @cached_property
    def firsts(self) -> np.ndarray:
        """The first hash of each group."""
        with self._naming():
            if self._file.records(np.array([0]), len(_HEADER)).tobytes() != _HEADER:
                raise OSError("a later release of distkeras has written it, so upgrade to that")
            return self._file.records(self._firsts_at + 8 * np.arange(self._groups), 8).view("<u8")[:, 0]

    def check(self) -> None:
        with self._naming():
            self._file.open().close()

    def contents(self) -> Iterator[bytes]:
        with self._naming(), self._file.open() as file:
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")

    def search(self, ids: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of those of the ids that it has, and their keys. The hashes are theirs, and ascend."""
        places, found = [np.zeros(0, np.int64)], [np.zeros(0, self._key)]
        for first in range(0, len(ids), _IDS_AT_ONCE):
            some = hashes[first : first + _IDS_AT_ONCE]
            keys = self._keys_around(some, some)
            stored = np.ascontiguousarray(keys["hash"])
            starts, stops = np.searchsorted(stored, some), np.searchsorted(stored, some, "right")
            asked, keys = first + np.repeat(np.arange(len(some)), stops - starts), keys[ranges(starts, stops)]
            are_same = self.ids(keys) == ids[asked]  # two texts may share a hash
            places.append(asked[are_same])
            found.append(keys[are_same])
        return np.concatenate(places), np.concatenate(found)

    def keys_in(self, hashes: range) -> np.ndarray:
        lowest, highest = np.array([[hashes.start], [hashes.stop - 1]], np.uint64)
        keys = self._keys_around(lowest, highest)
        return keys[(keys["hash"] >= lowest) & (keys["hash"] <= highest)]

    def ids(self, keys: np.ndarray) -> np.ndarray:
        if not self.segment.format.has_texts:
            return keys["id"]
        with self._naming():
            return self._file.texts(self._texts_at + keys["start"], keys["length"])

    def values(self, rows: np.ndarray, *, state: bool) -> np.ndarray:
        form = self.segment.format
        arrays = form.shape[0] if state else 1
        with self._naming():
            data = self._file.records(len(_HEADER) + rows * form.row_bytes, form.row_bytes // form.shape[0] * arrays)
        return data.view(form.dtype).reshape(len(rows), arrays, form.width)

    def _keys_around(self, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
        """The keys of all groups that may have a hash from any of the lowest to its highest."""
        starts = np.maximum(np.searchsorted(self.firsts, lowest) - 1, 0)
        groups = covered(starts, np.searchsorted(self.firsts, highest, "right"))
        whole, rest = divmod(self.segment.ids, GROUP)
        starts, size = self._keys_at + groups * GROUP * self._key.itemsize, self._key.itemsize
        with self._naming():
            parts = [self._file.records(starts[groups < whole], GROUP * size).reshape(-1)]
            parts.append(self._file.records(starts[groups == whole], rest * size).reshape(-1))
        return np.concatenate(parts).view(self._key)

    def _naming(self) -> AbstractContextManager[None]:
        return naming(f"read the table's file {self.segment.name}", self.segment.folder, _REMEDY)


def ids_in_block(form: RowFormat) -> int:
    return max(BLOCK_BYTES // (form.row_bytes + _KEYS[form.has_texts].itemsize), 1)


def _contents(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(BLOCK_BYTES), b"")
