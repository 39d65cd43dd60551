"""TensorFlow's settings that hold for a whole process, and change results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from distkeras.backends.tensorflow import internals


def current() -> dict[str, Any]:
    return {
        "deterministic": internals.is_deterministic(),
        "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
    }


def adopt(settings: Mapping[str, Any]) -> None:
    if settings["deterministic"]:
        tf.config.experimental.enable_op_determinism()
    else:
        internals.disable_determinism()
    tf.config.experimental.enable_tensor_float_32_execution(settings["tf32"])
