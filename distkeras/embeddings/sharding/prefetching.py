"""The rows of AllReduce's steps, fetched a step ahead: Agarwal et al., "BagPipe", 2023.

The order of the batches is known, so the workers first agree, for a block of steps, on which rows go where and when.
While a step computes, the owners send the rows of the next, except those that this step changes. Those follow when it
has ended, so no row is ever stale.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from distkeras.embeddings.ids import LookUp, from_bytes, joined, to_bytes
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding.messages import (
    INDEX,
    SparseGradient,
    exchanged,
    gradient_from,
    messages_of,
    parcels_of,
)
from distkeras.embeddings.sharding.owners import OwnedRows
from distkeras.embeddings.sharding.plan import EARLY, LATE, Block, Plan

_IDS_AT_ONCE = 2**17  # about the most in a block of several steps, since planning takes some 400 bytes for each


class Prefetcher:
    """Gives each step its rows, takes its gradients to the rows' owners, and keeps what it has written.

    If `owns_rows`, a step has the vectors that it looks up, and the whole of this worker's rows that any worker looks
    up. If not, every worker gets the whole of all the rows of the combined batch.
    """

    def __init__(self, owned: OwnedRows, *, owns_rows: bool) -> None:
        self._owned, self._exchange, self._owns_rows = owned, owned.exchange, owns_rows
        self._plans: list[Plan] = []
        self._step = 0  # of the block

    def steps(self, look_ups: Sequence[Sequence[LookUp]]) -> Iterator[list[Rows]]:
        """Yield the rows for each step of `look_ups[step][table]`, and store them when the caller comes back.

        All workers must have equally many steps. The stores are consistent again only after the last.
        """
        own = np.array([sum(len(each.ids) for each in step) for step in look_ups])
        sizes = self._exchange.all_gather(own).reshape(-1, len(own))
        blocks = np.cumsum(sizes.max(axis=0) if self._owns_rows else sizes.sum(axis=0)) // _IDS_AT_ONCE
        for start, stop in pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)).tolist(), len(own)]):
            yield from self._block(look_ups[start:stop])

    def hand_in(self, tables: Sequence[int], gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        """See `Collectives.hand_in`."""
        sent = [self._plans[table].for_owners(self._step, *each) for table, each in zip(tables, gradients, strict=True)]
        return list(map(gradient_from, exchanged(self._exchange, sent), gradients))

    def _block(self, look_ups: Sequence[Sequence[LookUp]]) -> Iterator[list[Rows]]:
        plans = self._plans = self._planned([Block.of(steps) for steps in zip(*look_ups, strict=True)])
        waits, early = np.any([plan.waits for plan in plans], axis=0).tolist(), None
        for step in range(len(look_ups)):
            self._step, rows = step, [plan.read(step) for plan in plans]
            if early:
                self._fill(rows, EARLY, early())
            if waits[step]:
                self._fill(rows, LATE, self._exchange.all_to_all(self._messages(step, LATE)))
            if step + 1 < len(look_ups):
                early = self._exchange.post(self._messages(step + 1, EARLY))
            yield rows
            for plan, written in zip(plans, rows, strict=True):
                plan.write(step, written)

    def _messages(self, step: int, when: int) -> list[np.ndarray]:
        return messages_of([plan.parcels(step, when) for plan in self._plans], self._exchange.workers)

    def _fill(self, rows: Sequence[Rows], when: int, messages: Sequence[np.ndarray]) -> None:
        for plan, own, parcels in zip(self._plans, rows, parcels_of(messages, len(rows)), strict=True):
            plan.fill(self._step, when, own, parcels)

    def _planned(self, blocks: Sequence[Block]) -> list[Plan]:
        """Ask the owners for each table's ids, and hear from them when each row will come."""
        if not self._owns_rows:
            arrived = self._swapped([[block] * self._exchange.workers for block in blocks])
            blocks = list(map(self._combined, arrived))
        asking = list(map(self._by_owner, blocks))
        tables = zip(self._owned.stores, self._swapped(asking), asking, strict=True)
        plans = [Plan(*table, self._exchange.rank, state=not self._owns_rows) for table in tables]
        for plan, replies in zip(plans, exchanged(self._exchange, [plan.replies for plan in plans]), strict=True):
            plan.take_replies(replies)
        return plans

    def _combined(self, blocks: Sequence[Block]) -> Block:
        """The look-ups of the combined batches. Only an id's owner has its count, so that it is counted once."""
        by_step = zip(*(block.look_ups() for block in blocks), strict=True)
        ids, counts, sizes = Block.of([joined(step)[0] for step in by_step])
        return Block(ids, counts * (self._owned.owners(ids) == self._exchange.rank), sizes)

    def _by_owner(self, block: Block) -> list[Block]:
        ids, counts, steps = block.ids, block.counts, block.steps()
        parts = self._owned.by_owner(ids)
        return [Block(ids[part], counts[part], np.bincount(steps[part], minlength=len(block.sizes))) for part in parts]

    def _swapped(self, blocks: Sequence[Sequence[Block]]) -> list[list[Block]]:
        """Send `blocks[table][worker]`. What arrives has the same form, and lasts until the next round."""
        parcels = [[(to_bytes(ids), counts.astype(INDEX), sizes) for ids, counts, sizes in each] for each in blocks]
        return [
            [
                Block(from_bytes(ids, spec.format.has_texts), counts.view(INDEX), sizes.view(np.int64))
                for ids, counts, sizes in arrived
            ]
            for spec, arrived in zip(self._owned.specs, exchanged(self._exchange, parcels), strict=True)
        ]
