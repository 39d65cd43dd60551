"""PyTorch DDP over Gloo, which is what Spark's TorchDistributor runs, here without Spark's overhead.

It gets a fused Adam, a static graph, gradients as views of their buckets, channels last and flushed denormals.
"""

from __future__ import annotations

import json
import os
import sys
import time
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
    first = len(ends) // 10
    return {"seconds": (ends[-1] - ends[first]) / (len(ends) - 1 - first), "accuracy": right / (steps * BATCH)}


class Ncf(nn.Module):
    def __init__(self, ids: int, width: int) -> None:
        super().__init__()
        self.users, self.items = (nn.Embedding(ids // 2, width, sparse=True) for _ in range(2))
        self.hidden = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(width + 32, 1)

    def forward(self, pairs: Any) -> Any:
        user, item = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        return self.head(torch.cat([user * item, self.hidden(torch.cat([user, item], 1))], 1))[:, 0]


def train_ncf(ids: int, width: int, batch: int, steps: int) -> dict[str, float]:
    """With sparse gradients, which Gloo gathers, and Adagrad's sparse form."""
    net = nn.parallel.DistributedDataParallel(Ncf(ids, width), gradient_as_bucket_view=True)
    optimizer, ends = torch.optim.Adagrad(net.parameters(), 1e-3), []
    chance = torch.Generator().manual_seed(distributed.get_rank())
    for pairs in torch.randint(ids // 2, (steps, batch, 2), generator=chance):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(pairs), (pairs.sum(1) % 2).float()).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return {"seconds": (ends[-1] - ends[steps // 10]) / (steps - 1 - steps // 10)}


def serve(rank: int, requests: Any) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    data = np.load("data.npz")
    x, y = torch.from_numpy(data["x"][rank::2].copy()), torch.from_numpy(data["y"][rank::2]).long()
    for line in iter(requests.get, "") if rank else sys.stdin:
        if not rank:
            requests.put(line)
        request = json.loads(line)
        answer = train_ncf(**request) if "ids" in request else train(x, y, **request)
        if not rank:
            print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=serve, args=(1, queue), daemon=True).start()
    serve(0, queue)
