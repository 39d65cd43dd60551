"""The rows of tables in the centre, in memory and in Redis."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from distkeras.centre.base import NotFinite, Window
from distkeras.centre.memory import MemoryHost
from distkeras.centre.redis import centre as redis_centre
from distkeras.centre.redis import host as redis_host
from distkeras.centre.redis import rows as redis_rows
from distkeras.centre.redis.address import RedisAddress, Server
from distkeras.centre.redis.centre import RedisCentre, hosted
from distkeras.centre.rows import RowMerger, at_centre
from distkeras.centre.sharding import with_tables, without_tables
from distkeras.embeddings.ids import hashed
from distkeras.embeddings.rows import Rows, first_values
from distkeras.errors import LostError, RunError
from distkeras.protocol.centre import CentreState, Shard, Stored, row_shards
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.staleness import Commit, Rule, Update
from distkeras.staleness.downpour import Downpour
from distkeras.staleness.elastic import Elastic
from distkeras.staleness.rows import rule_for_rows
from tests.support import loopback
from tests.transport.proxy import faulty_proxy

FORMATS = RowFormat(3, "float32", state=("momentum",)), RowFormat(1, "float64", has_texts=True)
KNOWN = (
    np.array([0, 1, -1, 2573, 2**63 - 1, -(2**63), *range(10, 40)]),
    np.array([b"", b"\0", b"\r\n", b"a\0", "é".encode(), b"x" * 20_000, *(b"%d" % i for i in range(30))], object),
)
DENSE = CentreState([Shard("trainable", 0, 0, 1, "float32")], [Stored(np.zeros((1, 0), np.float32), 0, 0)])
STATE = with_tables(DENSE, FORMATS, workers=1, servers=1)


@pytest.fixture
def address(redis_url):
    return RedisAddress([Server(redis_url)], "test", workers=4, timeout=30)


@pytest.fixture(params=["memory", "redis"])
def centre(request):
    if request.param == "memory":
        yield MemoryHost().create_centre(STATE)
    else:
        with hosted(request.getfixturevalue("address"), STATE) as centre:
            yield centre


def counting(stored, found):
    """An id's count goes up by one. From the second time on it has a row, all of whose values are that count."""
    changed = []
    for rows in found:
        counts = rows.counts + 1
        values = np.zeros_like(rows.values) + np.where(counts > 1, counts, 0)[:, None, None]
        changed.append(Rows(rows.ids, counts, counts > 1, values.astype(rows.values.dtype)))
    return changed, True


def commit(centre, window, ids, change):
    return centre.commit_rows(1, window, centre.read_rows(1, ids), change)


def counts_in(runs):
    """By table and id, after checking the rows against what `counting` makes."""
    counts = {}
    for table, blocks in runs:
        rows = Rows.end_to_end([Rows.empty(FORMATS[table]), *blocks])
        assert np.array_equal(rows.made, rows.counts > 1)
        assert np.all(rows.values == (rows.counts * rows.made)[:, None, None])
        counts |= {(table, key): count for key, count in zip(rows.ids, rows.counts, strict=True) if count}
    return counts


def all_counts(centre):
    return counts_in((table, [rows]) for table, rows in enumerate(centre.read_rows(1, KNOWN).rows))


def test_a_copy_has_the_changed_rows_of_one_moment_while_commits_go_on(centre, monkeypatch):
    for module, name in ((redis_centre, "_IDS_AT_ONCE"), (redis_rows, "_IDS_IN_A_COMMAND")):
        monkeypatch.setattr(module, name, 5)
    monkeypatch.setattr(redis_centre, "_ENTRIES_AT_ONCE", 2)
    monkeypatch.setattr(redis_centre, "_RUN_BYTES", 300)
    random, counts, changed, windows = np.random.default_rng(0), {}, set(), 0

    def step():
        nonlocal windows
        ids, windows = [random.choice(each, random.integers(7), replace=False) for each in KNOWN], windows + 1
        assert commit(centre, Window(0, windows, 1), ids, counting)
        assert commit(centre, Window(0, windows, 1), ids, counting) is None
        for key in ((table, key) for table, each in enumerate(ids) for key in each):
            counts[key] = counts.get(key, 0) + 1
            changed.add(key)

    def interrupted(blocks):
        hashes = []
        for block in blocks:
            hashes += hashed(block.ids).tolist()
            yield block
            step()
        assert hashes == sorted(hashes)

    for turn in range(12):
        for _ in range(turn % 4):
            step()
        whole = turn % 3 == 2
        expected, before = {key: counts[key] for key in (counts if whole else changed)}, windows
        changed.clear()
        assert centre.freeze(1, whole=whole).commits == before
        step()
        assert centre.freeze(1, whole=whole).commits == before, "a call that is sent again gives the same moment"
        assert counts_in((table, interrupted(blocks)) for table, blocks in centre.frozen_rows(1)) == expected
        centre.thaw(1)
    assert all_counts(centre) == counts


