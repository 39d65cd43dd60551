"""A worker's compiled copy of the model: what all kinds share, and the kind that takes local steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.embeddings import BoundTables
from distkeras.backends.common.engine import Compiled, Engine, Spec, Touched, batch_specs
from distkeras.backends.common.metric_updates import UpdateRecorder
from distkeras.backends.common.weights import HeldWeights
from distkeras.backends.protocols import Steps
from distkeras.data.binding import Batch, Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.data.partitioning import derive_seed
from distkeras.embeddings.eligibility import embedding_layers
from distkeras.embeddings.ids import LookUp
from distkeras.embeddings.rows import Rows
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inspection import overrides, patched
from distkeras.model.layout import FlatLayout, ModelLayout, read_variables, write_variables
from distkeras.model.optimizers import traits
from distkeras.model.optimizers.lr_scaling import ScaledRate
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, assign, distinct, is_seed
from distkeras.protocol.tables import TableSpec

_Source = tuple[Callable[..., list[Any]], list[Spec], Touched]  # what an engine compiles


class BaseReplica:
    """Implements `protocols.Replica`, which documents the methods."""

    def __init__(self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding) -> None:
        self.engine, self.model, self.binding, self.layout = engine, model, binding, ModelLayout(model, parts)
        self.fused, self.is_eager = engine.prepare(model, parts, binding), engine.is_eager(model)
        self.scaled_rate: ScaledRate | None = None
        if parts.scale:
            embeddings = [self.layout.trainable.variables[place] for place in embedding_layers(self.layout)]
            embeddings += [layer.embeddings for layer in self.layout.table_layers]
            self.scaled_rate = parts.scale(model, self.layout.optimizers, embeddings)
        self._rates_differ = bool(self.scaled_rate and self.scaled_rate.embeddings_apart)
        self.tally = self.layout.tally
        self.records_metrics = True  # whether the updates of `tally.replayed` are recorded at present
        self._updates = UpdateRecorder(engine, parts.metric_rules.replays, lambda: self.records_metrics)
        self._generator = keras.random.SeedGenerator(0)  # for what draws without a seed
        known = {id(weight) for weight in model.weights}
        seeds = [variable for variable in model.variables if id(variable) not in known and is_seed(variable)]
        self._seeds = [*seeds, *parts.seeds, self._generator.state]
        moving = [*self.layout.moving.variables, *self.layout.counters]
        self._own = [*moving, *seeds, self._generator.state, *parts.held, *parts.seeds]  # the order of checkpoints
        self._wide = "float64" if self.layout.trainable.dtype == "float64" else engine.wide
        self._metrics = FlatLayout(self.layout.metrics.variables, self._wide)
        self._weights = HeldWeights(engine, self.layout.trainable.without_tables(), eager=self.is_eager)
        self.tables: Sequence[TableSpec] = parts.tables
        self._bound = BoundTables(engine, model, parts.tables, binding, self._row_states(), self.layout.optimizers)
        self._batch_specs = batch_specs(binding)
        self.jit_compile = bool(model.jit_compile)  # after the engine and the tables, which may change it

    def variables(self) -> list[Any]:
        return distinct([*self._own, *self._optimizer_variables(), *self._weights.layout.variables])

    def look_ups(self, batches: Sequence[Batch], method: str) -> list[LookUp]:
        return self._bound.look_ups.of(batches, method) if self.tables else []

    def own_values(self) -> list[np.ndarray]:
        return list(map(as_array, self._own))

    def set_own_values(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._own, values, strict=False):  # a checkpoint may lack the last
            assign(variable, value)

    def reseed(self, seed: int, rank: int) -> None:
        for index, variable in enumerate(self._seeds):
            variable.assign(np.array([derive_seed(seed, rank, index), 0]))

    def load_weights(self, weights: np.ndarray) -> None:
        self._weights.load(weights)

    def moving(self) -> np.ndarray:
        return self.layout.moving.read()

    def set_moving(self, values: np.ndarray) -> None:
        self.layout.moving.write(values)

    def set_learning_rates(self, rates: Sequence[float | None]) -> None:
        traits.set_learning_rates(self.layout.optimizers, rates)

    def place_rate(self, steps: range, epoch_steps: int) -> None:
        assert self.scaled_rate is not None
        self.scaled_rate.place(steps, epoch_steps)

    def counters(self) -> list[np.ndarray]:
        return self.layout.read_counters()

    def set_counters(self, values: Sequence[np.ndarray]) -> None:
        self.layout.write_counters(values)

    def set_held(self, values: Mapping[int, np.ndarray]) -> None:
        for place, value in values.items():
            assign(self.layout.parts.held[place], value)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return read_variables(self.layout.optimizer_variables())

    def set_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None:
        write_variables(self.layout.optimizer_variables(), state)

    def skip_steps(self, steps: int) -> None:
        for key, variable in self.layout.optimizer_variables().items():
            if key.rpartition(":")[2].startswith("iteration#"):
                variable.assign(max(int(variable.numpy()) + steps, 0))

    def evaluate(
        self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk], rows: Sequence[Rows] = ()
    ) -> np.ndarray:
        own = self.moving()
        self.set_moving(moving)
        self.load_weights(weights)
        states = [state for chunk in chunks for state in self._evaluated(chunk, rows)]
        self.set_moving(own)
        return self.tally.merged(states)

    def warm_up(self, rows: int, *, validates: bool) -> None:
        """Call what is compiled, on a batch of that size, and put all state back. First calls are slow."""
        own, state, weights = self.own_values(), self.optimizer_state(), self.layout.trainable.read()
        batch = [array.take(range(rows), 0, mode="wrap") for array in self.layout.parts.example]
        chunk = Chunk(batch, np.array([0, rows], np.int32))
        if validates:
            self.evaluate(weights, self.moving(), [chunk], self._bound.no_rows)
        self._try_step(weights, chunk)
        self.set_own_values(own)
        self.set_optimizer_state(state)

    def _try_step(self, weights: np.ndarray, chunk: Chunk) -> None:
        """Take a training step to warm up, if that can be done without the other workers."""

    def _row_states(self) -> list[list[keras.Variable]]:
        """Build the optimizers that step a table, and return each table's variables in them."""
        tables = {id(layer.embeddings) for layer in self.layout.table_layers}
        for optimizer, variables in self.layout.parts.optimizers:
            if not optimizer.built and tables & set(map(id, variables)):
                optimizer.build(variables)
        states = map(self.layout.row_state, self.layout.table_layers)
        return [
            [state[name] for name in spec.format.state] if state else []
            for spec, state in zip(self.layout.parts.tables, states, strict=True)
        ]

    def _evaluated(self, chunk: Chunk, rows: Sequence[Rows]) -> Iterator[np.ndarray]:
        """Yield the state of the metrics after each compiled call on a part of the chunk."""
        [arrays], tables = self._bound.arguments([chunk.arrays], rows)
        for _, piece in self.engine.pieces(self.model, replace(chunk, arrays=arrays)):
            yield self._metric_state(self._evaluate(*tables, *piece)[0])

    @cached_property
    def _evaluate(self) -> Compiled:
        return self.engine.compiled(*self._loop("test_step", training=False), xla=False, eager=self.is_eager)

    def _optimizer_variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.layout.optimizers for variable in optimizer.variables]

    def _touched(self, *more: Any, applies: bool) -> Touched:
        """The variables that a step touches. `applies` says whether it changes the optimizers and the weights."""
        own, state, weights = self._own, self._optimizer_variables(), self._weights.layout.variables
        layout, tracker = self.layout, internals.loss_tracker(self.model)
        others = [*layout.trainable.variables, *layout.frozen, *layout.metrics.variables, *tracker.variables, *more]
        return Touched([*own, *state, *weights], others) if applies else Touched(own, [*others, *state])

    def _loop(self, method: str, *, training: bool) -> _Source:
        """The function that runs `model.<method>` over the batches of a piece."""
        plain, touched = partial(self._step, method), self._touched(applies=training)
        step = self.engine.jitted(plain) if self.model.jit_compile else plain

        def loop(*arguments: Any) -> list[Any]:
            self._reset_metrics()
            with self._holding(arguments) as piece:
                count, loss = self.engine.loop(step, piece, touched, stops=training)
            metrics = self.engine.join(self._metrics)
            return [metrics, loss, count] if training else [metrics]

        return loop, [*self._bound.specs, ((None,), "int32"), *self._batch_specs], touched

    def _step(self, method: str, *batch: Any) -> Any:
        """One step, which returns the mean loss so far."""
        tracker, rows = internals.loss_tracker(self.model), ops.shape(batch[0])[0]
        before = tracker.count + 0 if overrides(self.model, method) else None
        frozen = self.layout.frozen if method == "train_step" else []
        with (
            internals.noticing_assignments(frozen, refuse_write),
            internals.as_global_generator(self._generator),
            self._logging_only_the_loss(method),
            internals.weighing_outputs(self.model, rows),
            self.layout.parts.around() if method == "train_step" else nullcontext(),
        ):
            logs = self.engine.step(self.model, method, self.engine.nested(self.binding, batch))
        self._updates.end_batch(rows)
        logs = logs if isinstance(logs, Mapping) else {}
        for mean in self.layout.parts.logged:
            if mean.name in logs:
                mean.update_state(_mean(logs[mean.name]), rows)
        if "loss" not in logs:  # zero, unless a loss by another name is not finite
            return 0 * sum((_mean(logs[name]) for name in logs if "loss" in name), ops.zeros((), "float32"))
        loss = _mean(logs["loss"])
        if before is not None:  # it may report a loss without tracking it
            tracker.update_state(loss, ops.where(before == tracker.count.value, rows, 0))
            if any(metric is tracker for metric in self.model.metrics):
                return ops.cast(tracker.result(), "float32")
        return loss

    def _logging_only_the_loss(self, method: str) -> AbstractContextManager[None]:
        """The driver computes the metrics from their sums, so a step need not, unless the user's code looks at them."""
        model, tracker = self.model, internals.loss_tracker(self.model)
        is_seen = any(overrides(model, name) for name in (method, "compute_metrics", "get_metrics_result"))
        if is_seen or self.layout.parts.logged or not any(metric is tracker for metric in model.metrics):
            return nullcontext()
        return patched(model, "get_metrics_result", lambda: {"loss": tracker.result()})

    @contextmanager
    def _holding(self, arguments: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Inside a compiled function: the tables hold the rows of the first arguments. Yields the others."""
        count = len(self._bound.specs)
        with self._bound.holding(arguments[:count]):
            yield arguments[count:]

    def _reset_metrics(self) -> None:
        """Inside a compiled function: put the metrics in the state of no rows."""
        with self._updates.beginning():
            self.model.reset_metrics()
        for mean in self.layout.parts.logged:
            mean.reset_state()

    def _metric_state(self, values: np.ndarray, *, counts_records: bool = True) -> np.ndarray:
        """The state that travels, from the `values` of `_metrics` that a compiled call has returned.

        It has the updates that the call has recorded. If not `counts_records`, those stay for another worker that
        shares this replica, until a call that records begins.
        """
        values = values.astype(np.float64, copy=False)
        return self._updates.appended_to(values) if counts_records else values


class LoopingReplica(BaseReplica):
    """Implements `protocols.LocalReplica`, with as many steps in each compiled call as the backend allows."""

    def __init__(self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding) -> None:
        super().__init__(engine, model, parts, binding)
        parts.build_optimizers()
        source = self._step_on_rows() if self.tables else self._loop("train_step", training=True)
        self._train = self._weights.training(*source)
        if not self.tables:
            engine.warm_up(partial(self._train, None, False), binding)  # before the clock starts

    def weights(self) -> np.ndarray:
        return self._weights.layout.join(self._weights.read())

    def train(
        self, chunk: Chunk, rows: Sequence[Rows] = (), start: np.ndarray | None = None, reads: bool = False
    ) -> Steps:
        if self.tables:
            [batch], tables = self._bound.arguments([chunk.arrays], rows, trains=True)
            (values, scalar, *stepped), weights = self._train(start, reads, *tables, *batch)
            self._bound.keep(rows, stepped)
            return Steps(self._metric_state(values), float(scalar), 1, weights)
        states, loss, steps, done, total = [], 0.0, 0, 0, int(chunk.bounds[-1])
        for length, piece in self.engine.pieces(self.model, chunk):
            done += length
            (values, scalar, count), weights = self._train(start, reads and done == total, *piece)
            states.append(self._metric_state(values))
            start, loss, steps = None, loss + float(scalar) * (length / total), steps + int(count)
            if not math.isfinite(loss):
                break
        return Steps(self.tally.merged(states), loss, steps, weights)

    def evaluate(
        self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk], rows: Sequence[Rows] = ()
    ) -> np.ndarray:
        own = self.weights()
        try:
            return super().evaluate(weights, moving, chunks, rows)
        finally:
            self.load_weights(own)

    def _try_step(self, weights: np.ndarray, chunk: Chunk) -> None:
        self.train(chunk, self._bound.no_rows, weights, True)
        self.load_weights(weights)

    def _step_on_rows(self) -> _Source:
        """The function of a single step. In a loop, an optimizer would also move the rows of the other steps."""

        def step(*arguments: Any) -> list[Any]:
            self._reset_metrics()
            with self._holding(arguments) as batch:
                loss = self._step("train_step", *batch)
                return [self.engine.join(self._metrics), loss, *self._bound.stepped()]

        return step, [*self._bound.training_specs, *self._batch_specs], self._touched(applies=True)


def refuse_write(weight: keras.Variable) -> None:
    raise ModelError(
        f"The model may write its weight {weight.path!r}, but did not do so in a first step, so the run is not set up "
        "to follow that. Write it in every step, if only with its own value, or keep it in a layer of your own as a "
        "weight that is not trainable."
    )


def _mean(value: Any) -> Any:
    value = ops.cast(ops.convert_to_tensor(value), "float32")
    return value if value.ndim == 0 else ops.mean(value)
