"""Workers' metrics are combined by adding their state. This finds the users' metrics for which that is wrong."""

from __future__ import annotations

import warnings

import keras
import numpy as np

from distkeras import backends
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.batches import as_tensors
from distkeras.model.inspection import overrides
from distkeras.model.layout import FlatLayout


def warn_unless_additive(model: keras.Model, binding: Binding, rows: Batch) -> None:
    """A metric's state after two equal batches must be twice that after one. It changes `model`."""
    suspects = [metric for metric in internals.all_metrics(model) if overrides(metric, "update_state")]
    if not suspects:
        return
    batch = [array[:2] for array in rows]
    states = []
    model.reset_metrics()
    for _ in range(2):
        try:
            backends.load().engine.trial(model, "test_step", as_tensors(binding, batch))
        except Exception:
            if not overrides(model, "train_step"):
                raise
            return  # a GAN, for one, cannot be evaluated
        states.append([FlatLayout(metric.variables, "float64").read() for metric in suspects])
    for metric, once, twice in zip(suspects, *states, strict=True):
        if not np.allclose(2 * once, twice, 1e-3, equal_nan=True):
            warnings.warn(
                f"The state of metric {metric.name!r} does not add up over batches, so its values over several "
                "workers or batches will be wrong. Keep only sums and counts in it.",
                stacklevel=2,
            )
