"""Makes the driver's copy of a compiled model, built for the user's data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras

from distkeras import backends
from distkeras.data.binding import Batch, Binding
from distkeras.embeddings.steps import keeping_counts
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.checks import check_adapted
from distkeras.model.inputs.codes import check_text, trying
from distkeras.model.inputs.matching import Match, Table, match
from distkeras.model.inputs.nesting import as_symbols, as_tensors
from distkeras.model.inputs.padding import with_own_padding
from distkeras.model.inputs.scalars import Spare
from distkeras.model.inputs.signature import Signature
from distkeras.model.inspection import overrides
from distkeras.model.layout import ModelLayout, read_variables, write_variables
from distkeras.model.optimizers.internals import built_for, step_counter
from distkeras.model.optimizers.traits import intercepted, leaf_optimizers, outermost, state_variables
from distkeras.model.preprocessing.hub import preprocessor_of
from distkeras.model.step import StepParts
from distkeras.model.variables import as_array, distinct, is_seed
from distkeras.replication.clone import Copy, copy_of, variables_among
from distkeras.replication.pickling import dump, lock
from distkeras.replication.trial_step import undoing
from distkeras.replication.trials.metric_rules import with_metric_rules
from distkeras.replication.trials.padding_check import with_padding_checked
from distkeras.seeding import seeded

_MORE_STEPS = 11
_OPEN_BATCH = (
    "\nIf it needs the size of a batch as a number: not all batches here are full. Use `keras.ops.shape(x)[0]`, or a "
    "number of rows that the combined batch divides, and a combined batch that the workers share evenly."
)


@dataclass(frozen=True)
class Built:
    copy: Copy
    match: Match
    layout: ModelLayout  # of the copy


@trying()
def build(
    signature: Signature,
    given: Mapping[str, Any],
    tables: Mapping[str, Table],
    methods: Sequence[str],
    *,
    skip_invalid: bool,
    batch_rows: int | None = None,
) -> Built:
    """Copy the signature's model, compile it with what is `given`, and build its `methods` for the tables' rows.

    `batch_rows`: the size of the batches, if they are all alike.
    """
    original = signature.model
    has_own_step = any(overrides(original, method) for method in methods)
    makes_labels = has_own_step or signature.preprocessor is not None or overrides(original, "compute_loss")
    if signature.label_col is None and signature.loss is not None and not makes_labels:
        raise ValueError(
            "`label_col` is None, but the model is compiled with a loss, which needs labels. "
            "For an autoencoder, name the features column as `label_col` too."
        )
    check_adapted(original)
    signature = replace(signature, spares=partial(_spare, original, given, methods))

    def matched_copy(keeps_label_axis: bool) -> tuple[Copy, Match]:
        copy = copy_of(original, given)
        internals.reseed_initializers(copy.model)
        # Once it is built, an F-score no longer refuses labels of shape (rows,), but broadcasts them.
        keeps_label_axis |= any(isinstance(each, keras.metrics.FBetaScore) for each in copy.copies)
        own = replace(signature, preprocessor=preprocessor_of(copy.model), keeps_label_axis=keeps_label_axis)
        found = match(own, copy.model, tables, skip_invalid, as_ragged=backends.load().engine.as_ragged)
        binding = with_own_padding(found.binding, next(iter(found.first_rows.values())), own.columns)
        return copy, replace(found, binding=binding)

    copy, matched = matched_copy(False)
    try:
        return _built(copy, matched, given, methods, batch_rows)
    except ModelError:
        # A scalar label has shape (rows,), but the loss or a metric may need (rows, 1), the shape of its output.
        with suppress(ModelError):
            copy, other = matched_copy(True)
            if other.binding.feeds != matched.binding.feeds:
                return _built(copy, other, given, methods, batch_rows)
        raise


def _built(
    copy: Copy, matched: Match, given: Mapping[str, Any], methods: Sequence[str], batch_rows: int | None
) -> Built:
    model, opened, failures = copy.model, matched.binding, []
    for binding in matched.binding.ever_more_fixed(matched.example, batch_rows):
        matched = replace(matched, binding=binding)
        try:
            parts = _built_parts(copy, matched, given, methods)
        except ModelError:
            raise
        except Exception as error:  # the user's code may raise anything
            failures.append(error)
        else:
            check_text(binding, model)
            parts = with_metric_rules(model, with_other_variables(model, parts), methods, matched)
            layout = ModelLayout(model, parts)
            return Built(copy, with_padding_checked(matched, opened, layout, methods, batch_rows), layout)
    check_text(opened, model)
    remedy = _OPEN_BATCH if "None" in str(failures[0]) and not batch_rows else ""
    raise ModelError(
        f"The model, its loss or its metrics do not take the data ({matched.binding}): {failures[0]}{remedy}"
    ) from failures[0]


@contextmanager
def _spare(original: keras.Model, given: Mapping[str, Any], methods: Sequence[str]) -> Iterator[Spare]:
    """Make a copy to try inputs on. What it draws does not change the initial weights of the real copy."""

    def rehearse(binding: Binding, batch: Batch) -> None:
        _built_parts(copy, Match(binding, {}, batch, {}), given, methods)
        if not (copy.model.run_eagerly or overrides(copy.model, methods[0])):
            internals.trace_loss(copy.model, as_symbols(binding), "train_step" in methods)

    with lock, seeded(0), internals.own_default_seeds(0):
        copy = copy_of(original, given)
        yield Spare(copy.model, rehearse)


def _built_parts(copy: Copy, matched: Match, given: Mapping[str, Any], methods: Sequence[str]) -> StepParts:
    model, own = copy.model, [method for method in methods if overrides(copy.model, method)]
    try:
        internals.build_for(model, as_symbols(matched.binding))
    except Exception:
        # A GAN has no `call`, eager code need not be traceable, and Keras traces ragged tensors as dense ones.
        if not (own or model.run_eagerly or matched.binding.as_ragged):
            raise
    if "train_step" in own:
        parts = _rehearsed(copy, matched, given)
    else:
        if model.run_eagerly or matched.binding.as_ragged:  # which builds it, if tracing could not
            _rehearse(model, "test_step", matched)
        if "train_step" in methods and not all(layer.built for layer in internals.all_layers(model)):
            known = matched.binding.ever_more_fixed(matched.example, len(matched.example[0]))[-1]
            with suppress(Exception):  # a layer may be unused, and the code need not be traceable
                internals.trace_loss(model, as_symbols(known), True)
        is_trained = "train_step" in methods and bool(model.trainable_weights)
        parts = StepParts([(model.optimizer, model.trainable_weights)] if is_trained else [])
    if "test_step" in methods and own:
        names = {mean.name for mean in parts.logged}
        more = [mean for mean in _logged(model, _rehearse(model, "test_step", matched)) if mean.name not in names]
        parts = replace(parts, logged=[*parts.logged, *more])
    return parts


def continue_optimizers(built: Built, given: Mapping[str, Any]) -> None:
    """Build the copy's optimizers. The model's own go on from their state, as in a second `fit`."""
    built.layout.parts.build_optimizers()
    weights, optimizers = built.layout.trainable.variables, built.layout.optimizers
    for optimizer, original in zip(optimizers, built.copy.source_of(optimizers), strict=True):
        if original is not given.get("optimizer"):
            state = read_variables(state_variables(original, built.copy.source_of(weights)))
            write_variables(state_variables(optimizer, weights), state)


def optimizers_in(model: keras.Model) -> list[keras.Optimizer]:
    """All the optimizers that a model holds and no other wraps, in an order that holds for any copy of it."""
    return outermost([each for each in dump(model, values=False).contents if isinstance(each, keras.Optimizer)])


def _rehearsed(copy: Copy, matched: Match, given: Mapping[str, Any]) -> StepParts:
    """Go through a `train_step` of the user's own, to see what it applies, writes and reports."""
    model, applied = copy.model, dict[int, keras.Optimizer]()
    candidates = optimizers_in(model)
    engine = backends.load().engine
    is_eager = engine.branches_freely or engine.is_eager(model)

    def has_idle() -> bool:
        """Eager code shows only the branch that it takes. A model has an optimizer even if its step uses others."""
        idle = [each for each in candidates if id(each) not in applied and not (each is model.optimizer and applied)]
        return is_eager and bool(idle)

    def apply(optimizer: keras.Optimizer, known: list[Any], gradients: list[Any], variables: list[Any]) -> Any:
        applied[id(optimizer)] = optimizer
        if not optimizer.built:  # on JAX, state that is made in a trace would have no values afterwards
            wanted = known or _to_build_for(model, optimizer, variables)
            backends.load().objects.call_untraced(partial(optimizer.build, wanted))
        if is_eager:  # its count may decide when another optimizer is applied
            step_counter(leaf_optimizers(optimizer)[0]).assign_add(1)
        return gradients if _is_traced(model) else None  # a trace may be kept, so it must be whole

    written: dict[int, keras.Variable] = {}
    with ExitStack() as stack:
        stack.enter_context(
            internals.noticing_assignments(model.weights, lambda each: written.setdefault(id(each), each))
        )
        for optimizer, original in zip(candidates, copy.source_of(candidates), strict=True):
            known = [] if original is given.get("optimizer") else copy.of(built_for(original))
            stack.enter_context(
                intercepted(optimizer, known or model.trainable_weights, partial(apply, optimizer, known))
            )
        logs = _rehearse(model, "train_step", matched, again=has_idle)
    if "optimizer" in given and applied and id(model.optimizer) not in applied:
        raise ModelError(
            f"The `train_step` of {type(model).__name__} does not apply `self.optimizer`, so `worker_optimizer` "
            "would have no effect. Compile the model with the optimizers that it is to use, and leave that option out."
        )
    optimizers = [(each, built_for(each)) for each in candidates if id(each) in applied]
    return StepParts(optimizers, thawed=list(written.values()), logged=_logged(model, logs), has_idle=has_idle())


