"""Combines the workers' gradients where a step hands them to an optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from distkeras.backends.common.embeddings import BoundTable
from distkeras.backends.common.engine import Engine, Spec, as_rows, unflattened
from distkeras.backends.common.split.buckets import Buckets, Pipeline, times
from distkeras.backends.common.split.host import Host
from distkeras.backends.protocols import Collectives, SparseGradient, Team
from distkeras.embeddings.gradients import folded
from distkeras.model.layout import FlatLayout, ModelLayout
from distkeras.model.optimizers.traits import intercepted, moment_of
from distkeras.model.step import Split

NONE, SPARSE, DENSE = range(3)  # the kinds of gradient. Where workers differ, the highest counts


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
        own = [NONE if each is None else SPARSE if isinstance(each, list) else DENSE for each in gradients]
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
        self._last_key: tuple[Any, ...] = ()
        if not self._optimizer.built:
            self._optimizer.build(self._variables)

    def exchanging(self, factor: Any) -> AbstractContextManager[None]:
        """Inside, the optimizer applies the sum over the workers of `factor` times the gradients. None stands for 1."""
        return intercepted(self._optimizer, self._variables, partial(self._combined, factor))

    def _combined(self, factor: Any, gradients: list[Any], variables: list[Any]) -> list[Any]:
        engine, places = self._context.engine, [self._places.get(id(variable), -1) for variable in variables]
        gradients = in_pieces(engine, gradients)
        site, kinds = self._context.kinds(f"optimizer {self._index} {places}", gradients)
        dense = [i for i, kind in enumerate(kinds) if kind == DENSE and id(variables[i]) not in self._tables]
        scales = [i for i in dense if getattr(variables[i], "overwrite_with_gradient", False)]  # of float8 layers
        summed, sparse = (
            [i for i in dense if i not in scales],
            [i for i, kind in enumerate(kinds) if kind and i not in dense],
        )
        combined: list[Any] = [None] * len(variables)
        if summed:
            is_only_one = len(variables) == len(self._context.layout.trainable.variables) and not self._index
            buckets = self._buckets(
                "" if is_only_one else f"{self._index}.{places[0]}:", [variables[i] for i in summed]
            )
            pipeline, site = Pipeline(engine, self._context.host, buckets, site, factor), None
            for number, flat in pipeline.results([as_dense(engine, gradients[i], variables[i]) for i in summed]):
                for place, part in zip(buckets.places[number], unflattened(buckets.layouts[number], flat), strict=True):
                    combined[summed[place]] = part
        if not (site or scales or sparse):
            return combined
        layout = FlatLayout([variables[i] for i in scales])
        tensors = [engine.join(layout, [as_dense(engine, gradients[i], variables[i]) for i in scales])]
        specs: list[Spec] = [((layout.size,), layout.dtype)]
        embeddings: list[_Embedding] = []
        for i in sparse:
            variable, table, is_dense = variables[i], self._tables.get(id(variables[i])), kinds[i] == DENSE
            dtype = "float64" if variable.dtype == "float64" else "float32"
            if table is not None:
                tensors.append(self._context.tables[table].spare)
            pieces = [(None, as_dense(engine, gradients[i], variable))] if is_dense else gradients[i]
            for ids, rows in pieces or [(ops.zeros([0], "int64"), ops.zeros([0]))]:
                values = times(ops.cast(ops.reshape(rows, [-1]), dtype), factor)
                tensors += [values] if is_dense else [ops.cast(ids, "int64"), values]
            shared = [(places[i], piece) in self._context.split.shared_look_ups for piece in range(len(pieces or [0]))]
            embeddings.append(_Embedding(variable.shape[0], math.prod(variable.shape[1:]), shared, table, is_dense))
            specs += [(tuple(variable.shape), dtype)] if is_dense else [((None,), "int64"), ((None,), dtype)]
        rest = iter(self._context.host.ask(site, partial(self._exchange, embeddings), tensors, specs))
        for i, part in zip(scales, unflattened(layout, next(rest)), strict=True):
            combined[i] = part
        for i, embedding in zip(sparse, embeddings, strict=True):
            ids, rows = None if embedding.is_dense else next(rest), as_rows(next(rest), variables[i])
            combined[i] = rows if ids is None else engine.sparse(variables[i], ids, rows)
        return combined

    def _buckets(self, name: str, variables: list[Any]) -> Buckets:
        """An eager step asks for them every time."""
        key, team = (name, *map(id, variables)), self._context.team
        if key != self._last_key:
            self._last_key, self._last_buckets = key, Buckets(name, variables, team.workers, is_one=team.compresses)
        return self._last_buckets

    def _exchange(
        self, embeddings: Sequence[_Embedding], peers: Collectives, scales: np.ndarray, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        """All but the dense gradients."""
        results, rest = [peers.merge("max", scales) if len(scales) else scales], iter(arrays)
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


def _summed(ids: np.ndarray, rows: np.ndarray, length: int) -> np.ndarray:
    """The dense form of a sparse gradient."""
    dense, (ids, sums) = np.zeros((length, rows.shape[1]), rows.dtype), folded(ids, rows, "sum")
    dense[ids] = sums
    return dense


def as_dense(engine: Engine, gradient: Any, variable: Any) -> Any:
    if gradient is None:
        return ops.zeros(tuple(variable.shape), variable.dtype)
    if isinstance(gradient, list):
        return sum(ops.convert_to_tensor(engine.sparse(variable, *piece)) for piece in gradient)
    return gradient
