"""Lets one graph serve several workers of a process. Each has its own storage behind the graph's variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from distkeras.backends.tensorflow.internals import set_handle, set_owner


class Swap:
    """Implements `protocols.Swap`. Its values are handles, so a swap copies nothing, and leaves running calls alone."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._variables = [each if isinstance(each, tf.Variable) else each.value for each in variables]
        self._held = self.initial = [variable.handle for variable in self._variables]
        for variable in self._variables:
            set_owner(variable.handle, variable)

    def __call__(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        old, self._held = self._held, self._copy_of_initial() if values is self.initial else values
        self._point_at(self._held)
        return old

    def _copy_of_initial(self) -> list[tf.Tensor]:
        self._point_at(self.initial)
        handles = []
        for variable in self._variables:
            with tf.device(variable.device):
                handles.append(tf.Variable(variable.read_value(), trainable=False, shape=variable.shape).handle)
            set_owner(handles[-1], variable)
        return handles

    def _point_at(self, handles: list[tf.Tensor]) -> None:
        for variable, handle in zip(self._variables, handles, strict=True):
            set_handle(variable, handle)


class Gate:
    """Implements `engine.Gate` with queues. A graph that waits for a queue holds no thread."""

    def __init__(self) -> None:
        self._free = [self._new_queue()]
        self.handle = self._traced = self._free[0].queue_ref
        set_owner(self.handle, self)

    def wait(self, token: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([token]):
            return tf.raw_ops.QueueDequeueV2(handle=self._traced, component_types=[tf.int32])[0]

    @contextmanager
    def closed(self) -> Iterator[Callable[[], None]]:
        queue, token = self._free.pop() if self._free else self._new_queue(), [tf.constant(0)]
        self.handle = queue.queue_ref

        def open_once() -> None:
            self.handle = queue.queue_ref  # another worker has run meanwhile, and this step may call another graph
            tf.raw_ops.QueueEnqueueV2(handle=queue.queue_ref, components=token)

        yield open_once
        self._free.append(queue)  # not after an error, which may leave a token in it

    def _new_queue(self) -> tf.queue.FIFOQueue:
        with tf.device("cpu:0"):
            return tf.queue.FIFOQueue(1, [tf.int32], [()])