def _to_build_for(model: keras.Model, optimizer: keras.Optimizer, variables: list[Any]) -> list[Any]:
    """A step may apply the model's optimizer to one part of the weights after another."""
    if optimizer is not model.optimizer or overrides(model, "compile"):
        return variables
    return distinct([*model.trainable_weights, *variables])


def _rehearse(model: keras.Model, method: str, matched: Match, again: Callable[[], bool] = bool) -> Any:
    """Go through a step, and return its logs. That makes the variables that it needs, and changes none.

    A few more steps follow for as long as `again` says so.
    """
    engine = backends.load().engine
    if engine.trace and _is_traced(model):
        return engine.trace(getattr(model, method), matched.binding)
    variables, data = variables_among(dump(model, values=False).contents), as_tensors(matched.binding, matched.example)
    with engine.eagerly(variables), undoing(variables), keeping_counts(model):
        logs = engine.trial(model, method, data)[0]
        for _ in range(_MORE_STEPS):
            if again() and isinstance(more := engine.trial(model, method, data)[0], Mapping):
                logs = {**more, **(logs or {})}
        return logs


def _is_traced(model: keras.Model) -> bool:
    return backends.load().engine.trace is not None and not model.run_eagerly


def _logged(model: keras.Model, logs: Any) -> list[keras.metrics.Mean]:
    tracked = model.get_metrics_result()
    names = [name for name in logs if not keras.tree.is_nested(logs[name])] if isinstance(logs, Mapping) else []
    return [keras.metrics.Mean(name=name) for name in names if name not in tracked]


def with_other_variables(model: keras.Model, parts: StepParts) -> StepParts:
    """Add the variables that are neither weights nor the state of an optimizer or a metric."""
    contents = dump((model, parts), values=False).contents
    keepers: Sequence[Any] = [model, *(each for each in contents if isinstance(each, keras.Optimizer | keras.Metric))]
    known = {id(variable) for keeper in keepers for variable in keeper.variables}
    others = [variable for variable in variables_among(contents) if id(variable) not in known]
    held = [each for each in others if not is_seed(each) and as_array(each).dtype.kind in "biuf"]
    auto_jit = model.jit_compile == internals.automatic_jit(model)
    return replace(parts, held=held, seeds=list(filter(is_seed, others)), auto_jit=auto_jit)
