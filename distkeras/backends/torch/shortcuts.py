"""Quicker ways to the same bits, for the parts of Keras's eager step that cost most beside the model's arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import torch

from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers

_LARGE_KERNEL = 128  # channels, in and out. A smaller kernel stays in the cache while it is transposed


def shorten(model: keras.Model, optimizers: list[keras.Optimizer]) -> None:
    """Change a replica's own model and optimizers in place."""
    tracker = internals.loss_tracker(model)
    metrics = [tracker, *internals.compiled_metrics(model)]
    means = [each for each in metrics if isinstance(each, keras.metrics.Mean) and is_from_keras(type(each))]
    counts = [step_counter(each) for each in leaf_optimizers(*optimizers)]
    for scalar in [*counts, *(variable for mean in means for variable in (mean.total, mean.count))]:
        vars(scalar)["assign"] = partial(_assign, scalar, scalar.value)
        vars(scalar)["assign_add"] = partial(_assign_add, scalar, scalar.value)
    if type(tracker) is keras.metrics.Mean:
        vars(tracker)["result"] = partial(_mean, tracker)
    for layer in internals.all_layers(model):
        if _has_large_kernel(layer) and not model.jit_compile:
            vars(layer)["convolution_op"] = partial(_convolve, layer.convolution_op)


def _assign(variable: keras.Variable, tensor: torch.Tensor, value: Any) -> Any:
    if type(value) is not int or internals.is_stateless():
        return type(variable).assign(variable, value)
    return tensor.data.fill_(value).clone()


def _assign_add(variable: keras.Variable, tensor: torch.Tensor, value: Any) -> Any:
    """Keras works out the type of each sum in Python, which costs ten times as much as the addition."""
    is_plain = type(value) is int or (type(value) is torch.Tensor and value.dtype == tensor.dtype and not value.ndim)
    if not is_plain or internals.is_stateless():
        return type(variable).assign_add(variable, value)
    total = tensor + value
    tensor.data.copy_(total.detach())
    return total


def _mean(metric: keras.metrics.Mean) -> torch.Tensor:
    count = metric.count.value
    return (metric.total.value / count).masked_fill_(count == 0, 0)


def _has_large_kernel(layer: keras.Layer) -> bool:
    if type(layer) not in (keras.layers.Conv2D, keras.layers.Conv3D) or not layer.built or layer.lora_enabled:
        return False
    is_transposed = layer.data_format == "channels_last" and max(layer.kernel_size) > 1
    return is_transposed and min(layer.kernel.shape[-2:]) >= _LARGE_KERNEL


def _convolve(convolve: Callable[..., Any], inputs: Any, kernel: Any) -> Any:
    """Lay the kernel out as the convolution wants it, and its gradient as the weight is laid out.

    Keras would do both as copies along four axes. On a CPU the same copy of a matrix is several times quicker.
    """
    kernel = keras.ops.convert_to_tensor(kernel)
    if kernel.is_cpu:
        matrix = kernel.reshape(-1, kernel.shape[-1])
        if matrix.requires_grad:
            matrix.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
        kernel = matrix.t().contiguous().t().view(kernel.shape)
    return convolve(inputs, kernel)
