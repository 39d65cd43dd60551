"""Cuts a model's weights into the shards of a centre."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from distkeras.protocol.centre import CentreState, Shard, Stored, row_shards
from distkeras.protocol.snapshots import ModelState
from distkeras.protocol.tables import RowFormat
from distkeras.staleness.rule import Rule

_SMALL_SHARD_BYTES = 2**18
_WORKERS_A_ROW_SHARD, _ROW_SHARDS_A_SERVER = 4, 4  # more shards shorten the queues, and each costs round trips
_ROWS = Shard("rows", 0, 0, 1, "float32")


def shards_for(
    model: ModelState,
    state: np.ndarray,
    variables: Sequence[slice],
    rule: Rule,
    overlap: bool,
    shard_bytes: int,
    workers: int,
    servers: int,
) -> list[Shard]:
    """The first shard numbers the commits. It is empty if there is nothing but tables to train."""
    arrays, dtype = 1 + len(rule.centre_state), model.trainable.dtype.name
    like = Shard("trainable", 0, 0, arrays, dtype, bool(rule.coarse_state) and arrays > 1 and dtype == "float32")
    if rule.whole_variables:
        shards = [replace(like, start=span.start, stop=span.stop) for span in variables if span.start < span.stop]
    else:
        whole = replace(like, stop=len(model.trainable))
        # With overlap, the workers commit all the time. They can do so at once only if each has a shard to be at.
        each = max(whole.nbytes // (2 * workers), _SMALL_SHARD_BYTES)
        limit = min(shard_bytes, each) if overlap else shard_bytes
        shards = cut(whole, limit, servers)
    shards = shards or [replace(like, coarse=False)]
    shards += cut(Shard("moving", 0, len(model.moving), 1, model.moving.dtype.name), shard_bytes)
    return shards + cut(Shard("state", 0, len(state), 1, state.dtype.name), shard_bytes)


def first_values(
    shards: Sequence[Shard], model: ModelState, state: np.ndarray, earlier: CentreState | None
) -> list[np.ndarray]:
    """Each shard's weights, and the rule's state: that of the `earlier` centre, however it was cut, or zeros."""
    before = list(zip(earlier.shards, earlier.stored, strict=True)) if earlier else []
    contents = []
    for shard in shards:
        contents.append(values := np.zeros(shard.shape, shard.dtype))
        values[0] = (state if shard.part == "state" else getattr(model, shard.part))[shard.span]
        for other, stored in before:
            start, stop = max(shard.start, other.start), min(shard.stop, other.stop)
            if start < stop and (other.part, other.arrays) == (shard.part, shard.arrays):
                kept = stored.values[1:, start - other.start : stop - other.start]
                values[1:, start - shard.start : stop - shard.start] = kept
    return contents


def cut(whole: Shard, shard_bytes: int, servers: int = 1) -> list[Shard]:
    """Nearly equal shards, as many for each server. Each has at most about `shard_bytes`."""
    length = whole.stop - whole.start
    count = min(length, servers * -(-whole.nbytes // (shard_bytes * servers)))
    ends = [whole.start + length * i // max(count, 1) for i in range(count + 1)]
    return [replace(whole, start=start, stop=stop) for start, stop in pairwise(ends)]


def cut_to_fit(state: CentreState, shard_bytes: int) -> CentreState:
    """Cut up each shard that is larger than `shard_bytes`. Its pieces have had the same windows."""
    pieces = [
        (piece, replace(stored, values=stored.values[:, piece.start - shard.start : piece.stop - shard.start]))
        for shard, stored in zip(state.shards, state.stored, strict=True)
        for piece in (cut(shard, shard_bytes) if shard.nbytes > shard_bytes else [shard])
    ]
    return CentreState([piece for piece, _ in pieces], [stored for _, stored in pieces])


def with_tables(state: CentreState, tables: Sequence[RowFormat], workers: int, servers: int) -> CentreState:
    """Give a centre shards of rows for those tables, as many on each server.

    The shards of rows that it has are cut up, and their pieces have had the same windows. If it has none, they have
    had those of its first shard.
    """
    if not tables:
        return state
    indices = row_shards(state.shards)
    others = [index for index in range(len(state.shards)) if index not in indices]
    earlier = [replace(state.stored[index], values=np.zeros(_ROWS.shape, _ROWS.dtype)) for index in indices or [0]]
    wanted = servers * min(-(-workers // _WORKERS_A_ROW_SHARD), _ROW_SHARDS_A_SERVER)
    stored = [each for each in earlier for _ in range(math.lcm(len(earlier), wanted) // len(earlier))]
    shards = [state.shards[index] for index in others] + [replace(_ROWS, tables=tuple(tables))] * len(stored)
    return CentreState(shards, [state.stored[index] for index in others] + stored)


def without_tables(state: CentreState, spans: Sequence[slice]) -> CentreState | None:
    """Take those spans out of the trainable weights of an older checkpoint's centre, as they are tables now.

    Returns None if their shards have had different windows, which shards that go by hash cannot continue.
    """
    if not spans:
        return state
    shards, stored, of_tables = list[Shard](), list[Stored](), list[Stored]()
    for shard, each in zip(state.shards, state.stored, strict=True):
        if shard.part == "trainable":
            kept = np.ones(shard.stop - shard.start, bool)
            for span in spans:
                kept[max(span.start - shard.start, 0) : max(span.stop - shard.start, 0)] = False
            if not kept.all():
                of_tables.append(replace(each, values=np.zeros(_ROWS.shape, _ROWS.dtype)))
            if shards and not kept.any():
                continue
            start = shard.start - sum(max(min(span.stop, shard.start) - span.start, 0) for span in spans)
            stop = start + int(kept.sum())
            shard = replace(shard, start=start, stop=stop, coarse=shard.coarse and start < stop, width=0, page=0)
            each = replace(each, values=np.ascontiguousarray(each.values[:, kept]))
        shards.append(shard)
        stored.append(each)
    if not of_tables or any(each.windows != of_tables[0].windows for each in of_tables):
        return None
    return CentreState([*shards, _ROWS], [*stored, of_tables[0]])
