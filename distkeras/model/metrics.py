"""Workers' metrics are combined by adding their state. This finds the users' metrics for which that is wrong."""

from __future__ import annotations

import numpy as np

from distkeras.data.binding import Binding, Columns
from distkeras.errors import DataError
from distkeras.model import internals
from distkeras.model.batches import as_tensors
from distkeras.model.inspection import overrides
from distkeras.model.layout import FlatLayout, ModelLayout


def not_additive(layout: ModelLayout, binding: Binding, rows: Columns) -> list[str]:
    """The names of the metrics whose state after two equal batches is not twice that after one."""
    model = layout.model
    suspects = [metric for metric in internals.all_metrics(model) if overrides(metric, "update_state")]
    if not suspects:
        return []
    try:
        batch = [array[:2] for array in binding.bind(rows, training=False)]
    except DataError:
        return []  # the run itself reports or skips such rows
    before, states = layout.read(optimizer=False), []
    model.reset_metrics()
    for _ in range(2):
        model.test_step(as_tensors(binding, batch))
        states.append([FlatLayout(metric.variables, "float64").read() for metric in suspects])
    model.reset_metrics()
    layout.write(before)
    pairs = zip(suspects, *states, strict=True)
    return [metric.name for metric, once, twice in pairs if not np.allclose(2 * once, twice, 1e-3, equal_nan=True)]
