"""Records to frames and back. What is read is checked against the record's annotations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from distkeras.protocol import framing


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Its fields are plain values, numeric arrays and other records."""


class Message(Record, frozen=True, tag=True, tag_field="kind"):
    """A record that says which it is, so it can be sent alone, or where one of several is expected."""


M = TypeVar("M", bound=Message)


def encode(message: Message) -> list[Any]:
    """Large arrays are not copied."""
    return framing.encode(message, _fields)


def decode(frames: Sequence[Any], kind: type[M], join: framing.Join = b"".join) -> M:
    """Raises ValueError unless the frames are those of a message of that kind."""
    return checked(framing.decode(frames, join), kind)


def checked(fields: Any, kind: type[M]) -> M:
    return msgspec.convert(fields, kind, str_keys=True)


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, Record):
        raise TypeError(f"A message cannot carry {value!r}.")
    fields = msgspec.structs.asdict(value)
    return {"kind": value.__struct_config__.tag, **fields} if isinstance(value, Message) else fields
