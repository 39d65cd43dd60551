"""PyTorch's objects in a pickled model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from distkeras.backends.protocols import Objects
from distkeras.model.internals import all_layers


class TorchObjects(Objects):
    """A module's buffers, such as running statistics, count as variables."""

    def __init__(self) -> None:
        self._buffers = WeakIdKeyDictionary()  # of the modules that have been met

    def is_variable(self, thing: Any) -> bool:
        is_tensor = isinstance(thing, torch.Tensor)
        return isinstance(thing, keras.Variable | torch.nn.Parameter) or (is_tensor and thing in self._buffers)

    def variables_inside(self, model: keras.Model) -> list[Any]:
        return [buffer for layer in all_layers(model) for buffer in layer.buffers()]

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        if isinstance(thing, torch.nn.Module):
            self._meet(thing)
        if not isinstance(thing, torch.Tensor) or thing.layout != torch.strided:
            return None
        if thing.is_meta:  # left over from a symbolic call
            return type(None), ()
        # As plain bits, which pickle keeps out of its stream, and which belong to no device.
        bits = thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        tensor = bits, thing.dtype, tuple(thing.shape)
        if isinstance(thing, torch.nn.Parameter):
            return _parameter, (thing.requires_grad, *tensor)
        return _tensor, tensor

    def attributes_to_send(self, thing: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        if isinstance(thing, torch.nn.Module):
            self._meet(thing)
        return attributes

    def aliases(self, variable: Any) -> list[Any]:
        return [variable.value] if isinstance(variable, keras.Variable) else []

    def noticing(self, notice: Callable[[Any], None]) -> AbstractContextManager[Any]:
        return _Noticing(notice)

    def call_untraced(self, function: Callable[[], None]) -> None:
        if "torch._dynamo" in sys.modules:  # the compiler, which takes seconds to import
            function = torch.compiler.disable(function)
        with torch.inference_mode(False), torch.enable_grad():
            function()

    def _meet(self, module: torch.nn.Module) -> None:
        for buffer in module.buffers(recurse=False):
            self._buffers[buffer] = None


class _Noticing(TorchFunctionMode):
    """Calls `notice` with the arguments of each of PyTorch's functions and methods, in this thread."""

    def __init__(self, notice: Callable[[Any], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice_all([*args, *(kwargs or {}).values()])
        return function(*args, **(kwargs or {}))

    def _notice_all(self, arguments: Iterable[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._notice_all(argument)
            elif isinstance(argument, torch.Tensor):
                self._notice(argument)


def _tensor(bits: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.tensor(bits).view(dtype).reshape(shape) if bits.size else torch.empty(shape, dtype=dtype)
    return tensor.to(keras.ops.zeros(()).device)


def _parameter(requires_grad: bool, *tensor: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(_tensor(*tensor), requires_grad)


OBJECTS: Objects = TorchObjects()
