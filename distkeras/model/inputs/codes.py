"""Feeds that the backend cannot hold, and what trials give the model in their place.

Only TensorFlow has strings. JAX's integers have 32 bits, and from Keras 3.16 on so do those of Keras's operations on
PyTorch. A `DynamicEmbedding` takes such ids all the same: the model is given *codes*, which fit 32 bits. A text's code
is positive, or 0 if it is empty. An integer of less than `FIRST_CODE` in size is its own code, and a larger one has a
code beyond that, of its own sign.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from distkeras.data.binding import Batch, Binding, Feed
from distkeras.errors import ModelError
from distkeras.model.internals import all_layers, has_long_integers, taking_ids
from distkeras.model.keyed import KeyedLayer, standing_in

CODES = 2**24  # the most distinct ids in one call
FIRST_CODE = 2**31 - 1 - CODES


def has_keyed_layers(model: keras.Model) -> bool:
    return any(isinstance(layer, KeyedLayer) for layer in all_layers(model))


def needs_codes(dtype: str) -> bool:
    """Whether the backend's tensors cannot hold all values of that type."""
    if dtype == "string":
        return keras.config.backend() != "tensorflow"
    return dtype in ("int64", "uint64") and not has_long_integers()


def tensor_dtype(feed: Feed) -> str:
    return "int32" if feed.dtype == "string" and needs_codes("string") else feed.dtype


def are_large(integers: np.ndarray) -> np.ndarray:
    """Which of those int64 values are not their own codes."""
    return (integers >= FIRST_CODE) | (integers <= -FIRST_CODE)


def for_trial(binding: Binding, batch: Batch) -> Batch:
    """The batch with codes wherever the backend needs them. An id has the same in every batch, but may share it."""
    return [
        _hashed(array) if array.dtype == feed.numpy_dtype and needs_codes(feed.dtype) else array
        for feed, array in zip(binding.feeds, batch, strict=True)
    ]


@contextmanager
def trying() -> Iterator[None]:
    """Inside, a model can be called on a batch `for_trial`, and needs no table for that."""
    with standing_in(), taking_ids():
        yield


def check_text(binding: Binding, model: keras.Model) -> None:
    """Refuse text that the backend cannot hold, unless the model may take it as ids."""
    for feed in binding.feeds:
        if tensor_dtype(feed) != feed.dtype and not has_keyed_layers(model):
            raise text_refusal(feed)


def text_refusal(feed: Feed, more: str = "") -> ModelError:
    return ModelError(
        f"Column {', '.join(map(repr, feed.columns))} gives text to {feed.role}, but {keras.config.backend()} "
        f"has no text tensors{more}. Turn it into numbers with `preprocess`, or use the TensorFlow backend."
    )


def _hashed(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        return np.vectorize(_text_code, [np.int32])(values)
    ids = values.astype(np.int64)
    return np.where(are_large(ids), np.sign(ids) * (FIRST_CODE + ids % (CODES - 3)), ids)


def _text_code(text: str | bytes) -> int:
    return 1 + zlib.crc32(text.encode() if isinstance(text, str) else text) % CODES if text else 0
