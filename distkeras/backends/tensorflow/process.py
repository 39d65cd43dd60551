"""Sets TensorFlow up in a worker's process."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress

from distkeras.errors import RunError


def configure(threads: int, gpus: Sequence[str]) -> None:
    """In every task, TensorFlow would start a thread for each core, and take every GPU."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if platform.machine() == "x86_64" and not sys.modules.get("tensorflow"):
        # TensorFlow's default only on newer processors. On the others too, it halves the time of convolutions.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if gpus:
        _see_only(",".join(gpus))
    import tensorflow as tf

    with suppress(RuntimeError):  # a Python worker that Spark reuses keeps its first setting
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)


def _see_only(gpus: str) -> None:
    """Spark names a task's GPUs, but leaves all of them visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "tensorflow" in sys.modules and visible != gpus and _has_chosen_among_several(visible):
        raise RunError(
            f"Spark gave this task GPU {gpus}, but reused a Python worker in which TensorFlow has already taken "
            f"{f'GPU {visible}' if visible else 'every GPU'}. Set `spark.python.worker.reuse=false`, or give each "
            "executor one GPU."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus


def _has_chosen_among_several(visible: str | None) -> bool:
    return visible is not None or len(sys.modules["tensorflow"].config.list_physical_devices("GPU")) > 1
