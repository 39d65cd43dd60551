import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras.centre.base import Window
from distkeras.centre.client import Committer, Trained
from distkeras.centre.redis.address import RedisAddress, Server
from distkeras.centre.redis.centre import RedisCentre, hosted
from distkeras.centre.sharding import cut, cut_to_fit
from distkeras.errors import LostError, RunError
from distkeras.protocol.centre import CentreState, Shard, Stored
from distkeras.staleness.downpour import Downpour
from tests.support import eventually
from tests.transport.proxy import faulty_proxy

WEIGHTS = np.zeros(1000, np.float32)
SHARDS = cut(Shard("trainable", 0, 1000, 1, "float32"), 1500)
PATTERN = np.arange(1000, dtype=np.float32) % 7 + 1


@pytest.fixture
def address(redis_url):
    return RedisAddress([Server(redis_url)], "test", workers=8, timeout=30)


def host(address):
    return hosted(address, CentreState(SHARDS, [Stored(np.zeros(s.shape, s.dtype), 0, 0) for s in SHARDS]))


def connect(address):
    return closing(RedisCentre(address, SHARDS, "Worker"))


def add(amount):
    return lambda stored: (stored.values + amount, stored.commits)


def moved(view, window, change):
    return Trained(window, view, {"trainable": view.start["trainable"] + change})


def make_commits(address, rank):
    with connect(address) as centre:
        committer, numbers = Committer(centre, Downpour(), rank, 8, 1), []
        view = committer.first_view({"trainable": WEIGHTS}, {})
        for window in range(1, 201):
            view, receipt = committer.commit(view, moved(view, Window(rank, window, 3), PATTERN * (rank + 1)))
            numbers.append(receipt.number)
        return numbers, centre.bytes_in, centre.bytes_out


@given(st.integers(1, 3000), st.integers(1, 3), st.booleans(), st.integers(64, 9000))
def test_shards_that_are_fitted_to_a_limit_keep_their_contents_through_their_bytes(size, arrays, coarse, limit):
    whole = Shard("trainable", 0, size, arrays, "float32", coarse)
    values = (np.arange(arrays * size, dtype=np.float32) % 251).reshape(arrays, size)
    state = cut_to_fit(CentreState([whole], [Stored(values, 7, 9, {1: 7})]), limit)
    data = [bytes(shard.encoded(each.values)) for shard, each in zip(state.shards, state.stored, strict=True)]
    assert list(map(len, data)) == [shard.nbytes for shard in state.shards]
    assert max(map(len, data)) < limit + 4 * arrays
    assert np.array_equal(np.hstack(list(map(Shard.decoded, state.shards, data))), values)
    assert all((each.commits, each.rows, each.windows) == (7, 9, {1: 7}) for each in state.stored)


@given(st.integers(0, 3000), st.integers(1, 3), st.integers(64, 9000), st.integers(1, 4))
def test_shards_cover_the_weights_once_within_their_size(size, arrays, shard_bytes, servers):
    shards = cut(Shard("trainable", 0, size, arrays, "float32"), shard_bytes, servers)
    assert [index for shard in shards for index in range(shard.start, shard.stop)] == list(range(size))
    assert all(0 < shard.nbytes < shard_bytes + 4 * arrays for shard in shards)
    assert len(shards) >= min(size, servers)


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True], ids=["direct", "through a faulty proxy"])
def test_eight_processes_leave_exactly_the_expected_sum(address, server, faulty):
    proxy = faulty_proxy(address.servers[0].url, 0.01) if faulty else nullcontext((address.servers[0].url, None))
    pool = ProcessPoolExecutor(8, multiprocessing.get_context("spawn"))
    with host(address) as centre, proxy as (url, fired), pool:
        numbers, read, written = zip(
            *pool.map(make_commits, [replace(address, servers=[Server(url)])] * 8, range(8)), strict=True
        )
        stored = [centre.read(index) for index in range(len(SHARDS))]
    assert len(stored) == 3
    assert np.array_equal(np.concatenate([each.values[0] for each in stored]), PATTERN * 200 * sum(range(9)))
    assert {(each.commits, each.rows) for each in stored} == {(1600, 4800)}
    assert sorted(np.concatenate(numbers)) == list(range(1600))
    assert server.keys() == []
    if faulty:
        assert min(fired[kind] for kind in ("request", "reply", "reply to a write")) >= 10
    else:
        assert (set(read), set(written)) == ({201 * WEIGHTS.nbytes}, {200 * WEIGHTS.nbytes}), "no shard travels twice"


def test_a_repeated_commit_changes_nothing(address):
    with host(address) as centre:
        assert [centre.commit(0, Window(1, window, 1), add(1)) for window in (1, 1, 2, 1)] == [0, None, 1, None]
        assert set(centre.read(0).values[0]) == {2}


def test_the_lease_goes_round_in_order_of_arrival(address, server):
    release = threading.Event()

    def commit(worker, change):
        with connect(replace(address, lease=60)) as centre:
            return centre.commit(0, Window(worker, 1, 1), change)

    with host(address), ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(commit, 0, lambda stored: release.wait(60) and add(1)(stored))]
        eventually(lambda: server.hget(address.key(0, "meta"), "holder"))
        for worker in (4, 2, 3, 1):
            futures.append(pool.submit(commit, worker, add(1)))
            eventually(lambda: server.llen(address.key(0, "queue")) == len(futures) - 1)
        release.set()
        assert [future.result() for future in futures] == [0, 1, 2, 3, 4]


