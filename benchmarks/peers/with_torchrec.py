"""TorchRec over Gloo on the ncf model. Each of the two processes owns one table.

It gets FBGEMM's kernel that fuses the backward pass with Adagrad, a fused Adagrad for the other weights, its pipeline
that sends ids a step ahead, and batches that are in its own format before the clock starts.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable
from with_torch import NcfHead, ncf_batches, serve_in_two_processes, step_seconds

NAMES = ["user", "item"]


@dataclass
class Batch(Pipelineable):
    pairs: Any
    labels: Any

    def to(self, device: Any, non_blocking: bool) -> Batch:
        return self

    def record_stream(self, stream: Any) -> None:
        """A CPU has no streams."""


class Ncf(nn.Module):
    def __init__(self, ids: int, width: int) -> None:
        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(ids // 2, width, name, feature_names=[name]) for name in NAMES]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = NcfHead(width)

    def forward(self, batch: Batch) -> Any:
        vectors = self.tables(batch.pairs)
        loss = self.head(vectors["user"], vectors["item"], batch.labels)
        return loss, loss.detach()


def train(ids: int, width: int, batch: int, steps: int) -> dict[str, float]:
    model = Ncf(ids, width)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 1e-3})
    places = {name: table_wise(rank) for rank, name in enumerate(NAMES)}
    plan = construct_module_sharding_plan(model.tables, places, local_size=2, world_size=2, device_type="cpu")
    net = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}))
    optimizer, ends = torch.optim.Adagrad(model.head.parameters(), 1e-3, fused=True), []
    lengths = torch.ones(2 * batch, dtype=torch.int32)
    batches = [
        Batch(torchrec.KeyedJaggedTensor(NAMES, pairs.flatten(), lengths=lengths), labels)
        for pairs, labels in ncf_batches(ids, batch, steps)
    ]
    pipeline, pending = TrainPipelineSparseDist(net, optimizer, torch.device("cpu")), iter(batches)
    for _ in range(steps):
        pipeline.progress(pending)
        ends.append(time.perf_counter())
    return {"seconds": step_seconds(ends)}


if __name__ == "__main__":
    serve_in_two_processes(train)
