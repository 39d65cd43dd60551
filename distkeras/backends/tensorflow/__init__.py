"""The TensorFlow backend. Importing this file does not import TensorFlow, which must be configured first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from distkeras.backends.protocols import (
    Backend,
    GradientReplica,
    LocalReplica,
    Objects,
    Outputs,
    Replica,
    Replicas,
    SteppingReplica,
    Swap,
)
from distkeras.backends.tensorflow.process import configure
from distkeras.data.binding import Batch, Binding

if TYPE_CHECKING:
    import keras

    from distkeras.model.step import OwnStep, StepParts


@dataclass(frozen=True)
class _Replicas:
    model: keras.Model
    parts: StepParts
    binding: Binding

    def local(self) -> LocalReplica:
        from distkeras.backends.tensorflow.replica import LocalGraphReplica

        return LocalGraphReplica(self.model, self.parts, self.binding)

    def gradient(self, workers: int) -> GradientReplica:
        from distkeras.backends.tensorflow.gradients import GradientGraphReplica

        return GradientGraphReplica(self.model, self.parts, self.binding, workers)

    def stepping(self, own: OwnStep, *, eager: bool = False) -> SteppingReplica:
        from distkeras.backends.tensorflow.stepping import SteppingGraphReplica

        return SteppingGraphReplica(self.model, self.parts, self.binding, own, eager=eager)


class _TensorFlow:
    def configure(self, threads: int, gpus: Sequence[str]) -> None:
        configure(threads, gpus)

    @cached_property
    def objects(self) -> Objects:
        from distkeras.backends.tensorflow.objects import GraphObjects

        return GraphObjects()

    def replicas(self, model: keras.Model, parts: StepParts, binding: Binding) -> Replicas:
        return _Replicas(model, parts, binding)

    def evaluating(self, model: keras.Model, parts: StepParts, binding: Binding) -> Replica:
        from distkeras.backends.tensorflow.replica import GraphReplica

        return GraphReplica(model, parts, binding)

    def trace(self, step: Callable[[Any], Any], binding: Binding) -> Any:
        from distkeras.backends.tensorflow.compiled import trace

        return trace(step, binding)

    def eagerly(self) -> AbstractContextManager[None]:
        from distkeras.backends.tensorflow.compiled import eagerly

        return eagerly()

    def forward(self, models: Sequence[keras.Model], binding: Binding) -> Callable[[Batch], Outputs]:
        from distkeras.backends.tensorflow.forward import Forward

        return Forward(models, binding)

    def swap(self, variables: Sequence[keras.Variable]) -> Swap:
        from distkeras.backends.tensorflow.swapping import GraphSwap

        return GraphSwap(variables)


BACKEND: Backend = _TensorFlow()
