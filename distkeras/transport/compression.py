"""Sums over the workers in fewer bytes, with error feedback: what rounding leaves out goes into the next message."""

from __future__ import annotations

from typing import Literal

import numpy as np
from ml_dtypes import bfloat16

from distkeras.arrays import aligned_empty, aligned_zeros, all_finite, slices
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

    def summed(self, vector: np.ndarray) -> np.ndarray:
        """The sum of `vector`, the same at every worker."""
        result = aligned_empty(vector.shape, vector.dtype)
        self.all_gather_into(self.reduce_scatter(vector), result)
        return result

    def reduce_scatter(self, vector: np.ndarray, name: str = "") -> np.ndarray:
        """As that of `Exchange`. `name` keeps the errors of different vectors apart."""
        exchange, outgoing = self._exchange, self._with_error(vector, f"{name}sent")
        parts = [outgoing[span] for span in slices(len(vector), exchange.workers)]
        padded = aligned_zeros(len(parts[0]), vector.dtype)
        total = padded[: len(parts[exchange.rank])]
        for span in rounds(len(parts[0])):
            for data in exchange.all_to_all([self._pack(part[span]) for part in parts]):  # in the workers' order
                total[span] += unpacked(data, len(total[span]), self._kind)
        self.left_out = self.left_out | {f"{name}sent": outgoing}
        return padded

    def all_gather_into(self, own: np.ndarray, vector: np.ndarray, name: str = "") -> None:
        exchange, spans = self._exchange, slices(len(vector), self._exchange.workers)
        own = self._with_error(own[: len(vector[spans[exchange.rank]])], f"{name}returned")
        for span in rounds(spans[0].stop):
            for whole, data in zip(spans, exchange.all_to_all([self._pack(own[span])] * exchange.workers), strict=True):
                vector[whole][span] = unpacked(data, len(vector[whole][span]), self._kind)
        self.left_out = self.left_out | {f"{name}returned": own}

    def _with_error(self, values: np.ndarray, key: str) -> np.ndarray:
        """A new array. An eager step's vector is shorter where a weight has no gradient, and then begins afresh."""
        error = self.left_out.get(key)
        return values + (error if error is not None and error.shape == values.shape else 0)

    def _pack(self, values: np.ndarray) -> np.ndarray:
        """Pack `values`, and leave the rounding error in them. A step that has overflowed leaves none to the next."""
        data = packed(values, self._kind)
        with np.errstate(invalid="ignore"):
            values -= unpacked(data, len(values), self._kind)
        if not all_finite(values):
            values[:] = 0
        return data
