"""Turns a model's outputs into columns of arrays, and finds their types, which Spark needs before any row."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from distkeras import backends
from distkeras.errors import ModelError
from distkeras.spark.frames.projection import FirstRows

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

# Keras's name of a type: the narrowest of Spark's that holds it, and Arrow's for that. All others become float.
_TYPES = {
    "bool": ("boolean", pa.bool_()),
    "int8": ("tinyint", pa.int8()),
    **dict.fromkeys(["uint8", "int16"], ("smallint", pa.int16())),
    **dict.fromkeys(["uint16", "int32"], ("int", pa.int32())),
    **dict.fromkeys(["uint32", "int64", "uint64"], ("bigint", pa.int64())),
    "float64": ("double", pa.float64()),
    "string": ("string", pa.string()),
}
_FLOAT = "float", pa.float32()


def spark_type(dtype: str) -> str:
    return f"array<{_TYPES.get(dtype, _FLOAT)[0]}>"


def arrow_type(dtype: str) -> pa.ListType:
    return pa.list_(_TYPES.get(dtype, _FLOAT)[1])


def as_lists(parts: Sequence[np.ndarray], rows: Sequence[int], dtype: str) -> pa.ListArray:
    """Join one output of several batches into a column, with each row flattened."""
    for part, count in zip(parts, rows, strict=True):
        if part.shape[:1] != (count,):
            raise ModelError(
                f"Each output must have a value for each row, but one has shape {part.shape} for {count} rows."
            )
    lengths = np.repeat([part.size // len(part) for part in parts], rows)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    values, kind = np.concatenate([part.reshape(-1) for part in parts]), arrow_type(dtype).value_type
    try:
        return pa.ListArray.from_arrays(offsets, pa.array(values).cast(kind))
    except pa.ArrowException as error:
        raise ModelError(
            f"An output of the model does not fit its column of {spark_type(dtype)}: {error}. Text must be UTF-8. "
            "On a stream, only a Sequential or functional model can say that an output is no float."
        ) from error


def output_types(signature: Signature, inputs: DataFrame) -> dict[int | str, str]:
    """The type of each output, by its position and by its key. Empty if they cannot be found out."""
    import keras

    outputs = keras.tree.flatten_with_path(_outputs(signature, inputs))
    found = [(path, each) for path, each in outputs if each is not None]
    by_key: dict[Any, Any] = {path[0]: each for path, each in found if path and isinstance(path[0], str)}
    tensors = dict(enumerate(each for _, each in found)) | by_key
    return {key: keras.backend.standardize_dtype(each.dtype) for key, each in tensors.items()}


def _outputs(signature: Signature, inputs: DataFrame) -> Any:
    """The types that a model declares are not always those that it gives, so it is traced, or tried on real rows."""
    from distkeras.model import internals
    from distkeras.model.inputs.matching import match
    from distkeras.model.inputs.nesting import as_tensors
    from distkeras.replication.clone import copy_of

    model, step = signature.model, backends.load().engine.step
    with suppress(Exception):  # the tasks skip such rows, or say what is wrong with them or with the model
        if (declared := internals.input_structure(model)) is not None:
            return internals.symbolic_prediction(partial(step, model, "predict_step"), declared)
        if not inputs.isStreaming:
            copy = copy_of(internals.uncompiled_view(model), {}).model
            matched = match(signature, copy, {"input": FirstRows(inputs)}, skip_invalid=True)
            return step(copy, "predict_step", as_tensors(matched.binding, [array[:2] for array in matched.example]))
    return internals.output_structure(model)
