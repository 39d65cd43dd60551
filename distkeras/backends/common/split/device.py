"""What the exchange between GPUs does with the backend's tensors, in the middle of a step."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Engine
from distkeras.backends.protocols import Team
from distkeras.transport import devices


@dataclass(frozen=True)
class BackendDevice:
    """Implements `transport.devices.Device`, with operations that run at once."""

    engine: Engine
    gpu: int

    def dtype(self, tensor: Any) -> str:
        return keras.backend.standardize_dtype(tensor.dtype)

    def zeros(self, size: int, dtype: str) -> Any:
        return ops.zeros((size,), dtype)

    def from_host(self, array: np.ndarray) -> Any:
        return ops.add(self.zeros(len(array), array.dtype.name), array)  # TensorFlow may keep a constant on the host

    def to_host(self, tensor: Any) -> np.ndarray:
        return ops.convert_to_numpy(tensor)

    def exported(self, tensor: Any) -> Any:
        return self.engine.exported(tensor)

    def summed(self, tensor: Any, parts: int) -> Any:
        return reduce(operator.add, ops.split(tensor, parts))

    def cut(self, tensor: Any, span: slice, room: int) -> Any:
        return ops.pad(tensor[span], [[0, room - (span.stop - span.start)]])


def device_of(engine: Engine, team: Team) -> tuple[devices.Device | None, str]:
    """The device on which a worker's buckets stay, or else why they go through the host."""
    if engine.gpu is None:
        return None, "A worker has no GPU."
    if team.is_shared:
        return None, "Several workers share a task."
    if team.compresses:
        return None, "The gradients are compressed."
    if not devices.has_nccl():
        return None, "An executor lacks nccl4py. Install `distkeras[cu12]` or `distkeras[cu13]` there."
    return BackendDevice(engine, engine.gpu), ""
