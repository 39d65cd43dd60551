"""Gives a model's tables the rows of one compiled call, so that Keras's own step and optimizer run on just those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.arrays import aligned_zeros
from distkeras.backends.common.engine import Engine, Spec
from distkeras.backends.common.look_ups import LookUps, ids_as_read
from distkeras.data.binding import Batch, Binding
from distkeras.embeddings.rows import Rows
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.protocol.tables import TableSpec

_USUAL_ROWS = 4  # times the rows of a batch: with one id a row, what a worker looks up and what it owns fit in that


@dataclass
class BoundTable:
    """A table's layer, and the tensors that find its rows while a call is traced or runs.

    The variables have a *slot* for each of the call's rows, and after those a spare one, for the ids that have no row.
    """

    spec: TableSpec
    layer: keras.Layer
    variables: Sequence[keras.Variable]  # its weight, and then the optimizer's state as `RowFormat.state` orders it
    key_dtype: str
    keys: Any = None  # the ids as the layer is given them, ascending, and then at least one that stands for no id
    slots: Any = None  # of each key

    @property
    def spare(self) -> Any:
        return self.slots[-1]


class BoundTables:
    """Changes the layers of those tables for good.

    To train them, give the step's `optimizers`, and in `states` each table's variables in those.
    """

    def __init__(
        self,
        engine: Engine,
        model: keras.Model,
        specs: Sequence[TableSpec],
        binding: Binding,
        states: Sequence[Sequence[keras.Variable]] | None = None,
        optimizers: Sequence[keras.Optimizer] = (),
    ) -> None:
        self._resizer, self.tables = engine.resizer, list[BoundTable]()
        self.no_rows = [Rows.empty(spec.format) for spec in specs]  # for a call whose result counts for nothing
        self.stands_in = False  # whether the batches stand in for none, and so may look up ids that have no slot
        if not specs:
            return
        # Only a trace proves which ids a step looks up. In eager code, a rare branch may have escaped the trials.
        self._peek, self._has_all = engine.peek if engine.branches_freely or engine.is_eager(model) else None, False
        self.look_ups, layers = LookUps(engine, model, specs, binding, optimizers), internals.all_layers(model)
        keys = self.look_ups.coded([], [each.ids for each in self.no_rows])[1]
        for spec, own, state in zip(specs, keys, states or [()] * len(specs), strict=True):
            layer, key_dtype = layers[spec.layer], "string" if own.dtype == object else self._resizer.key_dtype()
            self.tables.append(table := BoundTable(spec, layer, [layer.embeddings, *state], key_dtype))
            for variable in table.variables:
                self._resizer.prepare(model, variable)
            look_up = partial(self._look_up, table)
            vars(layer)["call"] = engine.uncompiled(look_up) if model.jit_compile else look_up

    @property
    def specs(self) -> list[Spec]:
        """Those of the `arguments` of a call that only reads the rows."""
        return self._specs(trains=False)

    @property
    def training_specs(self) -> list[Spec]:
        return self._specs(trains=True)

    def arguments(
        self, batches: Sequence[Batch], rows: Sequence[Rows], *, trains: bool = False, batch_rows: int = 0
    ) -> tuple[Sequence[Batch], list[np.ndarray]]:
        """The batches as the backend takes them, and the arguments for `holding`.

        `batch_rows` helps to keep the shapes of the arguments the same from call to call.
        """
        if not self.tables:
            return batches, []
        self._has_all = not self.stands_in and rows is not self.no_rows
        usual = _USUAL_ROWS * (batch_rows or sum(len(batch[0]) for batch in batches))
        (batches, ids), arguments = self.look_ups.coded(batches, [each.ids for each in rows]), []
        for table, own, given in zip(self.tables, ids, rows, strict=True):
            count, order = len(own), np.argsort(own, kind="stable")
            room, arrays = self._resizer.room(count + 1, usual), len(table.variables) if trains else 1
            if table.key_dtype == "string":
                keys = np.full(room, b"", object)
            else:
                keys = np.full(room, np.iinfo(table.key_dtype).max, table.key_dtype)
            slots = np.full(room, count, np.int32)
            keys[:count], slots[:count] = own[order], np.where(given.made[order], order, count)
            values = aligned_zeros(room * arrays * table.spec.format.width, np.dtype(table.spec.format.dtype))
            values = values.reshape(room, arrays, -1)
            values[:count] = given.values[:, :arrays]
            arguments += [keys, slots, values]
        return batches, arguments

    @contextmanager
    def holding(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Inside a compiled function: the layers, and their optimizer's state if that is given, hold those rows."""
        with ExitStack() as stack:
            for number, table in enumerate(self.tables):
                table.keys, table.slots, values = arguments[3 * number : 3 * number + 3]
                for array, variable in enumerate(table.variables[: values.shape[1]]):
                    rows = ops.cast(values[:, array], variable.dtype)
                    storage = self._resizer.storage(table.layer, variable, rows)
                    stack.enter_context(internals.resized(variable, storage, rows.shape))
            yield

    def stepped(self) -> list[Any]:
        """Inside `holding`: the values of each table as they are now. See `keep`."""
        return [ops.stack([each.value for each in table.variables], 1) for table in self.tables]

    def keep(self, rows: Sequence[Rows], stepped: Sequence[np.ndarray]) -> None:
        """Write what a call has returned of `stepped` into the rows that it was given."""
        for given, values in zip(rows, stepped, strict=True):
            given.values[:, : values.shape[1]] = values[: len(given)]

    def _specs(self, *, trains: bool) -> list[Spec]:
        specs: list[Spec] = []
        for table in self.tables:
            form, arrays = table.spec.format, len(table.variables) if trains else 1
            specs += [((None,), table.key_dtype), ((None,), "int32"), ((None, arrays, form.width), form.dtype)]
        return specs

    def _look_up(self, table: BoundTable, inputs: Any) -> Any:
        if hasattr(inputs, "flat_values"):  # one of TensorFlow's ragged tensors
            return inputs.with_flat_values(self._look_up(table, inputs.flat_values))
        ids = ids_as_read(table.layer, inputs)
        flat = ops.reshape(ids if table.key_dtype == "string" else ops.cast(ids, table.key_dtype), [-1])
        places = self._resizer.search(table.keys, flat)
        is_given = self._resizer.take(table.keys, places) == flat
        if self._peek:
            self._peek(partial(self._check_given, table), [flat, is_given])
        slots = ops.reshape(ops.where(is_given, self._resizer.take(table.slots, places), table.spare), ops.shape(ids))
        rows = self._resizer.take(table.layer.embeddings.value, slots)
        if table.spec.size is None:  # the spare slot must get no gradient, which would count in a norm
            rows = ops.where(ops.expand_dims(slots != table.spare, -1), rows, ops.zeros((), rows.dtype))
        return ops.cast(rows, table.layer.compute_dtype)

    def _check_given(self, table: BoundTable, ids: np.ndarray, is_given: np.ndarray) -> None:
        others = ids[~is_given]
        if table.spec.size is None and table.layer.mask_zero:
            others = others[others.astype(bool)]
        if self._has_all and len(others):
            raise ModelError(
                f"Layer {table.spec.name!r} has looked up an id that does not follow from the batch alone, so its row "
                "was not fetched. Make such ids in `preprocess` or `augment`, and give them to the model as an input."
            )
