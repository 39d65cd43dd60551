"""What every worker of a run is told beforehand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from distkeras import backends
from distkeras.backends.protocols import Replicas
from distkeras.data.binding import Binding
from distkeras.data.columns.decode import Reader
from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.loading.store import Space
from distkeras.data.partitioning import RowAssignment
from distkeras.model.step import Split
from distkeras.protocol.tables import TableSpec
from distkeras.transport.compression import Compression
from distkeras.workers.base import Worker
from distkeras.workers.context import WorkerContext

if TYPE_CHECKING:
    from distkeras.model.optimizers.lr_scaling import Scaling
    from distkeras.workers.executor_check import Expected


class Scheme(Protocol):
    """A way of training, with its settings: the executor's half of a trainer."""

    @property
    def window(self) -> int | None:
        """The steps that a worker takes between two exchanges or commits. None for a whole epoch."""

    @property
    def adapt_optimizer(self) -> Callable[[Any], Any] | None: ...

    @property
    def combines(self) -> bool:
        """Whether each step is that of the workers' combined batch."""

    @property
    def dense_because(self) -> str | None:
        """Why its exchanges move whole tables, and not just the rows that were looked up."""

    @property
    def compression(self) -> Compression | None: ...

    @property
    def overlap(self) -> bool: ...

    @property
    def share_rows(self) -> bool: ...

    def steps_the_model(self, workers: int) -> bool:
        """Whether one optimizer steps the run's weights themselves, so that its moving average (EMA) is of them."""

    def worker(self, context: WorkerContext) -> Worker[Any]: ...


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to know of a run, except the model's archive and the rows."""

    scheme: Scheme
    assignment: RowAssignment
    binding: Binding
    training_reader: Reader
    validation_reader: Reader
    recipe: bytes
    split: Split | None = None  # see `StepParts`
    tables: tuple[TableSpec, ...] = ()  # see `StepParts`
    scaling: Scaling | None = None
    warms_up: bool = False  # whether the clock is to start only when every worker has tried its compiled steps
    expected: Expected | None = None  # what an executor must compute from a few rows, before it trains

    def share_builders(self, ranks: Sequence[int], space: Space) -> tuple[ShareBuilder, ShareBuilder]:
        """The builders of those workers' training rows and of their validation rows."""
        is_split = bool(self.assignment.validation_rows) and self.validation_reader == self.training_reader
        builder = partial(
            ShareBuilder, binding=self.binding, assignment=self.assignment, ranks=ranks, space=space, is_split=is_split
        )
        return builder(self.training_reader, training=True), builder(self.validation_reader, training=False)

    def replicas(self, archive: bytes) -> Replicas:
        from distkeras.backends.common.factory import ModelReplicas, Warming
        from distkeras.replication.clone import SentModel, receive

        sent = SentModel(archive, self.recipe)
        if self.expected:
            self.expected.check(sent, self.binding)
        model, parts = receive(sent, self.scheme.adapt_optimizer)
        size, validates = self.binding.rows or self.assignment.batch_size, bool(self.assignment.validation_rows)
        warming = Warming(size, validates) if self.warms_up else None
        parts = replace(parts, tables=self.tables, split=self.split, scale=self.scaling.apply if self.scaling else None)
        return ModelReplicas(backends.load().engine, model, parts, self.binding, warming)
