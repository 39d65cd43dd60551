"""The weight that names a layer's table, so that whatever copies a model's weights also copies its tables.

A table lives for as long as such a weight names it, or an array that was read from one.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakSet

import keras
import msgspec
import numpy as np

from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import to_bytes
from distkeras.embeddings.rows import Table
from distkeras.errors import ModelError

_BYTES = 16  # of a name
_NO_TABLE = bytes(_BYTES)
saved_in_place: ContextVar[Callable[[Table], Table]] = ContextVar("saved_in_place", default=lambda table: table)


@dataclass(eq=False)
class Version:
    """A table that no longer changes, and its name. `table` may be replaced by the same rows in another place."""

    name: bytes
    table: Table

    def __post_init__(self) -> None:
        with _lock:
            _alive.add(self)

    @cached_property
    def wide_id(self) -> int | None:
        """One of its integer ids that 32 bits cannot hold, if it has any."""
        for block in self.table.blocks(state=False):
            if len(wide := block.ids[block.ids != block.ids.astype(np.int32)]):
                return int(wide[0])
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A replica is sent no rows."""
        return _find, (self.name,)


_alive: WeakSet[Version] = WeakSet()
_lock = threading.Lock()


class _Name(np.ndarray):
    """A version's name as `get_weights` gives it. It keeps the table alive, and so do its copies."""

    version: Version | None

    def __array_finalize__(self, source: Any) -> None:
        self.version = getattr(source, "version", None)

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


class VersionWeight(keras.Variable):
    """Its value is the name of a table, or zeros for none."""

    def __init__(self) -> None:
        shape = (_BYTES // 4,)
        super().__init__(keras.initializers.Zeros(), shape, "int32", trainable=False, name="version")
        self._held: Version | None = None

    def numpy(self) -> np.ndarray:
        value = np.array(super().numpy()).view(_Name)
        value.version = self._look_up(value)
        return value

    def assign(self, value: Any) -> Any:
        if isinstance(value, keras.Variable):
            value = value.numpy()
        if not isinstance(value, np.ndarray):
            return super().assign(value)
        result = super().assign(np.array(value))  # JAX would keep the array itself, and so its table
        self._held = getattr(value, "version", None)
        self._held = self._look_up(value)
        return result

    def point_at(self, table: Table | None, former: np.ndarray | None = None) -> None:
        """Name that table from now on. One that was stored keeps its name, which was this weight's `former` value."""
        value = np.zeros(self.shape, np.int32).view(_Name)
        if table is not None:
            value.version = Version(_name_of(table) if former is None else _as_name(former), table)
            value[:] = np.frombuffer(value.version.name, "<i4")
        self.assign(value)

    def to_save(self) -> tuple[np.ndarray, Table | None]:
        """The value and the table for a file. What is `saved_in_place` of the table gets a name of its own."""
        if (version := self.named(value := self.numpy())) is None:
            return np.asarray(value), None
        table = saved_in_place.get()(version.table)
        return np.frombuffer(version.name if table is version.table else _name_of(table), "<i4"), table

    def named(self, value: np.ndarray) -> Version | None:
        """What a value of this weight names."""
        if version := self._look_up(value):
            return version
        if _as_name(value) != _NO_TABLE:
            raise ModelError(
                f"The weight {self.path!r} names a table that this process does not have. The arrays of `get_weights` "
                "name a DynamicEmbedding's rows, and do not hold them, so they cannot be averaged or taken to another "
                "process. Use `model.save` or `model.save_weights`, which store the rows."
            )
        return None

    def _look_up(self, value: np.ndarray) -> Version | None:
        name, held = _as_name(value), self._held
        return held if held and held.name == name else _find(name)


def _as_name(value: np.ndarray) -> bytes:
    return np.asarray(value).astype("<i4").tobytes()


def _find(name: bytes) -> Version | None:
    with _lock:
        return next((version for version in _alive if version.name == name), None)


def _name_of(table: Table) -> bytes:
    """A table in memory is named by what it holds, so two runs that agree to the bit give equal weights."""
    digest = hashlib.sha256(msgspec.msgpack.encode(table.format))
    if isinstance(table, TableFiles):  # no two segments have one name
        digest.update(msgspec.msgpack.encode([segment.name for segment in table.stored.segments]))
    else:
        for block in table.blocks():
            for array in (to_bytes(block.ids), block.counts, block.made, block.values):
                digest.update(array.tobytes())
    return digest.digest()[:_BYTES]
