"""A table's rows as fields of a Redis hash. Commands are put together by NumPy: redis-py takes 1 µs for each word.

A field is a prefix and an id. Its value is the id's count, the version of the shard in which it was last written, and
then the row, if the id has one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from distkeras.arrays import raw
from distkeras.centre.redis.connection import Packed
from distkeras.embeddings.ids import from_bytes, hashed, no_ids, to_bytes
from distkeras.embeddings.rows import Rows
from distkeras.protocol.tables import RowFormat

_HEAD_BYTES = 16  # the count and the version
_IDS_IN_A_COMMAND = 2**16  # Redis 6 takes a million words at most
_ENTRY_BYTES = 2**14  # of ids, which is a size that every server takes
_TABLE_BYTES = 2


class RowFields:
    """The fields of one table, which has that `number` among the run's."""

    def __init__(self, number: int, form: RowFormat) -> None:
        self._prefix, self._form = number.to_bytes(_TABLE_BYTES, "little"), form
        self._number = number
        self._value = np.dtype([("count", "<i8"), ("version", "<i8"), ("row", form.dtype, form.shape)])

    def reads(self, key: str, ids: np.ndarray, tag: bytes = b"") -> list[Packed]:
        """The calls that read those ids. `tag` comes before the name of each field."""
        calls = []
        for some in _pieces(len(ids), _IDS_IN_A_COMMAND):
            names = self._names(ids[some], tag)
            words = b"".join(names) if isinstance(names, list) else raw(names)
            calls.append(Packed(["HMGET", key], len(names), words))
        return calls

    def rows(self, ids: np.ndarray, replies: Iterator[list[bytes | None]]) -> tuple[Rows, np.ndarray]:
        """Take the replies to `reads` from the iterator. Returns the rows and their versions, or raises ValueError."""
        found = list(chain.from_iterable(next(replies) for _ in _pieces(len(ids), _IDS_IN_A_COMMAND)))
        size = self._value.itemsize
        if len(data := b"".join(filter(None, found))) == len(ids) * size:
            values, made = np.frombuffer(data, self._value), np.ones(len(ids), bool)
        else:
            sizes = np.array([len(each) if each else 0 for each in found])
            made = sizes == size
            if np.any(~made & (sizes != 0) & (sizes != _HEAD_BYTES)):
                raise ValueError("A row has the wrong length.")
            values = np.array([each or b"" for each in found], f"S{size}").view(self._value)  # padded with zeros
        return Rows(ids, values["count"], made, values["row"]), values["version"]

    def writes(self, key: str, rows: Rows, version: int, tag: bytes = b"") -> list[Packed]:
        calls = []
        for part in [rows] if rows.made.all() else [rows[rows.made], rows[~rows.made]]:
            for some in _pieces(len(part), _IDS_IN_A_COMMAND):
                pairs = self._pairs(part[some], version, tag)
                calls.append(Packed(["HSET", key], 2 * len(part.ids[some]), pairs))
        return calls

    def bytes_of(self, rows: Rows) -> int:
        return len(rows) * _HEAD_BYTES + int(np.count_nonzero(rows.made)) * self._form.row_bytes

    def digests(self, ids: np.ndarray) -> np.ndarray:
        """32 bits for each id, which other ids and other tables seldom have."""
        return hashed(ids).astype("<u4") + np.uint32(self._number)

    def entries(self, ids: np.ndarray) -> list[bytes]:
        """The ids in pieces, for a shard's list of changes."""
        if not len(ids):
            return []
        entry = self._prefix + to_bytes(ids).tobytes()
        if len(entry) <= _ENTRY_BYTES or len(ids) == 1:
            return [entry]
        return [*self.entries(ids[: len(ids) // 2]), *self.entries(ids[len(ids) // 2 :])]

    def ids_in(self, entries: Sequence[bytes]) -> np.ndarray:
        """The ids in those entries that are this table's."""
        own = (np.frombuffer(each[_TABLE_BYTES:], np.uint8) for each in entries if each.startswith(self._prefix))
        return np.concatenate([no_ids(self._form.has_texts), *(from_bytes(each, self._form.has_texts) for each in own)])

    def ids_named(self, names: Sequence[bytes]) -> np.ndarray:
        """The ids of those fields that are this table's."""
        own = [name[_TABLE_BYTES:] for name in names if name.startswith(self._prefix)]
        return np.array(own, object) if self._form.has_texts else np.frombuffer(b"".join(own), "<i8")

    def _names(self, ids: np.ndarray, tag: bytes) -> np.ndarray | list[bytes]:
        """The name of each id's field, as a word of the protocol. Those of integers are equally long."""
        prefix = tag + self._prefix
        if self._form.has_texts:
            return [b"$%d\r\n%b%b\r\n" % (len(prefix) + len(each), prefix, each) for each in ids]
        word = b"$%d\r\n%b%b\r\n" % (len(prefix) + 8, prefix, bytes(8))
        names = np.tile(np.frombuffer(word, np.uint8), (len(ids), 1))
        names[:, -10:-2].view("<i8")[:, 0] = ids
        return names

    def _pairs(self, rows: Rows, version: int, tag: bytes) -> bytes | memoryview:
        """Each name and its value, as words. Either all the ids have a row, or none has."""
        names, has_rows = self._names(rows.ids, tag), bool(rows.made[0])
        kind = self._value if has_rows else np.dtype([("count", "<i8"), ("version", "<i8")])
        head, first = b"$%d\r\n" % kind.itemsize, 0 if isinstance(names, list) else names.shape[1]
        words = np.empty((len(rows), first + len(head) + kind.itemsize + 2), np.uint8)
        words[:, first : first + len(head)], words[:, -2:] = list(head), list(b"\r\n")
        values = words[:, first + len(head) : -2].view(kind)[:, 0]
        values["count"], values["version"] = rows.counts, version
        if has_rows:
            values["row"] = rows.values
        if isinstance(names, list):
            return b"".join(
                chain.from_iterable(zip(names, words.view(f"V{words.shape[1]}").ravel().tolist(), strict=True))
            )
        words[:, :first] = names
        return raw(words)


def _pieces(count: int, length: int) -> list[slice]:
    return [slice(first, first + length) for first in range(0, count, length)]
