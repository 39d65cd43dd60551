"""How synchronous workers exchange the rows of embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from distkeras.arrays import Moment
from distkeras.embeddings.gradients import folded, packed, sums_a_row, unfolded, unpacked
from distkeras.embeddings.rows import RowSet, SparseGradient, Table
from distkeras.transport.collectives import Exchange

_ID = np.dtype(np.uint32)


class OwnedRows:
    """Worker `id % workers` owns a table's row, and its optimizer state. Other workers' copies of it may be old."""

    def __init__(self, exchange: Exchange, tables: Sequence[Table]) -> None:
        self._exchange, self.tables = exchange, tables
        self._unshared = [np.zeros(table.rows, bool) for table in self.tables]

    def of(self, table: np.ndarray) -> np.ndarray:
        """This worker's rows."""
        return table[self._exchange.rank :: self._exchange.workers]

    def fetch(self, weights: np.ndarray, wanted: RowSet) -> None:
        """Bring those rows of `weights` up to date."""
        exchange, tables = self._exchange, [table.within(weights) for table in self.tables]
        if not tables or exchange.workers == 1:
            return
        by_table = [[ids[part].astype(_ID) for part in self._by_owner(ids)] for ids in wanted.ids]
        asking = [
            [ids[: 0 if owner == exchange.rank else None] for ids in each]
            for owner, each in enumerate(zip(*by_table, strict=True))
        ]
        asked = [unpacked(message, [_ID] * len(tables)) for message in exchange.all_to_all(list(map(packed, asking)))]
        answers = [packed([table.take(ids, 0) for table, ids in zip(tables, each, strict=True)]) for each in asked]
        for each, message in zip(asking, exchange.all_to_all(answers), strict=True):
            for table, ids, rows in zip(tables, each, unpacked(message, [weights.dtype] * len(tables)), strict=True):
                table[ids] = rows.reshape(-1, table.shape[1])

    def hand_in(self, look_ups: Sequence[SparseGradient], moment: Moment) -> list[SparseGradient]:
        """Send them to their owners, folded where that is less. Returns those of this worker's rows, in order."""
        exchange = self._exchange
        if not look_ups or exchange.workers == 1:
            return list(look_ups)
        outgoing: list[list[np.ndarray]] = [[] for _ in range(exchange.workers)]
        for ids, rows in look_ups:
            count = np.array([len(ids)])
            if len(ids) > sums_a_row(moment) * np.count_nonzero(np.diff(np.sort(ids), prepend=-1)):
                ids, rows = folded(ids, rows, moment)
            for arrays, part in zip(outgoing, self._by_owner(ids), strict=True):
                arrays += count, ids[part].astype(_ID), rows[part]
        dtypes: list[np.dtype] = [np.dtype(np.int64), _ID, look_ups[0][1].dtype] * len(look_ups)
        arrived = [unpacked(message, dtypes) for message in exchange.all_to_all(list(map(packed, outgoing)))]
        own = []
        for index, table in enumerate(self.tables):
            parts = [_read(arrays[3 * index : 3 * index + 3], table.width, moment) for arrays in arrived]
            ids, rows = map(np.concatenate, zip(*parts, strict=True))
            self._unshared[index][ids] = True
            own.append((ids.astype(np.int64), rows))
        return own

    def publish(self, weights: np.ndarray) -> None:
        """Bring every row of every worker up to date."""
        for table, unshared in zip(self.tables, self._unshared, strict=True):
            rows, block = table.within(weights), max(2**19 // table.width, 1) * self._exchange.workers
            for first in range(0, table.rows if self._exchange.workers > 1 else 0, block):
                own = first + np.flatnonzero(unshared[first : first + block])
                for message in self._exchange.all_to_all([packed([own, rows[own]])] * self._exchange.workers):
                    ids, values = unpacked(message, [own.dtype, weights.dtype])
                    rows[ids] = values.reshape(-1, table.width)
            unshared[:] = False

    def _by_owner(self, ids: np.ndarray) -> list[np.ndarray]:
        """The places of each one's ids."""
        owners = ids % self._exchange.workers
        order = np.argsort(owners, kind="stable")
        return np.split(order, np.searchsorted(owners[order], np.arange(1, self._exchange.workers)))


def _read(arrays: Sequence[np.ndarray], width: int, moment: Moment) -> SparseGradient:
    count, ids, values = arrays
    if len(values) == len(ids) * width:
        return ids, values.reshape(-1, width)
    return unfolded(ids, values.reshape(-1, 2 * width), moment, int(count[0]))


def to_everyone(
    exchange: Exchange,
    look_ups: Sequence[SparseGradient],
    lengths: Sequence[int],
    moment: Moment | None,
    summed: Callable[[np.ndarray], np.ndarray],
) -> list[SparseGradient]:
    """All workers' look-ups in embeddings of those `lengths`, which every worker steps whole.

    Each travels as it is, or as a table of sums, whichever takes fewer bytes. `summed` adds up over the workers.
    """
    if not look_ups or exchange.workers == 1:
        return list(look_ups)
    counts = exchange.all_gather(np.array([len(ids) for ids, _ in look_ups])).reshape(exchange.workers, -1)
    results: dict[int, SparseGradient] = {}
    for index, ((ids, rows), length) in enumerate(zip(look_ups, lengths, strict=True)):
        row_bytes = rows.shape[1] * rows.itemsize
        listed = counts[:, index].max() * (row_bytes + _ID.itemsize) * exchange.workers
        if moment and listed > 2 * length * row_bytes * sums_a_row(moment):
            ids, sums = folded(ids, rows, moment)
            table = np.zeros((length, sums.shape[1]), rows.dtype)
            table[ids] = sums
            table = summed(table.reshape(-1)).reshape(table.shape)
            touched = np.flatnonzero(table.any(axis=1))
            results[index] = unfolded(touched, table[touched], moment, int(counts[:, index].sum()))
    if rest := [index for index in range(len(look_ups)) if index not in results]:
        arrays = [array for index in rest for array in (look_ups[index][0].astype(_ID), look_ups[index][1])]
        arrived = [
            unpacked(each, [a.dtype for a in arrays])
            for each in exchange.all_to_all([packed(arrays)] * exchange.workers)
        ]
        whole = [np.concatenate(parts) for parts in zip(*arrived, strict=True)]
        for index, ids, values in zip(rest, whole[::2], whole[1::2], strict=True):
            results[index] = ids.astype(np.int64), values.reshape(-1, look_ups[index][1].shape[1])
    return [results[index] for index in range(len(look_ups))]
