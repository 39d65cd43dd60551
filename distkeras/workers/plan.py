"""What every worker of a run is told beforehand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from distkeras import backends
from distkeras.backends.protocols import Replicas
from distkeras.data.assignment import RowAssignment
from distkeras.data.binding import Binding
from distkeras.data.reader import Reader
from distkeras.data.shares import ShareBuilder
from distkeras.data.stores import Space
from distkeras.workers.context import WorkerContext
from distkeras.workers.worker import Worker


class Scheme(Protocol):
    """A way of training, with its settings: the executor's half of a trainer."""

    @property
    def window(self) -> int | None:
        """The steps between the points at which the workers' model is the run's. None for a whole epoch."""

    @property
    def adapt_optimizer(self) -> Callable[[Any], Any] | None: ...

    def steps_the_model(self, workers: int) -> bool:
        """Whether the run's weights are those that one optimizer has stepped, so that its average is theirs."""

    def worker(self, context: WorkerContext) -> Worker[Any]: ...


@dataclass(frozen=True)
class Plan:
    """One run, less the model's archive and the rows."""

    scheme: Scheme
    assignment: RowAssignment
    binding: Binding
    training_reader: Reader
    validation_reader: Reader
    recipe: bytes

    def share_builders(
        self, training: np.ndarray, validation: np.ndarray, space: Space
    ) -> tuple[ShareBuilder, ShareBuilder]:
        """For the rows at these places."""
        return (
            ShareBuilder(self.training_reader, self.binding, self.assignment, training, space, training=True),
            ShareBuilder(self.validation_reader, self.binding, self.assignment, validation, space, training=False),
        )

    def replicas(self, archive: bytes) -> Replicas:
        from distkeras.model.packing import PackedModel, unpack

        model = unpack(PackedModel(archive, self.recipe), self.scheme.adapt_optimizer)
        return backends.load().replicas(model, self.binding)
