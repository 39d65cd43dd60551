"""Takes a step on a few real rows to see what the user's own metrics are given, and finds how their states merge."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras

from distkeras import backends
from distkeras.embeddings.steps import keeping_counts
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.matching import Match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import overrides, patched
from distkeras.model.layout import ModelLayout
from distkeras.model.metrics import saving, trial
from distkeras.model.metrics.plain_data import NotPlain, Outline
from distkeras.model.metrics.tally import MetricRules, Replay, Rule
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, distinct
from distkeras.replication.clone import variables_among
from distkeras.replication.pickling import dump
from distkeras.replication.trial_step import undoing
from distkeras.seeding import seeded

_PARTS_OF_A_STEP = "train_step", "test_step", "compute_loss", "compute_metrics"


@dataclass(frozen=True)
class _Seen:
    """What a step does to the metrics, which are named by their `id`."""

    calls: dict[int, list[trial.Call]]  # of `update_state`
    reset: set[int] = field(default_factory=set)
    bypassed: set[int] = field(default_factory=set)  # it changes these without a call of `update_state`

    def updates(self, metric: keras.Metric) -> list[trial.Update]:
        return trial.updates(metric, self.calls[id(metric)])


def with_metric_rules(model: keras.Model, parts: StepParts, methods: Sequence[str], matched: Match) -> StepParts:
    """Add `metric_rules` to the parts of a model that is built for these `methods`."""
    metrics = distinct(internals.all_metrics(model))
    if not (any(map(_needs_trial, metrics)) or _may_reset(model)):
        return parts
    variables = variables_among(dump((model, parts), values=False).contents)
    # Keras's own training step gives the metrics what its test step does, which is quicker.
    methods = list(dict.fromkeys(method if overrides(model, method) else "test_step" for method in methods))
    step = partial(_step, model, parts, methods, as_tensors(matched.binding, matched.example), variables)
    with seeded(0), warnings.catch_warnings(action="ignore"), saving.keeping(metrics):
        seen = _observed(metrics, step)
        with backends.load().engine.eagerly(variables), undoing([*parts.seeds, *parts.held]):
            found = _rules(metrics, seen, step, _trained(model, parts))
            with undoing(parts.held) as written:
                for replay in found.replays:
                    any(map(trial.attempt, seen.updates(replay.metric)))
    # A variable that an update writes is the state of a replayed metric, and no worker's value may replace it.
    held = [variable for place, variable in enumerate(parts.held) if place not in written]
    return replace(parts, metric_rules=found, held=held)


def _needs_trial(metric: keras.Metric) -> bool:
    """Keras's own metrics are all sums that start from 0."""
    has_no_update = type(metric).update_state is keras.Metric.update_state
    return has_no_update or overrides(metric, "update_state") or overrides(metric, "reset_state")


def _may_reset(model: keras.Model) -> bool:
    """Whether a part of the step names a way to reset metrics, as it would to report the last batch alone."""
    own = [inspect.unwrap(getattr(model, name)) for name in _PARTS_OF_A_STEP if overrides(model, name)]
    names = {name for each in own if hasattr(each, "__code__") for name in each.__code__.co_names}
    return bool(names & {"reset_state", "reset_metrics"})


def _trained(model: keras.Model, parts: StepParts) -> set[int]:
    """The `id` of each variable whose value on the driver lags behind the workers'."""
    of_optimizers = [variable for optimizer, _ in parts.optimizers for variable in optimizer.variables]
    weights = set(map(id, model.weights)) - set(map(id, ModelLayout(model, parts).frozen))
    return weights | set(map(id, of_optimizers)) if parts.optimizers else set()


def _rules(metrics: Sequence[keras.Metric], seen: _Seen, step: trial.Update, trained: set[int]) -> MetricRules:
    rules: list[Rule] = []
    reads: dict[int, list[Any]] = {}
    replayed = [metric for metric in metrics if id(metric) in seen.reset]
    for metric in filter(_needs_trial, metrics):
        if id(metric) in seen.bypassed and not any(_shares(metric, other) for other in metrics):
            if (found := trial.rules_of(metric, [step], needs_evidence=False)) is None:
                raise _bypassed(metric)
            rules += found
            continue
        reached = [each for each in dump(metric, values=False).contents if id(each) in trained]
        reads[id(metric)], in_result = trial.reads(metric, seen.updates(metric), reached)
        if in_result or (found := trial.rules_of(metric, seen.updates(metric))) is None:
            replayed.append(metric)
        else:
            rules += found
    replays = []
    for metric in _with_sharers(replayed, metrics):
        _check_arguments(metric, seen.calls[id(metric)])
        replays.append(Replay(metric, trial.is_savable(metric, seen.updates(metric)), reads.get(id(metric), ())))
    on_driver = {id(variable) for replay in replays for variable in replay.metric.variables}
    return MetricRules([rule for rule in rules if id(rule.variable) not in on_driver], replays)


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
        stack.enter_context(keeping_counts(model))
        stack.enter_context(undoing([each for each in variables if id(each) not in of_metrics]))
        for optimizer, known in parts.optimizers:
            stack.enter_context(intercepted(optimizer, known, lambda gradients, applied: None))
            stack.enter_context(patched(optimizer, "scale_loss", lambda loss: loss))
        for method in methods:
            values += engine.trial(model, method, data, noted)[1]
    return values


def _observed(metrics: Sequence[keras.Metric], step: Callable[..., list[Any]]) -> _Seen:
    engine, seen = backends.load().engine, _Seen({id(metric): [] for metric in metrics})
    called: list[tuple[keras.Metric, Outline]] = []
    fresh: list[list[Any]] = []  # the tensors of the calls, until the step ends

    def update(metric: keras.Metric, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outline, tensors = Outline.of_call(args, kwargs)
        called.append((metric, outline))
        fresh.append(list(map(engine.detached, tensors)))
        return real(*args, **kwargs)

    def reset(metric: keras.Metric, real: Callable[[], Any]) -> Any:
        seen.reset.add(id(metric))
        return real()

    def noted() -> list[list[Any]]:
        return [fresh.pop(0) for _ in range(len(fresh))]

    with ExitStack() as stack, suppress(Exception):  # with no evidence, every metric is replayed
        for metric in metrics:
            metric.reset_state()
        for metric in metrics:
            stack.enter_context(patched(metric, "update_state", partial(update, metric, metric.update_state)))
            stack.enter_context(patched(metric, "reset_state", partial(reset, metric, metric.reset_state)))
        before = list(map(trial.fingerprint, metrics))
        for (metric, outline), tensors in zip(called, step(noted), strict=True):
            if all(tensor is not None for tensor in tensors):
                seen.calls[id(metric)].append(trial.Call(outline, list(map(as_array, tensors))))
        changed = {id(metric) for metric, old in zip(metrics, before, strict=True) if trial.fingerprint(metric) != old}
        seen.bypassed.update(changed - {id(metric) for metric, _ in called})
    return seen


def _shares(this: keras.Metric, that: keras.Metric) -> bool:
    return this is not that and not set(map(id, this.variables)).isdisjoint(map(id, that.variables))


def _with_sharers(replayed: Sequence[keras.Metric], metrics: Sequence[keras.Metric]) -> list[keras.Metric]:
    """A metric may hold another that the model also has. All updates of a variable must be made in one place."""
    found = [metric for metric in metrics if any(metric is each or _shares(metric, each) for each in replayed)]
    return found if len(found) == len(distinct(replayed)) else _with_sharers(found, metrics)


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
