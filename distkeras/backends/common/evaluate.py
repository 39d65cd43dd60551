"""The compiled test step of a model whose weights do not change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.look_ups.on_demand import OnDemand
from distkeras.backends.common.replica import BaseReplica
from distkeras.data.binding import Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.model.step import StepParts


class EvaluatingReplica(BaseReplica):
    """Evaluates the weights that the model has, so a few rows cost little."""

    def __init__(self, engine: Engine, model: Any, parts: StepParts, binding: Binding) -> None:
        super().__init__(engine, model, parts, binding)
        self._tables = OnDemand(engine, model, binding)

    def metrics_of(self, chunks: Iterable[Chunk]) -> np.ndarray:
        """The state of the metrics on these rows."""
        states: list[np.ndarray] = []
        for chunk in chunks:
            with self._tables.answering(chunk.arrays) as arrays, self._tables.patched():
                states += self._evaluated(replace(chunk, arrays=arrays), ())
        return self.tally.merged(states)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Afterwards, put back what layers have written to their weights. The next task may use this replica."""
        before = self.layout.read(optimizer=False)
        try:
            yield
        finally:
            self.layout.write(before)
