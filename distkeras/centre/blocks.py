"""What lets a commit pass over a shard once, in blocks that stay in the processor's cache, and copy nothing."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from distkeras.staleness import Commit
from distkeras.staleness.adag import Adag, Agn
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.dynsgd import DynSgd
from distkeras.staleness.elastic import Elastic
from distkeras.staleness.forecast import Forecast

_BLOCK = 2**17  # values. With fewer, Python takes more time than the cache saves
# Subclasses do not count: a user's rule is promised whole shards, and a new array for each `delta`.
KEEP_ONLY_THE_START = (Downpour, Agn, Adag, DynSgd)  # all that they store is where the next window begins
TAKE_BLOCKS = (*KEEP_ONLY_THE_START, DownpourAdagrad, Elastic, Forecast)


def blocks(length: int) -> list[slice]:
    return [slice(first, min(first + _BLOCK, length)) for first in range(0, length, _BLOCK)]


@dataclass(frozen=True, kw_only=True)
class Block(Commit):
    """A commit to a block of a shard. A rule that goes on in `delta` writes the new centre straight to `out`."""

    out: np.ndarray

    @property
    def delta(self) -> np.ndarray:
        return np.subtract(self.end, self.start, out=self.out)


class Pieces:
    """Flat arrays that are sliced as if they lay end to end. A slice is a copy only if it spans several."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays, self._starts = arrays, list(accumulate(map(len, arrays), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start >= stop:
            return np.zeros(0, np.float32)
        places = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop))
        parts = [self._arrays[i][max(start - self._starts[i], 0) : stop - self._starts[i]] for i in places]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
