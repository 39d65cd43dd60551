"""Turns records into frames and back: one frame of JSON, then the raw bytes of each array in turn.

What is read is checked against the record's annotations, and nothing is unpickled. Checkpoints are stored this way
too, so a change needs a new version in `checkpoints.format`.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np

from distkeras.arrays import raw

FRAME_BYTES = 2**24  # a longer array is sent in pieces, so that sockets can refuse any larger frame
Join = Callable[[Sequence[Any]], Any]  # makes one buffer of several
_ARRAY = "__array__"
_NUMERIC = re.compile(r"bool|(u?int|b?float|complex)\d{1,3}(_[a-z0-9]{1,12})?")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Its fields are plain values, numeric arrays and other records.

    A subclass's `rename=` keeps the names under which checkpoints store its fields.
    """


class Message(Record, frozen=True, tag=True, tag_field="kind"):
    """A record that says which it is, so it can be sent alone, or where one of several is expected."""


M = TypeVar("M", bound=Message)


def encode(message: Any, *, cuts: bool = True) -> list[Any]:
    """The frames of nested records, arrays and plain values. Large arrays are not copied.

    Unless it `cuts` them, each array is one frame, however long.
    """
    buffers: list[memoryview] = []

    def refer(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Record):
            fields = dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
            return {"kind": value.__struct_config__.tag, **fields} if isinstance(value, Message) else fields
        if not isinstance(value, np.ndarray) or not _NUMERIC.fullmatch(value.dtype.name):
            raise TypeError(f"A message cannot carry {value!r}.")
        buffers.extend(pieces(value) if cuts else [raw(value)])
        return {_ARRAY: [value.dtype.name, value.shape]}

    return [json.dumps(message, default=refer).encode(), *buffers]


def decode(frames: Sequence[Any], kind: type[M]) -> M:
    """Raises ValueError unless the frames are those of a message of that kind."""
    return msgspec.convert(from_frames(frames), kind, str_keys=True)


def from_frames(frames: Sequence[Any], join: Join = b"".join) -> dict[str, Any]:
    """A message's fields, not yet checked, of which one is its "kind". Raises ValueError for anything else."""
    rest = iter(frames[1:])

    def resolve(fields: dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        name, shape = fields[_ARRAY]
        if not _NUMERIC.fullmatch(name) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("Malformed array.")
        first = next(rest)
        more = -(-(math.prod(shape) * np.dtype(name).itemsize - len(first)) // FRAME_BYTES)
        return joined([first, *islice(rest, max(more, 0))], np.dtype(name), join).reshape(shape)

    try:
        message = json.loads(bytes(frames[0]), object_hook=resolve)
    except (TypeError, IndexError, OverflowError, RecursionError, StopIteration) as error:
        raise ValueError("Malformed message.") from error
    if not isinstance(message, dict) or not isinstance(message.get("kind"), str) or next(rest, None) is not None:
        raise ValueError("Malformed message.")
    return message


def pieces(array: np.ndarray) -> list[memoryview]:
    data = raw(array)
    return [data[start : start + FRAME_BYTES] for start in range(0, len(data) or 1, FRAME_BYTES)]


def joined(frames: Sequence[Any], dtype: np.dtype, join: Join = b"".join) -> np.ndarray:
    """The flat array whose `pieces` these are."""
    return np.frombuffer(frames[0] if len(frames) == 1 else join(frames), dtype)
