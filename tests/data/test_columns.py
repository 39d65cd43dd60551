import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from distkeras.data.columns import numbers, ragged
from distkeras.data.columns.decode import Format, Kind, decode, from_numpy
from distkeras.data.columns.shapes import fit_shape, row_shape


@given(arrays(st.sampled_from([np.int64, np.int8, np.bool_]), array_shapes(max_dims=4)), st.integers(0, 3))
def test_nested_lists_come_back_exactly_also_from_a_slice(array, skip):
    skip = min(skip, len(array) - 1)
    for column in (pa.array(array.tolist()), from_numpy(array)):
        assert row_shape(column, skip) == array.shape[1:]
        values, faults = decode(column.slice(skip), Format(array.shape[1:]))
        assert np.array_equal(values, array[skip:])
        assert not faults.bad.any()


GOOD = [[1.0, 2.0], [3.0, 4.0]]
FAULTS = [
    (None, "null"),
    ([None, [1.0, 2.0]], "null"),
    ([[1.0, None], [1.0, 2.0]], "null"),
    ([[1.0, np.nan], [1.0, 2.0]], "NaN"),
    ([[1.0, 2.0], [-np.inf, 2.0]], "infinity"),
    ([[1.0], [2.0, 3.0, 4.0]], "1 values where 2 are expected"),
    ([], "0 values where 2 are expected"),
    ([*GOOD, [5.0, 6.0]], "3 values where 2 are expected"),
]


@given(st.lists(st.sampled_from([(GOOD, None)] * 4 + FAULTS), min_size=1, max_size=12))
def test_bad_rows_are_found_and_leave_the_good_ones_in_place(rows):
    values, faults = decode(pa.array([row for row, _ in rows], pa.list_(pa.list_(pa.float64()))), Format((2, 2)))
    assert list(faults.bad) == [fault is not None for _, fault in rows]
    assert (faults.first or "").startswith(next((fault for _, fault in rows if fault), ""))
    assert (values[~faults.bad] == GOOD).all()


@pytest.mark.parametrize(
    ("found", "wanted", "shape"),
    [
        ((784,), (28, 28, 1), (28, 28, 1)),
        ((28, 28), (784,), (784,)),
        ((28, 28), (28, 28, 1), (28, 28, 1)),
        ((), (1,), (1,)),
        ((1,), (), ()),
        ((12,), (None, 4), (3, 4)),
        ((5, 6), (None, None, 1), (5, 6, 1)),
        ((3, 32, 32), (32, 32, 3), None),
        ((783,), (784,), None),
        ((8,), (4,), None),
        ((13,), (None, 4), None),
    ],
)
def test_which_shapes_fit(found, wanted, shape):
    assert fit_shape(found, wanted) == shape


@given(st.lists(st.none() | st.lists(st.sampled_from([1.0, 2.0, 3.0, np.nan]), max_size=4), min_size=1, max_size=8))
def test_sequences_are_padded_to_the_longest_of_a_batch(rows):
    values, faults = decode(pa.array(rows, pa.list_(pa.float64())), Format(kind=Kind.SEQUENCE))
    assert list(faults.bad) == [row is None or np.isnan(row).any() for row in rows]
    if good := [row for row, bad in zip(rows, faults.bad, strict=True) if not bad]:
        width = max(1, *map(len, good))
        assert ragged.expanded(values[~faults.bad]).tolist() == [row + [0] * (width - len(row)) for row in good]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from([" {!r} ", "{:+.17E}"]))
def test_floats_as_text_come_back_exactly(values, form):
    parsed, bad = numbers.parse(pa.array(map(form.format, values)), whole=False)
    assert (list(parsed), bad.any()) == (values, False)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_integers_as_text_come_back_exactly(values):
    parsed, bad = numbers.parse(pa.array(map(str, values)), whole=True)
    assert (parsed.tolist(), bad.any()) == (values, False)


def test_which_texts_are_whole_numbers():
    good, wrong = ["1.0", "TRUE", "false", "2e3"], ["1.5", "1,000", "", None, "nan", "0x1", "+-1", str(2**63), "1e30"]
    parsed, bad = numbers.parse(pa.array(good + wrong), whole=True)
    assert list(parsed[:4]) == [1, 1, 0, 2000]
    assert list(bad) == [False] * len(good) + [True] * len(wrong)