@pytest.mark.parametrize("digest_bytes", [2**19, 20])
def test_a_commit_sees_what_others_have_written_since_its_rows_were_read(centre, monkeypatch, digest_bytes):
    monkeypatch.setattr(redis_centre, "_DIGEST_BYTES", digest_bytes)
    random, counts, number = np.random.default_rng(0), Counter(), 0
    for others in (0, 1, 3, 40):  # the last is more than are remembered
        chosen = [[random.choice(each, random.integers(9), replace=False) for each in KNOWN] for _ in range(others + 1)]
        for ids, read in [(ids, centre.read_rows(1, ids)) for ids in chosen]:
            centre.commit_rows(1, Window(0, number := number + 1, 1), read, counting)
            counts.update((table, key) for table, each in enumerate(ids) for key in each)
    assert all_counts(centre) == counts


def test_only_rows_that_others_have_written_are_read_again(address):
    with hosted(address, STATE) as centre:
        commit(centre, Window(0, 1, 1), KNOWN, counting)
        read = centre.read_rows(1, KNOWN)
        commit(centre, Window(1, 1, 1), [KNOWN[0][:1], KNOWN[1][:0]], counting)
        before = centre.bytes_in
        centre.commit_rows(1, Window(0, 2, 1), read, counting)
        assert centre.bytes_in - before == 16 + FORMATS[0].row_bytes


def test_rows_that_were_read_from_a_commit_that_is_lost_are_not_written_back(address, server):
    with hosted(address, STATE) as centre:
        dumped = {key: server.dump(key) for key in server.scan_iter()}
        commit(centre, Window(1, 1, 1), KNOWN, counting)
        read = centre.read_rows(1, KNOWN)
        server.flushall()
        for key, value in dumped.items():
            server.restore(key, 0, value)
        commit(centre, Window(2, 1, 1), [each[:0] for each in KNOWN], counting)  # so the number of commits is the same
        centre.commit_rows(1, Window(0, 1, 1), read, counting)
        assert set(all_counts(centre).values()) == {1}


def test_loaded_rows_are_no_changes(centre):
    loaded, _ = counting(None, counting(None, list(map(Rows.unknown, KNOWN, FORMATS)))[0])
    for table, rows in enumerate(loaded):
        centre.load_rows(1, table, rows)
    commit(centre, Window(0, 1, 1), [each[:1] for each in KNOWN], counting)
    centre.freeze(1)
    assert counts_in(centre.frozen_rows(1)) == {(0, 0): 3, (1, b""): 3}
    assert sum(all_counts(centre).values()) == 2 * 72 + 2


@pytest.mark.slow
def test_a_loaded_shard_has_let_go_of_its_old_buckets(address, server):
    ids, key = np.arange(2**17 + 9000), address.key(1, "value")
    with hosted(address, STATE) as centre:
        centre.load_rows(1, 0, Rows.unknown(ids, FORMATS[0]))
        before = server.memory_usage(key, samples=0)
        centre.end_loading(1)
        assert before - server.memory_usage(key, samples=0) >= 8 * 2**17
        assert server.hlen(key) >= len(ids)


def test_a_freeze_under_a_lease_has_the_commit_made_again(centre):
    def freezing(stored, found):
        centre.freeze(1)
        return counting(stored, found)

    commit(centre, Window(0, 1, 1), KNOWN, counting)
    commit(centre, Window(0, 2, 1), KNOWN, freezing)
    assert set(counts_in(centre.frozen_rows(1)).values()) == {1}
    centre.thaw(1)
    centre.freeze(1)
    assert list(counts_in(centre.frozen_rows(1)).values()) == [2] * 72


