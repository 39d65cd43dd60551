"""What a model's training step uses and does, beside reading its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from distkeras.arrays import Merge
from distkeras.data.binding import Batch
from distkeras.model.metrics.tally import MetricRules
from distkeras.protocol.tables import TableSpec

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
    tables: tuple[TableSpec, ...] = ()  # the embeddings whose rows are kept outside the flat weights
    scale: Callable[..., Any] | None = None  # see `Scaling.apply`
    has_idle: bool = (
        False  # whether the model has an optimizer that an eager step may apply, but not in its first steps
    )
    auto_jit: bool = False  # whether `jit_compile` is what "auto" gives on the driver, which is all that Keras keeps
    split: Split | None = None  # what the proof has found, if it has run and the step can be split
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered for each training step, by the proof
    still: list[keras.Variable] = field(default_factory=list)  # trainable weights that the proof's steps leave alone

    def build_optimizers(self) -> None:
        for optimizer, variables in self.optimizers:
            if not optimizer.built:
                optimizer.build(variables)


@dataclass(frozen=True)
class Split:
    """How a step is divided over workers, so that together they take the step of the combined batch.

    The proof finds this. A *power* `p` says that the combined batch's value is the sum of the workers' values, each
    times its fraction of the rows to the power `p`: 1 for a mean over rows, and 0 for a sum.

    Layers are named by their place in `all_layers`, optimizers by theirs in `StepParts.optimizers`, and variables by
    theirs in `ModelLayout.writable`.
    """

    sliced: frozenset[int] = frozenset()  # the optimizers of which each worker applies one slice
    step_powers: Mapping[int, int] = field(default_factory=dict)  # of an optimizer's gradients, if not 1
    added_powers: Mapping[tuple[int, int], int] = field(default_factory=dict)  # of a layer's n-th `add_loss`, if not 1
    metric_powers: Mapping[int, int] = field(default_factory=dict)  # of a variable of `ModelLayout.metrics`, if not 0
    measures: bool = False  # whether a compiled loss is divided by something that depends on the values in a batch
    gathered_losses: frozenset[int] = frozenset()  # the compiled losses that are given the combined batch
    gathered_metrics: frozenset[int] = frozenset()  # the same for metrics, by their place in `step_metrics`
    compute_loss_gets: Literal["own rows", "gathered outputs", "gathered rows"] = "own rows"  # the last includes `x`
    calls_all_gather: bool = False
    synchronized: frozenset[int] = frozenset()  # the BatchNormalizations that take the combined batch's statistics
    shared_look_ups: frozenset[tuple[int, int]] = frozenset()  # a variable, and a piece of its sparse gradient
    merges: Mapping[int, Merge] = field(default_factory=dict)  # of the variables that the step writes

    @property
    def gathers(self) -> bool:
        """Whether a worker's loss may depend on other workers' rows."""
        return bool(self.gathered_losses or self.compute_loss_gets != "own rows" or self.calls_all_gather)

    @property
    def waits_for_peers(self) -> bool:
        """Whether the forward pass, a loss or a metric needs values from other workers."""
        return self.gathers or bool(self.synchronized or self.gathered_metrics)

    @property
    def way(self) -> str:
        """Its name in `history.settings`."""
        has_more = self.waits_for_peers or self.measures or self.shared_look_ups or self.merges
        return "split, with collectives" if has_more else "split"
