"""Lets a model that is not being trained read its `DynamicEmbedding` tables, wherever they are, on every backend.

A layer calls back into Python for the vectors of the ids that it is given. So the ids need not be known before the
step, and may follow from other vectors, as when a model ranks the candidates that it has retrieved.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.look_ups.coding import Coded, Codes, settled
from distkeras.backends.common.look_ups.exactness import check_casts, check_floats, check_short
from distkeras.backends.common.look_ups.structure import routes
from distkeras.data.binding import Batch, Binding
from distkeras.embeddings.ids import as_ids, counted
from distkeras.embeddings.rows import Table
from distkeras.embeddings.steps import TableStep
from distkeras.errors import DataError
from distkeras.model import internals
from distkeras.model.inputs.codes import are_large, needs_codes
from distkeras.model.inspection import patched
from distkeras.model.internals import taking_ids
from distkeras.model.keyed import KeyedLayer
from distkeras.model.variables import dtype_of


@dataclass
class _Call:
    """One call of a compiled function."""

    tables: list[Table | None]  # by layer
    codes: dict[int, Codes] = field(default_factory=dict)  # by layer, if it is given any
    given: list[tuple[keras.Layer, np.ndarray]] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)  # a backend would turn them into its own


class OnDemand:
    """The tables of one model, which may have none. It leaves the model as it is."""

    def __init__(self, engine: Engine, model: keras.Model, binding: Binding) -> None:
        self.layers: list[Any] = [
            layer for layer in internals.all_layers(model) if isinstance(layer, KeyedLayer) and layer.built
        ]
        self._engine, self._model, self._binding = engine, model, binding
        self._unheld = [n for n, feed in enumerate(binding.feeds) if self.layers and needs_codes(feed.dtype)]
        self._may_cast = bool(self.layers) and routes(model, self.layers, binding) is None
        self._settled: dict[bool, Coded] = {}
        self._call = _Call([])

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Put this around all that traces or runs the model's step. A step must run inside `answering` too."""
        with ExitStack() as stack:
            if self.layers:
                stack.enter_context(taking_ids())
            for number, layer in enumerate(self.layers):
                call = partial(self._look_up, number)
                stack.enter_context(
                    patched(layer, "call", self._engine.uncompiled(call) if self._model.jit_compile else call)
                )
            yield

    @contextmanager
    def answering(self, batch: Batch) -> Iterator[Batch]:
        """Yields the batch as the backend takes it. The results of calls on that must be ready before this ends."""
        self._call = call = _Call([layer.table for layer in self.layers])
        try:
            yield (batch := self._coded(batch))
        finally:
            self._call = _Call([])
        if call.errors:
            raise call.errors[0]
        if self._may_cast:
            check_casts(batch, call.given)

    def _coded(self, batch: Batch) -> Batch:
        own = list(batch)
        for has_texts in (True, False):
            feeds = [feed for feed in self._unheld if (batch[feed].dtype == object) == has_texts]
            if not any(has_texts or are_large(as_ids(batch[feed])).any() for feed in feeds):
                continue
            if has_texts not in self._settled:
                step = TableStep(internals.uncompiled_view(self._model), "predict_step", self._binding, self.layers, ())
                with taking_ids():
                    self._settled[has_texts] = settled(self._engine, step, batch, texts=has_texts)
            coded = self._settled[has_texts]
            for feed in coded.computed:
                check_short(self._binding.feeds[feed], batch[feed])
            codes = Codes([], [as_ids(batch[feed]) for feed in coded.feeds], has_texts=has_texts)
            for feed, values in zip(coded.feeds, codes.others, strict=True):
                own[feed] = values.reshape(batch[feed].shape)
            self._call.codes |= dict.fromkeys(coded.tables, codes)
        return own

    def _look_up(self, number: int, inputs: Any) -> Any:
        if hasattr(inputs, "flat_values"):  # one of TensorFlow's ragged tensors
            return inputs.with_flat_values(self._look_up(number, inputs.flat_values))
        layer, ids = self.layers[number], inputs if ops.is_tensor(inputs) else ops.convert_to_tensor(inputs)
        result = (*ids.shape, layer.output_dim), layer.variable_dtype
        (vectors,) = self._engine.on_host(partial(self._answer, number, dtype_of(ids)), [ids], [result])
        return ops.cast(vectors, layer.compute_dtype)

    def _answer(self, number: int, dtype: str, given: Any) -> list[np.ndarray]:
        layer, given = self.layers[number], np.array(given, object if dtype == "string" else dtype)
        shape, call = (*given.shape, layer.output_dim), self._call
        if not call.tables:  # a step that the user has compiled has kept this function
            return [self._vectors(_Call([each.table for each in self.layers]), number, given).reshape(shape)]
        try:
            return [self._vectors(call, number, given).reshape(shape)]
        except Exception as error:
            call.errors.append(error)
            return [np.zeros(shape, layer.variable_dtype)]

    def _vectors(self, call: _Call, number: int, given: np.ndarray) -> np.ndarray:
        layer, table, codes = self.layers[number], call.tables[number], call.codes.get(number)
        if table is None:
            return np.zeros((given.size, layer.output_dim), layer.variable_dtype)
        call.given.append((layer, given))
        if "float" in given.dtype.name:
            check_floats(layer, given.astype(np.float64), given.dtype)
        ids = as_ids(given if codes is None else codes.ids_of(given.reshape(-1)))
        if (ids.dtype == object) != table.format.has_texts:
            kept, other = ("texts", "numbers") if table.format.has_texts else ("integers", "texts")
            raise DataError(
                f"The ids in the table of layer {layer.name!r} are {kept}, but it is given {other}. Cast the column to "
                "the type that the layer was trained with."
            )
        distinct = counted(ids).ids
        vectors = table.find(distinct, state=False).vectors.astype(layer.variable_dtype)
        if layer.mask_zero:
            vectors[distinct == (b"" if table.format.has_texts else 0)] = 0
        return vectors[np.searchsorted(distinct, ids)]
