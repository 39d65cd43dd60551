"""Has a graph run some operations in the middle of the backward pass, although they were traced after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from distkeras.backends.tensorflow.internals import add_control_input


class Early:
    """Implements `engine.Early` for the graph that is being traced.

    A graph runs an operation at any time after its inputs exist. So the rest of the backward pass is made to wait.
    Nothing is moved ahead of an operation that has an effect, since TensorFlow keeps those in the order of the trace.
    """

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._traced = self._graph.get_operations()
        self._places = {operation: place for place, operation in enumerate(self._traced)}
        effects = (place for place, operation in enumerate(self._traced) if _has_effect(operation))
        self._reached = max(effects, default=0)

    @contextmanager
    def __call__(self, tensors: Sequence[Any]) -> Iterator[None]:
        places = [self._places.get(each.op, 0) for each in tensors if tf.is_symbolic_tensor(each)]
        self._reached = max([self._reached, *places])
        with tf.control_dependencies([self._traced[self._reached]]):
            yield
        last, waiting = self._graph.get_operations()[-1], set()
        for operation in self._traced[self._reached + 1 :]:
            if any(each.op in waiting for each in operation.inputs):
                waiting.add(operation)
            elif operation.inputs and not operation.op_def.is_stateful:
                add_control_input(operation, last)
                waiting.add(operation)


def _has_effect(operation: tf.Operation) -> bool:
    return operation.op_def.is_stateful and operation.type != "ReadVariableOp"
