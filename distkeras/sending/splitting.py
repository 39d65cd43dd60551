"""Compares a step on a whole batch with steps on its two parts, as two workers would take them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import keras
import numpy as np

from distkeras.arrays import Merge
from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.batches import as_tensors
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.sending.observing import Observation, Subject
from distkeras.staleness.averaging import merged, weighted_mean

_PARTS = (2, 3)  # unequal, so that a mean of means shows
ROWS = sum(_PARTS)


@dataclass(frozen=True)
class Split:
    warnings: list[str] = field(default_factory=list)
    merges: dict[int, Merge] = field(default_factory=dict)  # see `OwnStep`


def split(subject: Subject, binding: Binding, batch: Batch, writable: int) -> Split:
    """The subject's variables begin with the `writable` ones, and end with its random states.

    Keras's own layers run as in inference, which takes out BatchNormalization and noise. If the user's draw random
    numbers, so do they. A step that is random even then cannot be compared.
    """
    layers = internals.all_layers(subject.model)
    inner = [place for place, layer in enumerate(layers) if not isinstance(layer, keras.Model)]
    stock = [place for place in inner if is_from_keras(type(layers[place]))]
    spans = range(ROWS), range(_PARTS[0]), range(_PARTS[0], ROWS)
    data = [as_tensors(binding, [array.take(span, 0, mode="wrap") for array in batch]) for span in spans]
    merges: dict[int, Merge] = {}
    unmerged: list[str] = []
    for calmed in [stock] if stock == inner else [stock, inner]:
        try:
            with warnings.catch_warnings(action="ignore"):
                whole, *parts = (subject.observe(each, calmed) for each in data)
                culprit = next(_across_rows(subject.model, whole, parts), None)
                is_random = any(place >= writable for place in whole.written) or (
                    culprit and _vary(whole, subject.observe(data[0], calmed))
                )
        except Exception:  # it takes only batches of a certain size, say
            break
        for place in {place for seen in (whole, *parts) for place in seen.written if place < writable} - set(merges):
            how = _merge_of(np.asarray(subject.variables[place].numpy()), place, whole, parts)
            merges[place] = how or "mean"
            unmerged += [] if how or is_random else [getattr(subject.variables[place], "path", "a variable")]
        if not is_random:
            return Split([_warning(culprit)] if culprit else list(map(_written_warning, unmerged)), merges)
    return Split([], merges)


def as_array(value: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value))


def differ(these: Sequence[Any], those: Sequence[Any], coarse: bool = False) -> bool:
    """By more than rounding does, taking each side as one vector. `coarse`: half precision went into them."""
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


def _across_rows(model: keras.Model, whole: Observation, parts: Sequence[Observation]) -> Iterator[str]:
    """What gives something else for the parts than for the whole, from the inputs onwards."""
    layers = internals.all_layers(model)
    coarse = any("16" in layer.compute_dtype or layer.quantization_mode for layer in layers)

    def rows_differ(value: Any, pieces: Sequence[Any]) -> bool:
        value, pieces = as_array(value), list(map(as_array, pieces))
        by_row = [(rows, *value.shape[1:]) for rows in (ROWS, *_PARTS)] == [each.shape for each in (value, *pieces)]
        return by_row and differ([value], [np.concatenate(pieces)], coarse)

    def means_differ(values: Sequence[Any], pieces: Sequence[Sequence[Any]]) -> bool:
        means = [
            weighted_mean([as_array(each).astype(float) for each in alike], _PARTS)
            for alike in zip(*pieces, strict=False)
        ]
        return differ([as_array(value).astype(float) for value in values], means, coarse)

    for place, outputs in whole.outputs.items():
        if any(map(rows_differ, outputs, zip(*(part.outputs.get(place, []) for part in parts), strict=False))):
            yield f"Layer {layers[place].name!r}"
    for name, values in whole.losses.items():
        pieces = [part.losses[name] for part in parts]
        if rows_differ(values, pieces) or means_differ([keras.ops.mean(values)], [[keras.ops.mean(p)] for p in pieces]):
            yield f"The loss {name!r}"
    if overrides(model, "train_step"):
        gradients = [[gradient for gradient, v in seen.gradients if not _is_state(v)] for seen in (whole, *parts)]
        if means_differ(gradients[0], gradients[1:]):
            yield f"The `train_step` of {type(model).__name__}"
    elif means_differ([whole.loss], [[part.loss] for part in parts]):
        adding = [layer.name for layer in layers if internals.added_losses(layer) and not is_from_keras(type(layer))]
        yield f"The `add_loss` of layer {adding[0]!r}" if adding else "The model's `compute_loss`"


def _is_state(variable: Any) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)


def _vary(first: Observation, second: Observation) -> bool:
    flat = [
        keras.tree.flatten([s.outputs, s.loss, [getattr(g, "values", g) for g, _ in s.gradients]])
        for s in (first, second)
    ]
    return not all(np.array_equal(as_array(this), as_array(that)) for this, that in zip(*flat, strict=False))


def _merge_of(before: np.ndarray, place: int, whole: Observation, parts: Sequence[Observation]) -> Merge | None:
    """How the parts' changes to a variable make that of the whole."""
    wanted, *changes = (seen.written.get(place, before).astype(float) - before for seen in (whole, *parts))
    slack = 1e-3 * np.abs(wanted).max(initial=0) + 1e-6 * np.abs(before.astype(float))
    return next(
        (how for how in get_args(Merge) if (np.abs(merged(how, changes, _PARTS) - wanted) <= slack).all()), None
    )


def _warning(culprit: str) -> str:
    return (
        f"{culprit} looks at other rows of its batch, or is no mean over rows. It sees one worker's batch, not the "
        "combined batch, so the weights will not be those of `fit` on that. Choose `batch_size` for it, or use "
        "one worker."
    )


def _written_warning(name: str) -> str:
    return (
        f"The training step writes {name!r} from one worker's batch, not the combined batch. The workers' values are "
        "averaged after each step, which for this variable is not what `fit` would give."
    )
