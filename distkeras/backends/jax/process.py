"""Sets JAX up in a worker's process."""

from __future__ import annotations

import os
import sys


def configure(threads: int) -> None:
    """In every task, XLA would start a thread for each core. A reused Python worker keeps its first count."""
    os.environ["PJRT_NPROC"] = str(threads)
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every result is waited for at once


def gpus() -> int:
    import jax

    return sum(device.platform == "gpu" for device in jax.devices())


def has_started() -> bool:
    if "jax" not in sys.modules:
        return False
    from distkeras.backends.jax.internals import has_devices

    return has_devices()
