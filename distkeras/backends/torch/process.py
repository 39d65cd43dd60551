"""Sets PyTorch up in a worker's process."""

from __future__ import annotations

import sys


def configure(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)


def gpus_taken() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.device_count() if torch and torch.cuda.is_initialized() else 0
