"""How the weights go into a compiled call, and come out: gathered, with the ids of the tables' rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from keras import ops

from distkeras.backends.common.engine import Engine, Spec, as_rows, shaped
from distkeras.data.binding import Batch, Binding
from distkeras.embeddings.eligibility import embedding_layers
from distkeras.embeddings.rows import RowSet, no_rows
from distkeras.errors import DataError
from distkeras.model.layout import ModelLayout


class GatheredWeights:
    """A table's variable holds whatever was last loaded into each row. A step reads only rows that its call loads."""

    def __init__(self, engine: Engine, layout: ModelLayout, binding: Binding) -> None:
        self._engine, self._layout = engine, layout.trainable
        self.nothing = no_rows(layout.trainable, layout.parts.tables)
        self.tables = [layout.trainable.variables[place] for place in layout.parts.tables]
        self.specs: list[Spec] = [((None if self.tables else self._layout.size,), self._layout.dtype)]
        self.specs += [((None,), "int64")] * len(self.tables)
        if self.tables:
            layers = embedding_layers(layout)
            self._layers = [layers[place] for place in layout.parts.tables]
            self._rows = engine.row_wise(layout, self._layers, binding)

    def select(self, batches: Iterable[Batch]) -> RowSet:
        if not self.tables or not (found := list(map(self._rows.ids_of, batches))):
            return self.nothing
        ids = list(map(np.concatenate, zip(*found, strict=True)))
        for layer, own in zip(self._layers, ids, strict=True):
            if len(outside := own[(own < 0) | (own >= layer.input_dim)]):
                given = outside[0] - layer.input_dim if outside[0] < 0 else outside[0]  # undo counting from the end
                raise DataError(
                    f"Layer {layer.name!r} is given the id {given}, but has {layer.input_dim} rows. "
                    "Raise its `input_dim`, or map the ids into that range."
                )
        return self.nothing.with_ids(ids)

    def load(self, weights: Any, *ids: Any) -> None:
        if not self.tables:
            return self._engine.load(self._layout, weights)
        start, rows = 0, self._rows_of(ids)
        for variable, span in zip(self._layout.variables, self._layout.spans, strict=True):
            if (own := rows.get(id(variable))) is None:
                stop = start + span.stop - span.start
                self._engine.assign(variable, shaped(weights[start:stop], variable))
            else:
                stop = start + ops.size(own) * variable.shape[1]
                self._rows.write(variable, own, as_rows(weights[start:stop], variable))
            start = stop

    def read_rows(self, ids: Sequence[Any]) -> list[Any]:
        """Inside a compiled function: those rows of each table."""
        return [self._rows.read(table, own) for table, own in zip(self.tables, ids, strict=True)]

    def write_rows(self, ids: Sequence[Any], rows: Sequence[Any]) -> None:
        for table, own, values in zip(self.tables, ids, rows, strict=True):
            self._rows.write(table, own, values)

    def dump(self, ids: Sequence[Any]) -> Any:
        if not self.tables:
            return self._engine.join(self._layout)
        rows, variables = self._rows_of(ids), self._layout.variables
        parts = [self._rows.read(each, rows[id(each)]) if id(each) in rows else each.value for each in variables]
        return self._engine.join(self._layout, parts)

    def _rows_of(self, ids: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(map(id, self.tables), ids, strict=True))
