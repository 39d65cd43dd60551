"""Embedding tables that a step reads and writes a row at a time.

Keras reads a whole table to look a row up, and its optimizers go over all of it. Once a sparse operation has touched a
variable, TensorFlow copies it for each such read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distkeras.backends.common.engine import batch_specs
from distkeras.backends.tensorflow import compiled
from distkeras.backends.tensorflow.internals import flat_caller
from distkeras.data.binding import Batch, Binding
from distkeras.model.inspection import patched
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import intercepted

Embedding: TypeAlias = keras.layers.Embedding
_READ_ONLY = ("LookupTableFind", "LookupTableSize", "Assert")


class IdTrace:
    """A trace of a training step, cut down to what decides which rows of some layers it looks up."""

    def __init__(self, layout: ModelLayout, layers: Sequence[Embedding], binding: Binding) -> None:
        self._layers, self._optimizers, model = layers, layout.parts.optimizers, layout.model
        self._noted: list[list[tf.Tensor]] = [[] for _ in layers]
        self._applies_inside = False
        self._joined: list[tf.Tensor | None] = []
        specs = compiled.tensor_specs(batch_specs(binding))
        self._trace = tf.compat.v1.wrap_function(partial(self._step, model, binding), specs)
        self._batch = self._trace.inputs[: len(specs)]

    def obstacle(self, index: int) -> str | None:
        """Why that layer's rows are not all that a step touches of it, or cannot be known before the step."""
        if self._applies_inside:
            return "the step applies an optimizer inside a function, a branch or a loop"
        handle = self._layers[index].embeddings.value.handle
        if any(handle is each and inner.consumers() for each, inner in self._trace.graph.captures):
            return "the model also uses its weights as a whole"
        if (ids := self._joined[index]) is None or not self._follows_from_batch(ids):
            return "which rows it looks up depends on weights, on chance, or on a branch or loop"
        return None

    def function(self) -> Callable[[Batch], list[np.ndarray]]:
        pruned = self._trace.prune(self._batch, self._joined)
        return partial(compiled.called, flat_caller(pruned))

    def _step(self, model: keras.Model, binding: Binding, *batch: tf.Tensor) -> None:
        with ExitStack() as stack:
            for optimizer, variables in self._optimizers:
                stack.enter_context(intercepted(optimizer, variables, partial(self._note_graph, batch[0].graph)))
            for layer, noted in zip(self._layers, self._noted, strict=True):
                stack.enter_context(patched(layer, "call", partial(_note, layer, noted)))
            model.train_step(compiled.nested(binding, batch))
        for noted in self._noted:
            is_outside = all(isinstance(ids, tf.Tensor) and ids.graph is batch[0].graph for ids in noted)
            flat = (tf.reshape(tf.cast(ids, tf.int64), [-1]) for ids in noted)
            self._joined.append(tf.concat([tf.zeros([0], tf.int64), *flat], 0) if is_outside else None)

    def _note_graph(self, outermost: tf.Graph, *_: Any) -> None:
        self._applies_inside |= tf.compat.v1.get_default_graph() is not outermost

    def _follows_from_batch(self, ids: tf.Tensor) -> bool:
        pending, seen = [ids.op], set()
        while pending:
            if (operation := pending.pop()) not in seen:
                seen.add(operation)
                if operation.op_def.is_stateful and not operation.type.startswith(_READ_ONLY):
                    return False
                pending += [tensor.op for tensor in operation.inputs]
        return True


def _ids(layer: Embedding, inputs: Any) -> Any:
    """The ids as Keras reads them: integers, with negative ones counted from the end."""
    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    return tf.where(ids < 0, ids + layer.input_dim, ids)


def _note(layer: Embedding, noted: list[Any], inputs: Any) -> Any:
    """Record the ids, and return random rows, so that other ids which depend on these rows do not count as known."""
    if isinstance(inputs, tf.SparseTensor | tf.RaggedTensor):
        noted.append(inputs)
        return type(layer).call(layer, inputs)
    noted.append(ids := _ids(layer, tf.convert_to_tensor(inputs)))
    rows = tf.random.uniform(tf.concat([tf.shape(ids), [layer.output_dim]], 0), dtype=layer.compute_dtype)
    return tf.ensure_shape(rows, ids.shape.concatenate([layer.output_dim]))
