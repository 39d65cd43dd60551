"""The tables of the driver's copy: writes them to segments for the workers, and reads the workers' segments back."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import keras
import numpy as np
from msgspec.structs import replace

from distkeras.driver.callbacks.watch import digest
from distkeras.driver.planning import Prepared
from distkeras.driver.run_folder import RunFolder
from distkeras.driver.table_keeper import TableKeeper
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.ids import hashed
from distkeras.embeddings.rows import BLOCK_BYTES, Rows, Table, conformed
from distkeras.embeddings.versions import Version
from distkeras.errors import DistKerasError, ModelError
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array
from distkeras.protocol.tables import StoredTable, TableSpec


class TableMirror(ABC):
    """One table of the copy. It is told of each newer state, but reads one only when its variables are to be used."""

    variables: list[keras.Variable]  # of which every use of the table uses one

    def __init__(self, spec: TableSpec, layer: Any, layout: ModelLayout, folder: RunFolder) -> None:
        self.spec, self._layer, self._layout, self._folder = spec, layer, layout, folder
        self._latest: TableFiles | None = None  # None while the copy's own table is all that there is
        self._loaded: StoredTable | None = None  # what the variables hold, unless a callback has changed them
        self._before_use: Any = None  # their fingerprint, from a callback's use until `take_change`

    def follow(self, stored: StoredTable) -> None:
        """Note that this is the table now, whatever the variables hold."""
        if self._before_use is not None:
            self._loaded = self._before_use = None
        self._latest = self._pinned(TableFiles(stored))

    def load(self) -> None:
        """Bring the variables up to date."""
        if self._latest is not None and self._latest.stored != self._loaded:
            before, self._loaded = self._loaded, None  # in case it is cut short
            self._load(self._latest.stored, before)
            self._loaded = self._latest.stored

    def use(self) -> None:
        """Call this before a callback reads or writes one of the variables."""
        if self._before_use is None:
            self.load()
            self._before_use = self._fingerprint()

    def check(self) -> None:  # noqa: B027
        """Raise if a callback has made a change that the rows cannot follow."""

    def take_change(self) -> bool:
        """Whether callbacks have changed the table since the last call. What the variables hold is then the table."""
        before, self._before_use = self._before_use, None
        if before is None or before == self._fingerprint():
            return False
        self._latest = self._loaded = None
        return True

    def stored(self) -> StoredTable:
        """The table in segments, which are written if only the copy has it."""
        if self._latest is None:
            self._loaded = self._folder.saving(partial(self._write, self._kept_state()))
            self._latest = self._pinned(TableFiles(self._loaded))
        return self._latest.stored

    def close(self) -> None:
        """Give the copy the latest table, in a form that outlasts the run."""
        self.load()

    def _kept_state(self) -> dict[str, keras.Variable]:
        """The optimizer's state that the table goes on with. An optimizer that has taken no step has none."""
        own = [
            optimizer
            for optimizer, variables in self._layout.parts.optimizers
            if any(each is self._layer.embeddings for each in variables)
        ]
        if not any(as_array(step_counter(leaf)) for leaf in leaf_optimizers(*own)):
            return {}
        return {
            name: each for name, each in self._layout.row_state(self._layer).items() if name in self.spec.format.state
        }

    def _pinned(self, table: TableFiles) -> TableFiles:
        self._folder.pin(table.stored, holder=table)
        return table

    @abstractmethod
    def _fingerprint(self) -> object: ...

    @abstractmethod
    def _load(self, stored: StoredTable, before: StoredTable | None) -> None:
        """Put `stored` in the variables, which hold `before` if that is given."""

    @abstractmethod
    def _write(self, state: dict[str, keras.Variable]) -> StoredTable:
        """Store what the variables hold, with that part of the optimizer's state."""


