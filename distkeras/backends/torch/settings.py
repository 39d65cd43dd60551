"""PyTorch's settings that hold for a whole process, and change results.

Precision has an old interface and a new one, `fp32_precision`. Writing an old setting also writes some new ones, so
the old ones are written first. Reading an old one raises if a new one contradicts it, and it then counts as unset.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

_ATTRIBUTES = (  # of `torch.backends`
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


def current() -> dict[str, Any]:
    settings: dict[str, Any] = {"deterministic": _determinism(), "matmul_precision": "highest", "cudnn_tf32": True}
    with suppress(RuntimeError):
        settings["matmul_precision"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        settings["cudnn_tf32"] = torch.backends.cudnn.allow_tf32
    for name in _ATTRIBUTES:
        with suppress(AttributeError):  # it came with a later release
            settings[name] = attrgetter(name)(torch.backends)
    return settings


def adopt(settings: Mapping[str, Any]) -> None:
    if settings["deterministic"] != _determinism():  # setting it imports a part of the compiler
        is_enabled, warn_only = settings["deterministic"]
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
    torch.set_float32_matmul_precision(settings["matmul_precision"])
    torch.backends.cudnn.allow_tf32 = settings["cudnn_tf32"]
    for name in _ATTRIBUTES:
        if name in settings:
            holder, _, attribute = f"backends.{name}".rpartition(".")
            setattr(attrgetter(holder)(torch), attribute, settings[name])


def _determinism() -> list[bool]:
    return [torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()]
