"""All that happens on the driver before any worker starts."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import keras

from distkeras.data.partitioning import RowAssignment
from distkeras.driver import embeddings, scaling
from distkeras.driver.spec import RunSpec
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.checks import check_stateless, synchronized_layers
from distkeras.model.inputs.matching import Table, Tables
from distkeras.model.layout import ModelLayout
from distkeras.model.variables import name_of
from distkeras.replication import pickling
from distkeras.replication.build import build, continue_optimizers
from distkeras.replication.clone import Copy
from distkeras.replication.verify import check
from distkeras.seeding import seeded
from distkeras.stowing import STOW_FROM
from distkeras.workers.plan import Plan


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    archive: bytes
    copy: Copy  # the driver's: callbacks see it, and the user gets it
    layout: ModelLayout  # of that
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
        full = None if has_rest or spec.skip_invalid or spec.min_share < 1 else spec.batch_size
        methods = ["train_step", *["test_step"] * bool(assignment.validation_rows)]
        built = build(tables.signature, spec.given, named, methods, skip_invalid=spec.skip_invalid, batch_rows=full)
        if not built.layout.trainable.variables:
            raise ModelError("The model has no trainable weights. Set `trainable = True` on at least one layer.")
        checked = check(spec.model, spec.given, built, spec.batch_size, combines=combines)
        if len(checked.sent.archive) >= STOW_FROM:
            gc.collect()  # the replica that was checked
        continue_optimizers(built, spec.given)
        choice = embeddings.choose(spec, checked, built.match.binding)
    if workers > 1 and not combines:
        _warn_of_separate_steps(built.layout)
    if combines and checked.own_step and spec.scheme.compression:
        warnings.warn(
            "This model's workers exchange in the middle of a step, as for a `train_step` of your own or synchronized "
            "BatchNormalization. That is not compressed. AveragingTrainer and DiLoCo compress any model's exchange.",
            stacklevel=2,
        )
    readers = built.match.readers["training"], built.match.readers[list(named)[-1]]
    sent, scaled = checked.sent, scaling.fitted(spec, checked.layout, assignment)
    plan = Plan(
        spec.scheme,
        assignment,
        built.match.binding,
        *readers,
        recipe=sent.recipe,
        own_step=checked.own_step,
        tables=choice.tables,
        scaling=scaled,
        warms_up=spec.is_compared and not simulated,
    )
    notes = [("dense", text) for text in choice.notes]
    notes += [("learning_rate", scaling.described(scaled, checked.layout))] if scaled else []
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
    return RowAssignment(*rows, workers, spec.batch_size, spec.shuffle, spec.seed, spec.split_seed)


def _warn_of_separate_steps(layout: ModelLayout) -> None:
    for layer in synchronized_layers(layout.model)[:1]:
        warnings.warn(
            f"Layer {layer.name!r} is a synchronized BatchNormalization, but this trainer's workers step apart, so it "
            "sees one worker's batch. AllReduce gives it the combined batch.",
            stacklevel=2,
        )
    for weight in [each for each in layout.trainable.variables if each.overwrite_with_gradient][:1]:
        warnings.warn(
            f"{weight.path!r} is the state of a float8 layer, but this trainer combines it as it does weights, which "
            "can spoil its scales. AllReduce takes their maximum, as Keras does.",
            stacklevel=2,
        )
    shared = set(map(id, layout.trainable.variables))
    for variable in [each for _, applied in layout.parts.optimizers for each in applied if id(each) not in shared][:1]:
        warnings.warn(
            f"The `train_step` trains {name_of(variable)!r}, which is not among the model's trainable weights, so the "
            "workers do not share it. Make it, or its layer, an attribute of the model, or use AllReduce.",
            stacklevel=2,
        )
