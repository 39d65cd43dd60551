"""Arrays of a table's ids: int64, or objects that are all `bytes`. Their hash decides where a row lives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

HASHES = range(2**64)
_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_SHIFTS = np.array([30, 27, 31], np.uint64)
_HALF = np.uint64(32)


class LookUp(NamedTuple):
    """The ids that a step looks up in one table."""

    ids: np.ndarray  # ascending, each once
    counts: np.ndarray  # of each, int64


def as_ids(values: np.ndarray) -> np.ndarray:
    """Flat ids from integers of any type, or from texts. An unsigned integer keeps its 64 bits."""
    if values.dtype.kind not in "OSU":
        return values.reshape(-1).astype(np.int64, copy=False)
    return pa.array(values.reshape(-1).astype(object), pa.large_binary()).to_numpy(zero_copy_only=False)


def no_ids(has_texts: bool) -> np.ndarray:
    return np.zeros(0, object if has_texts else np.int64)


def counted(ids: np.ndarray) -> LookUp:
    """Like `np.unique`, which from NumPy 2.3 hashes first, and is many times slower for that."""
    ordered = np.sort(ids)
    firsts = np.flatnonzero(_are_firsts(ordered))
    return LookUp(ordered[firsts], np.append(firsts[1:], len(ordered))[: len(firsts)] - firsts)


def joined(look_ups: Sequence[LookUp]) -> tuple[LookUp, np.ndarray]:
    """Several look-ups as one. Also returns the place in that of each of their ids, end to end."""
    ids, counts = (np.concatenate(parts) for parts in zip(*look_ups, strict=True))
    order = np.argsort(ids, kind="stable")
    ordered, places = ids[order], np.empty(len(ids), np.int64)
    are_firsts = _are_firsts(ordered)
    places[order] = np.cumsum(are_firsts) - 1
    return LookUp(ordered[are_firsts], np.bincount(places, counts).astype(np.int64)), places


def hashed(ids: np.ndarray) -> np.ndarray:
    """A uint64 for each id. Stored tables are in its order, so it must never change. Two texts may share one."""
    return pd.util.hash_array(ids, categorize=False) if ids.dtype == object else mixed(ids.view(np.uint64))


def mixed(numbers: np.ndarray) -> np.ndarray:
    """The last stage of SplitMix64 (Steele et al., 2014), which maps the uint64 numbers onto themselves."""
    numbers = (numbers ^ (numbers >> _SHIFTS[0])) * _MULTIPLIERS[0]
    numbers = (numbers ^ (numbers >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return numbers ^ (numbers >> _SHIFTS[2])


def parts_of(hashes: np.ndarray, parts: int) -> np.ndarray:
    """Which of that many equal ranges each hash is in. A worker, a server and a task each take such a range."""
    return (((hashes >> _HALF) * np.uint64(parts)) >> _HALF).astype(np.int64)


def hashes_of(part: int, parts: int) -> range:
    """The hashes for which `parts_of` gives that part."""
    start, stop = (-(-(each << 32) // parts) << 32 for each in (part, part + 1))
    return range(start, stop)


def to_bytes(ids: np.ndarray) -> np.ndarray:
    """The ids as uint8, to send. Texts follow their number and their lengths."""
    if ids.dtype != object:
        return np.ascontiguousarray(ids).view(np.uint8)
    lengths = np.array([len(ids), *map(len, ids)], np.int64)
    return np.frombuffer(b"".join([lengths.tobytes(), *ids]), np.uint8)


def from_bytes(data: np.ndarray, has_texts: bool) -> np.ndarray:
    if not has_texts:
        return data.view(np.int64)
    count = int(data[:8].view(np.int64)[0])
    ends = np.concatenate([[0], np.cumsum(data[8 : 8 + 8 * count].view(np.int64))])
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data[8 + 8 * count :])]
    texts = pa.Array.from_buffers(pa.large_binary(), count, buffers)
    texts.validate(full=True)
    return texts.to_numpy(zero_copy_only=False)


def _are_firsts(ordered: np.ndarray) -> np.ndarray:
    are_firsts = np.ones(len(ordered), bool)
    are_firsts[1:] = ordered[1:] != ordered[:-1]
    return are_firsts
