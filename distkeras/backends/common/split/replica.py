"""Runs the model's own `train_step`, and calls the other workers from inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Compiled, Engine, Repeated, Spec, Touched
from distkeras.backends.common.replica import refuse_write
from distkeras.backends.common.split.device import device_of
from distkeras.backends.common.split.gathering import Gatherer, fraction_of, host_spec
from distkeras.backends.common.split.groups import PartialStep
from distkeras.backends.common.split.host import Host
from distkeras.backends.common.split.optimizers import Context, WholeExchange
from distkeras.backends.common.split.sliced import SlicedExchange
from distkeras.backends.protocols import Collectives, Team, Waiting
from distkeras.data.binding import Batch, Binding, Feed
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import Rows
from distkeras.model import internals
from distkeras.model.gathering import gathering_with
from distkeras.model.inspection import patched
from distkeras.model.layout import read_variables, write_variables
from distkeras.model.optimizers.traits import sees_whole_gradient
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, assign, distinct, dtype_of, name_of


class CollectiveReplica(PartialStep):
    """Implements `protocols.SplitReplica`, for Keras's step and for one of the user's own alike."""

    def __init__(self, engine: Engine, model: keras.Model, parts: StepParts, binding: Binding, team: Team) -> None:
        super().__init__(engine, model, parts, binding)
        split, layout, self._team = self.split, self.layout, team
        self.is_eager = self.is_eager or team.is_eager
        may_differ = engine.branches_freely or (self.is_eager and engine.trace is not None)
        may_branch = self.is_eager or may_differ or not self._scales_first
        self.is_on_gpu, (self.device, self.on_host_because) = engine.gpu is not None, device_of(engine, team)
        self._host = Host(
            engine,
            is_shared=team.is_shared,
            is_eager=self.is_eager,
            may_branch=may_branch,
            has_device=bool(self.device),
        )
        self._gatherer = Gatherer(engine, self._host, self._factor(0, 1.0) is not None, len(parts.example[0]))
        self._fraction = keras.Variable("ones", shape=(), dtype=self._wide, trainable=False, autocast=False)
        self.owns_rows = bool(self.tables) and not self._needs_all_rows()
        context = Context(engine, self._host, layout, split, team, may_differ, self._bound.tables, self.owns_rows)
        reloads = not self._scales_first or any(place < len(layout.trainable.variables) for place in split.merges)
        sliced = [] if self._rates_differ else [i for i in sorted(split.sliced) if not layout.optimizers[i].built]
        self._sliced = {index: SlicedExchange(context, index, reloads=reloads, fused=self.fused) for index in sliced}
        self._exchanges = [self._sliced.get(i) or WholeExchange(context, i) for i in range(len(parts.optimizers))]
        self._is_jitted = self.jit_compile and engine.trace is not None and self._scales_first
        self._is_jitted = self._is_jitted and not (self.is_eager or split.waits_for_peers)
        self._written = [(layout.writable[place], how) for place, how in sorted(split.merges.items())]
        needs_one_shape = split.way != "split" or any(feed.pads for feed in binding.feeds)
        self.aligns = needs_one_shape and not binding.by_shape and any(None in feed.shape for feed in binding.feeds)
        self._loops = not (self.is_eager or self.tables or binding.by_shape)  # whether the step is a `Repeated`
        needs_host = team.is_shared or self.aligns or split.waits_for_peers or self.tally.replayed  # between steps
        self.repeats = self._loops and not needs_host
        self.can_be_shared = not (self.is_eager or may_differ)
        if self.can_be_shared and not binding.by_shape:
            arguments = self._arguments(1.0, 1, parts.example, self._bound.no_rows)
            compiled = self._repeated if self._loops else self._once
            self._host.run(partial(compiled.rehearse, *arguments), None)
            self.can_be_shared = compiled.waits_freely

    def variables(self) -> list[Any]:
        touched = self._touched(applies=True)
        return distinct([*touched.kept, *self.layout.metrics.variables, *self._loss_variables(), self._fraction])

    def weights(self) -> np.ndarray:
        return self.layout.trainable.read_spilled()

    def load_weights(self, weights: np.ndarray) -> None:
        """A validation gives an empty vector for the weights that the model has already."""
        if len(weights):
            super().load_weights(weights)

    def set_weights(self, rank: int, weights: np.ndarray) -> None:
        self.layout.trainable.write(weights, self.engine.taken_over)
        for exchange in self._sliced.values():
            exchange.set_weights(rank, weights)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        return read_variables(self._whole_state())

    def set_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None:
        write_variables(self._whole_state(), state)

    def unmerged(self) -> list[tuple[str, np.ndarray]]:
        layout = self.layout
        known = {id(each) for each in (*layout.statistics(), *layout.trainable.variables, *layout.applied())}
        others = [each for place, each in enumerate(layout.writable) if place not in self.split.merges]
        return [(name_of(each), as_array(each)) for each in others if id(each) not in known]

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        return {key: value for exchange in self._sliced.values() for key, value in exchange.state(rank).items()}

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        for exchange in self._sliced.values():
            exchange.set_state(rank, state)

    def step(
        self, groups: Sequence[Batch], peers: Collectives, rows: Sequence[Rows] = (), waiting: Waiting = nullcontext
    ) -> tuple[np.ndarray, float]:
        @contextmanager
        def resuming() -> Iterator[None]:
            try:
                with waiting():
                    yield
            finally:
                self.records_metrics = records

        # Metrics that the driver replays get the combined batch on every worker, so one records them.
        self.records_metrics = records = bool(groups) if self.binding.by_shape else not peers.rank
        fraction, groups = fraction_of(peers), groups or [self.layout.parts.example]
        combined, self._bound.stands_in = sum(peers.rows), not fraction
        if self.aligns:
            with resuming():
                groups = [self._aligned(groups[0], peers)]
        if self.binding.by_shape:
            stepped, state, loss = self._host.run(partial(self._by_shape, groups, combined, rows), peers, resuming)
        else:
            arguments = self._arguments(fraction, combined, groups[0], rows)
            values, scalar, *stepped = self._host.run(partial(self._call, *arguments), peers, resuming)
            state, loss = self._metric_state(values, counts_records=records), float(scalar)
            state = self._part_of_metrics(state, fraction) if fraction else state
        self._bound.keep(rows, stepped)
        self.records_metrics, self._bound.stands_in = True, False  # for validation
        if not fraction:
            return np.concatenate([self.tally.empty(), state[len(self.tally.empty()) :] if records else []]), 0.0
        return state, loss

    def steps(self, batches: Batch, peers: Collectives) -> list[tuple[np.ndarray, float]]:
        fraction = fraction_of(peers)
        arguments = self._arguments(fraction, sum(peers.rows), batches, ())
        taken = self._host.run(partial(self._repeated, peers.rows[peers.rank], *arguments), peers)
        return [(self._part_of_metrics(self._metric_state(values), fraction), float(loss)) for values, loss in taken]

    def sent_ahead(self, batches: Batch, rows: int) -> Batch:
        return [self.engine.sent_ahead(array, rows) for array in batches]

    def warm_up(self, rows: int, *, validates: bool) -> None:
        variables = self.variables()
        before = [as_array(variable).copy() for variable in variables]
        super().warm_up(rows, validates=validates)
        for variable, value in zip(variables, before, strict=True):
            assign(variable, value)

    def _try_step(self, weights: np.ndarray, chunk: Chunk) -> None:
        if not self.binding.by_shape:
            workers = self._team.workers
            arguments = self._arguments(1 / workers, len(chunk.arrays[0]) * workers, chunk.arrays, self._bound.no_rows)
            with suppress(Exception):  # a step that gathers may fail on the empty rows that it gets without peers
                self._host.run(partial(self._call, *arguments), None)

    def _aligned(self, batch: Batch, peers: Collectives) -> Batch:
        """Pad the batch to the longest row of the combined batch. Stand-in rows are cut to that."""
        lengths = iter(peers.merge("max", np.array([n for array in batch for n in array.shape[1:]])).tolist())
        shapes = [tuple(next(lengths) for _ in array.shape[1:]) for array in batch]
        cut = [array[(slice(None), *map(slice, shape))] for array, shape in zip(batch, shapes, strict=True)]
        return list(map(Feed.padded, self.binding.feeds, cut, shapes))

    def _needs_all_rows(self) -> bool:
        """Whether every worker must hold and step all the rows that the combined batch looks up."""
        tables = {id(layer.embeddings) for layer in self.layout.table_layers}
        return (
            self.split.gathers  # its step may look up other workers' ids
            or any(id(self.layout.writable[place]) in tables for place, _ in self.split.shared_look_ups)
            or any(map(sees_whole_gradient, self.layout.optimizers))
        )

    def _arguments(self, fraction: float, combined: int, batch: Batch, rows: Sequence[Rows]) -> list[np.ndarray]:
        """Those of `_one_step`. The second has the length of the combined batch, which JAX must know."""
        [batch], tables = self._with_rows([batch], combined, rows)
        return [np.array(fraction, self._wide), np.zeros(combined, np.int32), *tables, *batch]

    def _with_rows(
        self, groups: Sequence[Batch], combined: int, rows: Sequence[Rows]
    ) -> tuple[Sequence[Batch], list[np.ndarray]]:
        batch_rows = -(-combined // self._team.workers) if self.owns_rows else combined
        return self._bound.arguments(groups, rows, trains=True, batch_rows=batch_rows)

    def _call(self, *arguments: np.ndarray) -> Sequence[np.ndarray]:
        if self._loops:
            return self._repeated(len(arguments[-1]), *arguments)[0]
        with ExitStack() as stack:
            if self._team.is_eager:  # also in what the user has marked for compiling
                stack.enter_context(self.engine.eagerly())
            if self.is_eager:
                stack.enter_context(internals.eager_float8(self.model))
            return self._once(*arguments)

    @cached_property
    def _once(self) -> Compiled:
        touched = self._touched(self._fraction, applies=True)
        return self.engine.pausing(self._one_step, self._step_specs(), touched, eager=self.is_eager)

    @cached_property
    def _repeated(self) -> Repeated:
        touched = self._touched(self._fraction, applies=True)
        return self.engine.repeated(self._one_step, self._step_specs(), touched, len(self._batch_specs))

    def _step_specs(self) -> list[Spec]:
        return [((), self._wide), ((None,), "int32"), *self._bound.training_specs, *self._batch_specs]

    def _one_step(self, fraction: Any, combined: Any, *rest: Any) -> list[Any]:
        """Inside a compiled function: returns the metrics' values, the loss, and the tables' values."""
        self.engine.assign(self._fraction, fraction)
        self._gatherer.combined = combined.shape[0] or (self.binding.rows and self.binding.rows * self._team.workers)
        self._reset_metrics()
        with self._holding(rest) as batch, self._merging_writes():
            loss = self._jitted_step(batch) if self._is_jitted else self._open_step(batch)
            stepped = self._bound.stepped()
        if not self._scales_first:
            self._host.ask("end", lambda _: [], [], [])
        return [self.engine.join(self._metrics), loss, *stepped]

    def _open_step(self, batch: Sequence[Any]) -> Any:
        """The step, with every exchange at its own place inside."""
        split, gatherer, fraction = self.split, self._gatherer, self._fraction.value + 0
        layers = internals.all_layers(self.model) if split.synchronized else []  # an eager step comes here every time
        metrics = self.layout.step_metrics() if split.gathered_metrics else []
        left_alone = self.engine.uncompiled if self.jit_compile else lambda function: function
        with ExitStack() as stack:
            stack.enter_context(self._terms.weighted(fraction, lambda _, own: self._total(own), gatherer))
            stack.enter_context(self._scaling(fraction))
            stack.enter_context(gathering_with(left_alone(gatherer.rows)))
            stack.enter_context(self._refusing_late_writes())
            for index, exchange in enumerate(self._exchanges):
                stack.enter_context(exchange.exchanging(self._factor(index, fraction)))
            for place in split.synchronized:
                stack.enter_context(internals.taking_moments(layers[place], left_alone(gatherer.moments)))
            for place in split.gathered_metrics:
                update = partial(_with_all_rows, metrics[place].update_state, gatherer)
                stack.enter_context(patched(metrics[place], "update_state", update))
            return self._step("train_step", *batch)

    def _jitted_step(self, batch: Sequence[Any]) -> Any:
        """XLA cannot call Python, so it gets the step up to the optimizer, and the exchanges come before and after."""
        totals = self._total(self._divisors_of(*batch)) if self.split.measures else ops.zeros([0])
        with self._refusing_late_writes():
            loss, gradients = self.engine.jitted(self._gradients)(self._fraction + 0, totals, *batch)
        self._apply(gradients)
        return loss

    def _by_shape(
        self, groups: Sequence[Batch], combined: int, rows: Sequence[Rows]
    ) -> tuple[list[np.ndarray], np.ndarray, float]:
        before, (groups, tables) = self._begin_groups(), self._with_rows(groups, combined, rows)
        results = self._step_by_shape(tables, groups, combined, lambda own: self._sum_on_host(own)[0])
        if self._written:
            self._end_groups(*before)
        return results

    @cached_property
    def _begin_groups(self) -> Compiled:
        return self.engine.pausing(self._sums_so_far, [], self._touched(applies=True), eager=self.is_eager)

    @cached_property
    def _sum_on_host(self) -> Compiled:
        return self.engine.pausing(
            lambda own: [self._total(own)], [((None,), self._wide)], Touched([], []), eager=self.is_eager
        )

    @cached_property
    def _end_groups(self) -> Compiled:
        def end(*before: Any) -> list[Any]:
            self._merge_writes(before)
            return []

        specs = [host_spec(variable) for variable, how in self._written if how == "sum"]
        return self.engine.pausing(end, specs, self._touched(applies=True), eager=self.is_eager)

    def _apply(self, gradients: list[Any]) -> None:
        [(optimizer, known)] = self.layout.parts.optimizers
        with self._exchanges[0].exchanging(None):
            self.engine.apply(optimizer, gradients, known)

    def _total(self, own: Any) -> Any:
        def total(peers: Collectives, array: np.ndarray) -> list[np.ndarray]:
            return [peers.merge("sum", array.reshape(-1)).reshape(array.shape)]

        return self._host.ask("divisor", total, [own], [(tuple(own.shape), self._wide)])[0]

    @contextmanager
    def _merging_writes(self) -> Iterator[None]:
        before = self._sums_so_far()
        yield
        if self._written:
            self._merge_writes(before)

    def _sums_so_far(self) -> list[Any]:
        return [ops.copy(_value(variable)) for variable, how in self._written if how == "sum"]

    def _merge_writes(self, before: Sequence[Any]) -> None:
        """Give every worker the same value of each variable that the step has written."""

        def merge(peers: Collectives, *arrays: np.ndarray) -> list[np.ndarray]:
            values, starts = list(arrays[: len(self._written)]), iter(arrays[len(self._written) :])
            for how in dict.fromkeys(how for _, how in self._written):
                chosen = [i for i, (_, own) in enumerate(self._written) if own == how]
                origins = [next(starts) if how == "sum" else np.zeros((), values[i].dtype) for i in chosen]
                changes = [np.subtract(values[i], at, dtype=float) for i, at in zip(chosen, origins, strict=True)]
                merged = peers.merge(how, np.concatenate([each.reshape(-1) for each in changes]))
                parts = np.split(merged, np.cumsum([each.size for each in changes]))
                for i, origin, part in zip(chosen, origins, parts, strict=False):
                    part = part if values[i].dtype.kind == "f" else part.round().astype(np.int64)
                    values[i] = np.asarray(origin + part.reshape(values[i].shape), values[i].dtype)
            return values

        variables = [variable for variable, _ in self._written]
        merged = self._host.ask("writes", merge, [*map(_value, variables), *before], list(map(host_spec, variables)))
        for variable, value in zip(variables, merged, strict=True):
            self.engine.assign(variable, ops.cast(value, dtype_of(variable)))

    @contextmanager
    def _refusing_late_writes(self) -> Iterator[None]:
        """A sliced optimizer would not notice if an eager layer began to write a trainable weight."""
        is_watched = self._scales_first and self._sliced and not self.can_be_shared
        written = {id(variable) for variable, _ in self._written}
        watched = [each for each in self.layout.trainable.variables if id(each) not in written] if is_watched else []
        with internals.noticing_assignments(watched, refuse_write):
            yield

    def _loss_variables(self) -> list[keras.Variable]:
        return internals.loss_tracker(self.model).variables

    def _whole_state(self) -> dict[str, keras.Variable]:
        sliced = {id(variable) for index in self._sliced for variable in self.layout.optimizers[index].variables}
        return {key: each for key, each in self.layout.optimizer_variables().items() if id(each) not in sliced}

    def _touched(self, *more: Any, applies: bool) -> Touched:
        """The weights last too, if the function `applies` the optimizers."""
        touched = super()._touched(*more, applies=applies)
        own = [variable for exchange in self._sliced.values() for variable in exchange.slices]
        return Touched([*touched.kept, *self.layout.trainable.variables, *own], touched.others) if applies else touched


def _with_all_rows(update: Callable[..., Any], gatherer: Gatherer, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = gatherer.for_metric((args, kwargs))
    with gathering_with(None):
        return update(*args, **kwargs)


def _value(variable: Any) -> Any:
    return ops.cast(ops.convert_to_tensor(variable), host_spec(variable)[1])
