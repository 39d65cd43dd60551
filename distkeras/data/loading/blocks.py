"""Rows as a list of columns, of which the first is their places."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distkeras.arrays import aligned_empty
from distkeras.data.columns.ragged import Packed, Values

INDEX_BYTES = 40  # that a row takes in memory beside its values: its key, and its position in up to three epochs


@dataclass(frozen=True)
class Block:
    columns: Sequence[Values]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: np.ndarray) -> Block:
        """Copy those rows into arrays that a backend can read in place."""
        return Block([each[rows] if isinstance(each, Packed) else _taken(each, rows) for each in self.columns])

    @property
    def places(self) -> np.ndarray:
        assert isinstance(self.columns[0], np.ndarray)
        return self.columns[0]

    @property
    def memory(self) -> int:
        """The bytes that it takes to hold."""
        unequal = sum(isinstance(each, Packed) for each in self.columns)
        return sum(buffer.nbytes for buffer in self.buffers()) + len(self) * (INDEX_BYTES + 8 * unequal)

    def buffers(self) -> Iterator[np.ndarray]:
        """The flat arrays that hold the rows. Blocks are joined by putting these end to end."""
        for each in self.columns:
            yield from (each.lengths, each.items) if isinstance(each, Packed) else (each.reshape(-1),)

    def offsets(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Where those rows begin in each buffer."""
        for each in self.columns:
            if isinstance(each, Packed):
                yield from (rows, np.concatenate([[0], np.cumsum(each.lengths)])[rows])
            else:
                yield rows * math.prod(each.shape[1:])

    def of_buffers(self, buffers: Sequence[np.ndarray]) -> Block:
        """Make a block that has the same columns as this one, and the rows in `buffers`."""
        rest, count = iter(buffers), len(buffers[0])
        return Block(
            [
                replace(each, lengths=next(rest), items=next(rest))
                if isinstance(each, Packed)
                else next(rest).reshape(count, *each.shape[1:])
                for each in self.columns
            ]
        )


class Pile:
    """Gathers blocks into one. A `bytearray` grows without being copied, so that takes their memory once."""

    def __init__(self, like: Block) -> None:
        self._like = like[np.zeros(0, int)]
        self._buffers = [bytearray() for _ in like.buffers()]
        self.memory = 0

    def add(self, block: Block) -> None:
        for own, like, buffer in zip(self._buffers, self._like.buffers(), block.buffers(), strict=True):
            own += np.ascontiguousarray(buffer, like.dtype).view(np.uint8).data
        self.memory += block.memory

    def block(self) -> Block:
        pairs = zip(self._buffers, self._like.buffers(), strict=True)
        return self._like.of_buffers([np.frombuffer(own, like.dtype) for own, like in pairs])


def joined(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return blocks[0].of_buffers(list(map(np.concatenate, zip(*(each.buffers() for each in blocks), strict=True))))


def _taken(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array.take(rows, 0, aligned_empty((len(rows), *array.shape[1:]), array.dtype), "clip")
