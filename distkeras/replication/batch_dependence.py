"""Compares a step on a whole batch with steps on its two parts, as two workers would take them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import keras
import numpy as np

from distkeras import backends
from distkeras.arrays import Merge
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.model.variables import as_array, name_of
from distkeras.replication.trial_step import Observation, Subject, unreduced
from distkeras.staleness.averaging import merged, weighted_mean

_PARTS = (2, 3)  # unequal, so that a mean of means shows
ROWS = sum(_PARTS)
_SPANS = slice(_PARTS[0]), slice(_PARTS[0], ROWS)


@dataclass(frozen=True)
class Split:
    warnings: list[str] = field(default_factory=list)
    merges: dict[int, Merge] = field(default_factory=dict)  # see `OwnStep`


def split(subject: Subject, binding: Binding, batch: Batch, writable: int) -> Split:
    """Find what depends on other rows of a batch, and how to merge the variables that the step writes.

    The subject's variables begin with the `writable` ones, and end with its random states.
    Keras's own layers run as in inference, which takes out BatchNormalization and noise. If the user's draw random
    numbers, so do they. Of a step that is random even then, only the compiled losses can be compared.
    """
    layers = internals.all_layers(subject.model)
    inner = [place for place, layer in enumerate(layers) if not isinstance(layer, keras.Model)]
    stock = [place for place in inner if is_from_keras(type(layers[place]))]
    coarse = any("16" in layer.compute_dtype or layer.quantization_mode for layer in layers)
    batch = [array.take(range(ROWS), 0, mode="wrap") for array in batch]
    data = [as_tensors(binding, [array[span] for array in batch]) for span in (slice(None), *_SPANS)]
    merges: dict[int, Merge] = {}
    losses: list[str] = []
    for calmed in [stock] if stock == inner else [stock, inner]:
        try:
            with warnings.catch_warnings(action="ignore"):
                whole, *parts = (subject.observe(each, calmed) for each in data)
                losses = list(_losses_across_rows(subject.model, whole, coarse))
                causes = [*_layers_across_rows(layers, whole, parts, coarse), *losses]
                causes = causes or list(_step_across_rows(subject.model, whole, parts, coarse))
                draws = any(place >= writable for place in whole.written)
                is_random = draws or (causes and _vary(whole, subject.observe(data[0], calmed)))
        except Exception:  # it takes only batches of a certain size, say
            break
        written = {place for seen in (whole, *parts) for place in seen.written if place < writable} - set(merges)
        found = {place: _merge_of(as_array(subject.variables[place]), place, whole, parts) for place in written}
        merges |= {place: how or "mean" for place, how in found.items()}
        if not is_random:
            unmerged = [subject.variables[place] for place, how in found.items() if how is None]
            return Split([*map(_warning, causes), *map(_written_warning, unmerged)][:1], merges)
    return Split(list(map(_warning, losses)), merges)


def values_of(gradient: Any) -> Any:
    """The rows of a sparse gradient, or a dense one as it is."""
    sparse = backends.load().engine.sparse_parts(gradient)
    return sparse[1] if sparse else gradient


def differ(these: Sequence[Any], those: Sequence[Any], coarse: bool = False) -> bool:
    """Whether the two sides, each as one vector, differ by more than rounding: that of half precision if `coarse`."""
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
    return bool(gap**0.5 > (0.05 if coarse else 5e-4) * size**0.5 + 1e-6)


def _rows_differ(value: Any, pieces: Sequence[Any], coarse: bool) -> bool:
    value, pieces = as_array(value), list(map(as_array, pieces))
    by_row = [(rows, *value.shape[1:]) for rows in (ROWS, *_PARTS)] == [each.shape for each in (value, *pieces)]
    return by_row and differ([value], [np.concatenate(pieces)], coarse)


def _means_differ(values: Sequence[Any], pieces: Sequence[Sequence[Any]], coarse: bool) -> bool:
    whole, *parts = ([as_array(each).astype(float) for each in side] for side in (values, *pieces))
    return differ(whole, [weighted_mean(alike, _PARTS) for alike in zip(*parts, strict=False)], coarse)


def _layers_across_rows(
    layers: Sequence[keras.Layer], whole: Observation, parts: Sequence[Observation], coarse: bool
) -> Iterator[str]:
    """Name the layers whose output for a row changes with the batch, from the inputs onwards."""
    for place, outputs in whole.outputs.items():
        by_output = zip(outputs, *(part.outputs.get(place, []) for part in parts), strict=False)
        if any(_rows_differ(value, pieces, coarse) for value, *pieces in by_output):
            yield f"Layer {layers[place].name!r}"


def _losses_across_rows(model: keras.Model, whole: Observation, coarse: bool) -> Iterator[str]:
    """Name the losses that are no mean over rows. Each gets parts of the whole's outputs, so noise does not matter."""

    def on(span: slice, loss: keras.Loss, arguments: tuple[Any, ...]) -> Any:
        def call(arguments: tuple[Any, ...]) -> Any:
            return unreduced(
                loss, *keras.tree.map_structure(lambda each: each if each is None else each[span], arguments)
            )

        return as_array(backends.load().engine.once(model, call, arguments))

    for loss, arguments in whole.losses:
        if all(each is None or tuple(each.shape[:1]) == (ROWS,) for each in keras.tree.flatten(arguments)):
            values, again, *pieces = (on(span, loss, arguments) for span in (slice(None), slice(None), *_SPANS))
            mean, *means = ([each.astype(float).mean()] for each in (values, *pieces))
            if not differ([values], [again]) and (
                _rows_differ(values, pieces, coarse) or _means_differ(mean, means, coarse)
            ):
                yield f"The loss {loss.name!r}"


