"""Rows that are divided among workers, over real sockets and shared memory. The oracle is one store with all rows."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from distkeras.embeddings.ids import as_ids, counted, hashed, joined, parts_of
from distkeras.embeddings.rows import Rows, first_values
from distkeras.embeddings.sharding import OwnedRows, prefetching
from distkeras.embeddings.sharding.prefetching import Prefetcher
from distkeras.embeddings.sharding.window import WindowRows, as_arrays
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.transport.collectives import SocketExchange
from tests.support import loopback

SPECS = [
    TableSpec("numbers", 0, RowFormat(3, "float64", False, ("accumulator",)), (0.1,), min_count=3),
    TableSpec("texts", 1, RowFormat(2, "float64", True, ("accumulator",)), (0.1,)),
    TableSpec("frozen", 2, RowFormat(1, "float64"), trains=False),
]
KNOWN = np.arange(-20, 20, 2) * 2**55  # the ids that the frozen table has


def together(workers, work, specs=SPECS, hosts=1):
    """Call `work` with each worker's `OwnedRows`, and return the results. A worker that fails ends the others."""

    def check():
        assert not failures, "another worker has failed"

    def run(exchange):
        exchange.connect([each.endpoint for each in exchanges], 0)
        owned = OwnedRows(exchange, specs)
        for store in owned.stores[2:]:
            store.put(known()[owned.owners(KNOWN) == exchange.rank])
        try:
            return work(owned)
        except BaseException as error:
            failures.append(error)

    failures = []
    networks = [replace(loopback(encrypted=True), worker_host=f"127.0.0.{1 + rank % hosts}") for rank in range(workers)]
    with ExitStack() as stack, ThreadPoolExecutor(workers) as pool:
        exchanges = [stack.enter_context(closing(SocketExchange(r, workers, n, check))) for r, n in enumerate(networks)]
        results = list(pool.map(run, exchanges))
    if failures:
        raise failures[0]
    return results


def known():
    return Rows(KNOWN, np.ones(len(KNOWN), np.int64), np.ones(len(KNOWN), bool), first_values(SPECS[2], KNOWN))


def whole():
    stores = list(map(Store, SPECS))
    stores[2].put(known())
    return stores


def drawn(steps, workers, seed=0):
    """`drawn(...)[step][worker][table]`. Some workers look nothing up, and in the fourth step none does."""
    rng = np.random.default_rng(seed)

    def look_up(spec, count):
        numbers = rng.integers(-20, 20, count)
        texts = np.array([f"é{number}" if number else "" for number in numbers], object)
        return counted(as_ids(texts) if spec.format.has_texts else numbers * 2**55)

    counts = rng.choice([0, 1, 12], (steps, workers)) * (np.arange(steps) != 3)[:, None]
    return [[[look_up(spec, count) for spec in SPECS] for count in step] for step in counts]


def gradient(ids, look_up, rows):
    """A row for each time that an id is looked up. It depends on the vector, so a stale one shows."""
    indices = np.repeat(np.searchsorted(ids, look_up.ids), look_up.counts)
    indices = indices[rows.made[indices]]
    return indices, np.cos(3 * rows.vectors[indices])


def apply(rows, indices, gradients):
    np.add.at(rows.values[:, -1], indices, gradients**2)
    np.add.at(rows.values[:, 0], indices, -0.1 * gradients / np.sqrt(1 + rows.values[indices, -1] ** 2))


def step_alone(stores, look_ups):
    for store, look_up in zip(stores, look_ups, strict=True):
        rows = store.read(look_up.ids, places := store.see(look_up))
        apply(rows, *gradient(look_up.ids, look_up, rows))
        store.write(places, rows.values)


def assert_same_rows(rows, expected):
    for array, wanted in zip(rows.arrays[:3], expected.arrays, strict=False):
        assert array.tolist() == wanted.tolist()
    np.testing.assert_allclose(rows.values, expected.values, rtol=1e-10)


def assert_divided(parts, stores):
    """Each row of `stores` is at its owner, and nowhere else."""
    for table, store in enumerate(stores):
        [rows] = store.blocks()
        for rank, own in enumerate(parts):
            expected = rows[parts_of(hashed(rows.ids), len(parts)) == rank]
            assert len(own[table]) == len(expected)
            assert_same_rows(own[table].find(expected.ids), expected)


