"""The replica of AllReduce for a step that does more than take one gradient.

It runs the model's own `train_step`. Wherever that applies an optimizer, or takes statistics that are to be those of
the combined batch, it calls back into Python, and the workers exchange their parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.arrays import Merge, aligned_copy
from distkeras.backends.common.engine import Engine, as_rows, unflattened
from distkeras.backends.common.losses import LossTerms
from distkeras.backends.common.replica import BaseReplica
from distkeras.backends.protocols import Peers, Steps
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.inspection import overrides, patched
from distkeras.model.layout import FlatLayout
from distkeras.model.optimizers.internals import built_for
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.step import OwnStep, StepParts
from distkeras.model.variables import as_array, assign


class InterceptingReplica(BaseReplica):
    """Implements `protocols.SteppingReplica`.

    A worker's loss is a mean over its own rows, so its gradient counts by its fraction of all rows. That factor comes
    after the backward pass, except in Keras's own step: there it comes first, because float8 records the size of the
    gradients on their way.
    """

    _peers: Peers

    def __init__(
        self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding, own: OwnStep, *, eager: bool
    ) -> None:
        super().__init__(engine, model, parts, binding)
        parts.build_optimizers()
        self._terms, self._runs_eagerly = LossTerms(model, self._wide), eager
        self._fraction = keras.Variable("ones", shape=(), dtype=self._wide, trainable=False, autocast=False)
        self._scales_first = not overrides(model, "train_step")
        self._failure: BaseException | None = None
        self._is_rehearsal = True
        self._written: dict[Merge, list[int]] = {}
        for place, how in sorted(own.merges.items()):
            self._written.setdefault(how, []).append(place)
        engine.synchronize(model, partial(self._merge, 0, "sum"), self._factor)

        def run(weights: Any, fraction: Any, *batch: Any) -> list[Any]:
            engine.assign(self._fraction, fraction[0])
            self._begin([weights])
            with self._exchanging():
                loss = self._step("train_step", *batch)
            return [self.engine.join(self.layout.trainable), self.engine.join(self._metrics), loss]

        specs = [*self._weights.specs, ((1,), self._wide), *self._batch_specs]
        touched = self._touched(self._fraction, applies=True)
        self._run = engine.compiled(run, specs, touched, xla=False, eager=eager or self._eager)
        if self._scales_first and not (eager or self._eager):
            state = self.optimizer_state()
            self._rehearse(self._run, self.layout.trainable.read(), np.ones(1, self._wide))
            self.set_optimizer_state(state)
            self.warnings = self._terms.warnings()
        self._is_rehearsal = False

    def step(self, weights: np.ndarray, batch: Batch | None, peers: Peers) -> Steps:
        self._peers, self._failure = peers, None
        before = self._read(self._written["sum"], weights) if "sum" in self._written else 0.0
        with ExitStack() as stack:
            if self._runs_eagerly:  # also in what the user has marked for compiling
                stack.enter_context(self.engine.eagerly())
                stack.enter_context(internals.eager_float8(self.model))
            stepped, metrics, loss = self._run(
                weights, np.array([peers.fraction], self._wide), *(batch or self.layout.parts.example)
            )
        if self._failure is not None:
            raise self._failure
        taken = self._steps(stepped, metrics, loss, 1)
        weights = aligned_copy(taken.weights) if self._written else taken.weights
        for how, places in self._written.items():
            start = before if how == "sum" else 0.0
            self._write(places, weights, start + peers.merge(0, how, self._read(places, weights) - start))
        if not batch:
            return Steps(weights, self.tally.empty(), 0.0, 1)
        return Steps(weights, taken.metrics, taken.loss, 1)

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._terms.weighted(self._fraction.value, partial(self._merge, 0, "sum")))
            for site, optimizer in enumerate(self.layout.optimizers, 1):
                stack.enter_context(intercepted(optimizer, built_for(optimizer), partial(self._combined, site)))
                if self._scales_first:
                    stack.enter_context(patched(optimizer, "scale_loss", partial(self._scaled, optimizer.scale_loss)))
            yield

    def _scaled(self, scale_loss: Callable[[Any], Any], loss: Any) -> Any:
        return scale_loss(loss * ops.cast(self._fraction.value, loss.dtype))

    def _factor(self) -> Any:
        """What a gradient is still to be multiplied by after the backward pass."""
        return ops.ones((), self._wide) if self._scales_first else ops.convert_to_tensor(self._fraction)

    def _with_peers(self, exchange: Callable[[Peers, np.ndarray], np.ndarray], values: Any) -> Any:
        """After an error the step goes on alone to its end: a backend would turn the error into one of its own."""

        def call(array: np.ndarray) -> np.ndarray:
            try:
                return array if self._is_rehearsal or self._failure else exchange(self._peers, array)
            except BaseException as error:
                self._failure = error
                return array

        return self.engine.on_host(call, ops.reshape(values, [-1]))

    def _merge(self, site: int, how: Merge, values: Any) -> Any:
        merged = self._with_peers(lambda peers, array: peers.merge(site, how, array), values)
        return ops.reshape(merged, ops.shape(values))

    def _gathered(self, site: int, values: Any) -> Any:
        return self._with_peers(lambda peers, array: peers.gather(site, array), values)

    def _combined(self, site: int, gradients: list[Any], variables: list[Any]) -> list[Any]:
        dense: dict[Merge, list[int]] = {"sum": [], "max": []}
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if sparse := self.engine.sparse_parts(gradient):
                indices = self._gathered(site, ops.cast(sparse[0], "int64"))
                values = self.engine.join(FlatLayout([variable]), [sparse[1]])
                values = self._gathered(site, values * ops.cast(self._factor(), values.dtype))
                gradients[index] = self.engine.sparse(variable, indices, as_rows(values, variable))
            elif gradient is not None:  # a float8 layer's are new values of its state
                dense["max" if getattr(variable, "overwrite_with_gradient", False) else "sum"].append(index)
        for how, places in dense.items():
            if places:
                layout = FlatLayout([variables[index] for index in places])
                values = self.engine.join(layout, [gradients[index] for index in places])
                values = values * ops.cast(self._factor(), values.dtype) if how == "sum" else values
                for index, part in zip(places, unflattened(layout, self._merge(site, how, values)), strict=True):
                    gradients[index] = part
        return gradients

    def _read(self, places: list[int], weights: np.ndarray) -> np.ndarray:
        """Read the variables at those places in `ModelLayout.writable`. The trainable ones come from `weights`."""
        spans, writable = self.layout.trainable.spans, self.layout.writable
        values = [weights[spans[place]] if place < len(spans) else as_array(writable[place]) for place in places]
        return np.concatenate([each.reshape(-1).astype(np.float64) for each in values])

    def _write(self, places: list[int], weights: np.ndarray, values: np.ndarray) -> None:
        spans, writable = self.layout.trainable.spans, self.layout.writable
        joined = FlatLayout([writable[place] for place in places])
        for place, value in zip(places, joined.split(values), strict=True):
            if place < len(spans):
                weights[spans[place]] = value.reshape(-1)
            else:
                dtype = keras.backend.standardize_dtype(writable[place].dtype)
                assign(writable[place], (value if "float" in dtype else value.round()).astype(dtype))
