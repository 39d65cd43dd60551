"""Plans a run on the driver: builds and checks a copy of the model, and settles what the workers are told."""

from __future__ import annotations

import gc
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import keras

from distkeras import backends
from distkeras.arrays import SPILL_FROM
from distkeras.data.binding import Binding
from distkeras.data.partitioning import RowAssignment
from distkeras.driver.separate_steps import with_state
from distkeras.driver.spec import DEFAULT_BATCH, RunSpec
from distkeras.embeddings.eligibility import embedding_layers, layer_obstacle, optimizer_obstacle
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.checks import check_stateless
from distkeras.model.inputs.matching import Table, Tables
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.lr_scaling import Scaling, check_scalable
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.replication import pickling
from distkeras.replication.build import build, continue_optimizers
from distkeras.replication.clone import Copy, new_optimizer
from distkeras.replication.verify import Checked, check
from distkeras.seeding import seeded
from distkeras.workers.executor_check import Expected
from distkeras.workers.plan import Plan

_ROW_WISE_FROM = 2**16  # weights; a smaller table is quicker to take whole
_WORTH_SAYING_FROM = 2**20


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    archive: bytes
    copy: Copy  # the driver's: callbacks see it, and the user gets it
    layout: ModelLayout  # of that copy
    notes: Sequence[tuple[str, str]]  # the kind and the text of each event that the run begins with


def prepare(spec: RunSpec, tables: Tables, workers: int, *, simulated: bool = False) -> Prepared:
    """Build a copy of the model for the data, check it on real rows, and plan the run."""
    if tables.validation is None and spec.validation_every:
        raise ValueError("`validation_every` is set, but there is nothing to validate on: pass `validation`.")
    named: dict[str, Table] = {"training": tables.training}
    if not isinstance(tables.validation, float | None):
        named["validation"] = tables.validation
    assignment = _assignment(spec, tables, workers)
    check_stateless(spec.model, assignment)
    combines = spec.scheme.combines and workers > 1
    with (
        pickling.lock,
        seeded(spec.seed),
        internals.own_default_seeds(spec.seed),
        keras.saving.custom_object_scope(dict(spec.custom_objects or {})),
    ):
        has_rest = assignment.training_rows % assignment.step_rows or assignment.validation_rows % spec.batch_size
        is_uneven = has_rest or assignment.step_rows % workers
        full = None if is_uneven or spec.skip_invalid or spec.min_share < 1 else spec.batch_size
        methods = ["train_step", "test_step"] if assignment.validation_rows else ["train_step"]
        built = build(tables.signature, spec.given, named, methods, skip_invalid=spec.skip_invalid, batch_rows=full)
        if not built.layout.trainable.variables:
            raise ModelError("The model has no trainable weights. Set `trainable = True` on at least one layer.")
        checked = check(spec.model, spec.given, built, spec.batch_size, combines=combines)
        if len(checked.sent.archive) >= SPILL_FROM:
            gc.collect()  # the replica that was checked
        continue_optimizers(built, spec.given)
        row_wise, dense_notes = _row_wise_tables(spec, checked, built.match.binding)
        scheme, state_notes = with_state(spec.scheme, checked.layout, checked.sent, built.match, workers)
        expected = None if simulated else Expected.of(checked.sent, built.match)
    if combines and checked.own_step and spec.scheme.compression:
        warnings.warn(
            "This model's workers exchange in the middle of a step, as for a `train_step` of your own or synchronized "
            "BatchNormalization. That is not compressed. AveragingTrainer and DiLoCo compress any model's exchange.",
            stacklevel=2,
        )
    if combines and not built.match.binding.rows and any(feed.pads for feed in built.match.binding.feeds):
        assignment = replace(assignment, validation_batch=assignment.step_rows)  # to be padded as in training
    readers = built.match.readers["training"], built.match.readers[list(named)[-1]]
    sent, scaled = checked.sent, _rate_scaling(spec, checked.layout, workers)
    plan = Plan(
        scheme,
        assignment,
        built.match.binding,
        *readers,
        recipe=sent.recipe,
        own_step=checked.own_step,
        tables=row_wise,
        scaling=scaled,
        warms_up=spec.is_compared and not simulated,
        expected=expected,
    )
    notes = [("dense", text) for text in dense_notes] + [("state", text) for text in state_notes]
    return Prepared(plan, sent.archive, built.copy, checked.layout, notes)


