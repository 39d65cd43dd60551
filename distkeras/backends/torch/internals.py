"""Uses of PyTorch beyond its public interface."""

from __future__ import annotations

import torch


def version(tensor: torch.Tensor) -> int:
    """A count of the writes to the tensor."""
    return tensor._version


def has_late_hooks(weight: torch.Tensor) -> bool:
    """Whether anything has been given to its `register_post_accumulate_grad_hook`."""
    return bool(weight._post_accumulate_grad_hooks)
