"""Sums over the workers in fewer bytes, with error feedback: what rounding leaves out goes into the next message."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
from ml_dtypes import bfloat16

from distkeras.arrays import aligned_empty, all_finite, slices
from distkeras.protocol.snapshots import Arrays
from distkeras.transport.collectives import Exchange, rounds

Compression = Literal["bfloat16", "int8"]
_BLOCK = 512  # values of int8 that share a scale


def packed(values: np.ndarray, kind: Compression) -> np.ndarray:
    """The values as bytes. What is not finite stays so, as loss scaling and the checks for divergence need."""
    if kind == "bfloat16":
        return values.astype(bfloat16).view(np.uint8)
    blocks = np.zeros((-(-len(values) // _BLOCK), _BLOCK), np.float32)
    blocks.reshape(-1)[: len(values)] = values
    scales = np.maximum(blocks.max(axis=1), -blocks.min(axis=1)) / np.float32(127)
    with np.errstate(all="ignore"):
        blocks /= np.maximum(scales, np.finfo(np.float32).tiny)[:, None]
        steps = np.rint(blocks, out=blocks).astype(np.int8).reshape(-1)[: len(values)]
    return np.concatenate([scales.view(np.uint8), steps.view(np.uint8)])


def unpacked(data: np.ndarray, length: int, kind: Compression) -> np.ndarray:
    """The `length` values that `packed` has turned into `data`, as float32."""
    if kind == "bfloat16":
        return data.view(bfloat16).astype(np.float32)
    scales = data[: len(data) - length].copy().view(np.float32)
    blocks = np.zeros((len(scales), _BLOCK), np.float32)
    blocks.reshape(-1)[:length] = data[len(data) - length :].view(np.int8)
    with np.errstate(invalid="ignore"):
        blocks *= scales[:, None]
    return blocks.reshape(-1)[:length]


class CompressedExchange:
    """A value is rounded once on its way to its slice's owner, and once on its way back. Sums are not rounded.

    `left_out` is what those two roundings have yet to make up for. Its arrays are replaced, never changed.
    """

    def __init__(self, exchange: Exchange, kind: Compression) -> None:
        self._exchange, self._kind = exchange, kind
        self.left_out: Arrays = {}

    def summed(self, vector: np.ndarray, update: Callable[[np.ndarray], np.ndarray] = lambda own: own) -> np.ndarray:
        """The sum of `vector`, the same at every worker. Each owner applies `update` to its slice of it first."""
        exchange = self._exchange
        spans, outgoing = slices(len(vector), exchange.workers), vector + self.left_out.get("sent", 0)
        parts = [outgoing[span] for span in spans]
        total = np.zeros_like(parts[exchange.rank])
        for span in rounds(len(parts[0])):
            for data in exchange.all_to_all([self._pack(part[span]) for part in parts]):  # in the workers' order
                total[span] += unpacked(data, len(total[span]), self._kind)
        own, result = update(total) + self.left_out.get("returned", 0), aligned_empty(vector.shape, vector.dtype)
        for span in rounds(len(parts[0])):
            for whole, data in zip(spans, exchange.all_to_all([self._pack(own[span])] * exchange.workers), strict=True):
                result[whole][span] = unpacked(data, len(result[whole][span]), self._kind)
        self.left_out = {"sent": outgoing, "returned": own}
        return result

    def _pack(self, values: np.ndarray) -> np.ndarray:
        """Pack `values`, and leave the rounding error in them. A step that has overflowed leaves none to the next."""
        data = packed(values, self._kind)
        with np.errstate(invalid="ignore"):
            values -= unpacked(data, len(values), self._kind)
        if not all_finite(values):
            values[:] = 0
        return data
