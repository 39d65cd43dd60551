"""Calls a TensorFlow graph from NumPy with no copies and little overhead."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from distkeras.arrays import ALIGNMENT, aligned_copy
from distkeras.backends.common.engine import Spec, batch_specs
from distkeras.backends.tensorflow.internals import flat_caller, to_numpy
from distkeras.data.binding import Binding
from distkeras.model.inputs.nesting import nest

_DLPACK_DEVICES = {"CPU": 1, "GPU": 2}
_LARGE = 2**16  # values
_switching = threading.Lock()
_earlier: list[bool] = []


class Compiled:
    """A function from tensors to a list of tensors, traced once, that takes and returns NumPy arrays.

    Arguments are read in place, and results are read-only views of TensorFlow's buffers.
    """

    def __init__(
        self, function: Callable[..., list[Any]], specs: Sequence[Spec], *, xla: bool = False, eager: bool = False
    ) -> None:
        self.waits_freely = not eager
        self.on_tensors: Callable[[list[tf.Tensor]], list[tf.Tensor]] = lambda tensors: function(*tensors)
        if not eager:
            traceable = tf.function(function, autograph=False, jit_compile=xla or None)
            self.on_tensors = flat_caller(traceable.get_concrete_function(*tensor_specs(specs)))

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return called(self.on_tensors, arrays)

    def rehearse(self, *arrays: np.ndarray) -> None:
        """There is nothing to do: the function was traced when it was made."""


class Loop:
    """Implements `engine.Repeated` by a loop of the graph. One step runs the same graph, so it gives the same bits."""

    waits_freely = True

    def __init__(self, step: Callable[..., list[Any]], specs: Sequence[Spec], batch_arrays: int) -> None:
        def loop(rows: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
            common, batches = arguments[:-batch_arrays], arguments[-batch_arrays:]
            length, dtype = tf.shape(batches[0])[0], specs[0][1]

            def body(start: tf.Tensor, _: tf.Tensor, kept: tf.TensorArray) -> tuple[Any, ...]:
                stop = start + rows
                values, loss = step(*common, *(array[start:stop] for array in batches))
                row = tf.concat([values, [tf.cast(loss, dtype)]], 0)
                return stop, (stop < length) & tf.math.is_finite(loss), kept.write(start // rows, row)

            first = tf.constant(0), tf.constant(True), tf.TensorArray(dtype, 0, dynamic_size=True)
            return [tf.while_loop(lambda _, goes_on, __: goes_on, body, first, parallel_iterations=1)[2].stack()]

        self._loop = Compiled(loop, [((), "int32"), *specs])

    def __call__(self, rows: int, *arrays: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(row[:-1], row[-1]) for row in self._loop(np.array(rows, np.int32), *arrays)[0]]

    def rehearse(self, *arrays: np.ndarray) -> None:
        """There is nothing to do: the loop was traced when it was made."""


@dataclass(frozen=True)
class Exported:
    """A tensor under the DLPack protocol. TensorFlow takes no stream, and waits for its own before it exports."""

    tensor: tf.Tensor

    def __dlpack__(self, **_: Any) -> Any:
        return tf.experimental.dlpack.to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        place = tf.DeviceSpec.from_string(self.tensor.backing_device)
        return _DLPACK_DEVICES[place.device_type], place.device_index


def called(function: Callable[[list[tf.Tensor]], list[tf.Tensor]], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [to_numpy(tensor) for tensor in function([to_tensor(array) for array in arrays])]


@contextmanager
def eagerly() -> Iterator[None]:
    """TensorFlow has one switch for all threads. The last to leave puts it back."""
    with _switching:
        _earlier.append(tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        with _switching:
            tf.config.run_functions_eagerly(_earlier.pop())


def trace(step: Callable[[Any], Any], binding: Binding) -> Any:
    returned = []
    function = tf.function(lambda *batch: returned.append(step(nested(binding, batch))), autograph=False)
    function.get_concrete_function(*tensor_specs(batch_specs(binding)))
    return returned[-1]


def nested(binding: Binding, batch: Sequence[tf.Tensor]) -> Any:
    """Like `nest`, inside a graph. It also tells the graph the batch size, if that is fixed."""
    if binding.rows:
        batch = [tf.ensure_shape(tensor, [binding.rows, *tensor.shape[1:]]) for tensor in batch]
    return nest(binding, batch)


def as_ragged(values: tf.Tensor, presence: tf.Tensor) -> tf.RaggedTensor:
    """Take the padding off a batch. `presence` is as in `data.columns.ragged`."""
    lengths, exists = [], None
    for depth in range(1, presence.shape.rank):
        reached = presence[(slice(None),) * (depth + 1) + (0,) * (presence.shape.rank - 1 - depth)] >= depth
        counts = tf.reduce_sum(tf.cast(reached, tf.int64), -1)
        lengths.append(counts if exists is None else tf.boolean_mask(counts, exists))
        exists = reached
    return tf.RaggedTensor.from_nested_row_lengths(tf.gather_nd(values, tf.where(exists)), lengths, validate=False)


def taken_over(array: np.ndarray) -> tf.Tensor:
    """A tensor that keeps the memory of a large array of weights, which must not be written again.

    That memory goes back to the system when it is freed. With oneDNN, TensorFlow keeps its own for ever.
    """
    return to_tensor(array) if array.dtype == np.float32 and array.size >= _LARGE else tf.constant(array)


def tensor_specs(specs: Sequence[Spec]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(*spec) for spec in specs]


def to_tensor(array: np.ndarray) -> tf.Tensor:
    if not isinstance(array, (np.ndarray, np.generic)):  # it was sent ahead
        return array
    if array.dtype.kind not in "fiu" or not array.size:
        return tf.constant(array, tf.string if array.dtype == object else None)
    if not (array.flags.c_contiguous and array.flags.writeable) or array.ctypes.data % ALIGNMENT:
        array = aligned_copy(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
