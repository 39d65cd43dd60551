"""The ids that a step looks up, and its batches as the backend takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import keras
import numpy as np

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.look_ups.coding import Coded, Codes, settled
from distkeras.backends.common.look_ups.exactness import check_casts, check_floats, check_short
from distkeras.backends.common.look_ups.rehearsal import id_finder
from distkeras.backends.common.look_ups.structure import has_own_code, routes
from distkeras.data.binding import Batch, Binding
from distkeras.embeddings.ids import LookUp, as_ids, counted, no_ids
from distkeras.embeddings.steps import IdFinder, TableStep
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.inputs.codes import are_large, needs_codes
from distkeras.model.keyed import KeyedLayer
from distkeras.model.variables import distinct
from distkeras.protocol.tables import TableSpec


class LookUps:
    """Finds the ids of a model's tables. `optimizers` are those that its step applies, beside the model's own."""

    def __init__(
        self,
        engine: Engine,
        model: keras.Model,
        specs: Sequence[TableSpec],
        binding: Binding,
        optimizers: Sequence[keras.Optimizer] = (),
    ) -> None:
        every, own = internals.all_layers(model), getattr(model, "optimizer", None)
        self._engine, self._specs, self._layers = engine, specs, [every[spec.layer] for spec in specs]
        self._step = TableStep(model, "train_step", binding, self._layers, distinct(filter(None, [own, *optimizers])))
        self._routes, self._has_own_code = routes(model, self._layers, binding), has_own_code(model)
        self._is_direct: dict[str, bool] = {}  # by method: whether the routes are all there is to it
        self._finders: dict[str, IdFinder] = {}
        keyed = [table for table, layer in enumerate(self._layers) if isinstance(layer, KeyedLayer)]
        self._candidates = {  # for texts and for integers, where the backend cannot hold those
            has_texts: Coded(
                [n for n, feed in enumerate(binding.feeds) if feed.dtype in dtypes],
                [table for table in keyed if specs[table].format.has_texts == has_texts],
            )
            for has_texts, dtypes in ((True, ["string"]), (False, ["int64", "uint64"]))
            if keyed and needs_codes(dtypes[0])
        }
        self._settled: dict[bool, Coded] = {}
        if keyed:
            internals.take_ids(model)

    def of(self, batches: Sequence[Batch], method: str) -> list[LookUp]:
        """What `train_step`, `test_step` or `predict_step` looks up in each table, on all those batches."""
        found = [self._ids(batch, method) for batch in batches]
        look_ups = []
        for table, spec in enumerate(self._specs):
            parts = [part for each in found for part in each[table]] or [no_ids(spec.format.has_texts)]
            look_ups.append(self._checked(table, counted(parts[0] if len(parts) == 1 else np.concatenate(parts))))
        return look_ups

    def coded(self, batches: Sequence[Batch], ids: Sequence[np.ndarray]) -> tuple[list[Batch], list[np.ndarray]]:
        """The batches as the backend takes them, and those ids of each table as its layer will be given them."""
        return self._coded(batches, ids)[:2]

    def _coded(
        self, batches: Sequence[Batch], ids: Sequence[np.ndarray]
    ) -> tuple[list[Batch], list[np.ndarray], dict[int, Codes]]:
        """Also returns the codes of each table that is given any."""
        own_batches, own_ids, by_table = [list(batch) for batch in batches], list(ids), {}
        for has_texts in self._candidates:
            if (coded := self._to_code(has_texts, batches, ids)) is None:
                continue
            for batch, feed in product(batches, coded.computed):
                check_short(self._step.binding.feeds[feed], batch[feed])
            places = [(batch, feed) for batch in own_batches for feed in coded.feeds]
            given = [as_ids(batch[feed]) for batch, feed in places]
            codes = Codes([ids[table] for table in coded.tables], given, has_texts=has_texts)
            for (batch, feed), values in zip(places, codes.others, strict=True):
                batch[feed] = values.reshape(batch[feed].shape)
            for table, values in zip(coded.tables, codes.known, strict=True):
                own_ids[table], by_table[table] = values, codes
        return own_batches, own_ids, by_table

    def _to_code(self, has_texts: bool, batches: Sequence[Batch], ids: Sequence[np.ndarray]) -> Coded | None:
        """Integers need no codes, and so no trial, until one of them is large."""
        candidates = self._candidates[has_texts]
        if not has_texts:
            given = [as_ids(batch[feed]) for batch in batches for feed in candidates.feeds]
            if not any(are_large(each).any() for each in (*given, *(ids[table] for table in candidates.tables))):
                return None
        if not (batches and candidates.feeds):
            return candidates if has_texts and candidates.tables else None
        if has_texts not in self._settled:
            self._settled[has_texts] = settled(self._engine, self._step, batches[0], texts=has_texts)
        for table in set(self._settled[has_texts].tables) - set(candidates.tables):
            raise self._other_kind(table)
        return replace(candidates, feeds=self._settled[True].feeds) if has_texts else self._settled[False]

    def _ids(self, batch: Batch, method: str) -> list[list[np.ndarray]]:
        if self._routes is None or not self._is_direct.get(method, True):
            return self._found(batch, method)
        is_known = method in self._is_direct or not self._has_own_code
        batch = batch if is_known else self._padded(batch, method)
        direct = [[self._read(table, batch[feed]) for feed in own] for table, own in enumerate(self._routes.feeds)]
        if is_known:
            return direct
        found = self._found(batch, method)  # a loss or a Lambda may call a table too
        self._is_direct[method] = [sum(map(len, own)) for own in direct] == [sum(map(len, own)) for own in found]
        return found

    def _found(self, batch: Batch, method: str) -> list[list[np.ndarray]]:
        if method not in self._finders:
            self._finders[method] = id_finder(self._engine, replace(self._step, method=method))
        batch = self._padded(batch, method)
        (own,), _, by_table = self._coded([batch], [no_ids(spec.format.has_texts) for spec in self._specs])
        given, found = self._finders[method](own), []
        for table, calls in enumerate(given):
            if codes := by_table.get(table):
                calls = [codes.ids_of(each.reshape(-1)) if each.dtype.kind in "iu" else each for each in calls]
            found.append([self._read(table, each) for each in calls])
        keyed = [(layer, each) for layer, calls in zip(self._layers, given, strict=True) for each in calls]
        check_casts(own, [(layer, each) for layer, each in keyed if isinstance(layer, KeyedLayer)])
        return found

    def _padded(self, batch: Batch, method: str) -> Batch:
        return self._engine.padded(batch) if method == "predict_step" else batch

    def _read(self, table: int, given: np.ndarray) -> np.ndarray:
        """What `ids_as_read` makes of the values, flat."""
        layer, spec = self._layers[table], self._specs[table]
        if (given.dtype == object) != spec.format.has_texts:
            raise self._other_kind(table)
        if given.dtype.kind in "iuO":
            ids = as_ids(given)
        else:
            values = given.reshape(-1).astype(np.float64)
            if spec.size is None and given.dtype != bool:
                check_floats(layer, values, given.dtype)
            ids = np.nan_to_num(values, nan=-(2**31)).clip(-(2**62), 2**62).astype(np.int64)
        return np.where(ids < 0, ids + spec.size, ids) if spec.size and len(ids) and ids.min() < 0 else ids

    def _checked(self, table: int, look_up: LookUp) -> LookUp:
        layer, size, ids = self._layers[table], self._specs[table].size, look_up.ids
        if size is None and layer.mask_zero:
            is_real = ids != (b"" if ids.dtype == object else 0)
            return LookUp(ids[is_real], look_up.counts[is_real])
        if size is not None and len(ids) and (ids[0] < 0 or ids[-1] >= size):
            raise DataError(
                f"Layer {layer.name!r} is given the id {ids[0] - size if ids[0] < 0 else ids[-1]}, but has {size} "
                "rows. Raise its `input_dim`, or map the ids into that range."
            )
        return look_up

    def _other_kind(self, table: int) -> ModelError:
        kept, given = ("texts", "numbers") if self._specs[table].format.has_texts else ("integers", "texts")
        return ModelError(
            f"The ids in the table of layer {self._layers[table].name!r} are {kept}, but it is given {given}. Cast the "
            "column to the type that the layer was trained with."
        )
