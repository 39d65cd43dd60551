"""Names the columns for a model's outputs, finds their types, and flattens each row's values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from distkeras import backends
from distkeras.errors import DataError, ModelError

if TYPE_CHECKING:
    from distkeras.model.inputs.signature import Signature

OutputNames = str | Sequence[str] | Mapping[str, str]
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


def columns_for(output_col: OutputNames, outputs: Collection[str] | None) -> dict[str, str]:
    """The column of each output to return. If the `outputs` are not known, only the columns are right."""
    if isinstance(output_col, Mapping):
        columns = {str(name): column for name, column in output_col.items()}
        fits = outputs is None or columns.keys() <= set(outputs)
    elif isinstance(output_col, str) and outputs and len(outputs) > 1:
        columns, fits = {name: f"{output_col}_{name}" for name in outputs}, True
    else:
        given = [output_col] if isinstance(output_col, str) else list(output_col)
        names = list(map(str, range(len(given)))) if outputs is None else list(outputs)
        columns = dict(zip(given if sorted(given) == sorted(names) else names, given, strict=False))
        fits = len(given) == len(names)
    if not fits:
        raise ValueError(
            f"`output_col` must be a name, or a list or dict for the outputs {list(outputs or ())}. "
            f"Received: {output_col!r}."
        )
    counts = Counter(column.lower() for column in columns.values())
    if shared := [column for column in columns.values() if counts[column.lower()] > 1]:
        raise ValueError(
            f"Several outputs would share the column {shared[0]!r}, since Spark ignores the case of a name. Give each "
            "its own in `output_col`."
        )
    return columns


def check_free(new: Iterable[str], existing: Iterable[str]) -> None:
    wanted = {name.lower() for name in new}
    if taken := [name for name in existing if name.lower() in wanted]:
        raise DataError(f"The data already has a column {taken[0]!r}. Drop it, or choose another `output_col`.")


def spark_type(dtype: str) -> str:
    return f"array<{_TYPES.get(dtype, _FLOAT)[0]}>"


def arrow_type(dtype: str) -> pa.ListType:
    return pa.list_(_TYPES.get(dtype, _FLOAT)[1])


def as_lists(parts: Sequence[np.ndarray], rows: Sequence[int], dtype: str) -> pa.ListArray:
    """Join one output of several batches into a column, with each row flattened."""
    flat = list(map(_flattened, parts, rows))
    offsets = np.concatenate([[0], np.cumsum(np.repeat([part.shape[1] for part in flat], rows))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, _cast(np.concatenate([part.reshape(-1) for part in flat]), dtype))


def as_rows(part: np.ndarray, rows: int) -> np.ndarray:
    """One output of one batch, with each row flattened, in the type that it has in Spark."""
    flat, dtype = _flattened(part, rows), "string" if part.dtype.kind in "OSU" else part.dtype.name
    if dtype in ("float32", "float64"):
        return flat.copy()
    return _cast(flat.reshape(-1), dtype).to_numpy(zero_copy_only=False, writable=True).reshape(flat.shape)


def _flattened(part: np.ndarray, rows: int) -> np.ndarray:
    if part.shape[:1] != (rows,):
        raise ModelError(
            f"Each output must have a value for each row, but one has shape {part.shape} for {rows} rows. Name the "
            "others in a dict for `output_col`."
        )
    return part.reshape(rows, part.size // rows)


def _cast(values: np.ndarray, dtype: str) -> pa.Array:
    try:
        return pa.array(values).cast(arrow_type(dtype).value_type)
    except pa.ArrowException as error:
        raise ModelError(
            f"An output of the model does not fit its column of {spark_type(dtype)}: {error}. Text must be UTF-8. "
            "On a stream, only a Sequential or functional model is sure to say that an output is no float."
        ) from error


def foreseen_outputs(
    signature: Signature, layer: str | None, on_rows: Callable[[], Mapping[str, Any] | None] | None = None
) -> dict[str, str] | None:
    """The name and the type of each output of `predict_step`, before it runs. None if they cannot be found out.

    A model that declares its inputs is traced. Any other is tried `on_rows`, or else traced as it was built.
    """
    import keras

    from distkeras.backends.common.predict import declared_outputs
    from distkeras.model import internals

    model = signature.model
    found = (
        _traced(model, internals.input_structure(model), layer)
        or (on_rows and on_rows())
        or _traced(model, as_built(internals.built_shapes(model)), layer)
        or (layer is None and declared_outputs(model))
    )
    return {name: keras.backend.standardize_dtype(each.dtype) for name, each in found.items()} if found else None


def _traced(model: Any, inputs: Any, layer: str | None) -> dict[str, Any] | None:
    """The types that a model declares are not always those that it gives."""
    from distkeras.backends.common.predict import named_outputs
    from distkeras.model import internals
    from distkeras.model.inputs.codes import trying

    names: Collection[str] = ()

    def step(data: Any) -> list[Any]:
        nonlocal names
        names = outputs = named_outputs(backends.load().engine, model, data, layer)
        return list(outputs.values())

    with trying(), suppress(Exception):  # the user's code need not be traceable
        if inputs is not None:
            tensors = internals.symbolic_prediction(step, inputs)
            return dict(zip(names, tensors, strict=True))
    return None


def as_built(shapes: Mapping[Any, Sequence[int | None]]) -> Any:
    """Symbolic floats in the shapes that a subclassed model was built for."""
    import keras

    tensors = {key: keras.KerasTensor((None, *shape)) for key, shape in shapes.items()}
    if not tensors or None in tensors:
        return tensors.get(None)
    return list(tensors.values()) if 0 in tensors else tensors
