"""How workers choose NCCL, use it and give it up. Here they are threads, and their tensors are NumPy's."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from distkeras.errors import LostError
from distkeras.transport import devices
from distkeras.transport.collectives import SocketExchange
from distkeras.transport.devices import DeviceExchange
from distkeras.transport.queues import Interrupted
from tests.support import eventually, loopback
from tests.transport.communicators import Files


class Arrays:
    """Implements `devices.Device`."""

    zeros = staticmethod(np.zeros)
    from_host = to_host = exported = staticmethod(np.asarray)

    def __init__(self, gpu):
        self.gpu = gpu

    def dtype(self, tensor):
        return tensor.dtype.name

    def summed(self, tensor, parts):
        return reduce(np.add, np.split(tensor, parts))


class Workers:
    """Worker `i` has card `cards[i]` of host `hosts[i]`, and a communicator of `kinds[i]`."""

    def __init__(self, stack, patch, folder, cards=(0, 1), hosts=None, kinds=None, network=None):
        self.cards, self.made, self.is_interrupted, self._own = cards, [], False, threading.local()
        network, hosts, kinds = network or loopback(), hosts or "a" * len(cards), kinds or [Files] * len(cards)

        def opened(gpu):
            self.made.append(communicator := kinds[self._own.rank](folder, f"{hosts[self._own.rank]}{gpu}"))
            return communicator

        patch.setattr(devices, "open_communicator", opened)
        patch.setattr(devices, "host_identity", lambda: hosts[self._own.rank])
        self.exchanges = [
            stack.enter_context(closing(SocketExchange(rank, len(cards), network, self._check)))
            for rank in range(len(cards))
        ]
        self.ends = [stack.enter_context(closing(DeviceExchange(one, network, self._check))) for one in self.exchanges]

    def each(self, work):
        def as_worker(rank):
            self._own.rank = rank
            return work(rank)

        with ThreadPoolExecutor(len(self.cards)) as pool:
            return list(pool.map(as_worker, range(len(self.cards))))

    def connect(self, generation=0):
        """Returns why there is no group, on which all must agree."""

        def connect(rank):
            self.exchanges[rank].connect([each.endpoint for each in self.exchanges], generation)
            return self.ends[rank].connect(None if self.cards[rank] is None else Arrays(self.cards[rank]), "No GPU.")

        [obstacle] = set(self.each(connect))
        assert {end.library for end in self.ends} == {None if obstacle else "files"}
        return obstacle

    def allow(self, seconds):
        for end in self.ends:
            end._network = loopback(seconds)

    def _check(self):
        if self.is_interrupted:
            raise Interrupted


@pytest.fixture
def workers(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_first_use", {})
    monkeypatch.setattr(devices, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # which only processes have to themselves
    with ExitStack() as stack:
        yield lambda **options: Workers(stack, monkeypatch, tmp_path, **options)
    eventually(lambda: all(thread.name != "distkeras-devices" for thread in threading.enumerate()))


def failing(method, action=None):
    """A kind of communicator with one method that raises, or that does `action`."""

    def fail(*_):
        raise OSError("out of order")

    return type("Failing", (Files,), {method: action or fail})


@pytest.mark.parametrize(("count", "dtype"), [(2, "float64"), (3, "float32"), (5, "float32")])
def test_several_collectives_at_once_give_the_bits_and_the_byte_counts_of_the_way_through_the_host(
    workers, count, dtype
):
    team, sizes = workers(cards=range(count)), [0, 1, 16, 17, 16 * count, 1003, 70_001]
    assert not team.connect()

    def work(rank):
        exchange, end, random = team.exchanges[rank], team.ends[rank], np.random.default_rng(rank)
        vectors = [(random.normal(size=size) * 10.0 ** random.integers(-4, 4, size)).astype(dtype) for size in sizes]
        counts = [(exchange.bytes_in, exchange.bytes_out)]
        sums = [arrival() for arrival in list(map(end.reduce_scatter, vectors))]
        arrivals = [end.all_gather(own, size) for own, size in zip(sums, sizes, strict=True)]
        wholes = [arrival() for arrival in arrivals]
        counts.append((exchange.bytes_in, exchange.bytes_out))
        for vector, own, whole in zip(vectors, sums, wholes, strict=True):
            exchange.all_gather_into(expected := exchange.reduce_scatter(vector), gathered := np.empty_like(vector))
            assert (own.tobytes(), whole.tobytes()) == (expected.tobytes(), gathered.tobytes())
        on_device, on_host = np.diff([*counts, (exchange.bytes_in, exchange.bytes_out)], axis=0).tolist()
        assert on_device == on_host

    team.each(work)


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({}, ""),
        ({"network": loopback(encrypted=True, ports=range(41000, 41100))}, ""),
        ({"cards": (0, 0), "hosts": "ab"}, ""),
        ({"hosts": "ab", "network": loopback(encrypted=True)}, "encrypt=False"),
        ({"hosts": "ab", "network": loopback(ports=range(41000, 41100))}, "ports"),
        ({"cards": (0, 1, 0)}, "share a GPU"),
        ({"cards": (0, None)}, "No GPU"),
        ({"kinds": [Files, failing("__init__")]}, "could not be loaded: out of order"),
        ({"kinds": [failing("new_id"), Files]}, "out of order"),
        *(({"kinds": [Files, failing(name)]}, "out of order") for name in ("join", "is_ready", "start", "mark")),
        ({"kinds": [Files, failing("is_ready", lambda _: False)], "network": loopback(0.3)}, "within 0.3 s"),
        ({"kinds": [failing("mark", lambda _: lambda: True)] * 2}, "other values"),
    ],
)
def test_all_workers_make_the_same_choice_and_can_go_on_through_the_host(workers, options, obstacle):
    team = workers(**options)
    found = team.connect()
    assert obstacle in found if obstacle else not found
    ranks = list(range(len(team.cards)))
    assert team.each(lambda rank: team.exchanges[rank].all_gather(np.array([rank])).tolist()) == [ranks] * len(ranks)


def test_a_process_that_has_listened_for_other_hosts_does_not_use_nccl_in_a_run_that_must_stay_on_loopback(workers):
    assert not workers(hosts="ab").connect()
    assert "spark.python.worker.reuse" in workers().connect()


@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_nccl_is_set_up_on_loopback_whatever_the_environment_says_unless_it_may_leave(workers, hosts):
    def new_id(self):
        seen.update(os.environ)
        return Files.new_id(self)

    seen, kinds = {}, [failing("new_id", new_id)] * len(hosts)
    os.environ.update(before := {"NCCL_COMM_ID": "elsewhere:1", "NCCL_NET": "IB"})
    network = replace(loopback(), interface="lo")
    assert not workers(cards=range(len(hosts)), hosts=hosts, kinds=kinds, network=network).connect()
    assert seen["NCCL_SOCKET_IFNAME"] == "=lo"
    if hosts == "ab":
        assert seen.items() >= before.items()
    else:
        assert (seen.get("NCCL_COMM_ID"), seen["NCCL_NET"], seen["NCCL_RAS_ENABLE"]) == (None, "Socket", "0")
        assert {name: value for name, value in os.environ.items() if name.startswith("NCCL")} == before


def test_a_peer_may_be_slower_than_the_time_limit(workers):
    team = workers()
    assert not team.connect()
    team.allow(1.0)

    def work(rank):
        time.sleep(1.5 * rank)
        return team.ends[rank].reduce_scatter(np.ones(32))().tolist()

    assert team.each(work) == [[2] * 16] * 2


def test_a_transfer_that_never_ends_is_aborted_and_the_next_generation_has_a_new_group(workers):
    team = workers()
    assert not team.connect()
    team.allow(0.2)
    for communicator in (first := list(team.made)):
        communicator.mark = lambda: lambda: False

    def work(rank):
        with pytest.raises(LostError, match="transfer between GPUs"):
            team.ends[rank].all_gather(np.ones(16), 32)()

    team.each(work)
    assert all(communicator._transfers is None for communicator in first)
    team.allow(10.0)
    assert not team.connect(1)
    assert team.each(lambda rank: team.ends[rank].all_gather(np.full(16, rank), 17)().sum()) == [1, 1]


def test_a_transfer_is_aborted_while_its_worker_is_held_up_elsewhere(workers):
    team = workers()
    assert not team.connect()
    arrival = team.ends[0].all_gather(np.ones(16), 32)
    team.is_interrupted = True
    eventually(lambda: sum(communicator._transfers is None for communicator in team.made) == 1)
    with pytest.raises(Interrupted):
        arrival()
