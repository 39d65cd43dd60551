"""What a model's training step uses and does, beside reading its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distkeras.arrays import Merge
from distkeras.data.binding import Batch
from distkeras.model.metrics.tally import MetricRules

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class StepParts:
    """What a step needs beside the model's weights. It is pickled together with the model."""

    optimizers: list[tuple[keras.Optimizer, list[Any]]] = field(default_factory=list)  # with their variables
    held: list[Any] = field(default_factory=list)  # variables that are no weights, such as one that a loss holds
    seeds: list[keras.Variable] = field(default_factory=list)  # the same for random states
    thawed: list[keras.Variable] = field(default_factory=list)  # weights that it writes, even if they are frozen
    logged: list[keras.metrics.Mean] = field(default_factory=list)  # of what a step returns, and no metric tracks
    metric_rules: MetricRules = field(default_factory=MetricRules)  # how the states of the metrics merge
    example: Batch = field(default_factory=list)  # a few real rows, to go through a step with. They count for nothing
    tables: tuple[int, ...] = ()  # the embeddings that are taken a row at a time, by place among the trainable weights
    scale: Callable[..., Any] | None = None  # see `Scaling.apply`
    auto_jit: bool = False  # whether `jit_compile` is what "auto" gives on the driver, which is all that Keras keeps

    def build_optimizers(self) -> None:
        for optimizer, variables in self.optimizers:
            if not optimizer.built:
                optimizer.build(variables)


@dataclass(frozen=True)
class OwnStep:
    """For AllReduce, which must run a model's step itself if that does more than take one gradient."""

    merges: Mapping[int, Merge]  # for the variables that it writes, by their place in `ModelLayout.writable`
