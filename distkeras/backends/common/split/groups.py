"""A step whose rows run by shape: one compiled call for the gradient of each group, and one that applies their sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Compiled, Engine, Spec, as_rows
from distkeras.backends.common.replica import BaseReplica, LoopingReplica
from distkeras.backends.common.split.losses import LossTerms
from distkeras.backends.common.split.optimizers import in_pieces
from distkeras.backends.protocols import Steps
from distkeras.data.binding import Batch, Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.gradients import folded
from distkeras.embeddings.rows import Rows
from distkeras.model import internals
from distkeras.model.inspection import overrides, patched
from distkeras.model.layout import FlatLayout
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.step import Split, StepParts

Kinds = tuple[int | None, ...]  # for each weight: None if it has no gradient, 0 for a dense one, or the sparse pieces


def _kinds_of(gradients: Sequence[Any]) -> Kinds:
    return tuple(None if each is None else len(each) if isinstance(each, list) else 0 for each in gradients)


class PartialStep(BaseReplica):
    """The part of a step that needs no other rows: all but applying the one optimizer."""

    def __init__(self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding) -> None:
        super().__init__(engine, model, parts, binding)
        self.split = parts.split or Split()
        self._terms, self._scales_first = LossTerms(model, self.split, self._wide), not overrides(model, "train_step")
        self._kinds: Kinds = ()  # of the last gradient that was traced
        self._appliers: dict[Kinds, Compiled] = {}
        powers, spans = self.split.metric_powers, self.layout.metrics.spans
        self._metric_powers = np.zeros(self.layout.metrics.size)
        for place, power in powers.items():
            self._metric_powers[spans[place]] = power

    def _scaling(self, fraction: Any) -> AbstractContextManager[None]:
        """Keras's own step multiplies its loss by the fraction, since float8 records the gradients on their way."""
        if not self._scales_first:
            return nullcontext()
        optimizer, scale_loss = self.model.optimizer, self.model.optimizer.scale_loss
        return patched(optimizer, "scale_loss", lambda loss: scale_loss(loss * ops.cast(fraction, loss.dtype)))

    def _factor(self, index: int, fraction: Any) -> Any:
        """What that optimizer's gradients are still to be multiplied by after the backward pass. None stands for 1."""
        power = 0 if self._scales_first else self.split.step_powers.get(index, 1)
        return fraction**power if power else None

    def _part_of_metrics(self, state: np.ndarray, fraction: float) -> np.ndarray:
        """From the state after a step on some rows, what those rows add to the combined batch's."""
        if not self.split.metric_powers:
            return state
        state, start, sums = state.copy(), self.tally.empty(), np.flatnonzero(self.tally.sums)
        state[sums] = start[sums] + (state[sums] - start[sums]) * fraction ** self._metric_powers[sums]
        return state

    def _gradients(self, fraction: Any, totals: Any, *batch: Any) -> tuple[Any, list[Any]]:
        """Inside a compiled function: take the step without applying the optimizer. Returns its loss and gradients."""
        [(optimizer, known)], found = self.layout.parts.optimizers, dict[int, Any]()

        def keep(gradients: list[Any], variables: list[Any]) -> None:
            found.update(zip(map(id, variables), in_pieces(self.engine, gradients), strict=True))

        with (
            self._terms.weighted(fraction, lambda index, _: totals[index]),
            self._scaling(fraction),
            intercepted(optimizer, known, keep),
        ):
            loss = self._step("train_step", *batch)
        return loss, [found.get(id(variable)) for variable in known]

    def _divisors_of(self, *batch: Any) -> Any:
        with internals.as_global_generator(self._generator):
            return self._terms.divisors(self.engine.nested(self.binding, batch))

    def _apply(self, gradients: list[Any]) -> None:
        """Inside a compiled function: apply the sum of the groups' gradients."""
        raise NotImplementedError

    def _step_by_shape(
        self,
        tables: Sequence[np.ndarray],
        groups: Sequence[Batch],
        combined: int,
        total: Callable[[np.ndarray], np.ndarray],
    ) -> tuple[list[np.ndarray], np.ndarray, float]:
        """Step on groups that are part of `combined` rows. `total` adds the losses' divisors up over all who have some.

        Returns the tables' values, the metrics' state, and the loss.
        """
        totals = np.zeros(0)
        if self.split.measures:
            totals = total(np.sum([self._measure(*tables, *group)[0] for group in groups], axis=0))
        rows, summed, states, loss = sum(len(group[0]) for group in groups), None, [], 0.0
        for group in groups:
            fraction = len(group[0]) / combined
            scales = np.array([fraction, *totals], self._wide)
            metrics, own_loss, *arrays = self._gradient(*tables, scales, *group)
            own = self._unpacked(arrays)
            summed = own if summed is None else list(map(self._added, range(len(own)), summed, own))
            states.append(self._part_of_metrics(self._metric_state(metrics), fraction))
            loss += float(own_loss) * len(group[0]) / rows
        assert summed is not None
        kinds = _kinds_of(summed)
        flat = [array for array in keras.tree.flatten(summed) if array is not None]
        return self._applier(kinds)(*tables, *flat), self.tally.merged(states), loss

    @cached_property
    def _measure(self) -> Compiled:
        def measure(*arguments: Any) -> list[Any]:
            with self._holding(arguments) as batch:
                return [self._divisors_of(*batch)]

        specs = [*self._bound.training_specs, *self._batch_specs]
        return self.engine.compiled(measure, specs, self._touched(applies=False), xla=False, eager=self.is_eager)

    @cached_property
    def _gradient(self) -> Compiled:
        def gradient(*arguments: Any) -> list[Any]:
            with self._holding(arguments) as (scales, *batch):
                self._reset_metrics()
                loss, gradients = self._gradients(scales[0], scales[1:], *batch)
            factor, flat = self._factor(0, scales[0]), []
            self._kinds = _kinds_of(gradients)
            for found, variable in zip(gradients, self.layout.parts.optimizers[0][1], strict=True):
                layout = FlatLayout([variable])
                for ids, values in found if isinstance(found, list) else [] if found is None else [(None, found)]:
                    values = self.engine.join(layout, [values])
                    values = values if factor is None else values * ops.cast(factor, values.dtype)
                    flat += [values] if ids is None else [ops.cast(ids, "int64"), values]
            return [self.engine.join(self._metrics), loss, *flat]

        specs = [*self._bound.training_specs, ((None,), self._wide), *self._batch_specs]
        return self.engine.compiled(gradient, specs, self._touched(applies=False), xla=False, eager=self.is_eager)

    def _unpacked(self, arrays: Sequence[Any], kinds: Kinds | None = None) -> list[Any]:
        rest = iter(arrays)
        return [
            [(next(rest), next(rest)) for _ in range(kind)] if kind else None if kind is None else next(rest)
            for kind in kinds or self._kinds
        ]

    def _added(self, number: int, first: Any, second: Any) -> Any:
        variable = self.layout.parts.optimizers[0][1][number]
        if first is None or second is None:
            return second if first is None else first
        if not isinstance(first, list):
            return np.maximum(first, second) if getattr(variable, "overwrite_with_gradient", False) else first + second
        place = next(place for place, each in enumerate(self.layout.writable) if each is variable)
        pieces = []
        for piece, pair in enumerate(zip_longest(first, second)):
            ids, rows = (reduce(np.append, parts) for parts in zip(*filter(None, pair), strict=True))
            if (place, piece) in self.split.shared_look_ups:  # such as positions, of which a longer row has more
                ids, rows = folded(ids, rows.reshape(len(ids), -1), "sum")
            pieces.append((ids, rows.reshape(-1)))
        return pieces

    def _applier(self, kinds: Kinds) -> Compiled:
        known = self.layout.parts.optimizers[0][1]

        def shaped(gradient: Any, variable: Any) -> Any:
            if isinstance(gradient, list):
                return [(ids, as_rows(rows, variable)) for ids, rows in gradient]
            shape = [-1 if length is None else length for length in variable.shape]
            return gradient if gradient is None else ops.cast(ops.reshape(gradient, shape), variable.dtype)

        def apply(*arguments: Any) -> list[Any]:
            with self._holding(arguments) as flat:
                self._apply(list(map(shaped, self._unpacked(flat, kinds), known)))
                return self._bound.stepped()

        if kinds not in self._appliers:
            specs = self._bound.training_specs
            for kind, variable in zip(kinds, known, strict=True):
                values: Spec = (None,), FlatLayout([variable]).dtype
                specs += [((None,), "int64"), values] * kind if kind else [] if kind is None else [values]
            self._appliers[kinds] = self.engine.pausing(apply, specs, self._touched(applies=True), eager=self.is_eager)
        return self._appliers[kinds]


class GroupingReplica(PartialStep, LoopingReplica):
    """Implements `protocols.LocalReplica` for a model whose rows run by shape."""

    def train(
        self, chunk: Chunk, rows: Sequence[Rows] = (), start: np.ndarray | None = None, reads: bool = False
    ) -> Steps:
        if not chunk.groups:
            return super().train(chunk, rows, start, reads)
        if start is not None:
            self.load_weights(start)
        combined, (groups, tables) = int(chunk.bounds[-1]), self._bound.arguments(chunk.groups, rows, trains=True)
        stepped, metrics, loss = self._step_by_shape(tables, groups, combined, lambda own: own)
        self._bound.keep(rows, stepped)
        return Steps(metrics, loss, 1, self._weights.read() if reads else ())

    def _apply(self, gradients: list[Any]) -> None:
        [(optimizer, known)] = self.layout.parts.optimizers
        for number, (gradient, variable) in enumerate(zip(gradients, known, strict=True)):
            if isinstance(gradient, list):
                gradients[number] = self.engine.sparse(variable, *map(ops.concatenate, zip(*gradient, strict=True)))
        self.engine.apply(optimizer, gradients, known)
