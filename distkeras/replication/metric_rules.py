"""Takes a step on a few real rows to see what the user's own metrics are given, and finds how their states merge."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from distkeras import backends
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.matching import Match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import overrides, patched
from distkeras.model.metrics import saving, trial
from distkeras.model.metrics.plain_data import NotPlain, Outline
from distkeras.model.metrics.tally import MetricRules, Rule
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, distinct
from distkeras.replication.clone import variables_among
from distkeras.replication.pickling import dump
from distkeras.replication.trial_step import undoing
from distkeras.seeding import seeded

_Calls = dict[int, list[trial.Call]]  # by the `id` of their metric


def with_metric_rules(model: keras.Model, parts: StepParts, methods: Sequence[str], matched: Match) -> StepParts:
    """Add `metric_rules` to the parts of a model that is built for these `methods`."""
    metrics = distinct(internals.all_metrics(model))
    if not any(map(_needs_trial, metrics)):
        return parts
    variables = variables_among(dump((model, parts), values=False).contents)
    # Keras's own training step gives the metrics what its test step does, which is quicker.
    methods = distinct(method if overrides(model, method) else "test_step" for method in methods)
    step = partial(_step, model, parts, methods, as_tensors(matched.binding, matched.example), variables)
    with seeded(0), warnings.catch_warnings(action="ignore"), saving.keeping(metrics):
        calls, bypassed = _observed(metrics, step)
        with backends.load().engine.eagerly(variables), undoing([*parts.seeds, *parts.held]):
            found = _rules(metrics, calls, bypassed, step)
            with undoing(parts.held) as written:
                for metric in found.replayed:
                    any(map(trial.attempt, trial.updates(metric, calls[id(metric)])))
    # A variable that an update writes is the state of a replayed metric, and no worker's value may replace it.
    held = [variable for place, variable in enumerate(parts.held) if place not in written]
    return replace(parts, metric_rules=found, held=held)


def _needs_trial(metric: keras.Metric) -> bool:
    """Keras's own metrics are all sums that start from 0."""
    has_no_update = type(metric).update_state is keras.Metric.update_state
    return has_no_update or overrides(metric, "update_state") or overrides(metric, "reset_state")


def _rules(metrics: Sequence[keras.Metric], calls: _Calls, bypassed: set[int], step: trial.Update) -> MetricRules:
    rules: list[Rule] = []
    replayed = []
    for metric in filter(_needs_trial, metrics):
        if id(metric) in bypassed and not any(_shares(metric, other) for other in metrics):
            if (found := trial.rules_of(metric, [step], needs_evidence=False)) is None:
                raise _bypassed(metric)
        else:
            found = trial.rules_of(metric, trial.updates(metric, calls[id(metric)]))
        if found is None:
            replayed.append(metric)
        else:
            rules += found
    replayed = _with_sharers(replayed, metrics)
    for metric in replayed:
        _check_arguments(metric, calls[id(metric)])
    savable = [metric for metric in replayed if trial.is_savable(metric, trial.updates(metric, calls[id(metric)]))]
    on_driver = {id(variable) for metric in replayed for variable in metric.variables}
    return MetricRules([rule for rule in rules if id(rule.variable) not in on_driver], replayed, savable)


def _step(
    model: keras.Model,
    parts: StepParts,
    methods: Sequence[str],
    data: Any,
    variables: Sequence[Any],
    noted: Callable[[], Any] = tuple,
) -> list[Any]:
    """Take the model's steps, so that only its metrics change. Returns the values from `noted` after each."""
    engine, values = backends.load().engine, []
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    with ExitStack() as stack:
        stack.enter_context(engine.eagerly(variables))
        stack.enter_context(internals.eager_float8(model))
        stack.enter_context(undoing([each for each in variables if id(each) not in of_metrics]))
        for optimizer, known in parts.optimizers:
            stack.enter_context(intercepted(optimizer, known, lambda gradients, applied: None))
            stack.enter_context(patched(optimizer, "scale_loss", lambda loss: loss))
        for method in methods:
            values += engine.trial(model, method, data, noted)[1]
    return values


def _observed(metrics: Sequence[keras.Metric], step: Callable[..., list[Any]]) -> tuple[_Calls, set[int]]:
    """The calls of `update_state` in a step, and the `id` of each metric that the step changes without such a call."""
    engine, calls = backends.load().engine, {id(metric): list[trial.Call]() for metric in metrics}
    seen: list[tuple[keras.Metric, Outline]] = []
    fresh: list[list[Any]] = []

    def update(metric: keras.Metric, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outline, tensors = Outline.of_call(args, kwargs)
        seen.append((metric, outline))
        fresh.append(list(map(engine.detached, tensors)))
        return real(*args, **kwargs)

    def noted() -> list[list[Any]]:
        return [fresh.pop(0) for _ in range(len(fresh))]

    with ExitStack() as stack, suppress(Exception):  # with no evidence, every metric is replayed
        for metric in metrics:
            metric.reset_state()
            stack.enter_context(patched(metric, "update_state", partial(update, metric, metric.update_state)))
        before = list(map(trial.fingerprint, metrics))
        for (metric, outline), tensors in zip(seen, step(noted), strict=True):
            if all(tensor is not None for tensor in tensors):
                calls[id(metric)].append(trial.Call(outline, list(map(as_array, tensors))))
        changed = {id(metric) for metric, old in zip(metrics, before, strict=True) if trial.fingerprint(metric) != old}
        return calls, changed - {id(metric) for metric, _ in seen}
    return calls, set()


def _shares(this: keras.Metric, that: keras.Metric) -> bool:
    return this is not that and not set(map(id, this.variables)).isdisjoint(map(id, that.variables))


def _with_sharers(replayed: Sequence[keras.Metric], metrics: Sequence[keras.Metric]) -> list[keras.Metric]:
    """A metric may hold another that the model also has. All updates of a variable must be made in one place."""
    found = [metric for metric in metrics if any(metric is each or _shares(metric, each) for each in replayed)]
    return found if len(found) == len(replayed) else _with_sharers(found, metrics)


def _check_arguments(metric: keras.Metric, calls: Sequence[trial.Call]) -> None:
    try:
        for call in calls:
            call.outline.check()
    except NotPlain as error:
        raise ModelError(
            f"The state of metric {metric.name!r} is not made of sums, maxima and minima, so the driver has to update "
            f"it. But its `update_state` is given a {error}, which cannot be sent there. Give it dense tensors, "
            "numbers and strings, or keep only sums, maxima and minima in its variables."
        ) from None


def _bypassed(metric: keras.Metric) -> ModelError:
    return ModelError(
        f"The state of metric {metric.name!r} is not made of sums, maxima and minima, so the driver has to update it. "
        "But the model changes it without calling its `update_state`. Make those changes in `update_state`."
    )
