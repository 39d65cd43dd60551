"""Combines the workers' gradients where a step hands them to an optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.arrays import aligned_zeros, slices
from distkeras.backends.common.embeddings import BoundTable
from distkeras.backends.common.engine import Engine, Spec, as_rows, unflattened
from distkeras.backends.common.split.host import Host
from distkeras.backends.protocols import Collectives, SparseGradient, Team
from distkeras.embeddings.gradients import folded
from distkeras.errors import ModelError
from distkeras.model.inspection import patched
from distkeras.model.layout import FlatLayout, ModelLayout, read_variables, write_variables
from distkeras.model.optimizers.traits import intercepted, moment_of, state_variables
from distkeras.model.step import Split
from distkeras.model.variables import as_array

_NONE, _SPARSE, _DENSE = range(3)  # the kinds of gradient. Where workers differ, the highest counts
_FUSE_FROM = 50_000  # weights in a slice; XLA's one pass over them then repays its compile time


@dataclass(frozen=True)
class Context:
    """What the exchanges of all a replica's optimizers have in common."""

    engine: Engine
    host: Host
    layout: ModelLayout
    split: Split
    team: Team
    may_differ: bool  # whether a weight may have a gradient on one worker, and none on another
    tables: Sequence[BoundTable]
    owns_rows: bool  # see `SplitReplica`

    def kinds(self, site: str, gradients: Sequence[Any]) -> tuple[str | None, list[int]]:
        """The kind of each combined gradient, and the site at which the workers have yet to meet."""
        own = [_NONE if each is None else _SPARSE if isinstance(each, list) else _DENSE for each in gradients]
        return (None, self.host.agree(site, own)) if self.may_differ else (site, own)


def in_pieces(engine: Engine, gradients: Sequence[Any]) -> list[Any]:
    """The gradients, with a list of its pieces in place of each sparse one."""
    return [each if isinstance(each, list) else engine.sparse_pieces(each) or each for each in gradients]


class WholeExchange:
    """Every worker gets the combined gradient and applies all of it, except to table rows that others own."""

    def __init__(self, context: Context, index: int) -> None:
        self._context, self._index = context, index
        self._optimizer, self._variables = context.layout.parts.optimizers[index]
        self._places = {id(variable): place for place, variable in enumerate(context.layout.writable)}
        self._tables = {id(table.layer.embeddings): number for number, table in enumerate(context.tables)}
        if not self._optimizer.built:
            self._optimizer.build(self._variables)

    def exchanging(self, factor: Any) -> AbstractContextManager[None]:
        """Inside, the optimizer applies the sum over the workers of `factor` times the gradients. None stands for 1."""
        return intercepted(self._optimizer, self._variables, partial(self._combined, factor))

    def _combined(self, factor: Any, gradients: list[Any], variables: list[Any]) -> list[Any]:
        engine, places = self._context.engine, [self._places.get(id(variable), -1) for variable in variables]
        gradients = in_pieces(engine, gradients)
        site, kinds = self._context.kinds(f"optimizer {self._index} {places}", gradients)
        dense = [i for i, kind in enumerate(kinds) if kind == _DENSE and id(variables[i]) not in self._tables]
        scales = [i for i in dense if getattr(variables[i], "overwrite_with_gradient", False)]  # of float8 layers
        summed, sparse = (
            [i for i in dense if i not in scales],
            [i for i, kind in enumerate(kinds) if kind and i not in dense],
        )
        layouts = [FlatLayout([variables[i] for i in chosen]) for chosen in (summed, scales)]
        flat = [
            engine.join(layout, [_dense(engine, gradients[i], variables[i]) for i in chosen])
            for layout, chosen in zip(layouts, (summed, scales), strict=True)
        ]
        tensors, specs = [_times(flat[0], factor), flat[1]], [((each.size,), each.dtype) for each in layouts]
        embeddings: list[_Embedding] = []
        for i in sparse:
            variable, table, is_dense = variables[i], self._tables.get(id(variables[i])), kinds[i] == _DENSE
            dtype = "float64" if variable.dtype == "float64" else "float32"
            if table is not None:
                tensors.append(self._context.tables[table].spare)
            pieces = [(None, _dense(engine, gradients[i], variable))] if is_dense else gradients[i]
            for ids, rows in pieces or [(ops.zeros([0], "int64"), ops.zeros([0]))]:
                values = _times(ops.cast(ops.reshape(rows, [-1]), dtype), factor)
                tensors += [values] if is_dense else [ops.cast(ids, "int64"), values]
            shared = [(places[i], piece) in self._context.split.shared_look_ups for piece in range(len(pieces or [0]))]
            embeddings.append(_Embedding(variable.shape[0], math.prod(variable.shape[1:]), shared, table, is_dense))
            specs += [(tuple(variable.shape), dtype)] if is_dense else [((None,), "int64"), ((None,), dtype)]
        is_only_one = len(variables) == len(self._context.layout.trainable.variables) and not self._index
        exchange = partial(self._exchange, "" if is_only_one else f"{self._index}.{places[0]}:", embeddings)
        arrived, combined = self._context.host.ask(site, exchange, tensors, specs), [None] * len(variables)
        for layout, chosen, values in zip(layouts, (summed, scales), arrived, strict=False):
            for i, part in zip(chosen, unflattened(layout, values), strict=True):
                combined[i] = part
        rest = iter(arrived[2:])
        for i, embedding in zip(sparse, embeddings, strict=True):
            ids, rows = None if embedding.is_dense else next(rest), as_rows(next(rest), variables[i])
            combined[i] = rows if ids is None else engine.sparse(variables[i], ids, rows)
        return combined

    def _exchange(
        self, name: str, embeddings: Sequence[_Embedding], peers: Collectives, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        dense, scales, rest = *arrays[:2], iter(arrays[2:])
        results = [peers.all_reduce(name, dense) if len(dense) else dense]
        results.append(peers.merge("max", scales) if len(scales) else scales)
        if not embeddings:
            return results
        own, lengths, rooms = zip(*(embedding.joined(peers, rest) for embedding in embeddings), strict=True)
        tables = {i: each.table for i, each in enumerate(embeddings) if each.table is not None}
        owned = tables if self._context.owns_rows else {}
        others = [i for i in range(len(own)) if i not in owned]
        found = peers.embeddings([own[i] for i in others], [lengths[i] for i in others], moment_of(self._optimizer))
        if owned:
            found += peers.hand_in(list(owned.values()), [own[i] for i in owned])
        combined = dict(zip([*others, *owned], found, strict=True))
        for i, embedding in enumerate(embeddings):
            ids, rows = combined[i]
            results += [_summed(ids, rows, rooms[i])] if embedding.is_dense else [ids, rows.reshape(-1)]
        return results


@dataclass(frozen=True)
class _Embedding:
    """A variable whose gradient travels as indices and rows: a table, or one whose gradient is sparse."""

    length: int  # unless it is a table
    width: int
    shared: Sequence[bool]  # for each piece, whether it is of a look-up that belongs to the batch and not to a row
    table: int | None
    is_dense: bool  # whether the step has a dense gradient for it, and wants one back

    def joined(self, peers: Collectives, arrays: Iterator[np.ndarray]) -> tuple[SparseGradient, int, int]:
        """Take its gradient from `arrays`. Shared pieces are added up before any squaring.

        Also returns how many rows it has, and for how many a dense gradient has room.
        """
        length, pieces = self.length if self.table is None else int(next(arrays)), []
        if self.is_dense:
            rows, count = next(arrays).reshape(-1, self.width), length if peers.rows[peers.rank] else 0
            return (np.arange(count), rows[:count]), length, len(rows)
        for is_shared in self.shared:
            piece = next(arrays), next(arrays).reshape(-1, self.width)
            pieces.append(peers.shared_look_up(piece) if is_shared else piece)
        ids, rows = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True))
        if self.table is not None and (is_spare := ids == length).any():
            ids, rows = ids[~is_spare], rows[~is_spare]
        return (ids, rows) if peers.rows[peers.rank] else (ids[:0], rows[:0]), length, length


