"""The ways to train a workload. Each gives the `seconds` of a step in the steady state, and its last `accuracy`."""

from __future__ import annotations

import gc
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
from pyspark.sql import SparkSession

from benchmarks.peers import Peer
from benchmarks.ratios import Repeat
from benchmarks.session import WORKERS, step_seconds
from benchmarks.workloads import Workload, frame_of
from distkeras import ClusterOptions
from distkeras.driver import planning
from distkeras.trainers import AllReduce, AveragingTrainer
from distkeras.workers.allreduce import AllReduceScheme
from distkeras.workers.local_sgd import AveragingScheme

_STEPS_PER_EXECUTION = 25
_proofs: dict[tuple[str, int], Any] = {}  # by the workload's name and its batch


class _WithoutSharedMemory(AllReduceScheme):
    def worker(self, context: Any) -> Any:
        worker: Any = super().worker(context)
        worker.exchange._neighbourhood.address = ""
        return worker


class OverTcp(AllReduce):
    """As between hosts, and as DDP's Gloo does on one."""

    def _scheme(self, workers: int) -> Any:
        return _WithoutSharedMemory()


class _ClockOfCompute(AveragingScheme):
    def worker(self, context: Any) -> Any:
        worker: Any = super().worker(context)
        add = worker.step_log.add
        worker.step_log.add = lambda step, _, metrics: add(step, worker.seconds["compute"], metrics)
        return worker


class Ceiling(AveragingTrainer):
    """Replicas side by side, whose clocks run only inside their compiled steps."""

    def _scheme(self, workers: int) -> Any:
        return _ClockOfCompute(window=None)


def tuned(workload: Workload) -> keras.Model:
    """With many steps in a call and with XLA, where those pay. JAX always has XLA, and PyTorch stays eager."""
    model, backend = workload.model(), keras.config.backend()
    jit = True if workload.suits_xla and backend == "tensorflow" else "auto"
    most = 1 if backend == "jax" and workload.convolves else _STEPS_PER_EXECUTION
    steps = max(n for n in range(1, most + 1) if workload.steps % n == 0)
    model.compile("adam", model.loss, metrics=["accuracy"], steps_per_execution=steps, jit_compile=jit)
    return model


def fit(workload: Workload, model: keras.Model) -> Repeat:
    """On the combined batch and all cores. The epochs after the first get faster still, so it is their median.

    All epochs draw on one pass over repeated rows, because beginning a pass takes `fit` as long as many small steps.
    """
    x, y = (np.concatenate([array] * workload.epochs) for array in workload.arrays())
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    lengths = {"batch_size": WORKERS * workload.batch, "steps_per_epoch": workload.steps, "epochs": workload.epochs}
    logs = model.fit(x, y, **lengths, callbacks=[clock], verbose=0).history
    return {"seconds": float(np.median(np.diff(ends))) / workload.steps, "accuracy": logs["accuracy"][-1]}


def ddp(workload: Workload, peer: Peer) -> Repeat:
    x, y = workload.arrays()
    found = peer.ask({"x": x, "y": y}, model=workload.name, batch=workload.batch, epochs=workload.epochs)
    weights = sum(math.prod(weight.shape) for weight in workload.model().trainable_weights)
    assert found["weights"] == weights, f"DDP's {workload.name} has {found['weights']} weights, and ours {weights}."
    return found


def trainer_for(
    kind: Any, workload: Workload, model: keras.Model, workers: int = WORKERS, encrypt: bool = False, **options: Any
) -> Any:
    """One worker takes the combined batch on all cores, as `fit` does.

    There are no snapshots. A run this short would have none, or one that weighs several times as much as it should.
    """
    cluster = ClusterOptions(encrypt=encrypt, snapshot_seconds=math.inf, threads=1 if workers > 1 else os.cpu_count())
    options |= {"batch_size": WORKERS * workload.batch // workers, "num_epoch": workload.epochs}
    return kind(model, num_workers=workers, cluster=cluster, verbose=0, **options)


def timed_run(trainer: Any, workload: Workload, spark: SparkSession) -> Repeat:
    gc.collect()  # the last run's models
    with _one_proof(workload), _own_processes(spark, trainer.cluster.threads):
        trainer.train(frame_of(workload, spark))
    accuracy = trainer.history.epochs["accuracy"].iloc[-1]
    return {"seconds": step_seconds(trainer, warm_up=1 / workload.epochs), "accuracy": accuracy}


def train(kind: Any, workload: Workload, spark: SparkSession, **options: Any) -> Repeat:
    """A window of the averaging trainers ends with its epoch, so an epoch has at least one."""
    workload = replace(workload, steps=max(workload.steps, options.get("communication_window", 1)))
    return timed_run(trainer_for(kind, workload, workload.model(), **options), workload, spark)


@contextmanager
def _one_proof(workload: Workload) -> Iterator[None]:
    """The proof of a model finds the same in every run, and for a deep one takes longer than the run's steps."""
    prove, key = planning.prove, (workload.name, workload.batch)

    def remembered(*arguments: Any) -> Any:
        if key not in _proofs:
            _proofs[key] = prove(*arguments)
        assert _proofs[key].split, _proofs[key].warning  # or one worker would be timed in place of two
        return _proofs[key]

    with patch.object(planning, "prove", remembered):
        yield


def _own_processes(spark: SparkSession, threads: int) -> Any:
    """A Python worker keeps its first number of threads, and Spark reuses it only for tasks with its environment."""
    return patch.dict(spark.sparkContext.environment, BENCHMARK_THREADS=str(threads))