def _assignment(spec: RunSpec, tables: Tables, workers: int) -> RowAssignment:
    training, validation = tables.training.rows, tables.validation
    if isinstance(validation, float):
        if training == 1:
            raise DataError("The training data has one row, so none can be held out for validation.")
        held_out = min(max(round(validation * training), 1), max(training - 1, 0))
        rows = training - held_out, held_out
    else:
        rows = training, validation.rows if validation else 0
    combined = spec.global_batch_size
    if spec.scheme.combines and not spec.shuffle:  # the same batches, but they stay `fit`'s where rows are skipped
        combined = combined or workers * spec.batch_size
    dealt = RowAssignment(*rows, workers, spec.batch_size, spec.shuffle, spec.seed, spec.split_seed)
    return replace(dealt, global_batch_size=combined)


def _row_wise_tables(spec: RunSpec, checked: Checked, binding: Binding) -> tuple[tuple[int, ...], list[str]]:
    """The places of the embeddings that are trained a row at a time, and a note on what each large other costs."""
    layout, lazy = checked.layout, spec.sparse_updates
    layers = {
        place: layer
        for place, layer in embedding_layers(layout).items()
        if lazy or layer.input_dim * layer.output_dim >= _ROW_WISE_FROM
    }
    if not layers:
        return (), []
    if checked.own_step:
        obstacles = dict.fromkeys(layers, "the model's step does more than take one gradient")
    else:
        obstacles = _obstacles(spec, layout, binding, layers)
    notes = []
    for place, layer in layers.items():
        variable = layout.trainable.variables[place]
        size = math.prod(variable.shape)
        cost = f"all {size * (8 if variable.dtype == 'float64' else 4) / 1e6:.3g} MB of embedding {layer.name!r}"
        if place in obstacles and (lazy or size >= _WORTH_SAYING_FROM):
            notes.append(f"Every step goes over {cost}, because {obstacles[place]}.")
        elif spec.scheme.dense_because and size >= _WORTH_SAYING_FROM:
            notes.append(f"Every exchange moves {cost}, because {spec.scheme.dense_because}.")
    return tuple(place for place in layers if place not in obstacles), notes


def _obstacles(spec: RunSpec, layout: ModelLayout, binding: Binding, layers: dict) -> dict[int, str]:
    own = layout.model.optimizer
    adapted = spec.scheme.adapt_optimizer(new_optimizer(own)) if spec.scheme.adapt_optimizer else own
    found = {
        place: layer_obstacle(layer, layout.trainable.dtype)
        or optimizer_obstacle(adapted, layer.embeddings, lazy=spec.sparse_updates)
        for place, layer in layers.items()
    }
    if rest := [place for place, obstacle in found.items() if not obstacle]:
        in_step = backends.load().engine.row_obstacles(layout.model, [layers[place] for place in rest], binding)
        found |= dict(zip(rest, in_step, strict=True))
    return {place: obstacle for place, obstacle in found.items() if obstacle}


def _rate_scaling(spec: RunSpec, layout: ModelLayout, workers: int) -> Scaling | None:
    """How the learning rate is scaled over this run. A `global_batch_size` makes that the same for any workers."""
    times = spec.global_batch_size / DEFAULT_BATCH if spec.global_batch_size else workers
    if spec.growth is None or times <= 1 or not layout.optimizers:
        return None
    check_scalable(*layout.optimizers)
    return Scaling(spec.growth, times, spec.epochs)


def describe_scaling(scaling: Scaling, layout: ModelLayout, epoch_steps: int) -> str:
    most, embeddings = scaling.peaks(leaf_optimizers(*layout.optimizers)[0])
    steps = scaling.epochs * epoch_steps
    warm_up, cool_down = float(scaling.warm_up(steps)), float(scaling.cool_down(steps))
    text = f"The learning rate rises from {scaling.workers**scaling.growth.start:.3g}x to {most:.3g}x"
    if embedding_layers(layout) and embeddings != most:
        text += f" ({embeddings:.3g}x for embeddings)"
    end = f", and returns to 1x over the last {cool_down:.0f} of {steps}." if most > 1 else "."
    return f"{text} over {warm_up:.0f} steps{end}"
