"""One model, as whichever kind of replica its worker needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import keras

from distkeras.backends.common.custom_step import InterceptingReplica
from distkeras.backends.common.engine import Engine
from distkeras.backends.common.gradients import SplitReplica
from distkeras.backends.common.replica import BaseReplica, LoopingReplica
from distkeras.backends.protocols import GradientReplica, LocalReplica, SteppingReplica
from distkeras.data.binding import Binding
from distkeras.model.step import OwnStep, StepParts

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
        return self._warm(LoopingReplica(self.engine, self.model, self.parts, self.binding))

    def gradient(self, workers: int) -> GradientReplica:
        return self._warm(SplitReplica(self.engine, self.model, self.parts, self.binding, workers))

    def stepping(self, own: OwnStep, *, eager: bool = False) -> SteppingReplica:
        return self._warm(InterceptingReplica(self.engine, self.model, self.parts, self.binding, own, eager=eager))

    def _warm(self, replica: R) -> R:
        if self.warming:
            replica.warm_up(self.warming.batch_size, validates=self.warming.validates)
        return replica
