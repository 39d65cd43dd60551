"""PyTorch DDP over Gloo, which is what Spark's TorchDistributor runs, here without Spark's overhead.

It gets a fused Adam, a static graph, gradients as views of their buckets, channels last, fused attention and flushed
denormals.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import distributed, nn


def convolved(inputs: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


class Residual(nn.Module):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        stride = filters // inputs
        self.first, self.second = convolved(inputs, filters, 3, stride), convolved(filters, filters, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolved(inputs, filters, 1, stride)

    def forward(self, images: Any) -> Any:
        return self.second(self.first(images).relu_()).add_(self.shortcut(images)).relu_()


class CausalBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.projected = heads, nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attended = nn.Linear(width, width)
        dense = nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width)
        self.dense = nn.Sequential(nn.LayerNorm(width), *dense)

    def forward(self, hidden: Any) -> Any:
        parts = self.projected(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.attended(heads.transpose(1, 2).flatten(2))
        return hidden + self.dense(hidden)


class Transformer(nn.Module):
    def __init__(self, characters: int = 64, context: int = 64, width: int = 192) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(characters, width), nn.Embedding(context, width)
        blocks = [CausalBlock(width, heads=4) for _ in range(4)]
        self.rest = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, codes: Any) -> Any:
        return self.rest(self.tokens(codes) + self.places.weight).flatten(0, 1)


def build(name: str) -> nn.Module:
    """The twin of that workload's Keras model."""
    if name == "transformer":
        return Transformer()
    if name == "resnet":
        stem = nn.Unflatten(1, (1, 28, 28)), convolved(1, 64, 3), nn.ReLU(inplace=True)
        residuals = starmap(Residual, pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)))
        top = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
        return nn.Sequential(*stem, *residuals, *top).to(memory_format=torch.channels_last)
    if name == "cnn":
        blocks = [each for a, b in ((1, 16), (16, 32)) for each in (nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2))]
        head = nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)
        return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, *head).to(memory_format=torch.channels_last)
    widths = {"mlp": (784, 256, 128), "big": (784, 1000, 2000, 1000)}[name]
    hidden = [each for i in range(len(widths) - 1) for each in (nn.Linear(widths[i], widths[i + 1]), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def train(x: Any, y: Any, model: str, batch: int, epochs: int) -> dict[str, float]:
    """The first epoch is not timed. Like our workers, the replicas do not exchange moving statistics in each step."""
    tuning = {"gradient_as_bucket_view": True, "static_graph": True, "forward_sync_buffers": False}
    net = nn.parallel.DistributedDataParallel(build(model), **tuning)
    optimizer, ends = torch.optim.Adam(net.parameters(), 1e-3, fused=True), []
    for _ in range(epochs):
        right = 0
        for rows in torch.randperm(len(x)).split(batch):
            optimizer.zero_grad()
            scores, labels = net(x[rows]), y[rows].flatten()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
        ends.append(time.perf_counter())
    return {
        "seconds": (ends[-1] - ends[0]) / (epochs - 1) / (len(x) // batch),
        "accuracy": right / y.numel(),
        "weights": sum(weight.numel() for weight in net.parameters()),
    }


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
