"""Each call gets new parameters for its rows, because autograd remembers the shape of an old one."""

from __future__ import annotations

from typing import Any

import keras
import torch

from distkeras.backends.common.resizing import Resizer


class ParameterResizer(Resizer):
    def storage(self, layer: keras.Layer, variable: keras.Variable, rows: Any) -> Any:
        parameter = torch.nn.Parameter(rows.contiguous(), variable.value.requires_grad)
        if variable is layer.embeddings:
            layer.torch_params["rows"] = parameter  # where `zero_grad` finds it
        return parameter

    def search(self, keys: Any, ids: Any) -> Any:
        return torch.searchsorted(keys, ids.contiguous())

    def take(self, tensor: Any, places: Any) -> Any:
        """The backward pass of plain indexing adds up in no certain order."""
        return torch.nn.functional.embedding(places, tensor) if tensor.ndim == 2 else tensor[places]
