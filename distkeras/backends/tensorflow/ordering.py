"""Has a graph run some operations in the middle of the backward pass, although they were traced after it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from distkeras.backends.tensorflow.internals import add_control_input


class Early:
    """Implements `engine.Early` for the graph that is being traced.

    A graph runs an operation at any time after its inputs exist. So the rest of the backward pass is made to wait.
    Nothing is moved ahead of an operation that has an effect, since TensorFlow keeps those in the order of the trace.

    An operation may follow from one that was traced later: the gradient of a loop gives the forward loop new inputs.
    So the edges tell what must not wait, lest the graph have a cycle.
    """

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._traced = self._graph.get_operations()  # none in a branch that only applies an optimizer
        self._places = {operation: place for place, operation in enumerate(self._traced)}
        effects = (place for place, operation in enumerate(self._traced) if _has_effect(operation))
        self._reached = max(effects, default=0)
        self._needed: set[tf.Operation] = set()
        self._need(filter(_is_kept_in_order, self._traced))

    @contextmanager
    def __call__(self, tensors: Sequence[Any]) -> Iterator[None]:
        places = [self._places.get(each.op, 0) for each in tensors if tf.is_symbolic_tensor(each)]
        self._reached = max([self._reached, *places])
        with tf.control_dependencies(self._traced[self._reached : self._reached + 1]):
            yield
        moved, waiting = self._graph.get_operations()[len(self._traced) :], set()
        self._need(moved)
        for operation in self._traced[self._reached + 1 :]:
            if any(each.op in waiting for each in operation.inputs):
                waiting.add(operation)
            elif operation.inputs and operation not in self._needed:
                add_control_input(operation, moved[-1])
                waiting.add(operation)

    def _need(self, operations: Iterable[tf.Operation]) -> None:
        """Neither these operations nor any that they follow from are made to wait from now on."""
        unseen = list(operations)
        while unseen:
            if (operation := unseen.pop()) not in self._needed:
                self._needed.add(operation)
                unseen += [*(each.op for each in operation.inputs), *operation.control_inputs]


def _has_effect(operation: tf.Operation) -> bool:
    return operation.op_def.is_stateful and operation.type != "ReadVariableOp"


def _is_kept_in_order(operation: tf.Operation) -> bool:
    """Whether TensorFlow may have a later operation wait for it, by an edge that it adds when the trace ends."""
    return operation.op_def.is_stateful or any(each.dtype == tf.resource for each in operation.inputs)
