"""The exchanges that a step of AllReduce asks for, on a worker's `Exchange`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np

from distkeras.arrays import Merge, Moment, aligned_empty, aligned_zeros, raw, slices
from distkeras.backends.protocols import Bucket
from distkeras.embeddings.gradients import combined
from distkeras.embeddings.sharding.messages import SparseGradient
from distkeras.embeddings.sharding.prefetching import Prefetcher
from distkeras.errors import ModelError
from distkeras.staleness.averaging import merged
from distkeras.transport.collectives import Exchange
from distkeras.transport.compression import CompressedExchange
from distkeras.transport.devices import Device, DeviceExchange

_AT_ONCE = 2**15  # values from all workers together, up to which each sends all its own in one round, and not in two


class StepCollectives:
    """Implements `backends.protocols.Collectives`, which documents the methods.

    `lap` and `book` keep the worker's time: see `Worker.lap` and `SynchronousWorker.book_halves`.
    """

    def __init__(
        self,
        exchange: Exchange,
        prefetcher: Prefetcher | None = None,
        compressed: CompressedExchange | None = None,
        lap: Callable[[str | None], float] = lambda _: 0.0,
        book: Callable[[float, float], None] = lambda *_: None,
    ) -> None:
        self._exchange, self._prefetcher, self._compressed = exchange, prefetcher, compressed
        self._lap, self._book, self._scattering, self._gathering = lap, book, 0.0, 0.0
        self._sums: dict[Bucket, Callable[[], np.ndarray]] = {}  # what ends each collective that is under way
        self._wholes: dict[Bucket, Callable[[], np.ndarray]] = {}
        self.rank, self.rows = exchange.rank, list[int]()

    def begin(self, rows: Sequence[int], owners: Callable[[], np.ndarray]) -> None:
        """Begin a step, or several. `owners` gives the worker of each row of the (first) combined batch."""
        self.rows, self._owners = list(rows), owners

    def meet(self, site: int, flags: np.ndarray) -> np.ndarray:
        with self._timing("waiting"):
            calls = self._exchange.all_to_all([np.array([site, *flags], np.int64)] * len(self.rows))
        if any(call[0] != site for call in calls):
            raise ModelError(
                "The model's step applied an optimizer, or gathered rows, on some workers and not on others. AllReduce "
                "needs them to agree: let the count of steps decide, not a worker's own rows, or give one worker the "
                "whole batch with `num_workers=1`."
            )
        return merged("max", calls, self.rows)[1:]

    def merge(self, how: Merge, values: np.ndarray) -> np.ndarray:
        merge = partial(merged, how, rows=self.rows)
        if len(values) * len(self.rows) > _AT_ONCE:
            return self._in_halves(values, merge)
        with self._timing("communication"):
            return np.array(merge(self._exchange.all_to_all([values] * len(self.rows))))

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if (own := self.rows[self.rank]) and any(len(array) != own for array in arrays):
            shapes = [array.shape for array in arrays]
            raise ModelError(f"Only tensors with the batch's {own} rows can be gathered. Received: {shapes}.")
        with self._timing("communication"):
            message = encoded(arrays if self.rows[self.rank] else [])
            parts = filter(None, map(decoded, self._exchange.all_to_all([message] * len(self.rows))))
            return [in_order(np.concatenate(alike), self._owners()) for alike in zip(*parts, strict=True)]

    def own_rows(self, array: np.ndarray) -> np.ndarray:
        return array[self._owners() == self.rank]

    def scatter(self, array: np.ndarray) -> np.ndarray:
        owners = self._owners()
        with self._timing("communication"):
            arrived = self._exchange.all_to_all([array[owners == rank].reshape(-1) for rank in range(len(self.rows))])
            total = np.array(merged("sum", arrived, self.rows))
        return total.reshape(self.rows[self.rank], *array.shape[1:])

    def send_gradient(self, bucket: Bucket, gradient: np.ndarray) -> None:
        self._lap("compute")
        self._sums[bucket] = self._begin_sum(bucket, gradient)
        self._scattering += self._lap(None)

    def own_sum(self, bucket: Bucket) -> np.ndarray:
        self._lap("compute")
        own = self._sums.pop(bucket)()
        self._scattering += self._lap(None)
        return own

    def send_slice(self, bucket: Bucket, own: np.ndarray) -> None:
        self._lap("compute")
        self._wholes[bucket] = self._begin_whole(bucket, own)
        self._gathering += self._lap(None)

    def whole(self, bucket: Bucket) -> np.ndarray:
        self._lap("compute")
        whole = self._wholes.pop(bucket)()
        self._gathering += self._lap(None)
        if not self._wholes:
            self._book(self._scattering, self._gathering)
            self._scattering = self._gathering = 0.0
        return whole

    def abort(self) -> None:
        self._sums, self._wholes = {}, {}

    def own_slice(self, vector: np.ndarray) -> np.ndarray:
        spans = slices(len(vector), len(self.rows))
        own, padded = vector[spans[self.rank]], aligned_zeros(spans[0].stop, vector.dtype)
        padded[: len(own)] = own
        return padded

    def shared_look_up(self, gradient: SparseGradient) -> SparseGradient:
        """A worker with shorter rows has looked up only the first of the positions."""
        ids, rows = gradient
        with self._timing("waiting"):
            own = np.array([len(ids) if self.rows[self.rank] else -1, zlib.crc32(raw(ids))])
            lengths, digests = self._exchange.all_gather(own).reshape(-1, 2).T
        if len(set(digests[lengths == lengths.max()])) > 1:
            return gradient  # each has drawn its own ids, such as negative samples
        padded = np.zeros((lengths.max(), rows.shape[1]), rows.dtype)
        padded[: len(rows)] = rows[: len(padded)]
        total = self.merge("sum", padded.reshape(-1)).reshape(padded.shape)
        return (ids, total) if self.rank == lengths.argmax() else (ids[:0], rows[:0])

    def embeddings(
        self, gradients: Sequence[SparseGradient], lengths: Sequence[int], moment: Moment | None
    ) -> list[SparseGradient]:
        with self._timing("communication"):
            return combined(self._exchange, gradients, lengths, moment, self._in_halves)

    def hand_in(self, tables: Sequence[int], gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        assert self._prefetcher is not None
        with self._timing("communication"):
            return self._prefetcher.hand_in(tables, gradients)

    def _begin_sum(self, bucket: Bucket, gradient: np.ndarray) -> Callable[[], np.ndarray]:
        gradient = gradient if self.rows[self.rank] else np.zeros_like(gradient)
        if self._compressed:
            return partial(self._compressed.reduce_scatter, gradient, bucket.name)
        return self._exchange.begin_reduce_scatter(gradient)

    def _begin_whole(self, bucket: Bucket, own: np.ndarray) -> Callable[[], np.ndarray]:
        fill: Callable[[np.ndarray], None]
        if self._compressed:
            fill = partial(self._compressed.all_gather_into, own, name=bucket.name)
        else:
            fill = self._exchange.begin_all_gather(own, bucket.size)
        return partial(_filled, fill, bucket.size, own.dtype)

    def _in_halves(
        self, values: np.ndarray, merge: Callable[[list[np.ndarray]], np.ndarray] | None = None
    ) -> np.ndarray:
        self._lap("compute")
        own, whole = self._exchange.reduce_scatter(values, merge), aligned_empty(values.shape, values.dtype)
        scattering = self._lap(None)
        self._exchange.all_gather_into(own, whole)
        self._book(scattering, self._lap(None))
        return whole

    @contextmanager
    def _timing(self, activity: str) -> Iterator[None]:
        self._lap("compute")
        yield
        self._lap(activity)


class DeviceCollectives(StepCollectives):
    """Keeps buckets on the GPU. They go through the host if the workers have no group, or if they come from there."""

    def __init__(self, device: Device, devices: DeviceExchange, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device, self._devices = device, devices

    def abort(self) -> None:
        """A transfer that a peer never joins would block the rest of the step, if that waits for the whole device."""
        self._devices.close()
        super().abort()

    def own_slice(self, vector: Any) -> Any:
        if isinstance(vector, np.ndarray):
            return super().own_slice(vector)
        spans = slices(len(vector), len(self.rows))
        return self._device.cut(vector, spans[self.rank], spans[0].stop)

    def _begin_sum(self, bucket: Bucket, gradient: Any) -> Callable[[], Any]:
        if not self._stays(gradient):
            return super()._begin_sum(bucket, self._on_host(gradient))
        if not self.rows[self.rank]:
            gradient = self._device.zeros(bucket.size, self._device.dtype(gradient))
        return self._devices.reduce_scatter(gradient)

    def _begin_whole(self, bucket: Bucket, own: Any) -> Callable[[], Any]:
        if not self._stays(own):
            return super()._begin_whole(bucket, self._on_host(own))
        return self._devices.all_gather(own, bucket.size)

    def _stays(self, values: Any) -> bool:
        return self._devices.library is not None and not isinstance(values, np.ndarray)

    def _on_host(self, values: Any) -> np.ndarray:
        return values if isinstance(values, np.ndarray) else self._device.to_host(values)


def _filled(fill: Callable[[np.ndarray], None], size: int, dtype: np.dtype) -> np.ndarray:
    fill(whole := aligned_empty((size,), dtype))
    return whole


def in_order(rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Put the workers' rows, which come one worker after another, in the order of the combined batch."""
    ordered = np.empty_like(rows)
    ordered[np.argsort(owners, kind="stable")] = rows
    return ordered


def encoded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One message of arrays of numbers or texts, with their shapes."""
    parts = [(a.dtype.name, a.shape, a.reshape(-1).tolist() if a.dtype == object else a.tobytes()) for a in arrays]
    return np.frombuffer(msgspec.msgpack.encode(parts), np.uint8)


def decoded(message: np.ndarray) -> list[np.ndarray]:
    return [
        (np.array(data, object) if isinstance(data, list) else np.frombuffer(data, dtype)).reshape(shape)
        for dtype, shape, data in msgspec.msgpack.decode(message.data)
    ]
