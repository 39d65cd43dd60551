"""Gathered weights, sparse gradients as sums, and spilled arrays."""

from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras import arrays as spilling
from distkeras.embeddings.gradients import folded, unfolded
from distkeras.embeddings.rows import RowSet, Table
from distkeras.embeddings.sharding import packed, unpacked

SEEDS = st.integers(0, 2**32)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6), st.integers(1, 3)), max_size=3), SEEDS)
def test_gathered_weights_are_the_weights_less_the_rows_that_are_left_out(shapes, seed):
    chance, tables = np.random.default_rng(seed), []
    for place, (gap, rows, width) in enumerate(shapes):
        tables.append(Table(place, gap + (tables[-1].stop if tables else 0), rows, width))
    weights = np.arange(seed % 3 + (tables[-1].stop if tables else 1), dtype=np.float32)
    ids = [chance.integers(table.rows, size=chance.integers(6)) for table in tables]
    rows, kept = RowSet(len(weights), tables).with_ids(ids), np.ones(len(weights), bool)
    for table, own in zip(tables, ids, strict=True):
        table.within(kept)[:] = np.isin(np.arange(table.rows), own)[:, None]
    assert np.array_equal(rows.take(weights), weights[kept])
    written, adopted = weights.copy(), weights.copy()
    rows.put(written, -weights[kept])
    rows.everything().adopt(adopted, rows, -weights[kept])
    assert written.tolist() == adopted.tolist() == np.where(kept, -weights, weights).tolist()


@given(st.integers(0, 40), st.sampled_from(["sum", "square", "absolute"]), SEEDS)
def test_an_unfolded_gradient_has_the_sums_of_the_real_one(count, moment, seed):
    chance = np.random.default_rng(seed)
    ids, rows = chance.integers(4, size=count), chance.integers(-1, 3, (count, 2)).astype(np.float32)
    others = unfolded(*folded(ids, rows, moment), moment, count)
    for term in (np.positive, {"sum": np.positive, "square": np.square, "absolute": np.abs}[moment]):
        sums = [[term(values[keys == row]).sum(axis=0) for row in range(4)] for keys, values in ((ids, rows), others)]
        np.testing.assert_allclose(*sums, atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["uint32", "int64", "float32"])), min_size=1))
def test_packed_arrays_come_apart_again(kinds):
    arrays = [np.arange(length, dtype=dtype) + place for place, (length, dtype) in enumerate(kinds)]
    found = unpacked(packed(arrays), [array.dtype for array in arrays])
    assert [array.tolist() for array in found] == [array.tolist() for array in arrays]


@pytest.mark.parametrize(("free", "on_disk"), [(2**30, True), (100, False)])
def test_a_spilled_array_keeps_its_values_wherever_there_is_room(monkeypatch, free, on_disk):
    monkeypatch.setattr(spilling, "SPILL_FROM", 64)
    monkeypatch.setattr(spilling.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    assert isinstance(spilling.spilled([b"a" * 40] * 2), bytes) != on_disk
    array = spilling.concatenated(np.array_split(np.arange(9999), 3))
    spilling.release_spilled()
    assert np.array_equal(array, np.arange(9999))
