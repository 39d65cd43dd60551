import numpy as np
import pytest

from distkeras.replication.trials.merges import merge_of

ROWS = 2, 3


@pytest.mark.parametrize(
    ("dtype", "before", "whole", "parts", "expected"),
    [
        ("int32", 10, 15, (12, 13), ["sum"]),  # rows
        ("int64", 2**60, 2**60 + 5, (2**60 + 2, 2**60 + 3), ["sum"]),
        ("int32", 10, 11, (11, 11), ["mean", "max", "min"]),  # steps
        ("uint8", 9, 2, (2, 7), ["min"]),
        ("bool", [False, False], [True, False], ([True, False], [True, False]), ["mean", "max", "min"]),
        ("float32", 0, 1.6, (1, 2), ["mean"]),
        ("float32", 0, 1.6001, (1, 2), ["mean"]),
        ("float16", 1, 1.6, (1.3, 1.3), ["sum"]),
        ("float32", -np.inf, 4, (4, 3), ["max"]),
        ("float32", 1e30, 3, (4, 3), ["min"]),
        ("float32", [np.nan, 1], [np.nan, 1], ([np.nan, 1], [np.nan, 1]), ["mean", "sum", "max", "min"]),
        ("float32", 0, 7, (1, 2), []),
    ],
)
def test_every_merge_that_fits_is_found(dtype, before, whole, parts, expected):
    before, whole, *parts = (np.array(each, dtype) for each in (before, whole, *parts))
    assert merge_of(before, whole, parts, ROWS) == expected
