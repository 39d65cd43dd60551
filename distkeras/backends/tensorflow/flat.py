"""A `FlatLayout`'s joining and splitting, inside a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distkeras.model.layout import FlatLayout


def join(layout: FlatLayout, tensors: Sequence[Any] | None = None) -> tf.Tensor:
    """Of the variables themselves by default."""
    tensors = [variable.value for variable in layout.variables] if tensors is None else tensors
    parts = [tf.cast(tf.reshape(tensor, [-1]), layout.dtype) for tensor in tensors]
    return tf.concat(parts, 0) if parts else tf.zeros([0], layout.dtype)


def split(layout: FlatLayout, flat: tf.Tensor) -> list[tf.Tensor]:
    """A part that starts at an aligned address is not copied."""
    return [
        tf.cast(tf.reshape(tf.slice(flat, [span.start], [span.stop - span.start]), v.shape), v.dtype)
        for span, v in zip(layout.spans, layout.variables, strict=True)
    ]


def assign(layout: FlatLayout, flat: tf.Tensor) -> None:
    for variable, value in zip(layout.variables, split(layout, flat), strict=True):
        variable.value.assign(value, read_value=False)
