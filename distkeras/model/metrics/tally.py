"""How the states of a model's metrics, each from some rows, make the state from all of them."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np


class Tally:
    """A state is a vector that begins with the values of `ModelLayout.metrics`."""

    def __init__(self, size: int) -> None:
        self.sums = np.ones(size, bool)  # for each value, whether it adds up
        self.replayed: list[keras.Metric] = []  # the metrics that are updated in one place

    def empty(self) -> np.ndarray:
        """The state of no rows."""
        return np.zeros(len(self.sums))

    def merged(self, states: Sequence[np.ndarray]) -> np.ndarray:
        """The state of all the rows of `states`, in their order."""
        return np.sum([self.empty(), *states], axis=0)