@pytest.mark.parametrize("owns_rows", [True, False])
@pytest.mark.parametrize(("workers", "hosts"), [(2, 1), (3, 3), (5, 2)])
def test_prefetched_rows_are_never_stale(workers, hosts, owns_rows, monkeypatch):
    monkeypatch.setattr(prefetching, "_IDS_AT_ONCE", 200)
    steps, stores, seen = drawn(30, workers), whole(), []
    for step in steps:
        combined = [joined(each)[0] for each in zip(*step, strict=True)]
        step_alone(stores, combined)
        seen.append(combined)

    def work(owned):
        prefetcher, rank = Prefetcher(owned, owns_rows=owns_rows), owned.exchange.rank
        for start, stop in pairwise([0, 1, 3, 4, 9, 22, 30]):
            for number, tables in enumerate(prefetcher.steps([step[rank] for step in steps[start:stop]]), start):
                look_ups = steps[number][rank] if owns_rows else seen[number]
                found = [gradient(rows.ids, each, rows) for rows, each in zip(tables, look_ups, strict=True)]
                assert_same_vectors(tables[2], look_ups[2].ids)
                arrived = prefetcher.hand_in([0, 1], found[:2]) if owns_rows else found[:2]
                for rows, each in zip(tables, arrived, strict=False):
                    apply(rows, *each)
        return owned.stores

    def assert_same_vectors(rows, ids):
        assert np.array_equal(rows.vectors[np.searchsorted(rows.ids, ids)], stores[2].find(ids).vectors)

    assert_divided(together(workers, work, hosts=hosts), stores)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_row_travels_once_for_each_step_and_only_a_changed_one_is_waited_for(repeats):
    spec, steps, count = TableSpec("wide", 0, RowFormat(256, "float32", False, ("a", "b")), (0, 0)), 10, 100

    def work(owned):
        exchange, blocking, all_to_all = owned.exchange, [], owned.exchange.all_to_all
        exchange.all_to_all = lambda parts: blocking.append(1) or all_to_all(parts)
        ids = [np.arange(count) + (0 if repeats else step * count) for step in range(steps)]
        before = exchange.bytes_in
        list(Prefetcher(owned, owns_rows=True).steps([[counted(each)] for each in ids]))
        needed = np.count_nonzero(owned.owners(np.concatenate(ids)) != exchange.rank) * 256 * 4
        assert needed < exchange.bytes_in - before < 1.05 * needed
        assert len(blocking) == 3 + (steps if repeats else 1), "three rounds plan the steps"

    together(2, work, [spec])


def test_workers_fetch_unequally_often():
    steps, stores = drawn(6, 3, seed=1), whole()

    def work(owned):
        rank = owned.exchange.rank
        for step in steps[: 3 * rank]:
            ids = [each.ids[::-1] for each in step[rank]]
            for rows, store, own in zip(owned.fetch(ids, state=False), stores, ids, strict=True):
                assert_same_rows(rows, store.find(own, state=False))
        owned.serve()
        return owned.exchange.all_gather(np.array([rank])).tolist()

    assert together(3, work) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("workers", "rounds"), [(1, 1), (3, 1), (4, 3)])
def test_a_window_ends_with_the_weighted_mean_of_whole_copies(workers, rounds):
    steps, shares, stores = drawn(12, workers), [5, 2, 1, 3][:workers], whole()
    windows = [steps[first : first + 4] for first in range(0, 12, 4)]
    for window in windows:
        copies = [whole() for _ in shares]
        for rank, own in enumerate(copies):
            for copy, store in zip(own, stores, strict=True):
                copy.load(store.blocks())
            for step in window:
                step_alone(own, step[rank])
        for table, store in enumerate(stores[:2]):
            look_up = joined([each[table] for step in window for each in step])[0]
            start = store.read(look_up.ids, places := store.see(look_up)).values
            ends = [own[table].find(look_up.ids) for own in copies]
            values = [np.where(end.made[:, None, None], end.values, start) for end in ends]
            store.write(places, np.average(values, 0, shares))

    def work(owned):
        for window in windows:
            rows = WindowRows(owned)
            for part in (window[:3], window[3:]):
                rows.fetch(own := [step[owned.exchange.rank] for step in part])
                for look_ups in own:
                    assert_same_rows(rows.stores[2].find(look_ups[2].ids), stores[2].find(look_ups[2].ids))
                    step_alone(rows.stores, look_ups)
                rows = WindowRows(owned, as_arrays(rows.rows()))  # as after a fault
            rows.hand_in(shares, rounds)
        return owned.stores

    assert_divided(together(workers, work), stores)


def test_a_mean_of_squares_that_all_workers_have_let_decay_is_not_negative():
    spec, ids = TableSpec("t", 0, RowFormat(64, "float32", False, ("velocity",)), (0.0,)), np.arange(50)
    start = np.random.default_rng(0).random((50, 2, 64), np.float32)

    def work(owned):
        rows = Rows(ids, np.ones(50, np.int64), np.ones(50, bool), start)
        owned.stores[0].put(rows[owned.owners(ids) == owned.exchange.rank])
        window = WindowRows(owned)
        window.fetch([[counted(ids)]])
        window.stores[0].write(window.stores[0].see(counted(ids)), start * 1e-12)
        window.hand_in([1, 1, 5])
        np.testing.assert_allclose(owned.fetch([ids])[0].values, start * 1e-12, rtol=1e-5)

    together(3, work, [spec])
