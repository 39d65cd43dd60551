"""Sets PyTorch up in a worker's process."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in glibc's malloc.h


def configure(threads: int) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without it, deterministic algorithms may raise
    import torch

    torch.set_num_threads(threads)
    if sys.platform == "linux":
        _keep_freed_memory()
    if sys.platform == "darwin":
        # Spark forks its Python workers, and Apple's GPU cannot be used after a fork. Keras 3.9 reads no variable.
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
        vars(torch.backends.mps)["is_available"] = lambda: False


def gpus() -> int:
    import torch

    if os.environ.get("KERAS_TORCH_DEVICE") == "cpu":
        return 0
    return torch.cuda.device_count() or int(torch.backends.mps.is_available())


def has_started() -> bool:
    """Merely asking whether there is a GPU, as Keras does when it loads, makes CUDA settle on those that it sees."""
    return "torch" in sys.modules


def _keep_freed_memory() -> None:
    """PyTorch takes tensors straight from `malloc`, which would give their pages back and fault them in every step."""
    with suppress(AttributeError):  # a C library other than glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that every glibc allows
        mallopt(_M_TRIM_THRESHOLD, 2**30)
