"""Finds a step's ids with a trace of the step, cut down to what decides them."""

from __future__ import annotations

from functools import cached_property
from itertools import islice
from typing import Any

import keras
import tensorflow as tf

from distkeras.backends.common.engine import batch_specs
from distkeras.backends.tensorflow import compiled
from distkeras.backends.tensorflow.internals import flat_caller
from distkeras.data.binding import Batch
from distkeras.embeddings.steps import AS_A_WHOLE, NOT_KNOWN, Given, TableStep, keeping_counts
from distkeras.model import internals

_READ_ONLY = ("LookupTableFind", "LookupTableSize", "Assert")


class IdTrace:
    """Implements `steps.IdFinder`."""

    def __init__(self, step: TableStep) -> None:
        self._step, self._applies_inside = step, False
        self._given: Given = []
        specs = compiled.tensor_specs(batch_specs(step.binding))
        with internals.as_global_generator(keras.random.SeedGenerator(0)):
            self._trace = tf.compat.v1.wrap_function(self._traced, specs)
        self._batch = self._trace.inputs[: len(specs)]

    def __call__(self, batch: Batch) -> Given:
        found = iter(compiled.called(self._pruned, batch) if any(self._given) else ())
        return [list(islice(found, len(calls))) for calls in self._given]

    def obstacles(self, batch: Batch) -> list[str | None]:
        return list(map(self._obstacle, range(len(self._given))))

    @cached_property
    def _pruned(self) -> Any:
        return flat_caller(self._trace.prune(self._batch, [ids for calls in self._given for ids in calls]))

    def _traced(self, *batch: tf.Tensor) -> None:
        def note_graph() -> None:
            self._applies_inside |= tf.compat.v1.get_default_graph() is not batch[0].graph

        with self._step.noting(_random_rows, note_graph) as given, keeping_counts(self._step.model):
            getattr(self._step.model, self._step.method)(compiled.nested(self._step.binding, batch))
        self._given = [[tf.identity(ids) if _is_in(batch[0].graph, ids) else None for ids in calls] for calls in given]

    def _obstacle(self, number: int) -> str | None:
        if self._applies_inside:
            return "the step applies an optimizer inside a function, a branch or a loop"
        handle = self._step.layers[number].embeddings.value.handle
        is_used = any(handle is each and inner.consumers() for each, inner in self._trace.graph.captures)
        if is_used and number in self._step.cut:
            return AS_A_WHOLE
        return None if all(ids is not None and _follows_from_batch(ids) for ids in self._given[number]) else NOT_KNOWN


def _is_in(graph: tf.Graph, ids: Any) -> bool:
    return isinstance(ids, tf.Tensor) and (not tf.is_symbolic_tensor(ids) or ids.graph is graph)


def _follows_from_batch(ids: tf.Tensor) -> bool:
    pending, seen = [ids.op], set()
    while pending:
        if (operation := pending.pop()) not in seen:
            seen.add(operation)
            if operation.op_def.is_stateful and not operation.type.startswith(_READ_ONLY):
                return False
            pending += [tensor.op for tensor in operation.inputs]
    return True


def _random_rows(layer: keras.Layer, ids: Any) -> Any:
    """They are random so that other ids which depend on these rows do not count as known."""
    if isinstance(ids, tf.SparseTensor | tf.RaggedTensor):
        return type(layer).call(layer, ids)
    rows = tf.random.uniform(tf.concat([tf.shape(ids), [layer.output_dim]], 0), dtype=layer.compute_dtype)
    return tf.ensure_shape(rows, ids.shape.concatenate([layer.output_dim]))
