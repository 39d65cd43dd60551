"""Rows, ids and sparse gradients as the bytes that workers send each other."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

import numpy as np

from distkeras.embeddings.ids import from_bytes, to_bytes
from distkeras.embeddings.rows import Rows
from distkeras.protocol.tables import RowFormat
from distkeras.transport.collectives import Exchange

INDEX = np.dtype(np.uint32)  # as indices travel
SparseGradient = tuple[np.ndarray, np.ndarray]  # of an embedding: indices, which may repeat, and a row for each


def packed(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Make one message of some arrays: for each its length in bytes, and its bytes, padded to a multiple of 8."""
    pieces = []
    for array in arrays:
        pieces += [struct.pack("q", array.nbytes), array.tobytes(), bytes(-array.nbytes % 8)]
    return np.frombuffer(b"".join(pieces), np.uint8)


def unpacked(message: np.ndarray) -> list[np.ndarray]:
    """The bytes of each array in a `packed` message, as views."""
    arrays, at = [], 0
    while at < len(message):
        [length] = struct.unpack_from("q", message.data, at)
        arrays.append(message[at + 8 : at + 8 + length])
        at += 8 + length + -length % 8
    return arrays


Parcel = Sequence[np.ndarray]  # what a worker sends another about one table


def messages_of(parcels: Sequence[Sequence[Parcel]], workers: int) -> list[np.ndarray]:
    """One message for each worker, from `parcels[table][worker]`. All parcels have equally many arrays."""
    return [packed(array for each in parcels for array in each[worker]) for worker in range(workers)]


def parcels_of(messages: Sequence[np.ndarray], tables: int) -> list[list[Parcel]]:
    """The reverse of `messages_of`, with each array as its bytes."""
    arrays = list(map(unpacked, messages))
    size = len(arrays[0]) // tables
    return [[each[table * size : (table + 1) * size] for each in arrays] for table in range(tables)]


def exchanged(exchange: Exchange, parcels: Sequence[Sequence[Parcel]]) -> list[list[Parcel]]:
    """Send `parcels[table][worker]` in one round. What arrives has the same form, and lasts until the next round."""
    return parcels_of(exchange.all_to_all(messages_of(parcels, exchange.workers)), len(parcels))


def rows_parcel(rows: Rows) -> Parcel:
    return to_bytes(rows.ids), rows.counts, rows.made, rows.values


def rows_from(parcel: Parcel, form: RowFormat) -> Rows:
    """The reverse of `rows_parcel`, from the bytes of its arrays."""
    ids, counts, made, values = parcel
    shaped = values.view(form.dtype).reshape(-1, *form.shape)
    return Rows(from_bytes(ids, form.has_texts), counts.view(np.int64), made.view(bool), shaped)


def all_gather_rows(exchange: Exchange, own: Sequence[SparseGradient]) -> list[SparseGradient]:
    """Send some gradients to all workers. Returns every worker's, in the workers' order, so that a seed repeats."""
    message = packed(array for indices, rows in own for array in (indices.astype(INDEX), rows))
    arrived = parcels_of(exchange.all_to_all([message] * exchange.workers), len(own))
    return list(map(gradient_from, arrived, own))


def gradient_from(parcels: Sequence[Parcel], like: SparseGradient) -> SparseGradient:
    """Join each worker's indices and rows."""
    indices, rows = map(np.concatenate, zip(*parcels, strict=True))
    return indices.view(INDEX).astype(np.int64), rows.view(like[1].dtype).reshape(-1, like[1].shape[1])


def grouped(keys: np.ndarray, groups: int) -> tuple[np.ndarray, list[int]]:
    """The stable order of keys that are below `groups`, and the bounds of each group in that order."""
    order = np.argsort(keys.astype(np.min_scalar_type(groups)), kind="stable")  # NumPy sorts up to 16 bits by radix
    return order, [0, *np.bincount(keys, minlength=groups).cumsum().tolist()]