class PlainMirror(TableMirror):
    """An `Embedding`, whose rows and state are whole in the copy's variables."""

    def __init__(self, spec: TableSpec, layer: Any, layout: ModelLayout, folder: RunFolder) -> None:
        super().__init__(spec, layer, layout, folder)
        self._state = layout.row_state(layer)
        self.variables = [layer.embeddings, *self._state.values()]

    def _fingerprint(self) -> object:
        return [digest(variable) for variable in self.variables]

    def _load(self, stored: StoredTable, before: StoredTable | None) -> None:
        places = {1 + place: self._state[name] for place, name in enumerate(stored.format.state) if name in self._state}
        places[0] = self._layer.embeddings
        if before and before.format == stored.format and before.segments == stored.segments[: len(before.segments)]:
            stored = replace(stored, segments=stored.segments[len(before.segments) :])
            arrays = {place: np.array(variable.numpy()) for place, variable in places.items()}
        else:
            arrays = {place: np.zeros(variable.shape, variable.dtype) for place, variable in places.items()}
        for block in TableFiles(stored).blocks():
            for place, array in arrays.items():
                array[block.ids] = block.values[:, place]
        for place, variable in places.items():
            variable.assign(arrays.pop(place))

    def _write(self, state: dict[str, keras.Variable]) -> StoredTable:
        form = replace(self.spec.format, state=tuple(state))
        arrays = [variable.numpy() for variable in (self._layer.embeddings, *state.values())]
        segment = self._folder.write(form, _in_hash_order(arrays, form.dtype, max(BLOCK_BYTES // form.row_bytes, 1)))
        return StoredTable(self.spec.format, (segment,), self.spec.first_state)


class DynamicMirror(TableMirror):
    """A `DynamicEmbedding`. During the run it reads its rows from the segments, so the driver holds none."""

    def __init__(
        self, spec: TableSpec, layer: Any, layout: ModelLayout, folder: RunFolder, keeper: TableKeeper
    ) -> None:
        super().__init__(spec, layer, layout, folder)
        self.variables, self._keeper = [layer.version, layer.embeddings], keeper
        self.versions = WeakSet[Version]()  # those that are in the run's segments, and that something still names
        self._resumed: set[bytes] = set()  # names that come with the stand-in of an earlier process

    def version_of(self, name: bytes, stored: StoredTable) -> Version:
        """Make a checkpoint's table known by the name that it had."""
        self.versions.add(version := Version(name, self._readable(stored)))
        self._resumed.add(name)
        return version

    def follow(self, stored: StoredTable) -> None:
        """A frozen table stays in its folder when a run is resumed, since the driver may have no room for it."""
        if self.spec.trains or not self._is_own_folder(stored):
            super().follow(stored)

    def use(self) -> None:
        if self._before_use is None:
            self._stand_in = digest(self._layer.embeddings)
        super().use()

    def check(self) -> None:
        if self._before_use is None:
            return
        try:
            has_rows = self._layer.table is not None
        except ModelError:  # as when a callback has averaged weights
            self._loaded = self._before_use = None
            raise
        is_same = self._fingerprint() == self._before_use and self._before_use not in self._resumed
        if has_rows and is_same and digest(self._layer.embeddings) != self._stand_in:
            raise DistKerasError(
                f"A callback changed the weight `embeddings` of {self._layer.name!r}, which only stands for the rows "
                "of a DynamicEmbedding, so no row would follow. Leave that layer out, or give it a table with "
                "`set_weights` or `load_weights`."
            )

    def close(self) -> None:
        self.load()
        if len(self.versions) > 1:
            gc.collect()  # or a model that a callback has dropped would leave a folder
        own, kept = self._layer.version.numpy().tobytes(), dict[bytes, Table]()
        for version in sorted(self.versions, key=lambda each: each.name != own):
            if version.name not in kept:
                kept[version.name] = self._keeper.kept(self.spec, cast(TableFiles, version.table))
            version.table = kept[version.name]
        if own in kept:  # a table in memory is named by its rows, so equal runs give equal weights
            self._layer.set_table(kept[own])
        elif (files := self._own_files()) is not None:
            self._layer.set_table(self._keeper.untrained(self.spec, files))

    def _own_files(self) -> TableFiles | None:
        version = self._layer.version.numpy().version
        return version.table if version and isinstance(version.table, TableFiles) else None

    def _is_own_folder(self, stored: StoredTable) -> bool:
        """Whether the layer has those very segments, in a table folder that is still there."""
        if (files := self._own_files()) is None or files.location is None:
            return False
        own, other = ([segment.name for segment in each.segments] for each in (files.stored, stored))
        return own == other and self._folder.is_intact(files.stored)

    def _fingerprint(self) -> object:
        return self._layer.version.numpy().tobytes()

    def _load(self, stored: StoredTable, before: StoredTable | None) -> None:
        self._layer.set_table(self._readable(stored))
        self.versions.add(self._layer.version.numpy().version)

    def _readable(self, stored: StoredTable) -> TableFiles:
        """The table without the state that only this run's update rule has."""
        stored = replace(stored, format=self.spec.format, first_state=self.spec.first_state)
        return self._pinned(self._keeper.shown(self.spec, stored))

    def _write(self, state: dict[str, keras.Variable]) -> StoredTable:
        spec, table = self.spec, self._layer.table
        if table is None:
            return StoredTable(spec.format, (), spec.first_state)
        kept = tuple(name for name in table.format.state if name in state)
        if isinstance(table, TableFiles):
            table.check()
            self._keeper.check_room([(spec, table.stored)])
            segments = table.stored.segments
            if not spec.trains or all(set(each.format.state) <= set(kept) for each in segments):
                return StoredTable(spec.format, segments, spec.first_state)
        narrow = replace(spec, format=replace(spec.format, state=kept), first_state=(0.0,) * len(kept))
        read = table.format if kept else replace(table.format, state=())
        blocks = (conformed(block, read, narrow) for block in table.blocks(state=bool(kept)))
        return StoredTable(spec.format, (self._folder.write(narrow.format, blocks),), spec.first_state)


def mirrors_of(prepared: Prepared, folder: RunFolder, keeper: TableKeeper) -> list[TableMirror]:
    layout = prepared.layout
    return [
        DynamicMirror(spec, layer, layout, folder, keeper)
        if spec.size is None
        else PlainMirror(spec, layer, layout, folder)
        for spec, layer in zip(prepared.plan.tables, layout.table_layers, strict=True)
    ]


def _in_hash_order(arrays: Sequence[np.ndarray], dtype: str, length: int) -> Iterator[Rows]:
    """Yield the rows of an `Embedding` and of its state, that many at a time."""
    order = np.argsort(hashed(np.arange(len(arrays[0]), dtype=np.int64)))
    for first in range(0, len(order), length):
        ids = order[first : first + length].astype(np.int64, copy=False)
        values = np.stack([array.take(ids, 0) for array in arrays], axis=1).astype(dtype, copy=False)
        yield Rows(ids, np.zeros(len(ids), np.int64), np.ones(len(ids), bool), values)