def test_a_holder_that_stalls_loses_its_lease_and_cannot_overwrite_the_next_commit(address):
    seen = []

    def stall(stored):
        seen.append(stored.commits)
        if len(seen) == 1:
            with connect(address) as other:
                other.commit(0, Window(1, 1, 1), add(10))  # has to wait for the lease to run out
        return add(1)(stored)

    with host(replace(address, lease=0.3)) as centre:
        assert centre.commit(0, Window(0, 1, 1), stall) == 1
        assert seen == [0, 1]
        assert set(centre.read(0).values[0]) == {11}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda server: server.delete("test:{test1}:1:value"), "shard 1 of the central variable is gone"),
        (lambda server: server.delete("test:{test1}:1:meta"), "shard 1 of the central variable is gone"),
        (lambda server: server.set("test:{test1}:1:value", b"1234"), "has 4 bytes instead of 1332"),
    ],
)
def test_a_lost_or_cut_shard_is_an_error(address, server, damage, message):
    with host(address) as centre:
        damage(server)
        for use in (lambda: centre.read(1), lambda: centre.commit(1, Window(0, 1, 1), add(1))):
            with pytest.raises(RunError, match=message):
                use()
    assert server.keys() == []


def test_a_straggler_cannot_bring_back_the_keys_of_an_ended_run(address, server):
    with connect(address) as straggler:
        hosting = host(address)
        hosting.__enter__()
        with pytest.raises(RunError, match="is gone"):
            straggler.commit(0, Window(0, 1, 1), lambda stored: hosting.__exit__(None, None, None) or add(1)(stored))
        with pytest.raises(RunError, match="is gone"):
            straggler.tick(0, 5)
    assert server.keys() == []


def test_keys_live_as_long_as_the_driver_and_expire_without_it(address, server):
    address = replace(address, lifetime=2)
    with host(address) as centre:
        centre.tick(0, None)
        time.sleep(3)
        assert centre.commit(0, Window(0, 1, 1), add(1)) == 0
        assert len(server.keys()) == 7
        assert all(0 < server.pttl(key) <= 2000 for key in server.keys())  # noqa: SIM118


def test_a_fenced_worker_can_do_nothing_and_holds_nobody_up(address):
    def replaced_meanwhile(stored):
        assert driver.fence(0, 1) == 0
        assert driver.commit(0, Window(1, 1, 1), add(10)) == 0, "at once, although the lease was for an hour"
        return add(1)(stored)

    address = replace(address, lease=3600)
    with host(address) as driver, connect(address) as zombie, connect(address) as successor:
        zombie.tick(0, 3)
        for action in (lambda: zombie.commit(0, Window(0, 1, 1), replaced_meanwhile), lambda: zombie.tick(0, 3)):
            with pytest.raises(LostError, match="has been replaced"):
                action()
        assert driver.tick(1, 9).slowest == 9
        successor.token = 1
        assert successor.commit(0, Window(0, 1, 1), add(100)) == 1
        assert set(driver.read(0).values[0]) == {110}


def test_a_window_that_reached_some_shards_is_made_good_for_the_others(address):
    with host(address) as centre:
        assert centre.commit(0, Window(0, 1, 3, b"first try"), add(PATTERN[SHARDS[0].span])) == 0
        centre.token = 1
        assert centre.fence(0, 1) == 0
        committer = Committer(centre, Downpour(), 0, 8, 1)
        view = committer.first_view({"trainable": WEIGHTS}, {})
        view, receipt = committer.commit(view, moved(view, Window(0, 1, 3, b"second try"), PATTERN))
        assert receipt is None
        assert np.array_equal(view.start["trainable"], PATTERN)
        assert (centre.fence(0, 2), centre.summaries(0)) == (1, {0: b"first try"})
        centre.forget(1)
        assert centre.summaries(0) == {}


def test_a_server_that_has_lost_commits_takes_no_later_ones(address):
    with host(address) as centre, pytest.raises(LostError, match="has lost commits"):
        centre.commit(0, Window(0, 2, 1), add(1))


@pytest.mark.parametrize("lost", ["a token", "a revision", "the centre that was made again"])
def test_the_driver_notices_that_a_server_has_lost_one_of_its_own_writes(address, server, lost):
    with ExitStack() as stack:
        driver = stack.enter_context(host(address))
        driver.fence(0, 1)
        dumped = {key: server.dump(key) for key in server.scan_iter()}
        if lost == "a token":
            driver.fence(0, 2)
        elif lost == "a revision":
            driver.revise(0, 1)
        else:
            driver = stack.enter_context(host(address))
        for key, value in dumped.items():
            server.restore(key, 60_000, value, replace=True)
        for use in (lambda: driver.read(0), lambda: driver.fence(1, 3), lambda: driver.revise(1, 2)):
            with pytest.raises(LostError, match="has lost commits"):
                use()


def test_clocks(address):
    with host(address) as centre:
        assert [centre.tick(*each).slowest for each in [(0, None), (0, 7), (1, None), (0, 9)]] == [0, 7, 7, 7]
        centre.leave(1)
        assert centre.tick(0, 9).slowest == 9


def test_a_full_server(address, server):
    server.config_set("maxmemory", 1)
    with (
        pytest.raises(RunError, match=r"The driver could not write to Redis at .* full"),
        host(replace(address, timeout=1)),
    ):
        pass
    assert server.keys() == []


def test_a_revision_tells_how_far_a_worker_is_and_reaches_it_with_its_next_commit(address):
    with host(address) as centre:
        centre.commit(1, Window(3, 1, 1), add(1))
        assert centre.revise(3, 5) == [0, 1, 0]
        centre.revise(3, 4)  # which was held up on its way
        centre.commit(0, Window(3, 1, 1, clock=1), add(1))
        assert centre.standing == (1, 5)
