"""NCCL, through NVIDIA's nccl4py. Nothing else in the exchange between devices needs a GPU to run.

It uses the low-level bindings, because `nccl.core` imports PyTorch whatever the backend, and cannot take
TensorFlow's tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cuda.core import Device
from cuda.core.utils import StridedMemoryView
from nccl.bindings import nccl


class Nccl:
    """Implements `devices.Communicator`, on a stream of its own. No call waits for a peer."""

    name = "nccl"

    def __init__(self, gpu: int) -> None:
        nccl.get_version()  # which loads the library
        self._device = Device(gpu)
        self._device.set_current()
        self._stream, self.card = self._device.create_stream(), self._device.uuid
        self._communicator: Any = None

    def new_id(self) -> bytes:
        return bytes(nccl.get_unique_id())

    def join(self, group: bytes, rank: int, workers: int) -> None:
        config = nccl.Config()
        config.blocking = 0
        self._communicator = nccl.comm_init_rank_scalable(workers, rank, 1, bytearray(group), config.ptr)

    def is_ready(self) -> bool:
        state = nccl.comm_get_async_error(self._communicator)
        if state not in (nccl.Result.Success, nccl.Result.InProgress):
            raise nccl.NCCLError(state)
        return state == nccl.Result.Success

    def start(self, source: Any, sent: Sequence[slice], target: Any, received: Sequence[slice]) -> None:
        self._device.set_current()  # a backend calls from threads of its own
        stream = int(self._stream.handle)
        # DLPack has the backend order its work on a tensor before what follows on this stream.
        views = [StridedMemoryView.from_dlpack(tensor, stream) for tensor in (source, target)]
        if any(view.device_id != self._device.device_id for view in views):
            raise ValueError(f"a tensor is not on GPU {self._device.device_id}")
        nccl.group_start()
        try:
            for move, view, spans in zip((nccl.send, nccl.recv), views, (sent, received), strict=True):
                for peer, span in enumerate(spans):
                    first, stop = (view.ptr + index * view.dtype.itemsize for index in (span.start, span.stop))
                    if stop > first:
                        move(first, stop - first, nccl.DataType.Uint8, peer, self._communicator, stream)
        finally:
            nccl.group_end()

    def mark(self) -> Callable[[], bool]:
        self._device.set_current()
        event = self._stream.record()
        return lambda: event.is_done

    def abort(self) -> None:
        if self._communicator:
            self._device.set_current()
            nccl.comm_abort(self._communicator)
