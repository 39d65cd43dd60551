"""A `FlatLayout`'s joining and splitting, inside a compiled function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras import ops

from distkeras.model.layout import FlatLayout


def join(layout: FlatLayout, tensors: Sequence[Any] | None = None) -> Any:
    """Of the variables themselves by default."""
    tensors = [variable.value for variable in layout.variables] if tensors is None else tensors
    parts = [ops.cast(ops.reshape(tensor, [-1]), layout.dtype) for tensor in tensors]
    return ops.concatenate(parts) if parts else ops.zeros([0], layout.dtype)


def split(layout: FlatLayout, flat: Any) -> list[Any]:
    """A part that starts at an aligned address is not copied."""
    return [shaped(flat[span], variable) for span, variable in zip(layout.spans, layout.variables, strict=True)]


def shaped(values: Any, variable: Any) -> Any:
    return ops.cast(ops.reshape(values, tuple(variable.shape)), variable.dtype)


def as_rows(values: Any, variable: Any) -> Any:
    """Some of an embedding's."""
    return ops.cast(ops.reshape(values, [-1, *variable.shape[1:]]), variable.dtype)
