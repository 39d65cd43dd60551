"""Fits a trainer's scaling of the learning rate to a run, and words it."""

from __future__ import annotations

from collections.abc import Sequence

from distkeras.checkpoints.contents import Checkpoint
from distkeras.data.partitioning import RowAssignment
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.eligibility import embedding_layers
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.lr_scaling import Scaling, check_scalable
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array


def fitted(spec: RunSpec, layout: ModelLayout, assignment: RowAssignment) -> Scaling | None:
    """A run that is resumed goes on at its place on the curve."""
    if spec.growth is None or assignment.workers == 1 or not layout.optimizers:
        return None
    found, epoch_steps = spec.checkpoints and spec.checkpoints.found, assignment.epoch_steps
    origins = _resumed_origins(found, layout, assignment) if found else _counts(layout)
    check_scalable(*layout.optimizers)
    return Scaling(spec.growth, assignment.workers, spec.epochs * epoch_steps, origins)


def described(scaling: Scaling, layout: ModelLayout) -> str:
    most, embeddings = scaling.peaks(leaf_optimizers(*layout.optimizers)[0])
    apart = f" ({embeddings:.3g}x for embeddings)" * bool(embedding_layers(layout) and embeddings != most)
    return (
        f"The learning rate rises from {scaling.workers**scaling.growth.start:.3g}x to {most:.3g}x{apart} over "
        f"{scaling.warm_up:.0f} steps"
    ) + (f", and returns to 1x over the last {scaling.cool_down:.0f} of {scaling.steps}." if most > 1 else ".")


def _counts(layout: ModelLayout) -> list[int]:
    return [int(as_array(step_counter(leaf))) for leaf in leaf_optimizers(*layout.optimizers)]


def _resumed_origins(found: Checkpoint, layout: ModelLayout, assignment: RowAssignment) -> Sequence[int]:
    """With steps of another size, or if that run had no scaling, its epoch begins again."""
    stored = found.geometry.get("scaling")
    if stored and stored["epoch_steps"] == assignment.epoch_steps:
        return stored["origins"]
    keys = {id(variable): key for key, variable in layout.optimizer_variables().items()}
    counters = [step_counter(leaf) for leaf in leaf_optimizers(*layout.optimizers)]
    counts = [int(found.model.optimizer.get(keys[id(counter)], 0)) for counter in counters]
    return [count - found.position.epoch * assignment.epoch_steps for count in counts]
