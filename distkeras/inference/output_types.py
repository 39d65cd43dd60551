"""Spark must know the type of a column before any row is computed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import keras
from pyspark.sql import DataFrame

from distkeras import backends
from distkeras.model import internals
from distkeras.model.inputs.matching import match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inputs.signature import Signature
from distkeras.replication.clone import copy_of
from distkeras.spark.frames.projection import FirstRows


def output_types(signature: Signature, inputs: DataFrame) -> dict[int | str, str]:
    """By position, and by key too. Nothing, if they cannot be found out."""
    found = [
        (path, each) for path, each in keras.tree.flatten_with_path(_outputs(signature, inputs)) if each is not None
    ]
    by_key: dict[Any, Any] = {path[0]: each for path, each in found if path and isinstance(path[0], str)}
    tensors = dict(enumerate(each for _, each in found)) | by_key
    return {key: keras.backend.standardize_dtype(each.dtype) for key, each in tensors.items()}


def _outputs(signature: Signature, inputs: DataFrame) -> Any:
    """The types that a model declares are not always those that it gives, so it is traced, or tried on real rows."""
    model, step = signature.model, backends.load().engine.step
    with suppress(Exception):  # the tasks skip such rows, or say what is wrong with them or with the model
        if (declared := internals.input_structure(model)) is not None:
            return internals.symbolic_prediction(partial(step, model, "predict_step"), declared)
        if not inputs.isStreaming:
            copy = copy_of(internals.uncompiled_view(model), {}).model
            matched = match(signature, copy, {"input": FirstRows(inputs)}, skip_invalid=True)
            return step(copy, "predict_step", as_tensors(matched.binding, [array[:2] for array in matched.example]))
    return internals.output_structure(model)
