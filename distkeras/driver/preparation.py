"""All that happens on the driver before any worker starts."""

from __future__ import annotations

from dataclasses import dataclass

from distkeras.data.assignment import RowAssignment
from distkeras.driver.spec import RunSpec
from distkeras.errors import DataError, ModelError
from distkeras.model import internals, sampling
from distkeras.model.building import build
from distkeras.model.layout import ModelLayout, read_variables, write_variables
from distkeras.model.optimizers import state_variables
from distkeras.seeding import seeded
from distkeras.workers.plan import Plan


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    archive: bytes
    layout: ModelLayout  # of the driver's copy of the model: callbacks see it, and the user gets it


def prepare(spec: RunSpec, tables: sampling.Tables, workers: int) -> Prepared:
    """Check the model against a sample of the data, build a copy of it, and plan the run."""
    signature, training, validation = tables.signature, tables.training, tables.validation
    if validation is None and spec.validation_every:
        raise ValueError("`validation_every` is set, but there is nothing to validate on: pass `validation`.")
    arguments = dict(spec.compile_arguments)
    reader, rows = sampling.sample(signature, training, "training", spec.skip_invalid)
    with seeded(spec.seed), internals.own_default_seeds(spec.seed):
        built = build(signature, arguments, spec.custom_objects, reader, rows)
    model = built.layout.model
    if not model.trainable_weights:
        raise ModelError("The model has no trainable weights. Set `trainable = True` on at least one layer.")
    model.optimizer.build(model.trainable_weights)
    if spec.continues_optimizer:  # as a second `fit` does
        state = read_variables(state_variables(arguments["optimizer"], spec.model.trainable_weights))
        write_variables(built.layout.optimizer_variables(), state)

    training_rows, validation_rows, validation_reader = training.rows, 0, built.reader
    if isinstance(validation, float):
        if training.rows < 2:
            raise DataError("The training data has one row, so none can be held out for validation.")
        validation_rows = min(max(round(validation * training.rows), 1), training.rows - 1)
        training_rows -= validation_rows
    elif validation is not None:
        reader = sampling.sample(signature, validation, "validation", spec.skip_invalid)[0]
        validation_rows, validation_reader = validation.rows, sampling.checking_labels(reader, built.binding)

    seeds = spec.seed, spec.split_seed
    assignment = RowAssignment(training_rows, validation_rows, workers, spec.batch_size, spec.shuffle, *seeds)
    plan = Plan(spec.scheme, assignment, built.binding, built.reader, validation_reader, built.packed.recipe)
    return Prepared(plan, built.packed.archive, built.layout)
