"""PyTorch DDP over Gloo, which is what Spark's TorchDistributor runs, here without Spark's overhead.

It gets a fused Adam, a static graph, gradients as views of their buckets, channels last and flushed denormals.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

BATCH = 64


def build(name: str) -> nn.Module:
    if name == "cnn":
        blocks = [each for a, b in ((1, 16), (16, 32)) for each in (nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2))]
        head = nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)
        return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, *head).to(memory_format=torch.channels_last)
    widths = {"mlp": (784, 256, 128), "big": (784, 1000, 2000, 1000)}[name]
    hidden = [each for i in range(len(widths) - 1) for each in (nn.Linear(widths[i], widths[i + 1]), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def train(x: Any, y: Any, model: str, steps: int, epochs: int) -> dict[str, float]:
    net = nn.parallel.DistributedDataParallel(build(model), gradient_as_bucket_view=True, static_graph=True)
    optimizer, ends = torch.optim.Adam(net.parameters(), 1e-3, fused=True), []
    for _ in range(epochs):
        right = 0
        for rows in torch.randperm(steps * BATCH).split(BATCH):
            optimizer.zero_grad()
            scores = net(x[rows])
            nn.functional.cross_entropy(scores, y[rows]).backward()
            optimizer.step()
            right += int((scores.argmax(1) == y[rows]).sum())
            ends.append(time.perf_counter())
    return {"seconds": step_seconds(ends), "accuracy": right / (steps * BATCH)}


class NcfHead(nn.Module):
    """From the vectors of users and items to the loss."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.last = nn.Linear(width + 32, 1)

    def forward(self, user: Any, item: Any, labels: Any) -> Any:
        scores = self.last(torch.cat([user * item, self.hidden(torch.cat([user, item], 1))], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(scores, labels)


class Ncf(nn.Module):
    def __init__(self, ids: int, width: int) -> None:
        super().__init__()
        self.users, self.items = (nn.Embedding(ids // 2, width, sparse=True) for _ in range(2))
        self.head = NcfHead(width)

    def forward(self, pairs: Any, labels: Any) -> Any:
        return self.head(self.users(pairs[0]), self.items(pairs[1]), labels)


def ncf_batches(ids: int, batch: int, steps: int) -> list[tuple[Any, Any]]:
    """For each step, a row of users over a row of items, and their labels."""
    chance = torch.Generator().manual_seed(distributed.get_rank())
    return [
        (pairs, (pairs.sum(0) % 2).float()) for pairs in torch.randint(ids // 2, (steps, 2, batch), generator=chance)
    ]


def step_seconds(ends: list[float]) -> float:
    """The mean time between the ends of steps, without the first tenth."""
    first = len(ends) // 10
    return (ends[-1] - ends[first]) / (len(ends) - 1 - first)


def train_ncf(ids: int, width: int, batch: int, steps: int) -> dict[str, float]:
    """With sparse gradients, which Gloo gathers, and Adagrad's sparse form."""
    net = nn.parallel.DistributedDataParallel(Ncf(ids, width), gradient_as_bucket_view=True)
    optimizer, ends = torch.optim.Adagrad(net.parameters(), 1e-3), []
    for pairs, labels in ncf_batches(ids, batch, steps):
        optimizer.zero_grad()
        net(pairs, labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return {"seconds": step_seconds(ends)}


def answer(**request: Any) -> dict[str, float]:
    if "ids" in request:
        return train_ncf(**request)
    data, rank = np.load("data.npz"), distributed.get_rank()
    return train(torch.from_numpy(data["x"][rank::2].copy()), torch.from_numpy(data["y"][rank::2]).long(), **request)


def serve(rank: int, requests: Any, work: Callable[..., dict[str, float]]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    for line in iter(requests.get, "") if rank else sys.stdin:
        if not rank:
            requests.put(line)
        found = work(**json.loads(line))
        if not rank:
            print("answer", json.dumps(found), flush=True)


def serve_in_two_processes(work: Callable[..., dict[str, float]]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=serve, args=(1, queue, work), daemon=True).start()
    serve(0, queue, work)


if __name__ == "__main__":
    serve_in_two_processes(answer)
