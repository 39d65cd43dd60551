"""One model, as whichever kind of replica its worker needs."""

from __future__ import annotations

from dataclasses import dataclass

import keras

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.gradients import SplitReplica
from distkeras.backends.common.replica import LoopingReplica
from distkeras.backends.common.stepping import InterceptingReplica
from distkeras.backends.protocols import GradientReplica, LocalReplica, SteppingReplica
from distkeras.data.binding import Binding
from distkeras.model.step import OwnStep, StepParts


@dataclass(frozen=True)
class ModelReplicas:
    """`protocols.Replicas`."""

    engine: Engine
    model: keras.Model
    parts: StepParts
    binding: Binding

    def local(self) -> LocalReplica:
        return LoopingReplica(self.engine, self.model, self.parts, self.binding)

    def gradient(self, workers: int) -> GradientReplica:
        return SplitReplica(self.engine, self.model, self.parts, self.binding, workers)

    def stepping(self, own: OwnStep, *, eager: bool = False) -> SteppingReplica:
        return InterceptingReplica(self.engine, self.model, self.parts, self.binding, own, eager=eager)
