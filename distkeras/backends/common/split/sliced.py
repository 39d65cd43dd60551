"""An optimizer of which each worker applies one slice, and holds only that slice's state."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.arrays import aligned_zeros, release_spilled
from distkeras.backends.common.engine import BackwardPass, Step, unflattened
from distkeras.backends.common.split.buckets import Buckets, Pipeline
from distkeras.backends.common.split.optimizers import DENSE, NONE, Context, as_dense, in_pieces
from distkeras.errors import ModelError
from distkeras.model.inspection import patched
from distkeras.model.layout import write_variables
from distkeras.model.optimizers.internals import rate_schedule
from distkeras.model.optimizers.traits import state_variables
from distkeras.model.variables import as_array, as_view

_FUSE_FROM = 50_000  # weights in a worker's slices; XLA's one pass over them then repays its compile time


class SlicedExchange:
    """The worker's slice of each bucket is a variable, and the optimizer is built for those in place of the weights.

    If anything but the optimizer changes the weights, it `reloads` the slices in each step.
    """

    def __init__(self, context: Context, index: int, *, reloads: bool, fused: bool) -> None:
        self._context, self._index, self._reloads = context, index, reloads or context.team.compresses
        self._optimizer, variables = optimizer, _ = context.layout.parts.optimizers[index]
        self._prefix = "" if optimizer is context.layout.model.optimizer else f"{index}:"
        # With either option, `apply` also writes the state of the variables that it is not given.
        writes_all = optimizer.use_ema or optimizer.gradient_accumulation_steps
        # Each bucket calls the schedule, which may keep a variable of its own.
        may_keep_rate = context.layout.parts.held and rate_schedule(optimizer) is not None
        is_one = bool(context.team.compresses or writes_all or may_keep_rate)
        self.buckets = Buckets(self._prefix, variables, context.team.workers, is_one=is_one)
        shapes = [self.buckets.slice_spec(number)[0] for number in range(len(self.buckets.places))]
        self.slices = [keras.Variable("zeros", shape=each, dtype=variables[0].dtype, name="slice") for each in shapes]
        optimizer.build(self.slices)
        self._shared: dict[str, keras.Variable] = {}  # the state that belongs to no weight, such as the count of steps
        self._states: list[dict[str, keras.Variable]] = [{} for _ in self.slices]  # under keys such as "momentum/"
        for key, variable in state_variables(optimizer, self.slices).items():
            kind, is_of_slice, number = key.partition("/")
            (self._states[int(number)] if is_of_slice else self._shared)[self._prefix + kind + is_of_slice] = variable
        self._appliers: list[Step] = [partial(_apply_to, optimizer.apply, each) for each in self.slices]
        if not (fused or context.may_differ) and sum(spans[0].stop for spans in self.buckets.spans) >= _FUSE_FROM:
            self._appliers = list(map(context.engine.jitted, self._appliers))
        # Only Keras's own step is known to apply the gradients of one backward pass as they are, and it never reloads.
        is_plain = not (self._reloads or context.split.waits_for_peers)
        self._backward_pass = context.engine.backward_pass if is_plain and len(self.buckets.stages) > 1 else None
        self._begun: tuple[Pipeline, BackwardPass | None] | None = None

    @contextmanager
    def exchanging(self, factor: Any) -> Iterator[None]:
        """See `WholeExchange`."""
        with (
            patched(self._optimizer, "apply", partial(self._stateful, factor)),
            patched(self._optimizer, "stateless_apply", partial(self._stateless, factor)),
            ExitStack() as stack,
        ):
            if self._backward_pass:  # Keras scales the loss just before the pass
                scale, self._begun = self._optimizer.scale_loss, None
                stack.enter_context(
                    patched(self._optimizer, "scale_loss", lambda loss: self._begin(factor, stack, scale(loss)))
                )
            yield

    def set_weights(self, rank: int, weights: np.ndarray) -> None:
        if not self._reloads:  # then the optimizer has all the weights, and the model has no table
            arrays = self._context.layout.trainable.split(weights)
            own = [arrays[place] for place in self._context.layout.applied_by(self._prefix)]
            for number, variable in enumerate(self.slices):
                variable.assign(self._slice_of(own, number, rank).astype(variable.dtype, copy=False))

    def state(self, rank: int) -> dict[str, np.ndarray]:
        found = {key: as_array(variable) for key, variable in self._shared.items()}
        places = self._context.layout.applied_by(self._prefix)
        for number, state in enumerate(self._states):
            for key, variable in state.items():
                values = as_view(variable)
                found |= {f"{key}{places[i]}": values[within] for i, _, within in self._pieces(number, rank)}
        return found

    def set_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        write_variables(self._shared, state)
        places = self._context.layout.applied_by(self._prefix)
        for number, own in enumerate(self._states):
            for key, variable in own.items():
                if f"{key}{places[0]}" in state:
                    variable.assign(self._slice_of([state[f"{key}{place}"] for place in places], number, rank))

    def _pieces(self, number: int, rank: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each variable that reaches into a worker's slice of a bucket, and where the piece lies in both."""
        own = self.buckets.spans[number][rank]
        for place, span in zip(self.buckets.places[number], self.buckets.layouts[number].spans, strict=True):
            if (start := max(span.start, own.start)) < (stop := min(span.stop, own.stop)):
                yield place, slice(start - span.start, stop - span.start), slice(start - own.start, stop - own.start)

    def _slice_of(self, arrays: Sequence[np.ndarray], number: int, rank: int) -> np.ndarray:
        """A worker's padded slice of a bucket, from an array for each of the optimizer's variables."""
        padded = aligned_zeros(self.buckets.spans[number][0].stop, self.buckets.layouts[number].dtype)
        for place, piece, within in self._pieces(number, rank):
            padded[within] = arrays[place].reshape(-1)[piece]
        release_spilled()
        return padded

    def _begin(self, factor: Any, stack: ExitStack, loss: Any) -> Any:
        """Have the eager backward pass of this loss take the buckets' stages, if all workers' passes can be followed.

        A worker that takes a stage later than the others only holds them up, as the order stays the same.
        """
        assert self._backward_pass is not None
        context, buckets, variables = self._context, self.buckets, self.buckets.variables
        backward = self._backward_pass(loss, variables)
        own = backward.reached if backward else [False] * len(variables)
        is_late, *reached = context.host.agree(f"backward {self._index}", [backward is None, *own])
        if is_late:
            return loss
        step = partial(self._step, [], [not each for each in reached], [])
        pipeline = Pipeline(context.engine, context.host, buckets, None, factor, step)
        self._begun, stages = (pipeline, backward), deque(buckets.stages[:-1])

        def ready(first: int, gradients: Sequence[Any]) -> None:
            while stages and stages[0].after >= first:
                dense = list(gradients)
                for place in (place for number in stages.popleft().sends for place in buckets.places[number]):
                    dense[place] = as_dense(context.engine, gradients[place], variables[place])
                pipeline.take_stage(dense)

        if backward:  # a worker without rows has no say in the agreement
            stack.enter_context(backward.followed(ready))
        return loss

    def _stateful(self, factor: Any, grads: Any, trainable_variables: Any = None) -> None:
        known = self.buckets.variables
        given = dict(zip(map(id, known if trainable_variables is None else trainable_variables), grads, strict=True))
        gradients = [given.get(id(variable)) for variable in known]
        weights = [variable.value for variable in known] if self._reloads else []
        for number, flat in self._stepped(factor, gradients, weights):
            self._context.engine.load(self.buckets.layouts[number], flat)

    def _stateless(self, factor: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        state, weights = self._optimizer.variables, list(trainable_variables)
        with keras.StatelessScope(list(zip(state, optimizer_variables, strict=True))) as scope:
            for number, flat in self._stepped(factor, list(grads), list(weights)):
                new = unflattened(self.buckets.layouts[number], flat)
                for place, value in zip(self.buckets.places[number], new, strict=True):
                    weights[place] = value
        if not self._reloads:
            for variable in self.slices:
                variable.assign(scope.get_current_value(variable))
        return weights, list(map(scope.get_current_value, state))

    def _stepped(self, factor: Any, gradients: list[Any], weights: list[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each bucket's number and its new flat weights."""
        context, buckets = self._context, self.buckets
        if self._begun:
            (pipeline, backward), self._begun = self._begun, None
            if backward:
                backward.check(gradients)
            yield from pipeline.results(list(map(partial(as_dense, context.engine), gradients, buckets.variables)))
            return
        gradients = in_pieces(context.engine, gradients)
        site, kinds = context.kinds(f"optimizer {self._index}", gradients)
        if not context.may_differ and set(kinds) != {DENSE}:
            raise ModelError("An optimizer can step slices only if every weight has a dense gradient.")
        dense = list(map(partial(as_dense, context.engine), gradients, buckets.variables))
        step = partial(self._step, weights, [kind == NONE for kind in kinds], [])
        for number, flat in Pipeline(context.engine, context.host, buckets, site, factor, step).results(dense):
            yield number, self._joined(weights, number) + flat if context.team.compresses else flat

    def _step(self, weights: list[Any], idle: Sequence[bool], shared: list[Any], number: int, gradient: Any) -> Any:
        """Apply the optimizer to one slice. Until the last, the common state is put back to what `shared` keeps."""
        context, variable, dtype = self._context, self.slices[number], self.buckets.layouts[number].dtype
        is_last = number == len(self.slices) - 1
        if not (shared or is_last):
            shared += [ops.copy(each.value) for each in self._shared.values()]
        if self._reloads:
            old = self._own(number, self._joined(weights, number))
            context.engine.assign(variable, ops.cast(old, variable.dtype))
        with self._leaving_alone(number, idle):
            self._appliers[number](ops.cast(gradient, variable.dtype))
        if not is_last:
            for each, value in zip(self._shared.values(), shared, strict=True):
                context.engine.assign(each, value)
        new = ops.cast(variable.value, dtype)
        # Under compression the change travels, as a rounded weight would lose a small step.
        return new - old if context.team.compresses else new

    def _joined(self, weights: list[Any], number: int) -> Any:
        own = [weights[place] for place in self.buckets.places[number]]
        return self._context.engine.join(self.buckets.layouts[number], own)

    def _own(self, number: int, flat: Any) -> Any:
        """This worker's slice of a bucket. Only the host knows which worker is taking the step."""
        specs = [self.buckets.slice_spec(number)]
        return self._context.host.ask_on_device(None, lambda peers, whole: [peers.own_slice(whole)], [flat], specs)[0]

    @contextmanager
    def _leaving_alone(self, number: int, idle: Sequence[bool]) -> Iterator[None]:
        """Undo the step for weights that no worker has a gradient for, as `fit` leaves them and their state alone."""
        flags = [idle[place] for place in self.buckets.places[number]]
        if not any(flags):
            yield
            return
        layout, variables = self.buckets.layouts[number], [self.slices[number], *self._states[number].values()]
        sizes = [span.stop - span.start for span in layout.spans]
        whole = [ops.full([size], int(flag), layout.dtype) for size, flag in zip(sizes, flags, strict=True)]
        mask = self._own(number, ops.concatenate(whole)) > 0
        before = [ops.copy(variable.value) for variable in variables]
        yield
        for variable, old in zip(variables, before, strict=True):
            self._context.engine.assign(variable, ops.where(mask, old, variable.value))


def _apply_to(apply: Callable[..., Any], variable: keras.Variable, gradient: Any) -> None:
    apply([gradient], [variable])
