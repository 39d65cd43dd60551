"""Checks before a run, on a few real rows, that a replica is the caller's model."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.checks import needs_own_compile, stateful_layers
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.internals import rate_schedule
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array, distinct, is_seed, name_of
from distkeras.replication.build import Built
from distkeras.replication.clone import SentModel, plain_tables, receive, send_for_run, variables_among
from distkeras.replication.stand_ins import folding
from distkeras.replication.trial_step import Observation, Subject

_ROWS = 5


@dataclass(frozen=True)
class Checked:
    layout: ModelLayout  # of the driver's copy
    sent: SentModel
    row_values: Mapping[int, float]  # for a layer's place, how many values it puts out for each row
    written: frozenset[int]  # what the step writes beside applying optimizers, by place in `layout.writable`
    dense: frozenset[int]  # the variables that have a dense gradient, by the same places


def check(original: keras.Model, given: Mapping[str, Any], built: Built, batch_size: int) -> Checked:
    """Pickle the model for the workers, and check that they will get the same model."""
    binding, example = built.match.binding, built.match.example
    is_fixed = binding.rows or stateful_layers(original)
    rows = batch_size if is_fixed else _ROWS
    batch = [array.take(range(rows), 0, mode="wrap") for array in example]
    data = as_tensors(binding, batch)
    callers = _callers(original, given, built)
    shrunk = plain_tables(built.layout)
    whole = shrunk if callers.model is built.copy.model else built.copy.source_of(shrunk)
    callers = _without(callers, whole)
    with folding(whole):
        expected = _attempt(callers, data)
    layout = _with_thawed(built, callers, expected)
    few_rows = [array[: rows if is_fixed else 2].copy() for array in batch]
    sent = send_for_run(layout, few_rows)

    own = ModelLayout(*receive(sent))
    replica = Subject(own.model, own.parts.optimizers, [*own.writable, *_seeds(own)])
    layers = internals.all_layers(own.model)
    replica = replace(replica, tables=[layers[each.layer].embeddings for each in layout.parts.tables if each.size])
    found = _attempt(replica, data)
    if isinstance(expected, Observation):
        if isinstance(found, Exception):
            raise _refusal(f"it raises {type(found).__name__}, and the model does not: {found}") from found
        difference = next(_differences(callers, expected, replica, found), None)
        with folding(whole if difference else ()):
            if difference and _repeats(callers, expected, data):
                raise _refusal(difference)

    seen = found if isinstance(found, Observation) else Observation()
    sizes = {place: sum(math.prod(filter(None, t.shape)) for t in each) / rows for place, each in seen.outputs.items()}
    places, engine = {id(each): place for place, each in enumerate(own.writable)}, backends.load().engine
    dense = {places.get(id(variable)) for gradient, variable in seen.gradients if not engine.sparse_parts(gradient)}
    known = frozenset(range(len(own.writable)))
    return Checked(layout, sent, sizes, known.intersection(seen.written), known.intersection(dense))


def _differ(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether the two sides, each as one vector, differ by more than rounding."""
    pairs = [(as_array(this), as_array(that)) for this, that in zip(these, those, strict=False)]
    if len(these) != len(those) or any(this.shape != that.shape for this, that in pairs):
        return True
    if all(np.array_equal(*pair) for pair in pairs):
        return False
    gap = size = 0.0
    for this, that in pairs:
        if "float" in this.dtype.name:
            this, that = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (this, that))
            gap, size = gap + np.square(this - that).sum(), size + np.square(this).sum() + np.square(that).sum()
        elif not np.array_equal(this, that):
            return True
    return bool(gap**0.5 > 5e-4 * size**0.5 + 1e-6)


def _seeds(layout: ModelLayout) -> list[Any]:
    return [*filter(is_seed, layout.model.variables), *layout.parts.seeds]


