"""Refuses ids that would turn into others on their way to a `DynamicEmbedding`."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import ml_dtypes
import numpy as np

from distkeras.data.binding import Batch, Feed
from distkeras.errors import DataError

_INT32 = np.iinfo(np.int32)
_DECLARE = 'Give it integers, as with `keras.Input(shape, dtype="int64")`, and do not cast them.'


def _limit(dtype: np.dtype) -> int:
    """The size from which a float of that type may be what is left of another whole number."""
    return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)


def check_floats(layer: keras.Layer, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuse ids that a float of that type may have rounded."""
    if len(wrong := values[~(np.abs(values) < _limit(dtype)) | (values != np.floor(values))]):
        raise DataError(
            f"Layer {layer.name!r} is given the id {wrong[0]} as {dtype}, which is exact only for whole numbers below "
            f"{_limit(dtype):,}. {_DECLARE}"
        )


def check_short(feed: Feed, ids: np.ndarray) -> None:
    """Refuse ids that can have no codes, and that the backend would cut to 32 bits."""
    if len(long := ids[ids != ids.astype(np.int32)]):
        raise DataError(
            f"Column {', '.join(map(repr, feed.columns))} holds {long[0]}, but on {keras.config.backend()} the model's "
            "integers have 32 bits. It may look longer ids up in a DynamicEmbedding, move and compare them, but it "
            "does more with these. Compute what it needs of them in `preprocess`, or in the DataFrame."
        )


def check_casts(batch: Batch, calls: Sequence[tuple[keras.Layer, np.ndarray]]) -> None:
    """Refuse integers that the model has cast from rounded floats, or from longer integers."""
    calls = [(layer, ids) for layer, ids in calls if ids.dtype.kind in "iu"]
    for array in batch if calls else ():
        if array.dtype.kind == "f" and len(large := array[np.abs(array) >= min(_limit(array.dtype), 2**62)]):
            remains = large.astype(np.float64).clip(-(2**62), 2**62).astype(np.int64)
            if np.abs(remains).max() > _INT32.max:  # a cast that overflows gives one of the ends
                remains = np.append(remains, [_INT32.min, _INT32.max, np.iinfo(np.int64).min, np.iinfo(np.int64).max])
            culprits = [layer for layer, ids in calls if np.isin(ids, remains).any()]
        elif array.dtype == np.int64 and len(large := array[array != array.astype(np.int32)]):
            short = [(layer, ids) for layer, ids in calls if ids.dtype == np.int32]
            culprits = [layer for layer, ids in short if np.isin(large.astype(np.int32), ids).all()]
        else:
            continue
        if culprits:
            raise DataError(
                f"Layer {culprits[0].name!r} is given what casts leave of ids such as {large[0]:.0f}, so different ids "
                f"would share a row. {_DECLARE}"
            )
