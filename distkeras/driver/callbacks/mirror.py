"""The driver's copy of the model: fetches its values when they are needed, and finds what callbacks have changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.driver.callbacks.table_mirror import TableMirror
from distkeras.driver.callbacks.watch import Watch
from distkeras.driver.planning import Prepared
from distkeras.errors import DistKerasError
from distkeras.model.optimizers.traits import learning_rates
from distkeras.model.variables import as_array, assign
from distkeras.protocol.commands import GiveSmallValues, Restore, SetHeld, SetRates
from distkeras.protocol.snapshots import ModelState
from distkeras.protocol.tables import StoredTable
from distkeras.replication.clone import write_copy
from distkeras.replication.trial_step import is_identical

_SMALL = 1024  # numbers


class Mirror:
    """Once the workers have trained, the copy is stale until something `need`s one of its variables.

    The small variables that callbacks tend to use in every step are fetched without the weights: an optimizer's count
    of steps, or a factor that a loss holds. A table's rows are read only when that table is used.
    """

    def __init__(
        self,
        prepared: Prepared,
        tables: Sequence[TableMirror],
        fetch_model: Callable[[], ModelState],
        fetch_tables: Callable[[], list[StoredTable]],
        fetch_small: Callable[[GiveSmallValues], list[np.ndarray | None]],
        *,
        has_callbacks: bool,
    ) -> None:
        self._layout = layout = prepared.layout
        self.tables = tables
        self._fetch_model, self._fetch_tables, self._fetch_small = fetch_model, fetch_tables, fetch_small
        self._watch = Watch(prepared) if has_callbacks else None
        self._has_one_optimizer = prepared.plan.scheme.combines
        self._rates: list[float | None] | None = None
        self._is_current = True
        self.is_whole = True  # whether the tables are current too
        self._agreed: ModelState | None = None  # what the workers have, if the copy has been loaded
        self._agreed_small: list[np.ndarray] | None = None  # the same, if only the small variables have

        optimizer, self._first_held = layout.optimizer_variables(), len(layout.counters)
        state = getattr(prepared.plan.scheme, "state", None)  # what workers that step apart merge with their weights
        merged = {each.start for each in state.variables if each.part == "counters"} if state else set()
        held = {place: each for place, each in enumerate(layout.parts.held) if self._first_held + place not in merged}
        keys = [key for key, variable in optimizer.items() if "#" in key and not len(variable.shape)]
        self._places = [place for place, variable in held.items() if math.prod(variable.shape) <= _SMALL]
        self._question = GiveSmallValues([self._first_held + place for place in self._places], keys)
        self._small = [*(held[place] for place in self._places), *(optimizer[key] for key in keys)]
        trained = [*layout.writable, *optimizer.values()]
        self._loaders: dict[int, Callable[[], None]] = {id(each): self._load_weights for each in trained}
        self._loaders |= {id(each): self._load_small for each in self._small}
        self._loaders |= {id(each): partial(self._use, table) for table in tables for each in table.variables}
        of_tables = [variable for table in tables for variable in table.variables]
        self.variables = [*trained, *of_tables, *(self._watch.variables if self._watch else ())]

    def expire(self) -> None:
        """Note that the workers have trained on."""
        self._is_current = self.is_whole = False
        self._agreed = self._agreed_small = None

    def need(self, variable: Any) -> None:
        """Bring a variable up to date, before a callback reads or writes it."""
        if self._watch:
            self._watch.suspect(variable)
        if load := self._loaders.get(id(variable)):
            load()

    def load(self) -> None:
        """Bring the whole copy up to date. A table's variables follow when they are used, or when it is closed."""
        self._load_weights()
        if not self.is_whole:
            self._follow(self._fetch_tables())

    def load_with_rows(self) -> None:
        """The same at once for the tables' variables, for a reader whose use of them will not be noticed."""
        self.load()
        for table in self.tables:
            table.load()

    def write(self, state: ModelState) -> None:
        """Give the copy a model that the driver has kept."""
        write_copy(self._layout, state)
        self._follow(state.tables)

    def first_tables(self) -> list[StoredTable]:
        """The tables that the workers begin with."""
        self.check()
        for table in self.tables:
            table.take_change()
        return [table.stored() for table in self.tables]

    def agree(self) -> None:
        """Note that the workers have what the copy has."""
        if self._watch:
            self._agreed, self._agreed_small = self._layout.read(), None

    def check(self) -> None:
        """Raise if a callback has made a change that cannot reach the workers."""
        if self._watch and (complaint := self._watch.complaint()):
            raise DistKerasError(complaint)
        for table in self.tables:
            table.check()

    def changes(self) -> Iterator[SetRates | SetHeld | Restore]:
        """The commands that bring the workers up to date.

        Where each worker has an optimizer of its own, a `Restore` has only the part of its state that has changed.
        """
        self.check()
        rates, self._rates = self._rates, learning_rates(*self._layout.optimizers)
        if self._rates != rates:
            yield SetRates(self._rates)
        if assigned := self._small_changes():
            if max(assigned) < len(self._places):
                self._agreed_small = list(map(as_array, self._small))
                yield SetHeld({self._places[index]: value for index, value in assigned.items()})
            else:  # an optimizer's state travels only with the model
                self._load_weights()
        if self._agreed is None:
            return
        before, now, first = self._agreed, self._layout.read(), self._first_held
        self._agreed = now
        pairs = enumerate(zip(before.counters[first:], now.counters[first:], strict=True))
        if held := {place: value for place, (old, value) in pairs if not is_identical(old, value)}:
            yield SetHeld(held)
        optimizer = {k: v for k, v in now.optimizer.items() if not is_identical(v, before.optimizer[k])}
        old, new = ([state.trainable, state.moving, *state.counters[:first]] for state in (before, now))
        changed = [table for table in self.tables if table.take_change()]
        if optimizer or changed or not all(map(is_identical, old, new)):
            self.load()
            now = replace(now, tables=[table.stored() for table in self.tables])
            yield Restore(now if optimizer and self._has_one_optimizer else replace(now, optimizer=optimizer))

    def _follow(self, tables: Sequence[StoredTable]) -> None:
        """A frozen table stays the layer's own, which has the optimizer's state and may be in a folder."""
        for table, stored in zip(self.tables, tables, strict=True):
            if table.spec.trains:
                table.follow(stored)
        self.is_whole = True

    def _use(self, table: TableMirror) -> None:
        self.load()
        table.use()

    def _load_weights(self) -> None:
        """What a callback has already assigned to a small variable stays."""
        if self._is_current:
            return
        state, assigned = self._fetch_model(), self._small_changes()
        write_copy(self._layout, state)
        self._is_current = True
        if len(state.tables) == len(self.tables):  # else they cost enough to be fetched by themselves
            self._follow(state.tables)
        self.agree()
        for index, value in assigned.items():
            assign(self._small[index], value)

    def _load_small(self) -> None:
        if self._is_current or self._agreed_small is not None:
            return
        for variable, value in zip(self._small, self._fetch_small(self._question), strict=True):
            if value is not None:
                assign(variable, value)
        self._agreed_small = list(map(as_array, self._small))

    def _small_changes(self) -> dict[int, np.ndarray]:
        """What callbacks have assigned to the small variables, by index, since those alone were loaded."""
        if self._agreed_small is None:
            return {}
        pairs = enumerate(zip(self._agreed_small, map(as_array, self._small), strict=True))
        return {index: value for index, (old, value) in pairs if not is_identical(old, value)}
