"""Sets TensorFlow up in a worker's process."""

from __future__ import annotations

import os
import platform
import sys
from contextlib import suppress


def configure(threads: int) -> None:
    """In every task, TensorFlow would start a thread for each core."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if platform.machine() == "x86_64" and not sys.modules.get("tensorflow"):
        # TensorFlow's default only on newer processors. On the others too, it halves the time of convolutions.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import tensorflow as tf

    with suppress(RuntimeError):  # a Python worker that Spark reuses keeps its first setting
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)


def gpus() -> int:
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def has_started() -> bool:
    return "tensorflow" in sys.modules
