"""The control link and the slice exchange, over real sockets."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from distkeras.arrays import slices
from distkeras.errors import LostError, RunError
from distkeras.protocol.codec import FRAME_BYTES
from distkeras.protocol.commands import Ask, Finish, GiveModel, Ping, Regroup, SetRates, Welcome
from distkeras.protocol.reports import Hello
from distkeras.spark.job.attempts import Attempt, TaskAttempts
from distkeras.spark.job.environment import Background
from distkeras.transport.collectives import SocketExchange
from distkeras.transport.control import DriverLink, WorkerLink
from distkeras.transport.queues import Aborted, Dismissed, Interrupted
from tests.support import eventually, loopback
from tests.transport.proxy import altering_proxy


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@given(st.integers(0, 5000), st.integers(1, 70))
def test_slices_cover_a_vector_once_and_start_aligned(size, workers):
    parts = slices(size, workers)
    assert len(parts) == workers
    assert [index for part in parts for index in range(size)[part]] == list(range(size))
    assert all(part.start % 16 == 0 for part in parts if part.start < size)
    assert parts[0].stop < size / workers + 16


def on_host(number):
    """Workers with different addresses do not share memory."""
    return replace(loopback(encrypted=True), worker_host=f"127.0.0.{number + 1}")


@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize(
    ("workers", "size"), [(1, 40), (2, 5), (3, 1000), (4, 2**21), (2, 2**23 + 99), (3, 3 * 2**19 + 1)]
)
def test_reduce_scatter_and_all_gather_sum_many_rounds_and_count_their_bytes(opened, hosts, workers, size):
    exchanges = [opened(SocketExchange(rank, workers, on_host(rank % hosts), lambda: None)) for rank in range(workers)]
    base = np.arange(size, dtype=np.float32) % 100

    def work(exchange):
        exchange.connect([each.endpoint for each in exchanges], 0)
        for turn in range(10):
            assert len(exchange.all_gather(np.zeros(0))) == 0
            own, total = exchange.reduce_scatter(base * (exchange.rank + 1) + turn, sum), np.empty_like(base)
            first, part = (slices(size, workers)[rank] for rank in (0, exchange.rank))
            assert len(own) == first.stop
            assert not own[part.stop - part.start :].any()
            exchange.all_gather_into(own, total)
            assert np.array_equal(total, base * sum(range(workers + 1)) + turn * workers)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, exchanges))
    assert len(exchanges[0]._neighbours) == (workers - 1) // hosts
    assert len(exchanges[0]._neighbourhood._bytes) < 2**25  # however long the slices are
    assert (
        sum(e.bytes_out for e in exchanges)
        == sum(e.bytes_in for e in exchanges)
        == 10 * 2 * base.nbytes * (workers - 1)
    )


@pytest.mark.parametrize("hosts", [1, 2])
def test_parts_of_any_length_are_gathered_whole(opened, hosts):
    pair = [opened(SocketExchange(rank, 2, on_host(rank % hosts), lambda: None)) for rank in range(2)]
    whole = np.arange(FRAME_BYTES // 8 + 99)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(SocketExchange.connect, pair, [[each.endpoint for each in pair]] * 2, [0, 0]))
        for received in pool.map(SocketExchange.all_gather, pair, np.split(whole, [3])):
            assert np.array_equal(received, whole)


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_slice_of_an_earlier_generation_is_ignored_and_a_lost_peer_is_reported(opened, hosts):
    def give_up():
        if impatient:
            raise Interrupted

    impatient = False
    first, second = pair = [opened(SocketExchange(rank, 2, on_host(rank % hosts), give_up)) for rank in range(2)]
    for generation, value in enumerate([7.0, 1.0]):
        for each in pair:
            each.disconnect()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(SocketExchange.connect, pair, [[first.endpoint, second.endpoint]] * 2, [generation] * 2))
        impatient = True
        with pytest.raises(Interrupted):
            second.all_gather(np.array([value]))
        impatient = False
    assert first.all_gather(np.zeros(1)).tolist() == [0, 1]
    second.close()
    with pytest.raises(LostError, match="Worker 0 lost its connection to worker 1"):
        first.all_gather(np.zeros(1))


def test_an_unreachable_driver_or_peer_is_an_error_after_the_time_out(opened):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(RunError, match=f"Worker 3 could not reach the driver at {endpoint}"):
            WorkerLink(loopback(1), endpoint, 3)
        exchange = opened(SocketExchange(0, 2, loopback(1), lambda: None))
        with pytest.raises(RunError, match=f"Worker 0 could not reach worker 1 at {endpoint}"):
            exchange.connect([exchange.endpoint, f"{endpoint} 00 "], 0)


def test_workers_share_memory_also_where_python_has_no_memfd_create(opened, monkeypatch):
    """As in conda's builds."""
    monkeypatch.delattr("os.memfd_create", raising=False)
    pair = [opened(SocketExchange(rank, 2, loopback(), lambda: None)) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(SocketExchange.connect, pair, [[each.endpoint for each in pair]] * 2, [0, 0]))
        assert next(pool.map(SocketExchange.all_gather, pair, np.eye(2))).tolist() == [1, 0, 0, 1]
    assert [list(each._neighbours) for each in pair] == [[1], [0]]


