"""One model, as whichever kind of replica its worker needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import keras

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.replica import BaseReplica, LoopingReplica
from distkeras.backends.common.split.groups import GroupingReplica
from distkeras.backends.common.split.replica import CollectiveReplica
from distkeras.backends.protocols import LocalReplica, SplitReplica, Team
from distkeras.data.binding import Binding
from distkeras.model.step import StepParts

R = TypeVar("R", bound=BaseReplica)


class Warming(NamedTuple):
    batch_size: int
    validates: bool


@dataclass(frozen=True)
class ModelReplicas:
    """Implements `protocols.Replicas`."""

    engine: Engine
    model: keras.Model
    parts: StepParts
    binding: Binding
    warming: Warming | None = None

    def local(self) -> LocalReplica:
        kind = GroupingReplica if self.binding.by_shape else LoopingReplica
        return self._warm(kind(self.engine, self.model, self.parts, self.binding))

    def split(self, team: Team) -> SplitReplica:
        return self._warm(CollectiveReplica(self.engine, self.model, self.parts, self.binding, team))

    def _warm(self, replica: R) -> R:
        if self.warming:
            replica.warm_up(self.warming.batch_size, validates=self.warming.validates)
        return replica