def _callers(original: keras.Model, given: Mapping[str, Any], built: Built) -> Subject:
    """The caller's model, unless a step would build or compile it. The driver's copy then stands in."""
    copy, layout = built.copy, built.layout
    variables = [*layout.writable, *layout.frozen, *_seeds(layout), *layout.metrics.variables]
    has_grown = len(copy.model.variables) != len(original.variables)
    if has_grown or not (original.built or original.variables) or needs_own_compile(original, given):
        return Subject(copy.model, layout.parts.optimizers, variables)
    view = internals.compiled_view(original, internals.compile_arguments(original) | dict(given), copy.model)
    known = [*copy.source_of(variables), *layout.metrics.variables, *variables_among(copy.originals)]
    optimizers = [(copy.source_of([each])[0], copy.source_of(applied)) for each, applied in layout.parts.optimizers]
    return Subject(view, optimizers, distinct(known))


def _without(subject: Subject, layers: Sequence[keras.layers.Embedding]) -> Subject:
    """Leave out the weights of those tables, which a trial would copy."""
    tables = [layer.embeddings for layer in layers]
    known = set(map(id, tables))
    return replace(subject, variables=[each for each in subject.variables if id(each) not in known], tables=tables)


def _with_thawed(built: Built, callers: Subject, seen: Observation | Exception) -> ModelLayout:
    """Add the frozen weights that the step wrote to `thawed`, such as a teacher's that follows its student."""
    places = seen.written if isinstance(seen, Observation) else ()
    written = set(map(id, built.copy.of(each for place, each in enumerate(callers.variables) if place in places)))
    thawed = [weight for weight in built.layout.frozen if id(weight) in written]
    return ModelLayout(built.layout.model, replace(built.layout.parts, thawed=[*built.layout.parts.thawed, *thawed]))


def _attempt(subject: Subject, data: Any) -> Observation | Exception:
    try:
        with warnings.catch_warnings(action="ignore"):
            return subject.observe(data)
    except Exception as error:  # the user's code may raise anything
        return error


def _repeats(subject: Subject, first: Observation, data: Any) -> bool:
    """Whether a second step equals the first. One that draws from the backend's own generator does not."""
    second = _attempt(subject, data)
    return isinstance(second, Observation) and not any(_differences(subject, first, subject, second))


def _differences(this: Subject, expected: Observation, that: Subject, found: Observation) -> Iterator[str]:
    layers = internals.all_layers(that.model)
    for place, outputs in expected.outputs.items():
        if _differ(outputs, found.outputs.get(place, [])):
            yield f"layer {layers[place].name!r} gives other outputs"
    if _differ([expected.loss], [found.loss]):
        yield "the loss is another"
    if len(expected.gradients) != len(found.gradients):
        yield f"it trains {len(found.gradients)} weights, and the model {len(expected.gradients)}"
    for (gradient, variable), (other, copy) in zip(expected.gradients, found.gradients, strict=False):
        if _differ(_update(gradient, variable), _update(other, copy)):
            yield f"weight {name_of(variable)!r} gets another update"
    leaves = (leaf_optimizers(*(optimizer for optimizer, _ in each.optimizers)) for each in (this, that))
    for own, other in zip(*leaves, strict=False):
        if _differ(_rates(own), _rates(other)):
            yield f"optimizer {own.name!r} has another learning rate"


def _update(gradient: Any, variable: Any) -> list[Any]:
    constrained = [variable.constraint(variable * 3 - 1)] if getattr(variable, "constraint", None) else []
    sparse = backends.load().engine.sparse_parts(gradient)
    return [sparse[1] if sparse else gradient, *constrained]


def _rates(optimizer: keras.Optimizer) -> Sequence[Any]:
    schedule = rate_schedule(optimizer)
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return [schedule(keras.ops.convert_to_tensor(step, "int64")) for step in (1, 1000)]
    return [optimizer.learning_rate] if schedule is None else []


def _refusal(difference: str) -> ModelError:
    return ModelError(
        f"A copy of the model, as workers would get it, is not the model: {difference}. Something that it depends "
        "on does not survive pickling, such as an object with a `__getstate__` or `__reduce__` that drops a part, "
        "or a table that is keyed by `id`. Keep that in plain attributes."
    )
