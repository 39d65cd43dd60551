"""The store in memory, against a dict."""

import numpy as np
import pytest

from distkeras.embeddings import ids as ids_module
from distkeras.embeddings import store as store_module
from distkeras.embeddings.ids import as_ids, counted, from_bytes, hashed, hashes_of, joined, parts_of, to_bytes
from distkeras.embeddings.index import Index
from distkeras.embeddings.rows import Rows, conformed, first_values
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import FirstValues, RowFormat, TableSpec

EDGES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**53 + 1]


def spec_of(has_texts=False, width=3, **options):
    return TableSpec("t", 0, RowFormat(width, "float32", has_texts, ("accumulator",)), (0.1,), **options)


def drawn(rng, count, has_texts):
    numbers = np.concatenate([rng.integers(-1500, 1500, count) * 2**40, rng.choice(EDGES, 2)])
    return as_ids(np.array([f"é{n}\0" if n else "" for n in numbers], object)) if has_texts else numbers


@pytest.mark.parametrize("has_texts", [False, True])
@pytest.mark.parametrize("min_count", [1, 3])
def test_a_store_is_a_dict(has_texts, min_count, monkeypatch):
    monkeypatch.setattr(store_module, "_AT_ONCE", 700)
    monkeypatch.setattr(store_module, "BLOCK_BYTES", 300)
    rng, spec = np.random.default_rng(0), spec_of(has_texts, min_count=min_count)
    store, counts, values, changed = Store(spec), {}, {}, set()
    for step in range(40):
        look_up = counted(drawn(rng, rng.integers(200), has_texts))
        places = store.see(look_up)
        store.write(places, store.read(look_up.ids, places).values + step)
        for key, count, first in zip(*look_up, first_values(spec, look_up.ids), strict=True):
            counts[key] = counts.get(key, 0) + count
            changed.add(key)
            if counts[key] >= min_count:
                values[key] = values.get(key, first) + step
        if step == 30:
            store.forget_changes()
            changed.clear()
    found = store.find(counted(drawn(rng, 500, has_texts)).ids)
    whole = Rows.end_to_end([block for part in range(3) for block in store.blocks(hashes_of(part, 3))])
    for rows in (found, whole):
        assert rows.counts.tolist() == [counts.get(key, 0) for key in rows.ids]
        assert rows.made.tolist() == [key in values for key in rows.ids]
        np.testing.assert_array_equal(rows.values, [values.get(key, np.zeros((2, 3))) for key in rows.ids])
    assert not found.made.all()
    assert (len(store), len(whole), store.rows) == (len(counts), len(counts), len(values))
    assert (hashed(whole.ids)[1:] > hashed(whole.ids)[:-1]).all()
    assert sorted(Rows.end_to_end(list(store.changes())).ids) == sorted(changed)
    copy = Store(spec)
    copy.load(store.blocks())
    assert not copy.count_changes()
    np.testing.assert_array_equal(copy.find(found.ids).values, found.values)


def test_texts_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(ids_module.pd.util, "hash_array", lambda ids, **_: np.array([len(i) for i in ids], np.uint64))
    index, ids = Index(True), as_ids(np.arange(700).astype(str))
    assert index.add(ids[:600]).tolist() == list(range(600))
    assert index.find(ids).tolist() == [*range(600), *[-1] * 100]


def test_a_frozen_table_is_only_read():
    trained, frozen, ids = Store(spec_of()), Store(spec_of(trains=False)), np.arange(4)
    trained.see(counted(ids[:2]))
    frozen.load(trained.blocks())
    frozen.write(frozen.see(counted(ids)), np.ones((4, 2, 3)))
    for own, before in zip(frozen.find(ids).arrays, trained.find(ids).arrays, strict=True):
        np.testing.assert_array_equal(own, before)


def test_a_store_that_may_not_grow_stays_as_it_was():
    def refuse(_):
        if len(store):
            raise MemoryError

    store = Store(spec_of(), refuse)
    store.see(counted(np.arange(10)))
    with pytest.raises(MemoryError):
        store.see(counted(np.arange(1000)))
    assert (len(store), store.find(np.arange(10)).counts.tolist()) == (10, [1] * 10)


def test_the_hashes_that_stored_tables_follow():
    assert hashed(np.array([1, -1])).tolist() == [6238072747940578789, 13029008266876403067]
    assert hashed(as_ids(np.array(["", "é"]))).tolist() == [1760245841805064774, 16908809132758853863]


@pytest.mark.parametrize("parts", [1, 3, 7, 64])
def test_each_hash_is_in_the_range_of_its_part(parts):
    ranges = [hashes_of(part, parts) for part in range(parts)]
    ends = np.array([[each.start, each.stop - 1] for each in ranges], np.uint64)
    assert parts_of(ends, parts).tolist() == [[part, part] for part in range(parts)]
    assert [each.start for each in ranges] + [2**64] == [0] + [each.stop for each in ranges]
    assert np.bincount(parts_of(hashed(np.arange(1000 * parts)), parts)).min() > 850


@pytest.mark.parametrize("has_texts", [False, True])
def test_ids_are_sent_and_joined(has_texts):
    rng = np.random.default_rng(1)
    batches = [drawn(rng, 300, has_texts), drawn(rng, 0, has_texts)[:0], drawn(rng, 900, has_texts)]
    assert all(from_bytes(to_bytes(ids), has_texts).tolist() == ids.tolist() for ids in batches)
    look_ups = list(map(counted, batches))
    together, places = joined(look_ups)
    for own, expected in zip(together, np.unique(np.concatenate(batches), return_counts=True), strict=True):
        assert own.tolist() == expected.tolist()
    assert together.ids[places].tolist() == [key for each in look_ups for key in each.ids]


@pytest.mark.parametrize(("distribution", "deviation"), [("uniform", 3**-0.5), ("normal", 1)])
def test_first_rows_follow_from_the_seed_and_the_id(distribution, deviation):
    specs = [spec_of(width=8, first_values=FirstValues(distribution, 2.0, 0.5, seed)) for seed in (0, 1)]
    first, other = (first_values(spec, np.arange(20_000))[:, 0] for spec in specs)
    np.testing.assert_array_equal(first_values(specs[0], np.array([7]))[0], [first[7], np.full(8, 0.1, np.float32)])
    np.testing.assert_allclose([first.mean(), first.std()], [2, 0.5 * deviation], atol=0.005)
    columns = np.hstack([first[1:], first[:-1], other[1:]])
    assert np.abs(np.corrcoef(columns.T) - np.eye(24)).max() < 0.04


def test_state_is_matched_by_name():
    old = RowFormat(3, "float32", state=("momentum", "accumulator"))
    rows = Rows(np.arange(1), np.ones(1, int), np.ones(1, bool), np.arange(9, dtype="float32").reshape(1, 3, 3))
    spec = TableSpec("t", 0, RowFormat(3, "float32", state=("accumulator", "linear")), (0.1, 0.5))
    assert conformed(rows, old, spec).values.tolist() == [[[0, 1, 2], [6, 7, 8], [0.5] * 3]]