class SlicedExchange:
    """Each worker applies the optimizer to one slice of the flat weights, and holds only that slice's state.

    The slice has a variable of its own. If anything but the optimizer changes the weights, it `reloads` in each step.
    """

    def __init__(self, context: Context, index: int, *, reloads: bool, fused: bool) -> None:
        self._context, self._index, self._reloads = context, index, reloads or context.team.compresses
        self._optimizer, variables = context.layout.parts.optimizers[index]
        self._layout = FlatLayout(variables)
        self._spans = slices(self._layout.size, context.team.workers)
        self._spec: Spec = (self._spans[0].stop,), self._layout.dtype
        self.slice = keras.Variable("zeros", shape=self._spec[0], dtype=variables[0].dtype, name="slice")
        self._optimizer.build([self.slice])
        self._prefix = "" if self._optimizer is context.layout.model.optimizer else f"{index}:"
        self._apply, self._stateless_apply = self._optimizer.apply, self._optimizer.stateless_apply
        self._is_inside = False
        self._step_slice = lambda gradient: self._apply([gradient], [self.slice])
        if not (fused or context.may_differ) and self._spans[0].stop >= _FUSE_FROM:
            self._step_slice = context.engine.jitted(self._step_slice)

    @contextmanager
    def exchanging(self, factor: Any) -> Iterator[None]:
        """See `WholeExchange`."""
        with (
            patched(self._optimizer, "apply", partial(self._stateful, factor)),
            patched(self._optimizer, "stateless_apply", partial(self._stateless, factor)),
        ):
            yield

    def set_weights(self, rank: int, weights: np.ndarray) -> None:
        if not self._reloads:  # then the optimizer has all the weights, and the model has no table
            self.slice.assign(self._own(rank, weights).astype(self.slice.dtype))

    def state(self, rank: int) -> dict[str, np.ndarray]:
        own, state = self._spans[rank], read_variables(self._state())
        return {key: value[: own.stop - own.start] if key.endswith("/") else value for key, value in state.items()}

    def set_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        variables, values = self._state(), dict(state)
        places = self._context.layout.applied_by(self._prefix)
        for key in variables:
            if f"{key}{places[0]}" in state:
                values[key] = self._own(rank, self._layout.join([state[f"{key}{place}"] for place in places]))
        write_variables(variables, values)

    def _state(self) -> dict[str, keras.Variable]:
        variables = state_variables(self._optimizer, [self.slice])
        return {self._prefix + key.replace("/0", "/"): variable for key, variable in variables.items()}

    def _own(self, rank: int, flat: np.ndarray) -> np.ndarray:
        """A worker's slice, padded. Slices of one length need one graph, which workers in a process can share."""
        own, padded = flat[self._spans[rank]], aligned_zeros(self._spans[0].stop, flat.dtype)
        padded[: len(own)] = own
        return padded

    def _stateful(self, factor: Any, grads: Any, trainable_variables: Any = None) -> None:
        engine, known = self._context.engine, self._layout.variables
        if self._is_inside:
            return self._apply(grads, trainable_variables)
        given = dict(zip(map(id, known if trainable_variables is None else trainable_variables), grads, strict=True))

        def step(own: Any, gradient: Any) -> Any:
            if own is not None:
                engine.assign(self.slice, own)
            self._step_slice(gradient)
            return self.slice.value

        gradients = [given.get(id(variable)) for variable in known]
        engine.load(self._layout, self._stepped(factor, gradients, [each.value for each in known], step))

    def _stateless(self, factor: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        state = list(optimizer_variables)

        def step(own: Any, gradient: Any) -> Any:
            self._is_inside = True
            try:
                [new], state[:] = self._stateless_apply(state, [gradient], [self.slice.value if own is None else own])
            finally:
                self._is_inside = False
            if own is None:
                self.slice.assign(new)
            return new

        return unflattened(self._layout, self._stepped(factor, list(grads), list(trainable_variables), step)), state

    def _stepped(self, factor: Any, gradients: list[Any], weights: list[Any], step: Callable[[Any, Any], Any]) -> Any:
        """The new flat weights. `step` takes this worker's slice of the weights, if it reloads, and of the gradient."""
        context, layout, name = self._context, self._layout, self._prefix
        gradients = in_pieces(context.engine, gradients)
        site, kinds = context.kinds(f"optimizer {self._index}", gradients)
        if not context.may_differ and set(kinds) != {_DENSE}:
            raise ModelError("An optimizer can step slices only if every weight has a dense gradient.")
        dense = map(partial(_dense, context.engine), gradients, layout.variables)
        sent = [_times(context.engine.join(layout, list(dense)), factor)]
        if self._reloads:
            sent.append(context.engine.join(layout, weights))

        def scatter(peers: Collectives, gradient: np.ndarray, *flat: np.ndarray) -> list[np.ndarray]:
            return [peers.reduce_scatter(name, gradient), *(self._own(peers.rank, each) for each in flat)]

        gradient, *own = context.host.ask(site, scatter, sent, [self._spec] * len(sent))
        with self._leaving_alone([kind == _NONE for kind in kinds], own) as restored:
            new = step(ops.cast(own[0], self.slice.dtype) if own else None, ops.cast(gradient, self.slice.dtype))
        new = ops.cast(restored(new), layout.dtype)
        # Under compression the change travels, as a rounded weight would lose a small step.
        [flat] = context.host.ask(
            None,
            lambda peers, array: [peers.all_gather(name, array, layout.size)],
            [new - own[0] if context.team.compresses else new],
            [((layout.size,), layout.dtype)],
        )
        return sent[1] + flat if context.team.compresses else flat

    @contextmanager
    def _leaving_alone(self, idle: Sequence[bool], own: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
        """Undo the step for weights that no worker has a gradient for, as `fit` leaves them and their state alone."""
        if not any(idle):
            yield lambda new: new
            return
        flags = np.repeat(np.array(idle, self._layout.dtype), [span.stop - span.start for span in self._layout.spans])
        [mask] = self._context.host.ask(None, lambda peers: [self._own(peers.rank, flags)], [], [self._spec])
        variables = [self.slice, *(each for key, each in self._state().items() if key.endswith("/"))]
        before = [as_array(each).copy() for each in (own[0] if own else self.slice, *variables[1:])]
        yield lambda _: self.slice.value
        for variable, old in zip(variables, before, strict=True):
            variable.assign(np.where(as_array(mask) > 0, old, as_array(variable)))


def _summed(ids: np.ndarray, rows: np.ndarray, length: int) -> np.ndarray:
    """The dense form of a sparse gradient."""
    dense, (ids, sums) = np.zeros((length, rows.shape[1]), rows.dtype), folded(ids, rows, "sum")
    dense[ids] = sums
    return dense


def _dense(engine: Engine, gradient: Any, variable: Any) -> Any:
    if gradient is None:
        return ops.zeros(tuple(variable.shape), variable.dtype)
    if isinstance(gradient, list):
        return sum(ops.convert_to_tensor(engine.sparse(variable, *piece)) for piece in gradient)
    return gradient


def _times(values: Any, factor: Any) -> Any:
    return values if factor is None else values * ops.cast(factor, values.dtype)