def called_in(opened, driver):
    worker = opened(WorkerLink(loopback(), driver.endpoint, 0))
    worker.send(Hello(1, 0, 0, "here"))
    return worker, driver.receive(5000)[0]


def test_a_second_attempt_stands_by_and_takes_over_only_when_the_first_is_lost(opened):
    driver = opened(DriverLink(loopback()))
    attempts = TaskAttempts(driver, [Welcome()])
    links, routing_ids = zip(*(called_in(opened, driver) for _ in range(3)), strict=True)
    for task, routing_id in enumerate(routing_ids):
        attempts.enrol(Attempt(routing_id, 0, task, "here", 0))
    assert links[0].receive() == Welcome()
    assert [attempts.holder_at(routing_id) is not None for routing_id in routing_ids] == [True, False, False]
    assert links[1].poll() is None

    attempts.dismiss(attempts.holders[0])
    assert links[1].receive() == Welcome()
    assert [attempts.holder_at(routing_id) is not None for routing_id in routing_ids] == [False, True, False]
    attempts.disband()
    for link, outcome in zip(links, [Dismissed, Aborted, Dismissed], strict=True):
        with pytest.raises(outcome):  # only Aborted lets a task end in success
            link.receive()


def test_a_regroup_cancels_the_work_asked_for_before_it_but_no_change_of_state(opened):
    driver = opened(DriverLink(loopback()))
    worker, routing_id = called_in(opened, driver)
    commands = [SetRates([0.1]), Ask(0, GiveModel()), Regroup(1), Ask(1, Finish())]
    for command in commands:
        driver.send(routing_id, command)
    with pytest.raises(Interrupted):
        eventually(worker.check)
    assert [worker.receive() for _ in range(3)] == [commands[0], *commands[2:]]


def test_a_worker_whose_connection_was_cut_does_not_block_in_sending(opened):
    """ZeroMQ connects again by itself, with a password that has been used. Refused, it keeps no queue to send to."""
    driver, seen = opened(DriverLink(loopback())), bytearray()
    with altering_proxy(driver.endpoint, lambda data: None if b"cut here" in data else data, seen) as endpoint:
        worker = opened(WorkerLink(loopback(), endpoint, 0))
        worker.send(Hello(1, 0, 0, "cut here"))
        eventually(lambda: not worker._socket.poll(0, zmq.POLLOUT))
        worker.send(Hello(1, 0, 0, "here"))
        with pytest.raises(Dismissed, match="connection to the driver"):
            worker.receive()


def test_each_end_notices_that_the_other_is_gone(opened):
    driver = opened(DriverLink(loopback()))
    (first, routing_id), (second, _) = called_in(opened, driver), called_in(opened, driver)
    first.close()
    eventually(lambda: driver.receive() is None and not driver.send(routing_id, Ping()))
    driver.close()
    with pytest.raises(Dismissed, match="connection to the driver"):
        second.receive()


def test_a_port_range_with_no_free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(RunError, match=f"Cannot listen on 127.0.0.1, ports {port} to {port}"):
            DriverLink(loopback(ports=range(port, port + 1)))


def test_an_idle_worker_hears_that_its_exchange_in_the_background_has_failed(opened):
    def fail():
        raise LostError("cut")

    background = opened(Background())
    wait([background.start(fail).future])
    with pytest.raises(LostError, match="cut"):
        background.is_at_rest()
    assert background.is_at_rest()


@pytest.mark.parametrize("hosts", [1, 2, 3])
def test_collectives_that_are_begun_ahead_may_be_overtaken_by_others(opened, hosts):
    exchanges = [opened(SocketExchange(rank, 3, on_host(rank % hosts), lambda: None)) for rank in range(3)]
    vectors = [np.arange(size, dtype=np.float32) % 97 for size in (3 * 2**19 + 50, 7, 1000)]

    def work(exchange):
        exchange.connect([each.endpoint for each in exchanges], 0)
        for turn in range(4):
            sums = [exchange.begin_reduce_scatter(vector * exchange.rank + turn) for vector in vectors]
            posted = exchange.post([np.array([exchange.rank])] * 3)
            fills = [exchange.begin_all_gather(own(), len(vector)) for own, vector in zip(sums, vectors, strict=True)]
            assert list(exchange.all_gather(np.array([exchange.rank]))) == list(np.concatenate(posted())) == [0, 1, 2]
            for fill, vector in zip(fills, vectors, strict=True):
                fill(total := np.empty_like(vector))
                np.testing.assert_array_equal(total, 3 * (vector + turn))
        return exchange.bytes_out

    with ThreadPoolExecutor(3) as pool:
        sent = list(pool.map(work, exchanges, timeout=60))
    assert sum(sent) == 4 * (2 * 2 * sum(vector.nbytes for vector in vectors) + 3 * 2 * 2 * 8)
