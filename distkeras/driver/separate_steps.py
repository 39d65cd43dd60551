"""Plans what workers that step apart merge beside their weights. That is all trainers but AllReduce."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

from distkeras.errors import ModelError
from distkeras.model.checks import synchronized_layers
from distkeras.model.inputs.matching import Match
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import name_of
from distkeras.replication.clone import SentModel, receive
from distkeras.replication.trials.written_state import kinds_of_state, own_state
from distkeras.staleness.state import Average, Kind, State, StateVariable, WithAverage
from distkeras.workers.asynchronous import AsynchronousScheme
from distkeras.workers.local_sgd import AveragingScheme
from distkeras.workers.plan import Scheme


def with_state(
    scheme: Scheme, layout: ModelLayout, sent: SentModel, match: Match, workers: int
) -> tuple[Scheme, list[str]]:
    """The scheme, told of this model's state; and a note if some of that state has no exact merge."""
    if not isinstance(scheme, AveragingScheme | AsynchronousScheme):
        return scheme, []
    kinds: dict[int, Kind | None] = {}
    if workers > 1:
        _say_if_synchronized(layout)
        if own_state(layout):
            kinds = kinds_of_state(ModelLayout(*receive(sent)), match.binding, match.example)
    state, averages = _state(layout, kinds), _averages(layout)
    if not (state or averages or kinds) or scheme.steps_the_model(workers):
        return scheme, []
    notes = [_unmerged(layout.writable[place]) for place, kind in kinds.items() if kind is None][:1]
    if isinstance(scheme, AveragingScheme):  # every trainer takes the mean of moving weights at its own pace
        state = state.where(lambda each: (each.part, each.kind, each.is_shared) != ("moving", "mean", False))
        return replace(scheme, state=state, averages=averages), notes
    state = state.where(lambda each: (each.part, each.kind) != ("moving", "mean"))
    rule = WithAverage(scheme.rule, _momentum_of_centre(layout, averages)) if averages else scheme.rule
    return replace(scheme, rule=rule, state=state, averages=averages), notes


def _state(layout: ModelLayout, found: dict[int, Kind | None]) -> State:
    kinds, variables = dict(found), []
    trained = {id(each) for _, applied in layout.parts.optimizers for each in applied}
    inexact = {_owner(layout.writable[place]) for place, kind in kinds.items() if kind is None}
    spans, first_moving = [*layout.trainable.spans, *layout.moving.spans], len(layout.trainable.spans)
    for place, variable in enumerate(layout.writable):
        size, is_float = math.prod(variable.shape), "float" in str(variable.dtype)
        if place < first_moving:
            if variable.overwrite_with_gradient:
                variables.append(StateVariable("float8", "trainable", spans[place].start, size))
            continue
        if id(variable) in trained:
            kind: Kind = "trained"
        elif place in kinds and (kinds[place] or is_float):
            kind = kinds[place] or "mean"
        else:
            continue
        is_shared = kind == "trained" or _owner(variable) not in inexact
        if place < len(spans):
            variables.append(StateVariable(kind, "moving", spans[place].start, size, is_shared))
        else:
            variables.append(StateVariable(kind, "counters", place - len(spans), size, is_shared))
    return State(tuple(variables))


def _owner(variable: Any) -> str:
    """The path of the variable's layer. It is empty for all that are outside the layers, or the backend's own."""
    return getattr(variable, "path", "").rpartition("/")[0]


def _averages(layout: ModelLayout) -> tuple[Average, ...]:
    keys = {id(variable): key for key, variable in layout.optimizer_variables().items()}
    averages = []
    for leaf in leaf_optimizers(*layout.optimizers):
        for variable in leaf.variables:
            if leaf.use_ema and variable.name.rpartition("_")[2] == "average":
                key = keys[id(variable)]
                index = key.rpartition("/")[2]
                span = layout.trainable.spans[int(index)] if index.isdigit() else None
                steps_key = keys[id(step_counter(leaf))]
                averages.append(Average(key, steps_key, float(leaf.ema_momentum), span, tuple(variable.shape)))
    return tuple(averages)


def _momentum_of_centre(layout: ModelLayout, averages: tuple[Average, ...]) -> float:
    if any(leaf.use_ema and leaf.ema_overwrite_frequency for leaf in leaf_optimizers(*layout.optimizers)):
        raise ModelError(
            "The optimizer has `ema_overwrite_frequency`, so each worker would put its own average in place of its "
            "weights, and an asynchronous trainer would take that jump for progress. Leave it out: the model then gets "
            "the average at the end of the run. Or use AllReduce or AveragingTrainer."
        )
    if len(momenta := {each.momentum for each in averages}) > 1:
        raise ModelError(
            f"The optimizers have `use_ema` with the momenta {sorted(momenta)}, but an asynchronous trainer keeps one "
            "average of its centre. Give them the same `ema_momentum`, or use AllReduce or AveragingTrainer."
        )
    return momenta.pop()


def _say_if_synchronized(layout: ModelLayout) -> None:
    if layers := synchronized_layers(layout.model):
        warnings.warn(
            f"Layer {layers[0].name!r} is a synchronized BatchNormalization. This trainer's workers step apart, so it "
            "normalizes each worker's batch, as a plain one does. AllReduce gives it the combined batch.",
            stacklevel=2,
        )


def _unmerged(variable: Any) -> str:
    outcome = "the workers' mean" if "float" in str(variable.dtype) else "one worker's value"
    return (
        f"The step writes {name_of(variable)!r}, which is no sum, mean, maximum or minimum over rows. Each worker "
        f"writes it from its own batches, as it does BatchNormalization's statistics, and the model gets {outcome}."
    )