def test_a_worker_that_is_fenced_off_under_its_lease_writes_no_row(centre):
    def fenced(stored, found):
        centre.fence(0, 7)
        return counting(stored, found)

    commit(centre, Window(0, 1, 1), KNOWN, counting)
    with pytest.raises(LostError, match="replaced"):
        commit(centre, Window(0, 2, 1), KNOWN, fenced)
    assert list(all_counts(centre).values()) == [1] * 72


@pytest.mark.parametrize("faulty", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["direct", "faulty proxy"])
def test_workers_that_commit_at_once_lose_no_count_and_copies_agree_with_their_windows(address, server, faulty):
    windows = 150 if faulty else 20

    def work(rank):
        with closing(RedisCentre(reached, STATE.shards, "A worker")) as own:
            for number in range(1, windows + 1):
                commit(own, Window(rank, number, 1), [each[rank : rank + 2] for each in KNOWN], counting)

    def check_copy(copied):
        had = centre.freeze(1).windows
        copied |= counts_in(centre.frozen_rows(1))
        centre.thaw(1)
        wanted = {place: had.get(place, 0) + had.get(place - 1, 0) for place in range(5)}
        assert copied == {(table, KNOWN[table][at]): n for table in range(2) for at, n in wanted.items() if n}
        return had

    with ExitStack() as stack:
        url = address.servers[0].url
        url, fired = stack.enter_context(faulty_proxy(url, 0.02)) if faulty else (url, None)
        reached, copied = replace(address, servers=[Server(url)], lease=0.05), {}
        centre = stack.enter_context(hosted(reached, STATE))
        workers = list(map(stack.enter_context(ThreadPoolExecutor(4)).submit, [work] * 4, range(4)))
        while not all(each.done() for each in workers):
            check_copy(copied)
            time.sleep(0.005)
        assert [each.result() for each in workers] == [None] * 4
        assert check_copy(copied) == dict.fromkeys(range(4), windows)
    assert not faulty or min(fired[kind] for kind in ("request", "reply")) >= 5
    assert server.keys() == []


@pytest.mark.parametrize("name", ["value", "changes", "frozen_changes", "kept"])
def test_a_key_that_is_evicted_is_a_lost_centre_and_never_a_wrong_row(address, server, name):
    with hosted(address, STATE) as centre:
        commit(centre, Window(0, 1, 1), KNOWN, counting)
        centre.freeze(1)
        commit(centre, Window(0, 2, 1), KNOWN, counting)
        assert all(server.ttl(key) > 0 for key in server.keys())  # noqa: SIM118
        assert server.delete(address.key(1, name))

        def copy_twice():
            for _ in range(2):
                counts_in(centre.frozen_rows(1))
                centre.thaw(1)
                centre.freeze(1)

        with pytest.raises(LostError, match="shard 1"):
            copy_twice()


def test_rows_that_are_evicted_under_a_lease_are_not_brought_back(address, server):
    def evicting(stored, found):
        server.delete(address.key(1, "value"))
        return counting(stored, found)

    with hosted(address, STATE) as centre:
        with pytest.raises(LostError, match="is gone"):
            commit(centre, Window(0, 1, 1), KNOWN, evicting)
        assert not server.exists(address.key(1, "value"), address.key(1, "staged"))
        with pytest.raises(LostError, match="is gone"):
            centre.read_rows(1, KNOWN)


def test_a_private_server_refuses_rows_before_its_machine_is_full(monkeypatch):
    free = [2**32]
    monkeypatch.setattr(redis_host, "free_memory", lambda: free[0])
    monkeypatch.setattr(redis_host, "_LIMIT_SECONDS", 0.01)
    with ExitStack() as stack:
        host = redis_host.RedisHost(stack, replace(loopback(), timeout=0.5), [], 1)
        centre, windows = host.create_centre(STATE), iter(range(1, 10_000))
        commit(centre, Window(0, next(windows), 1), KNOWN, counting)
        free[0] = 2**29

        def commit_for_a_while():
            for number in windows:
                commit(centre, Window(0, number, 1), KNOWN, counting)

        with pytest.raises(RunError, match=r"The server is full.*`redis_url`.*driver's machine"):
            commit_for_a_while()
        free[0] = 2**32
        assert len(set(all_counts(centre).values())) == 1


def rows_of(counts, vectors, state):
    """Of width 1. An id whose vector is None has no row."""
    made = np.array([each is not None for each in vectors])
    values = np.array([[[vector or 0], [each]] for vector, each in zip(vectors, state, strict=True)], np.float32)
    return Rows(np.arange(len(counts)), np.array(counts), made, values * made[:, None, None])


