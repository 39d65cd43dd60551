"""Nested Python values, arrays and tensors as bytes that hold no code, for sockets and checkpoints."""

from __future__ import annotations

from collections import deque, namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import msgspec
import numpy as np

from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.variables import as_array

SCALARS = {type(None), bool, int, float, str, bytes}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class NotPlain(TypeError):
    """A value is of a type that cannot be stored. The argument names that type."""


@dataclass(frozen=True)
class Outline:
    """A value with its tensors taken out, so that a compiled function can hand those over later."""

    shape: Any  # scalars stand for themselves; all else is a list that begins with the name of its kind
    others: list[Any]  # the parts that are neither tensors nor plain data

    @classmethod
    def of(cls, value: Any) -> tuple[Outline, list[Any]]:
        """Returns the outline, and the tensors. A tensor's mask is one of them."""
        tensors: list[Any] = []
        others: list[Any] = []
        return cls(_outlined(value, tensors, others), others), tensors

    @classmethod
    def of_call(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Outline, list[Any]]:
        """Like `of`, for `[args, kwargs]`. A variable among them, such as a learning rate, stands for its value."""

        def value(each: Any) -> Any:
            is_variable = isinstance(each, keras.Variable) or (keras.ops.is_tensor(each) and hasattr(each, "assign"))
            return keras.ops.copy(each) if is_variable else each

        return cls.of([list(map(value, args)), {name: value(each) for name, each in kwargs.items()}])

    @classmethod
    def unpacked(cls, data: bytes) -> tuple[Outline, list[np.ndarray]]:
        """The reverse of `packed`."""
        shape, arrays = msgspec.msgpack.decode(data)
        return cls(shape, []), [_array(*each) for each in arrays]

    def filled(self, tensors: Sequence[Any]) -> Any:
        """The value again, with these tensors or arrays in place of its own."""
        return _filled(self.shape, tensors, self.others)

    def check(self) -> None:
        if self.others:
            raise NotPlain(type(self.others[0]).__name__)

    def packed(self, arrays: Sequence[Any]) -> bytes:
        self.check()
        try:
            return msgspec.msgpack.encode([self.shape, list(map(_stored, arrays))])
        except (OverflowError, TypeError) as error:  # a very long integer, or an array of objects
            raise NotPlain(str(error)) from error


def packed(value: Any) -> bytes:
    outline, tensors = Outline.of(value)
    return outline.packed(list(map(as_array, tensors)))


def unpacked(data: bytes) -> Any:
    outline, arrays = Outline.unpacked(data)
    return outline.filled(arrays)


def _outlined(value: Any, tensors: list[Any], others: list[Any]) -> Any:
    kind = _kind(value)

    def each(items: Any) -> list[Any]:
        return list(items) if set(map(type, items)) <= SCALARS else [_outlined(x, tensors, others) for x in items]

    if kind in SCALARS:
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, each(value)]
    if kind is dict:
        return ["dict", each(value.keys()), each(value.values())]
    if kind is deque:
        return ["deque", each(value), value.maxlen]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["named", each(value), kind.__name__, list(value._fields)]
    if isinstance(value, np.ndarray | np.generic):
        return ["array", _stored(value), isinstance(value, np.generic)]
    if _is_dense_tensor(value):
        mask = _outlined(internals.mask_of(value), tensors, others)
        tensors.append(value)
        return ["tensor", len(tensors) - 1, keras.backend.standardize_dtype(value.dtype), mask]
    others.append(value)
    return ["other", len(others) - 1]


def _filled(shape: Any, tensors: Sequence[Any], others: list[Any]) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [_filled(item, tensors, others) if isinstance(item, list) else item for item in items]

    match shape:
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["deque", items, most]:
            return deque(each(items), most)
        case ["named", items, name, fields]:
            return namedtuple(name, fields)(*each(items))
        case ["array", stored, is_scalar]:
            return _array(*stored)[()] if is_scalar else _array(*stored)
        case ["tensor", place, dtype, mask]:
            tensor = keras.ops.convert_to_tensor(tensors[place], dtype)
            if mask is not None:
                internals.set_mask(tensor, _filled(mask, tensors, others))
            return tensor
        case ["other", place]:
            return others[place]
        case [name, items]:
            return _COLLECTIONS[name](each(items))
    return shape


def _kind(value: Any) -> type:
    """Keras puts lists, dicts and sets of its own in the attributes of a metric."""
    plain = [kind for kind in (list, dict, set) if isinstance(value, kind) and is_from_keras(type(value))]
    return plain[0] if plain else type(value)


def _is_dense_tensor(value: Any) -> bool:
    is_composite = hasattr(value, "row_splits") or hasattr(value, "dense_shape")
    return keras.ops.is_tensor(value) and not is_composite and not hasattr(value, "assign")


def _stored(value: Any) -> list[Any]:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype == object:
        return ["object", list(array.shape), array.ravel().tolist()]
    return [array.dtype.str if array.dtype.kind in "SU" else array.dtype.name, list(array.shape), array.tobytes()]


def _array(dtype: str, shape: list[int], data: Any) -> np.ndarray:
    return (np.array(data, object) if dtype == "object" else np.frombuffer(data, dtype).copy()).reshape(shape)