def _step_across_rows(
    model: keras.Model, whole: Observation, parts: Sequence[Observation], coarse: bool
) -> Iterator[str]:
    if overrides(model, "train_step"):
        gradients = [[gradient for gradient, v in seen.gradients if not _is_state(v)] for seen in (whole, *parts)]
        if _means_differ(gradients[0], gradients[1:], coarse):
            yield f"The `train_step` of {type(model).__name__}"
    elif _means_differ([whole.loss], [[part.loss] for part in parts], coarse):
        own = [layer for layer in internals.all_layers(model) if not is_from_keras(type(layer))]
        adding = [layer.name for layer in own if internals.has_added_loss(layer)]
        yield f"The `add_loss` of layer {adding[0]!r}" if adding else "The model's `compute_loss`"


def _is_state(variable: Any) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)


def _vary(first: Observation, second: Observation) -> bool:
    flat = [keras.tree.flatten([s.outputs, s.loss, [values_of(g) for g, _ in s.gradients]]) for s in (first, second)]
    return not all(np.array_equal(as_array(this), as_array(that)) for this, that in zip(*flat, strict=False))


def _merge_of(before: np.ndarray, place: int, whole: Observation, parts: Sequence[Observation]) -> Merge | None:
    """The merge that turns the parts' changes to a variable into the whole batch's change, if there is one."""
    wanted, *changes = (seen.written.get(place, before).astype(float) - before for seen in (whole, *parts))
    slack = 1e-3 * np.abs(wanted).max(initial=0) + 1e-6 * np.abs(before.astype(float))
    return next(
        (how for how in get_args(Merge) if (np.abs(merged(how, changes, _PARTS) - wanted) <= slack).all()), None
    )


def _warning(cause: str) -> str:
    return (
        f"{cause} looks at other rows of its batch, or is no mean over rows. It sees one worker's batch, not the "
        "combined batch, so the weights will not be those of `fit` on that. Choose `batch_size` for it, or use "
        "one worker."
    )


def _written_warning(variable: Any) -> str:
    return (
        f"The training step writes {name_of(variable)!r} from one worker's batch, not the combined batch. The "
        "workers' values are averaged after each step, which for this variable is not what `fit` would give."
    )