SPEC = TableSpec("table", 0, RowFormat(1, "float32", state=("momentum",)), (0.5,), min_count=3)


def test_a_merge_computed_by_hand():
    """The ids are old, made by both, made by the window alone, made by the sum of the counts, and rare."""
    first = first_values(SPEC, np.arange(5))[:, 0, 0]
    start = rows_of([5, 0, 0, 0, 0], [1, None, None, None, None], [1, 0, 0, 0, 0])
    centre = rows_of([7, 3, 0, 2, 1], [3, first[1] + 4, None, None, None], [2, 2, 0, 0, 0])
    end = rows_of([6, 3, 3, 1, 1], [2, first[1] + 1, first[2] + 1, None, None], [9, 8, 7, 0, 0])
    merger = RowMerger(SPEC, Downpour(), workers=2, window=1)
    merged = merger.merged(centre, start, end, staleness=1, number=9, alone=False)
    expected = rows_of([8, 6, 3, 3, 2], [4, first[1] + 5, first[2] + 1, first[3], None], [9, 8, 7, 0.5, 0])
    for found, wanted in zip(merged.rows.arrays, expected.arrays, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert (merged.weights, merged.squared_distance) == (3, pytest.approx(2**2 + 4**2))
    with pytest.raises(NotFinite):
        merger.merged(centre, start, replace(end, values=end.values + np.inf), 1, 9, alone=False)


class Remembering(Rule):
    centre_state, worker_state = ("total",), ("last",)

    def apply(self, commit):
        total, moved = commit.centre_state["total"] + commit.delta, commit.delta + commit.worker_state["last"]
        return Update(commit.centre + moved, centre_state={"total": total}, worker_state={"last": commit.delta})

    def pull(self, centre, state, workers):
        return centre + 10 * state["total"]


def test_a_rule_of_ones_own_keeps_its_state_with_the_rows():
    merger, rows = (
        RowMerger(SPEC, Remembering(), 2, 1),
        Rows.unknown(np.arange(1), at_centre(SPEC, Remembering()).format),
    )
    rows.made[:] = True
    for step in (1, 2):
        start = merger.pulled(rows)
        rows = merger.merged(rows, start, replace(start, values=start.values + step), 0, 0, alone=False).rows
    assert rows.values.ravel().tolist() == [4, 3, 3, 2]
    assert merger.pulled(rows).values.ravel().tolist() == [34, 3]


def test_the_elastic_rule_for_rows_adds_at_once_what_elastic_averaging_adds_in_the_end():
    centre, workers = np.zeros(1), [np.ones(1), np.zeros(1), np.zeros(1)]
    lazy = rule_for_rows(Elastic(0.3)).apply(Commit(centre=centre, start=centre, end=workers[0], workers=3)).centre
    for rank in [0, 1, 2] * 100:
        update = Elastic(0.3).apply(Commit(centre=centre, start=workers[rank], end=workers[rank], workers=3))
        centre, workers[rank] = update.centre, update.start
    np.testing.assert_allclose(lazy, centre)


def test_more_servers_cut_the_shards_of_rows_and_the_pieces_keep_their_windows():
    two = with_tables(DENSE, FORMATS, workers=1, servers=2)
    two.stored[2] = Stored(two.stored[2].values, 1, 4, {0: 1})
    more = with_tables(two, FORMATS, workers=1, servers=3)
    assert [more.stored[index].windows for index in row_shards(more.shards)] == [{}] * 3 + [{0: 1}] * 3


def test_tables_are_taken_out_of_an_older_centre_if_their_shards_agree():
    shards = [Shard("trainable", start, stop, 1, "float32") for start, stop in ((0, 4), (4, 6), (6, 10))]
    stored = [Stored(np.arange(10.0)[None, shard.span], 2, 8, {0: 2}) for shard in shards]
    state = without_tables(CentreState(shards, stored), [slice(3, 7)])
    assert state.weights("trainable").tolist() == [0, 1, 2, 7, 8, 9]
    assert [(shard.part, shard.start, shard.stop) for shard in state.shards[1:]] == [
        ("trainable", 3, 6),
        ("rows", 0, 0),
    ]
    stored[1] = Stored(stored[1].values, 1, 4, {0: 1})
    assert without_tables(CentreState(shards, stored), [slice(3, 7)]) is None
