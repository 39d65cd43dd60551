"""Puts fixed numbers in place of random ones, so that a step on a batch can be compared with steps on its parts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.model.inspection import patched, patched_class

Given = Callable[[str, Any], Any]  # a call's argument by its name, or a default
_are_fixed = ContextVar("are_fixed", default=False)


def fixed_like(draw: Any, low: Any = 0, high: Any = 1) -> Any:
    """What stands for a random draw. It is the same for every row of any batch. Floats vary along the last axis."""
    dtype = keras.backend.standardize_dtype(draw.dtype)
    if dtype == "bool":
        return ops.ones_like(draw)
    if "float" not in dtype:
        return ops.zeros_like(draw) + ops.cast(low, dtype)
    width = draw.shape[-1] if (draw.ndim or 0) > 1 else None
    part = (0.05 + 0.9 * ((0.87 + 0.618 * np.arange(width or 1)) % 1)).astype("float32")
    low, high, part = (ops.cast(ops.convert_to_tensor(each), dtype) for each in (low, high, part))
    return ops.zeros_like(draw) + low + (high - low) * (part if width else part[0])


def are_fixed() -> bool:
    return _are_fixed.get()


@contextmanager
def replacing(module: Any, names: Sequence[str], change: Callable[[Any, Given], Any]) -> Iterator[None]:
    """In this context, those functions of a module or class return `change(result, given)`. One thread at a time."""

    def replaced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result, given = function(*args, **kwargs), kwargs
            if not _are_fixed.get():
                return result
            with suppress(ValueError):  # a built-in function has no signature
                given = inspect.signature(function).bind(*args, **kwargs).arguments
            return change(result, given.get)

        return call

    with ExitStack() as stack:
        stack.callback(_are_fixed.reset, _are_fixed.set(True))
        for name in names:
            stack.enter_context(
                (patched_class if isinstance(module, type) else patched)(module, name, replaced(getattr(module, name)))
            )
        yield
