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
        exchange, tables = self._exchange, [table.within(weights) for table in self.tables]
        if not tables or exchange.workers == 1:
            return
        by_table = [[ids[part].astype(ID) for part in self._by_owner(ids)] for ids in wanted.ids]
        asking = list(zip(*by_table, strict=True))
        asking[exchange.rank] = (np.zeros(0, ID),) * len(tables)
        asked = [unpacked(message, [ID] * len(tables)) for message in exchange.all_to_all(list(map(packed, asking)))]
        answers = [packed([table.take(ids, 0) for table, ids in zip(tables, each, strict=True)]) for each in asked]
        for each, message in zip(asking, exchange.all_to_all(answers), strict=True):
            for table, ids, rows in zip(tables, each, unpacked(message, [weights.dtype] * len(tables)), strict=True):
                table[ids] = rows.reshape(-1, table.shape[1])

    def hand_in(self, gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        """Send the rows of each table's gradient to their owners. Returns all that are for this worker's rows."""
        if not gradients or self._exchange.workers == 1:
            return list(gradients)
        by_table = [[(ids[part], rows[part]) for part in self._by_owner(ids)] for ids, rows in gradients]
        messages = [_encoded(for_owner) for for_owner in zip(*by_table, strict=True)]
        own = _joined(self._exchange.all_to_all(messages), like=gradients)
        for unpublished, (ids, _) in zip(self._unpublished, own, strict=True):
            unpublished[ids] = True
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
