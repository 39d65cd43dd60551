"""How synchronous workers divide the rows of the tables among them, and exchange those that a step touches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distkeras.embeddings.rows import RowSet, SparseGradient, Table
from distkeras.transport.collectives import Exchange

ID = np.dtype(np.uint32)  # as ids travel


class OwnedRows:
    """Worker `id % workers` owns a table's row, and its optimizer state. Other workers' copies of it may be old."""

    def __init__(self, exchange: Exchange, tables: Sequence[Table]) -> None:
        self._exchange, self.tables = exchange, tables
        self._unpublished = [np.zeros(table.rows, bool) for table in self.tables]

    def of(self, table: np.ndarray) -> np.ndarray:
        """This worker's rows."""
        return table[self._exchange.rank :: self._exchange.workers]

    def fetch(self, weights: np.ndarray, wanted: RowSet) -> None:
        """Bring those rows of `weights` up to date."""
        if self.tables and self._exchange.workers > 1:
            tables = [table.within(weights) for table in self.tables]
            given = [table.take(ids, 0) for table, ids in zip(tables, self.ask_for(wanted), strict=True)]
            for table, (ids, rows) in zip(tables, self.answer(given), strict=True):
                table[ids] = rows

    def ask_for(self, wanted: RowSet) -> list[np.ndarray]:
        """The first half of `fetch`. Returns the ids that the other workers ask this one for, in each table."""
        exchange, count = self._exchange, len(self.tables)
        by_table = [[ids[part].astype(ID) for part in self._by_owner(ids)] for ids in wanted.ids]
        asking = list(zip(*by_table, strict=True))
        asking[exchange.rank] = (np.zeros(0, ID),) * count
        asked = [unpacked(message, [ID] * count) for message in exchange.all_to_all(list(map(packed, asking)))]
        self._asking = [np.concatenate(ids).astype(np.int64) for ids in zip(*asking, strict=True)]
        self._ends = np.cumsum([list(map(len, each)) for each in asked], axis=0).T
        return [np.concatenate(ids).astype(np.int64) for ids in zip(*asked, strict=True)]

    def answer(self, given: Sequence[np.ndarray]) -> list[SparseGradient]:
        """The second half: give the rows of those ids. Returns the ids that this worker asked for, and their rows."""
        by_table = [np.split(rows, ends[:-1]) for rows, ends in zip(given, self._ends, strict=True)]
        messages = self._exchange.all_to_all([packed(for_one) for for_one in zip(*by_table, strict=True)])
        arrived = zip(*(unpacked(message, [rows.dtype for rows in given]) for message in messages), strict=True)
        found = zip(self.tables, self._asking, arrived, strict=True)
        return [(ids, np.concatenate(parts).reshape(-1, table.width)) for table, ids, parts in found]

    def hand_in(self, gradients: Sequence[SparseGradient], tables: Sequence[int] | None = None) -> list[SparseGradient]:
        """Send the gradients of those `tables`, or of all, to the rows' owners. Returns those of this worker's rows."""
        if not gradients or self._exchange.workers == 1:
            return list(gradients)
        by_table = [[(ids[part], rows[part]) for part in self._by_owner(ids)] for ids, rows in gradients]
        messages = [_encoded(for_owner) for for_owner in zip(*by_table, strict=True)]
        own = _joined(self._exchange.all_to_all(messages), like=gradients)
        for table, (ids, _) in zip(tables or range(len(own)), own, strict=True):
            self._unpublished[table][ids] = True
        return own

    def publish(self, weights: np.ndarray) -> None:
        """Send all workers the rows that have changed, so that every copy is up to date."""
        if self._exchange.workers == 1:
            return
        for table, unpublished in zip(self.tables, self._unpublished, strict=True):
            rows, block = table.within(weights), max(2**19 // table.width, 1) * self._exchange.workers
            for first in range(0, table.rows, block):
                own = first + np.flatnonzero(unpublished[first : first + block])
                [(ids, values)] = all_gather_rows(self._exchange, [(own, rows[own])])
                rows[ids] = values
            unpublished[:] = False

    def _by_owner(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each worker, the places of the ids that it owns."""
        owners = ids % self._exchange.workers
        order = np.argsort(owners, kind="stable")
        return np.split(order, np.searchsorted(owners[order], np.arange(1, self._exchange.workers)))


def all_gather_rows(exchange: Exchange, own: Sequence[SparseGradient]) -> list[SparseGradient]:
    """Send some embeddings' ids and rows to all workers. Returns every worker's, end to end for each embedding."""
    return _joined(exchange.all_to_all([_encoded(own)] * exchange.workers), like=own)


def _encoded(gradients: Sequence[SparseGradient]) -> np.ndarray:
    return packed([array for ids, rows in gradients for array in (ids.astype(ID), rows)])


def _joined(messages: Sequence[np.ndarray], like: Sequence[SparseGradient]) -> list[SparseGradient]:
    """Decode a message from each worker. They are joined in the workers' order, so that a seed repeats."""
    dtypes = [dtype for _, rows in like for dtype in (ID, rows.dtype)]
    arrays = [np.concatenate(parts) for parts in zip(*(unpacked(each, dtypes) for each in messages), strict=True)]
    pairs = zip(arrays[::2], arrays[1::2], like, strict=True)
    return [(ids.astype(np.int64), values.reshape(-1, rows.shape[1])) for ids, values, (_, rows) in pairs]


def packed(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Make one message of some arrays: their lengths in bytes, and then each, padded to a multiple of 8."""
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    padded = (piece for each in data for piece in (each, np.zeros(-len(each) % 8, np.uint8)))
    return np.concatenate([np.array(list(map(len, data)), np.int64).view(np.uint8), *padded])


def unpacked(message: np.ndarray, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    """The arrays of a `packed` message, as flat views."""
    arrays, at = [], 8 * len(dtypes)
    for length, dtype in zip(message[:at].view(np.int64).tolist(), dtypes, strict=True):
        arrays.append(message[at : at + length].view(dtype))
        at += length + -length % 8
    return arrays
