"""The TensorFlow backend. Importing this file does not import TensorFlow, which must be configured first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distkeras.backends.protocols import Backend, GradientReplica, LocalReplica, Outputs, Replica, Replicas, Swap
from distkeras.backends.tensorflow.process import configure
from distkeras.data.binding import Batch, Binding

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class _Replicas:
    model: keras.Model
    binding: Binding

    def evaluating(self) -> Replica:
        from distkeras.backends.tensorflow.replica import GraphReplica

        return GraphReplica(self.model, self.binding)

    def local(self) -> LocalReplica:
        from distkeras.backends.tensorflow.replica import LocalGraphReplica

        return LocalGraphReplica(self.model, self.binding)

    def gradient(self, workers: int) -> GradientReplica:
        from distkeras.backends.tensorflow.gradients import GradientGraphReplica

        return GradientGraphReplica(self.model, self.binding, workers)


class _TensorFlow:
    def configure(self, threads: int, gpus: Sequence[str]) -> None:
        configure(threads, gpus)

    def replicas(self, model: keras.Model, binding: Binding) -> Replicas:
        return _Replicas(model, binding)

    def forward(self, models: Sequence[keras.Model], binding: Binding) -> Callable[[Batch], Outputs]:
        from distkeras.backends.tensorflow.forward import Forward

        return Forward(models, binding)

    def swap(self, variables: Sequence[keras.Variable]) -> Swap:
        from distkeras.backends.tensorflow.swapping import GraphSwap

        return GraphSwap(variables)


BACKEND: Backend = _TensorFlow()
