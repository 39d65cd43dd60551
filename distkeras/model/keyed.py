"""What the rest of a model's code must know of a layer that keeps rows by id, outside its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import keras

STAND_IN_ROWS = 61  # a prime, so that ids with a common stride still reach them all
is_trial = ContextVar("is_trial", default=False)  # see `standing_in`


class KeyedLayer(keras.Layer):
    """The base of `DynamicEmbedding`.

    Its weight `embeddings` has `STAND_IN_ROWS` rows, and stands for the table, so that a step has a gradient for it and
    an optimizer has state. A replica puts a batch's real rows there. No step writes its other weights.
    """

    embeddings: keras.Variable
    output_dim: int
    mask_zero: bool


@contextmanager
def standing_in() -> Iterator[None]:
    """Inside, a `KeyedLayer` is a small `Embedding` that folds its ids, so trials before a run need no table."""
    token = is_trial.set(True)
    try:
        yield
    finally:
        is_trial.reset(token)
