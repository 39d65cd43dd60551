"""Embedding tables that a step reads and writes a row at a time.

Keras reads a whole table to look a row up, and its optimizers go over all of it. Once a sparse operation has touched a
variable, TensorFlow copies it for each such read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from distkeras.model.optimizers.internals import decay_exclusions, fixed_index, spare_from_decay
from distkeras.model.optimizers.traits import intercepted, state_variables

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


class RowWise:
    """Implements `engine.RowWise`. It changes a replica's own layers and optimizer for good."""

    def __init__(self, layout: ModelLayout, layers: Sequence[Embedding], binding: Binding) -> None:
        self.ids_of, model = IdTrace(layout, layers, binding).function(), layout.model
        self._optimizer = optimizer = model.optimizer
        self._weights, tables = model.trainable_weights, [layer.embeddings for layer in layers]
        known = set(map(id, tables))
        self._places = {id(each.value): place for place, each in enumerate(self._weights) if id(each) in known}
        for layer in layers:
            vars(layer)["call"] = partial(_look_up, layer, layer.embeddings.value)
        self._whole_step, optimizer.update_step = optimizer.update_step, self._update_step
        spare_from_decay(optimizer, tables)
        model.jit_compile = False  # XLA would copy a table to change a row

    def read(self, variable: keras.Variable, ids: Any) -> Any:
        return variable.value.sparse_read(ids)

    def write(self, variable: keras.Variable, ids: Any, rows: Any) -> None:
        tf.raw_ops.ResourceScatterUpdate(resource=variable.value.handle, indices=ids, updates=rows)

    def _update_step(self, gradient: Any, variable: Any, rate: Any) -> None:
        """Run Keras's update on just the rows that were looked up. Repeated ids stay apart, as it may square each."""
        if (place := self._places.get(id(variable))) is None:
            return self._whole_step(gradient, variable, rate)
        optimizer, table, (ids, places) = self._optimizer, self._weights[place], tf.unique(gradient.indices)
        state = state_variables(optimizer, self._weights)
        variables = [table, *(each for key, each in state.items() if key.endswith(f"/{place}"))]
        rows = [self.read(each, ids) for each in variables]
        if optimizer.weight_decay and not decay_exclusions(optimizer, [table]):
            decay, own_rate = (tf.cast(each, table.dtype) for each in (optimizer.weight_decay, optimizer.learning_rate))
            rows[0] -= rows[0] * decay * own_rate
        small = tf.IndexedSlices(gradient.values, places, tf.shape(rows[0]))
        with _standing_in(optimizer, variables, rows) as scope:
            type(optimizer).update_step(optimizer, small, table, rate)
        for each in variables:
            self.write(each, ids, scope.get_current_value(each))


@contextmanager
def _standing_in(optimizer: keras.Optimizer, variables: Sequence[Any], rows: Sequence[Any]) -> Iterator[Any]:
    """The optimizer reads and writes `rows` in place of the `variables`."""

    def assign(change: Callable[[Any, Any], Any], variable: Any, value: Any) -> None:
        scope.add_update((variable, change(variable.value, tf.convert_to_tensor(tf.cast(value, variable.dtype)))))

    with ExitStack() as stack:
        stack.enter_context(fixed_index(optimizer, variables[0]))
        scope = stack.enter_context(keras.StatelessScope(initialize_variables=False))
        for pair in zip(variables, rows, strict=True):
            scope.add_update(pair)
        for name, change in (("assign", lambda _, new: new), ("assign_add", tf.add), ("assign_sub", tf.subtract)):
            stack.enter_context(patched(optimizer, name, partial(assign, change)))
        yield scope


def _ids(layer: Embedding, inputs: Any) -> Any:
    """The ids as Keras reads them: integers, with negative ones counted from the end."""
    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    return tf.where(ids < 0, ids + layer.input_dim, ids)


def _look_up(layer: Embedding, table: tf.Variable, inputs: Any) -> Any:
    """`table` is the variable itself. Under mixed precision, the layer would get a cast copy of all of it."""
    return tf.cast(table.sparse_read(_ids(layer, tf.convert_to_tensor(inputs))), layer.compute_dtype)


def _note(layer: Embedding, noted: list[Any], inputs: Any) -> Any:
    """Record the ids, and return random rows, so that other ids which depend on these rows do not count as known."""
    if isinstance(inputs, tf.SparseTensor | tf.RaggedTensor):
        noted.append(inputs)
        return type(layer).call(layer, inputs)
    noted.append(ids := _ids(layer, tf.convert_to_tensor(inputs)))
    rows = tf.random.uniform(tf.concat([tf.shape(ids), [layer.output_dim]], 0), dtype=layer.compute_dtype)
    return tf.ensure_shape(rows, ids.shape.concatenate([layer.output_dim]))
