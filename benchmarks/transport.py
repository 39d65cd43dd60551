"""The slice exchange and the central variable alone, with the mlp's weights, and a projection from them.

All the processes share this machine's cores, so with more of them than cores the figures measure processor time.
Run nothing beside it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from benchmarks.ratios import heading, line
from distkeras.centre.base import Window
from distkeras.centre.client import Committer, Trained
from distkeras.centre.redis.address import RedisAddress, Server
from distkeras.centre.redis.centre import RedisCentre, hosted
from distkeras.centre.redis.server import PrivateRedis
from distkeras.centre.sharding import cut
from distkeras.protocol.centre import CentreState, Shard, Stored
from distkeras.staleness.downpour import Downpour
from distkeras.transport.collectives import SocketExchange
from distkeras.transport.network import Network

WEIGHTS, ROUNDS, SECONDS = 235_146, 200, 2.0
LOOPBACK = Network("127.0.0.1", "127.0.0.1", None, 60, b"benchmark")
LINK_BYTES, LATENCY = 10e9 / 8, 1e-4  # that the projection assumes


def together(count: int, work: Callable[..., float]) -> list[float]:
    """Calls `work(rank, meet)` in each process. `meet(value)` returns every process's value."""

    def run(rank: int) -> None:
        def meet(value: Any) -> list[Any]:
            board[rank] = value
            barrier.wait(60)
            values = list(board)
            barrier.wait(60)
            return values

        meet(work(rank, meet))

    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        board, barrier = manager.list([None] * count), context.Barrier(count)
        processes = [context.Process(target=run, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return list(board)  # type: ignore[arg-type]


def exchange_seconds(count: int, size: int, apart: bool, rank: int, meet: Any) -> float:
    network = replace(LOOPBACK, worker_host=f"127.0.0.{rank + 1}") if apart else LOOPBACK
    with closing(SocketExchange(rank, count, network, lambda: None)) as exchange:
        exchange.connect(meet(exchange.endpoint), 0)
        vector, began = np.ones(size, np.float32), time.perf_counter()
        for _ in range(ROUNDS):
            exchange.all_gather_into(
                exchange.reduce_scatter(vector, lambda parts: reduce(np.add, parts) / count), vector
            )
        return max(meet((time.perf_counter() - began) / ROUNDS))


def commits_a_second(address: RedisAddress, shards: list[Shard], rank: int, meet: Any) -> float:
    weights = {"trainable": np.zeros(WEIGHTS, np.float32)}
    with closing(RedisCentre(address, shards, "A committer")) as centre:
        committer, windows = Committer(centre, Downpour(), rank, address.workers, 5), 0
        view, began = committer.first_view(weights, {}), min(meet(time.monotonic()))
        while time.monotonic() < began + SECONDS:
            windows += 1
            view = committer.commit(view, Trained(Window(rank, windows, 1, clock=windows), view, weights))[0]
        return windows / (time.monotonic() - began)


def commit_rate(committers: int, servers: int) -> float:
    with ExitStack() as stack:
        urls = [stack.enter_context(closing(PrivateRedis(LOOPBACK))).url for _ in range(servers)]
        address = RedisAddress(list(map(Server, urls)), "benchmark", committers, 60)
        shards = cut(Shard("trainable", 0, WEIGHTS, 1, "float32"), 2**21, servers)
        zeros = [Stored(np.zeros(shard.shape, shard.dtype), 0, 0) for shard in shards]
        stack.enter_context(hosted(address, CentreState(shards, zeros)))
        return sum(together(committers, partial(commits_a_second, address, shards)))


def project(message_seconds: float) -> None:
    """A step costs its compute, its bytes over the link, two latencies, and the processor time of its messages."""
    machines = (16, 32, 96, 256)
    heading("projected: exchange over compute", *machines, "speed-up from 16 to 96")
    for title, weights, compute in (("the big model", 4.8e6, 0.035), ("7 million weights", 7e6, 1.0)):
        costs = {
            n: 2 * 4 * weights * (n - 1) / n / LINK_BYTES + 2 * (LATENCY + (n - 1) * message_seconds) for n in machines
        }
        gain = 6 * (compute + costs[16]) / (compute + costs[96])
        line(
            f"{title}, {1000 * compute:.0f} ms a step",
            *(f"{cost / compute:.0%}" for cost in costs.values()),
            f"{gain:.1f}",
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    heading("ms an exchange, by processes", *(counts := (2, 4, 8, 16)))
    for title, apart in (("shared memory", False), ("TCP", True)):
        line(title, *(f"{1000 * together(n, partial(exchange_seconds, n, WEIGHTS, apart))[0]:.1f}" for n in counts))
    heading("commits a second, by committers", *(committers := (2, 4, 8, 16, 32)))
    for title, servers in (("1 server", 1), ("2 servers", 2)):
        line(title, *(f"{commit_rate(n, servers):.0f}" for n in committers))
    message = together(16, partial(exchange_seconds, 16, 256, True))[0] * (os.cpu_count() or 1) / (2 * 16 * 15)
    print(f"\nA small message takes {1e6 * message:.0f} microseconds of processor time.")
    project(message)


if __name__ == "__main__":
    main()
