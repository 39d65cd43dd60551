"""Plans a run on the driver: builds and checks a copy of the model, and settles what the workers are told."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import keras

from distkeras.data.binding import Binding
from distkeras.data.holdout import HeldOut
from distkeras.data.partitioning import RowAssignment
from distkeras.data.sampling import SampledAssignment
from distkeras.driver.resuming.row_order import continued
from distkeras.driver.separate_steps import with_state
from distkeras.driver.spec import DEFAULT_BATCH, RunSpec
from distkeras.driver.tables import planned_tables
from distkeras.embeddings.eligibility import embedding_layers
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.checks import check_stateless
from distkeras.model.inputs.codes import trying
from distkeras.model.inputs.matching import Match, Table, Tables
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.lr_scaling import Scaling, check_scalable
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.proof.search import Proof, prove
from distkeras.replication import pickling
from distkeras.replication.build import Built, build, continue_optimizers
from distkeras.replication.clone import Copy, SentModel, free_copies, receive, send_for_run
from distkeras.replication.verify import check
from distkeras.seeding import seeded
from distkeras.workers.allreduce import AllReduceScheme
from distkeras.workers.executor_check import Expected
from distkeras.workers.plan import Plan, Scheme


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    archive: bytes
    copy: Copy  # the driver's: callbacks see it, and the user gets it
    layout: ModelLayout  # of that copy
    match: Match
    notes: Sequence[tuple[str, str]]  # the kind and the text of each event that the run begins with


def prepare(spec: RunSpec, tables: Tables, workers: int, *, simulated: bool = False) -> Prepared:
    """Build a copy of the model for the data, check it on real rows, and plan the run."""
    if tables.validation is None and spec.validation_every:
        raise ValueError("`validation_every` is set, but there is nothing to validate on: pass `validation`.")
    named: dict[str, Table] = {"training": tables.training}
    if not isinstance(tables.validation, HeldOut | None):
        named["validation"] = tables.validation
    assignment = _assignment(spec, tables, workers)
    check_stateless(spec.model, assignment)
    combines = spec.scheme.combines and workers > 1
    with (
        pickling.lock,
        trying(),
        seeded(spec.seed),
        internals.own_default_seeds(spec.seed),
        keras.saving.custom_object_scope(dict(spec.custom_objects or {})),
    ):
        built = _built(spec, tables, named, assignment)
        if not built.layout.trainable.variables:
            raise ModelError("The model has no trainable weights. Set `trainable = True` on at least one layer.")
        specs, dense_notes = planned_tables(spec, built, validates=bool(assignment.validation_rows))
        built = replace(built, layout=ModelLayout(built.layout.model, replace(built.layout.parts, tables=specs)))
        checked = check(spec.model, spec.given, built, built.match.binding.rows or spec.batch_size)
        scheme, binding, proof = spec.scheme, built.match.binding, None
        if combines or binding.by_shape:
            proof = prove(checked, built.match, assignment if combines else None)
        expected = None if simulated else Expected.of(checked.sent, built.match)
        free_copies(checked.sent)
        continue_optimizers(built, spec.given)  # only now, so that their state and the trials' copies do not add up
        scheme, state_notes = with_state(scheme, checked.layout, checked.sent, built.match, workers)
    if combines and proof:
        scheme, binding, assignment = _in_proven_way(proof, scheme, binding, assignment)
    readers = built.match.readers["training"], built.match.readers[list(named)[-1]]
    sent, scaled = checked.sent, _rate_scaling(spec, checked.layout, workers)
    plan = Plan(
        scheme,
        assignment,
        binding,
        *readers,
        recipe=sent.recipe,
        split=proof.split if proof else None,
        tables=specs,
        scaling=scaled,
        warms_up=spec.is_compared and not simulated,
        expected=expected,
    )
    notes = [("dense", text) for text in dense_notes] + [("state", text) for text in state_notes]
    return Prepared(plan, sent.archive, built.copy, checked.layout, built.match, notes)


def sent_again(prepared: Prepared) -> Prepared:
    """Pickle the driver's copy anew, after values that workers get only with the model have changed in it."""
    plan, layout = prepared.plan, prepared.layout
    with pickling.lock, seeded(plan.assignment.seed), internals.own_default_seeds(plan.assignment.seed):
        example = receive(SentModel(prepared.archive, plan.recipe))[1].example
        sent = send_for_run(layout, example)
        expected = plan.expected and Expected.of(sent, prepared.match)
    return replace(prepared, plan=replace(plan, recipe=sent.recipe, expected=expected), archive=sent.archive)


def _built(spec: RunSpec, tables: Tables, named: Mapping[str, Table], assignment: RowAssignment) -> Built:
    """Some code must know the size of its batches. It is told a worker's if that is fixed, or else the combined one."""
    methods = ["train_step", "test_step"] if assignment.validation_rows else ["train_step"]
    attempt = partial(build, tables.signature, spec.given, named, methods, skip_invalid=spec.skip_invalid)
    combined = assignment.step_rows
    is_full = not (assignment.epoch_rows % combined or spec.skip_invalid or spec.min_share < 1)
    is_even = is_full and assignment.shares_steps_evenly and not assignment.validation_rows % spec.batch_size
    try:
        return attempt(batch_rows=spec.batch_size if is_even else None)
    except ModelError:
        if (
            spec.scheme.combines
            and is_full
            and combined > spec.batch_size
            and not assignment.validation_rows % combined
        ):
            with suppress(ModelError):
                return attempt(batch_rows=combined)
        raise


def _in_proven_way(
    proof: Proof, scheme: Scheme, binding: Binding, assignment: RowAssignment
) -> tuple[Scheme, Binding, RowAssignment]:
    """Settle how AllReduce takes its step. Where the size of a batch matters, it validates on `fit`'s batches too."""
    assert isinstance(scheme, AllReduceScheme)
    as_fit = replace(assignment, validation_batch=assignment.step_rows)
    if proof.split is None:
        warnings.warn(proof.warning, stacklevel=2)
        return replace(scheme, is_whole=True), replace(binding, rows=binding.rows and assignment.step_rows), as_fit
    matters = proof.batch_matters or any(feed.pads for feed in binding.feeds)
    return scheme, binding, as_fit if matters and not binding.rows else assignment


def _assignment(spec: RunSpec, tables: Tables, workers: int) -> RowAssignment:
    training, validation = tables.training.rows, tables.validation
    if isinstance(validation, HeldOut):
        rows, holdout = (training - validation.rows, validation.rows), validation.way
    else:
        rows, holdout = (training, validation.rows if validation else 0), spec.holdout
    combined = spec.global_batch_size
    if spec.scheme.combines and not spec.shuffle:  # the same batches, but they stay `fit`'s where rows are skipped
        combined = combined or workers * spec.batch_size
    dealt = RowAssignment(*rows, workers, spec.batch_size, spec.shuffle, spec.seed, spec.split_seed)
    dealt = replace(dealt, global_batch_size=combined, holdout=holdout)
    if spec.steps_per_epoch is None:
        return dealt
    sampled = SampledAssignment(**vars(dealt), steps_per_epoch=spec.steps_per_epoch, epochs=spec.epochs)
    sampled = continued(sampled, spec.checkpoints.found if spec.checkpoints else None)
    return sampled.with_spare_rows() if spec.skip_invalid else sampled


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
    text = f"The learning rate rises from 1x to {most:.3g}x"
    if embedding_layers(layout) and embeddings != most:
        text += f" ({embeddings:.3g}x for embeddings)"
    return f"{text} over {warm_up:.0f} steps, and returns to 1x over the last {cool_down:.0f} of {steps}."
