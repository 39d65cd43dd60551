"""A model's outputs as columns of arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from distkeras.errors import ModelError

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
    """One output of several batches, each row flattened."""
    for part, count in zip(parts, rows, strict=True):
        if part.shape[:1] != (count,):
            raise ModelError(
                f"Each output must have a value for each row, but one has shape {part.shape} for {count} rows."
            )
    offsets = np.concatenate([[0], np.cumsum(np.repeat([part.size // len(part) for part in parts], rows))]).astype(
        np.int32
    )
    values, kind = np.concatenate([part.reshape(-1) for part in parts]), arrow_type(dtype).value_type
    try:
        return pa.ListArray.from_arrays(offsets, pa.array(values).cast(kind))
    except pa.ArrowException as error:
        raise ModelError(
            f"An output of the model does not fit its column of {spark_type(dtype)}: {error}. Text must be UTF-8. "
            "On a stream, only a Sequential or functional model can say that an output is no float."
        ) from error
