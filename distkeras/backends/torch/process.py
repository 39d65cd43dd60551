"""Sets PyTorch up in a worker's process."""

from __future__ import annotations

import os
import sys


def configure(threads: int) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without it, deterministic algorithms may raise
    import torch

    torch.set_num_threads(threads)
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
