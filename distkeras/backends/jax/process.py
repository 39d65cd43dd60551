"""Sets JAX up in a worker's process."""

from __future__ import annotations

import os
import sys


def configure(threads: int) -> None:
    """In every task, XLA would start a thread for each core. A reused Python worker keeps its first count."""
    os.environ["PJRT_NPROC"] = str(threads)
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every result is waited for at once


def gpus_taken() -> int:
    if "jax" not in sys.modules:
        return 0
    from distkeras.backends.jax.internals import started_devices

    return sum(device.platform == "gpu" for device in started_devices())
