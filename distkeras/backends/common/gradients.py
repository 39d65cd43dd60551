"""The replica of AllReduce: gradients in one compiled call, the optimizer in another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.arrays import slices
from distkeras.backends.common.engine import Compiled, Engine, Spec, Touched, as_rows, unflattened
from distkeras.backends.common.losses import LossTerms
from distkeras.backends.common.replica import BaseReplica, refuse_write
from distkeras.backends.protocols import Gradient, Portion
from distkeras.data.binding import Batch, Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import RowSet
from distkeras.model import internals
from distkeras.model.inspection import patched
from distkeras.model.layout import FlatLayout, read_variables, write_variables
from distkeras.model.optimizers.traits import intercepted, is_element_wise, moment_of, state_variables
from distkeras.model.step import StepParts
from distkeras.model.variables import distinct

_FUSE_FROM = 50_000  # weights in a slice; XLA's one pass over them then repays its compile time


class SplitReplica(BaseReplica):
    """Implements `protocols.GradientReplica`. It takes Keras's own step up to where that applies the optimizer.

    Where a backend branches freely, a weight that has no gradient for the example's rows is *optional*: a flag after
    the dense gradients says whether it has one. If no worker's has, it stays as it is, as in `fit`.
    """

    def __init__(self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding, workers: int) -> None:
        super().__init__(engine, model, parts, binding)
        self._workers, self.optimizer = workers, model.optimizer
        self.terms = LossTerms(model, self._wide)
        compiled = partial(engine.compiled, eager=self._eager)
        if workers > 1:
            self._measure = compiled(self._divisors, self._batch_specs, self._touched(applies=False), xla=False)
            self._rehearse(self._measure)
        weights = model.trainable_weights
        self.sliced = is_element_wise(self.optimizer, weights) and not (parts.tables or self._rates_differ)
        self.moment = moment_of(self.optimizer)
        if not self.sliced:
            self.optimizer.build(weights)  # before tracing, which reads its loss scale
        self._dense: FlatLayout | None = None  # the first step sorts the weights by the kind of their gradient
        self._sparse: list[keras.Variable] = []  # the tables first
        self._optional: list[keras.Variable] = []
        specs = [*self._weights.specs, ((None,), self._wide), *self._batch_specs]
        self._gradient = compiled(self._gradient_of, specs, self._touched(applies=False), xla=model.jit_compile)
        self._rehearse(self._gradient, *self._first_weights(), np.ones(len(self.terms.divisors) + 1, self._wide))
        self.lengths = [weight.shape[0] for weight in self._sparse[len(parts.tables) :]]
        self.measures = self.terms.need_measuring
        self.warnings = self.terms.warnings() if workers > 1 else []
        if self.sliced and (self._optional or len(self._dense_layout.variables) < len(weights)):
            self.sliced = False
            self.optimizer.build(weights)
        elif self.sliced:
            length = slices(self.layout.trainable.size, workers)[0].stop
            self._slice = keras.Variable("zeros", shape=(length,), dtype=weights[0].dtype, name="slice")
            self.optimizer.build([self._slice])

    def divisors(self, batch: Batch | None) -> np.ndarray:
        return self._measure(*batch)[0].astype(np.float64) if batch else np.zeros(len(self.terms.divisors))

    def gradient(
        self, weights: np.ndarray, rows: RowSet, batch: Batch, portion: Portion
    ) -> tuple[Gradient, np.ndarray, float]:
        factors = self.terms.factors(portion.rows, portion.divisors, portion.all_divisors)
        scales = np.array([*factors, portion.rows], self._wide)
        metrics, loss, *gradient = self._gradient(rows.take(weights), *rows.ids, scales, *batch)
        return self._unpacked(*gradient), self._metric_state(metrics), float(loss)

    def no_gradient(self) -> Gradient:
        return self._unpacked(*(np.zeros(shape[0] or 0, dtype) for shape, dtype in self._gradient_specs()))

    def apply(self, weights: np.ndarray, gradient: Gradient) -> None:
        rows = self.no_rows.with_ids([ids for ids, _ in gradient.tables])
        sparse = (array.reshape(-1) for pair in (*gradient.tables, *gradient.embeddings) for array in pair)
        rows.put(weights, self._apply_whole(rows.take(weights), *rows.ids, gradient.dense, *sparse)[0])

    def apply_slice(self, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._apply_slice(weights, gradient)[0].astype(weights.dtype, copy=False)

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        own = slices(self.layout.trainable.size, self._workers)[rank]
        state = read_variables(self._slice_variables())
        return {key: value[: own.stop - own.start] if key.endswith("/") else value for key, value in state.items()}

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        layout, variables = self.layout.trainable, self._slice_variables()
        own, values = slices(layout.size, self._workers)[rank], dict(state)
        for key in variables:
            if f"{key}0" in state:
                whole = layout.join([state[f"{key}{i}"] for i in range(len(layout.variables))])
                # Slices of one length need one graph, which the simulator shares among all its workers.
                values[key] = np.pad(whole[own], (0, self._slice.shape[0] - len(whole[own])))
        write_variables(variables, values)

    def _try_step(self, weights: np.ndarray, chunk: Chunk) -> None:
        batch = chunk.arrays
        divisors = self.divisors(batch) if self.measures and self._workers > 1 else None
        gradient = self.gradient(weights, self.select([batch]), batch, Portion(1.0, divisors, divisors))[0]
        if self.sliced:
            self.apply_slice(*(np.zeros(self._slice.shape, weights.dtype) for _ in range(2)))
        else:
            self.apply(weights, gradient)

    def _slice_variables(self) -> dict[str, keras.Variable]:
        variables = state_variables(self.optimizer, [self._slice])
        return {key.replace("/0", "/"): variable for key, variable in variables.items()}

    @property
    def _dense_layout(self) -> FlatLayout:
        assert self._dense is not None
        return self._dense

    def _divisors(self, *batch: Any) -> list[Any]:
        with internals.as_global_generator(self._generator):
            return [self.terms.measure(self.engine.nested(self.binding, batch))]

    def _gradient_of(self, *arguments: Any) -> list[Any]:
        variables, scale_loss = self.layout.trainable.variables, self.optimizer.scale_loss
        gradients: dict[int, Any] = {}
        factors, *batch = self._begin(arguments)[1]
        with (
            self.terms.scaled(factors, factors[-1]),
            internals.noticing_assignments(variables, refuse_write),
            patched(self.optimizer, "scale_loss", lambda loss: scale_loss(loss * ops.cast(factors[-1], loss.dtype))),
            intercepted(
                self.optimizer, variables, lambda found, of: gradients.update(zip(map(id, of), found, strict=True))
            ),
        ):
            loss = self._step("train_step", *batch)
        return [self.engine.join(self._metrics), loss, *self._packed(gradients)]

    def _sort(self, gradients: Mapping[int, Any]) -> None:
        weights = self.layout.trainable.variables
        sparse = [weight for weight in weights if self.engine.sparse_parts(gradients[id(weight)])]
        self._sparse = distinct([*self._weights.tables, *sparse])
        without = [weight for weight in weights if gradients[id(weight)] is None]
        self._optional = without if self.engine.branches_freely else []
        left_out = set(map(id, (*self._sparse, *without))) - set(map(id, self._optional))
        self._dense = FlatLayout([each for each in weights if id(each) not in left_out], self.layout.trainable.dtype)

    def _packed(self, gradients: Mapping[int, Any]) -> list[Any]:
        if self._dense is None:
            self._sort(gradients)
        layout = self._dense_layout
        found = [gradients[id(weight)] for weight in layout.variables]
        dense = [ops.zeros(v.shape, v.dtype) if g is None else g for g, v in zip(found, layout.variables, strict=True)]
        flags = [ops.convert_to_tensor(gradients[id(weight)] is not None) for weight in self._optional]
        packed = [self.engine.join(layout, [*dense, *flags])]
        for weight in self._sparse:
            sparse = self.engine.sparse_parts(gradients[id(weight)]) or [ops.zeros([0])] * 2
            packed += [ops.cast(sparse[0], "int64"), self.engine.join(layout, [sparse[1]])]
        return packed

    def _unpacked(self, dense: np.ndarray, *sparse: np.ndarray) -> Gradient:
        pairs, tables = zip(self._sparse, sparse[::2], sparse[1::2], strict=True), len(self._weights.tables)
        found = [(ids, rows.reshape(-1, math.prod(each.shape[1:]))) for each, ids, rows in pairs]
        return Gradient(dense.astype(self.layout.trainable.dtype, copy=False), found[tables:], found[:tables])

    def _gradient_specs(self) -> list[Spec]:
        dtype = self.layout.trainable.dtype
        sparse: list[Spec] = [((None,), "int64"), ((None,), dtype)]
        return [((self._dense_layout.size + len(self._optional),), dtype), *sparse * len(self._sparse)]

    @cached_property
    def _apply_whole(self) -> Compiled:
        layout, dense_layout = self.layout.trainable, self._dense_layout

        def apply(*arguments: Any) -> list[Any]:
            ids, (dense, *sparse) = self._load(arguments)
            gradients = dict(zip(map(id, dense_layout.variables), unflattened(dense_layout, dense), strict=True))
            for place, weight in enumerate(self._optional, dense_layout.size):
                if not dense[place]:
                    del gradients[id(weight)]
            for weight, indices, values in zip(self._sparse, sparse[::2], sparse[1::2], strict=True):
                gradients[id(weight)] = self.engine.sparse(weight, indices, as_rows(values, weight))
            self.engine.apply(self.optimizer, [gradients.get(id(each)) for each in layout.variables], layout.variables)
            return [self._weights.dump(ids)]

        specs = [*self._weights.specs, *self._gradient_specs()]
        return self.engine.compiled(apply, specs, self._touched(applies=True), xla=False, eager=False)

    @cached_property
    def _apply_slice(self) -> Compiled:
        variable, layout = self._slice, FlatLayout([self._slice], self.layout.trainable.dtype)

        def apply(weights: Any, gradient: Any) -> list[Any]:
            self.engine.load(layout, weights)
            self.engine.apply(self.optimizer, [ops.cast(gradient, variable.dtype)], [variable])
            return [self.engine.join(layout)]

        xla, specs = not self.fused and layout.size >= _FUSE_FROM, [((layout.size,), layout.dtype)] * 2
        touched = Touched(self.optimizer.variables, [variable, *self._own])  # a schedule may read a held variable
        return self.engine.compiled(apply, specs, touched, xla=xla, eager=False)
