"""Rows with shapes of their own, and columns that are read as they are."""

import datetime as dt
from decimal import Decimal
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras.data.columns.decode import Format, Kind, decode
from distkeras.data.columns.ragged import deserialized, digested, expanded, presence, serialized
from distkeras.data.loading.blocks import Block
from distkeras.data.loading.store import Space, StoreBuilder
from distkeras.data.partitioning import RowAssignment


@pytest.mark.parametrize(
    ("kind", "leaf", "values", "blank"),
    [(Kind.RAGGED, pa.int64(), st.integers(1, 2**63 - 1), 0), (Kind.TEXTS, pa.string(), st.text(min_size=1), "")],
)
@given(st.data())
def test_every_value_keeps_its_place_and_the_rest_is_padding(kind, leaf, values, blank, data):
    rows = data.draw(st.lists(st.lists(st.lists(values, max_size=3), max_size=3), min_size=1, max_size=4))
    column = pa.array([[], *rows], pa.list_(pa.list_(leaf)))[1:]
    decoded, faults = decode(column, Format(kind=kind, axes=(None, None)))
    found = expanded(decoded)
    wanted = np.full(found.shape, blank, found.dtype)
    for i, row in enumerate(rows):
        for j, inner in enumerate(row):
            wanted[i, j, : len(inner)] = inner
    assert not faults.bad.any()
    assert np.array_equal(found, wanted)


def test_faults_are_those_of_their_own_rows():
    rows = [[[1.0, 2.0]], None, [], [[1.0, 2.0], [3.0]], [[1.0, np.nan]], [None], [[None, 1.0]], [[5.0, 6.0]]]
    decoded, faults = decode(pa.array(rows), Format(kind=Kind.RAGGED, axes=(None, 2)))
    assert np.flatnonzero(~faults.bad).tolist() == [0, 2, 7]
    assert expanded(decoded[~faults.bad]).tolist() == [[[1, 2]], [[0, 0]], [[5, 6]]]


@pytest.mark.parametrize("budget", [0, np.inf])
@pytest.mark.parametrize(
    "rows",
    [
        [2**62 + 1, None],
        [1.5, 2.5],
        [True, None],
        ["größe", None, ""],
        [b"\xff", None],
        [dt.datetime(2013, 1, 1, 5), None],
        [dt.date(2013, 1, 1), None],
        [Decimal("1.50"), None],
        [{"a": 1}, None],
        [[1, 2], [3, 4]],
    ],
    ids=str,
)
def test_a_raw_column_comes_back_as_it_was_from_memory_and_from_disk(rows, budget):
    values, faults = decode(pa.array(rows), Format(kind=Kind.RAW))
    space, block = Space(budget), Block([np.arange(len(rows)), values])
    builder = StoreBuilder(block, len(rows), lambda places, epoch: -places, space)
    builder.add(block)
    assert expanded(builder.finish().rows(0, 0, len(rows)).columns[1]).tolist() == rows[::-1]
    assert not faults.bad.any()
    space.close()


@pytest.mark.parametrize(
    ("rows", "form"),
    [
        ([[1.0, 2.0], [3.0, 4.0]], Format((2,))),
        ([[1.0], [3.0, 4.0]], Format(kind=Kind.SEQUENCE)),
        (["größe", ""], Format(kind=Kind.TEXT)),
        ([[[1], [2, 3]], [[4]]], Format(kind=Kind.RAGGED, axes=(None, None))),
        ([dt.datetime(2013, 1, 1, 5), None], Format(kind=Kind.RAW)),
        ([{"a": "b"}, None], Format(kind=Kind.RAW)),
    ],
    ids=str,
)
def test_another_worker_gets_the_same_batch_and_unpickles_nothing(rows, form):
    values = decode(pa.array(rows), form)[0]
    sent, own = serialized(values), values[np.zeros(1, int)]
    with patch("pickle.loads", side_effect=AssertionError):
        received = expanded(deserialized(*sent, own))
    assert (received.dtype, received.tolist()) == (expanded(values).dtype, expanded(values).tolist())


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 9))
def test_a_place_leads_back_to_its_row(training, validation, seed):
    assignment = RowAssignment(training, validation, 2, 4, True, seed, seed)
    pairs = zip(*assignment.split(np.arange(training + validation)), strict=True)
    assert [assignment.id_before_split(int(p), held_out=h) for h, p in pairs] == list(range(training + validation))


def test_the_gaps_inside_a_row_take_the_pad_value_and_do_not_count_in_its_digest():
    form = Format(kind=Kind.RAGGED, axes=(None, None))
    gaps, zeros = (decode(pa.array([row, [[4]]]), form)[0] for row in ([[1], [2, 3]], [[1, 0], [2, 3]]))
    assert expanded(gaps, -0.5).tolist() == [[[1, -0.5], [2, 3]], [[4, -0.5], [-0.5, -0.5]]]
    assert presence(gaps).tolist() == [[[2, 1], [2, 2]], [[2, 0], [0, 0]]]
    assert digested(gaps).items.tobytes() == zeros.items.tobytes()
