"""`all_gather`, with which a layer, a loss or a step sees the rows of all workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_gather: ContextVar[Callable[[Any], Any] | None] = ContextVar("gather", default=None)


def all_gather(x: Any) -> Any:
    """Return `x` for the combined batch, in its order and with its gradient.

    Call it inside a layer, a loss or a `train_step` that looks across the rows of a batch. `AllReduce` can then split
    the step over its workers. Wherever the batch is whole already, as under `fit`, it returns `x`.

    Args:
        x: A tensor with one row for each row of the batch, or a list or dict of such tensors.
    """
    gather = _gather.get()
    return x if gather is None else gather(x)


@contextmanager
def gathering_with(gather: Callable[[Any], Any] | None) -> Iterator[None]:
    """Inside, `all_gather` calls that. None is for code that has the combined batch already."""
    token = _gather.set(gather)
    try:
        yield
    finally:
        _gather.reset(token)


def current() -> Callable[[Any], Any]:
    """What `all_gather` does at present."""
    return _gather.get() or (lambda x: x)
