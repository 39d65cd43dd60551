"""Finds out whether a model classifies, and whether its scores are probabilities or logits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from distkeras import backends
from distkeras.errors import ModelError

ONE_VALUE = "A Spark ML stage predicts one class or one number for each row. For other models, use ModelPredictor."
SAMPLE_ROWS = 16
_OPEN_LENGTH = 32  # of an axis of made-up rows that the model leaves open


@dataclass(frozen=True)
class Task:
    classifies: bool
    from_logits: bool
    classes: int | None  # if it classifies, and their number is known


def task_of(model: Any, loss: Any, real_scores: Callable[[], np.ndarray | None] | None = None) -> Task | None:
    """Raises if the model cannot be a stage.

    A softmax can be written in many ways, so where the last layer does not settle it, it is told by its values: those
    for made-up rows or, if the model takes none, the `real_scores` of some rows. Without those it may return None.
    """
    import keras

    from distkeras.model.inputs.labels import Labels, traits_by_output
    from distkeras.model.inspection import overrides
    from distkeras.model.internals import output_structure

    (traits,) = traits_by_output(keras.tree.flatten(loss)[:1], ["output"]).values()
    declared = None if overrides(model, "predict_step") else output_structure(model)
    shapes = [tuple(output.shape) for output in keras.tree.flatten(declared) if output is not None]
    _check(shapes, one_value=False)
    last = _last_layer(model) if shapes else None
    activation = getattr(last, "activation", None)
    is_softmax = activation is keras.activations.softmax
    has_classes = traits.labels in (Labels.INDICES, Labels.ONE_HOT)
    is_settled = is_softmax or isinstance(last, keras.layers.Dense) or (has_classes and not traits.from_logits)
    if not (shapes and (is_settled or _is_one_value(shapes[0]))):
        outputs = _outputs_for_made_up_rows(model)
        if outputs is None:
            if real_scores is None:
                return None
            outputs = [] if (scores := real_scores()) is None else [scores]
        if outputs:
            shapes = [(None, *output.shape[1:]) for output in outputs]
            is_softmax = _are_probabilities(outputs[0], model)
    _check(shapes, one_value=not (has_classes or is_softmax))
    classifies = is_softmax or traits.labels is not Labels.OTHER
    from_logits = traits.from_logits and not is_softmax and activation is not keras.activations.sigmoid
    classes = (2 if _is_one_value(shapes[0]) else shapes[0][1]) if classifies and shapes else None
    return Task(classifies, from_logits, classes)


def _is_one_value(shape: tuple[int | None, ...]) -> bool:
    return shape[1:] in ((), (1,))


def _check(shapes: list[tuple[int | None, ...]], *, one_value: bool) -> None:
    if len(shapes) > 1 or any(len(shape) > 2 or (one_value and not _is_one_value(shape)) for shape in shapes):
        raise ModelError(f"{ONE_VALUE} This one's outputs have shapes {shapes}.")


def _last_layer(model: Any) -> Any:
    """The layer or operation that gives the model's one output, also inside a nested model. None if that is unclear."""
    import keras

    from distkeras.model.internals import output_structure

    if isinstance(model, keras.Sequential):
        last = model.layers[-1]
    elif output_structure(model) is None:
        return None
    else:
        last = model.operations[-1]
        if not isinstance(last, keras.Model) and last.output is not model.outputs[0]:  # a layer may be used twice
            return None
    return _last_layer(last) if isinstance(last, keras.Model) else last


def _outputs_for_made_up_rows(model: Any) -> list[np.ndarray] | None:
    """What `predict_step` gives, without changing the model. None if the model refuses such rows, or says nothing."""
    import keras

    from distkeras.model.inputs.codes import trying
    from distkeras.model.internals import built_shapes, input_structure
    from distkeras.model.variables import as_array

    random = np.random.default_rng(0)

    def rows(shape: tuple[int | None, ...], dtype: str = "float32") -> Any:
        values = random.uniform(0, 2, (SAMPLE_ROWS, *(_OPEN_LENGTH if n is None else n for n in shape)))  # ids 0 and 1
        return keras.ops.convert_to_tensor(values.astype("U4" if dtype == "string" else dtype), dtype)

    with trying(), suppress(Exception):  # the user's code may raise anything
        if (declared := input_structure(model)) is not None:
            x = keras.tree.map_structure(lambda each: rows(each.shape[1:], each.dtype), declared)
        elif model.built and (shapes := built_shapes(model)):
            by_key = {key: rows(shape) for key, shape in shapes.items()}
            x = by_key[None] if None in by_key else list(by_key.values()) if 0 in by_key else by_key
        else:
            return None
        with keras.StatelessScope():
            found = backends.load().engine.step(model, "predict_step", keras.utils.pack_x_y_sample_weight(x))
        outputs = [as_array(each).astype(np.float64) for each in keras.tree.flatten(found) if each is not None]
        if len(_telling(outputs[0])):
            return outputs
    return None


def _telling(scores: np.ndarray) -> np.ndarray:
    """The rows that say something about the last layer. One whose every position is masked gives NaN or zeros."""
    scores = scores.reshape(len(scores), -1)
    return scores[np.isfinite(scores).all(axis=1) & scores.any(axis=1)]


def _are_probabilities(scores: np.ndarray, model: Any) -> bool:
    from distkeras.model.internals import all_layers

    scores = _telling(scores)
    rounding = 2e-2 if any("16" in layer.compute_dtype for layer in all_layers(model)) else 1e-4
    is_distribution = (scores >= 0).all() and (np.abs(scores.sum(axis=1) - 1) <= rounding).all()
    return bool(len(scores) and scores.shape[1] > 1 and is_distribution)
