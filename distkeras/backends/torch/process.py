"""Sets PyTorch up in a worker's process."""

from __future__ import annotations

import sys


def configure(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)


def gpus() -> int:
    import torch

    return torch.cuda.device_count()


def has_started() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
