"""Run with `make soak`. `SOAK_SEED` chooses other faults."""

import gc
import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest
from pyspark import TaskContext
from pyspark.sql import SparkSession

from distkeras import ClusterOptions, trainers
from tests import faults
from tests.centre.servers import RedisCluster
from tests.support import WARM_WORKERS, assert_same_weights, blobs, classifier, eventually, frame, redis_children

PORTS, FAULTS, SEED = range(29150, 29170), 100, int(os.environ.get("SOAK_SEED", 0))
SYNCHRONOUS = ["AllReduce", "AveragingTrainer", "DiLoCo", "SingleTrainer", "EnsembleTrainer"]
ASYNCHRONOUS = ["Asynchronous", "DOWNPOUR", "AGN", "ADAG", "DynSGD", "AEASGD", "EAMSGD", "Forecast"]
OWN_OPTIONS = {"SingleTrainer": {"num_workers": 1}, "DiLoCo": {"overlap": True, "compression": "int8"}}
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def spark():
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.locality.wait": "0"}
    settings |= {"spark.sql.shuffle.partitions": "2", "spark.deploy.maxExecutorRetries": "-1"}
    os.environ["PYSPARK_PYTHON"] = sys.executable
    with SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings | WARM_WORKERS).getOrCreate() as s:
        s.sparkContext.setLogLevel("OFF")
        yield s


def pythons():
    return [child for child in psutil.Process().children(recursive=True) if child.name().startswith("python")]


def test_a_long_session_does_not_grow(spark):
    def sizes():
        gc.collect()
        return {process.pid: process.memory_info().rss / 1e6 for process in [psutil.Process(), *pythons()]}

    data, measured = frame(spark, *blobs(200)).cache(), {}
    for run in range(1, 51):
        kind = [trainers.AllReduce, trainers.ADAG, trainers.AveragingTrainer][run % 3]
        kind(classifier(), num_workers=2, verbose=0).train(data, validation=0.2)
        measured[run] = sizes()
    growth = {pid: round(size - measured[10][pid]) for pid, size in measured[50].items() if pid in measured[10]}
    print(f"\nGrowth in MB from run 10 to run 50: driver {growth.pop(os.getpid())}, others {sorted(growth.values())}")
    assert len(growth) >= 4, "two daemons and two workers"
    assert max(size - measured[10].get(pid, size) for pid, size in measured[50].items()) < 200


@pytest.fixture
def redis_cluster(tmp_path):
    with ExitStack() as stack:
        yield RedisCluster(stack, tmp_path, replicas=True)


def slow_worker_one(columns):
    """The other sleeps too, or it could take over all the rows before this one comes to its fault."""
    time.sleep(0.05 if TaskContext.get() and TaskContext.get().partitionId() == 1 else 0.01)
    return columns


@pytest.mark.parametrize("seed", range(8))
def test_shared_rows_while_a_redis_cluster_loses_a_primary_and_a_worker_dies(spark, tmp_path, redis_cluster, seed):
    def kill_a_primary(worker):
        chance.choice(redis_cluster.primaries()).kill()

    chance = random.Random(SEED + seed)
    options = {"redis_url": redis_cluster.url, "overlap": bool(seed % 2), "preprocess": slow_worker_one}
    trainer = faults.counting(trainers.DOWNPOUR, tmp_path, num_epoch=10, on_invalid="skip", **options)
    with (
        faults.striking(tmp_path, "step", kill_a_primary, rank=0, passes=chance.randrange(100)),
        faults.striking(tmp_path, "step", psutil.Process.kill, passes=chance.randrange(10)),
    ):
        trained = trainer.train(**faults.counting_data(spark))
    faults.assert_counted(trainer, trained, 10)
    assert trainer.history.workers["rows_taken"][0] > 0
    assert redis_cluster.keys() == []


@pytest.mark.parametrize("name", ["AllReduce", "DiLoCo", "DOWNPOUR"])
def test_three_workers_on_two_executors_then_on_one_and_on_two_again(spark, tmp_path, name):
    def take_one(worker):
        faults.allow_executors(spark, 1)
        faults.kill_executor(worker)

    def give_it_back(worker):
        faults.allow_executors(spark, 2)
        faults.await_tasks(spark, 2)

    options = {"num_workers": 3, "min_workers": 1, "on_invalid": "skip"}
    options |= {} if name == "AllReduce" else {"overlap": True}
    if name == "DOWNPOUR":
        trainer = faults.counting(trainers.DOWNPOUR, tmp_path, num_epoch=300, **options)
    else:
        trainer = faults.sensitive(getattr(trainers, name), tmp_path, num_epoch=300, callbacks=[], **options)
    data = (faults.counting_data if name == "DOWNPOUR" else faults.sensitive_data)(spark)
    with (
        faults.striking(tmp_path, "step", take_one, passes=1),
        faults.striking(tmp_path, "validation", give_it_back, rank=0, passes=20),
    ):
        trained = trainer.train(**data)
    resizes = trainer.history.events.query("kind == 'resize'")["detail"]
    assert list(resizes.str.extract(r"(\d) task")[0]) == ["2", "1", "2"]
    if name == "DOWNPOUR":
        faults.assert_counted(trainer, trained, 300)
    else:
        assert_same_weights(trained, trainer.simulate(blobs(51), validation=blobs(16, seed=1)), 1e-4)


def test_random_faults(spark, tmp_path, redis_url, server):
    def build(name, folder, cluster, **options):
        kind, common = getattr(trainers, name), {"spill_dir": str(spill), "memory_budget": 0, "ports": PORTS}
        if name in ("Asynchronous", "DOWNPOUR"):
            options |= {"rule": faults.TrippingRule(folder)} if name == "Asynchronous" else {}
            return faults.counting(kind, folder, common | cluster, **options), faults.counting_data(spark)
        options |= OWN_OPTIONS.get(name, {})
        cluster = ClusterOptions(shard_bytes=256, **common, **cluster)
        return faults.sensitive(kind, folder, cluster=cluster, **options), faults.sensitive_data(spark)

    def leniently(action):
        def strike(worker):
            with suppress(psutil.NoSuchProcess, ValueError):  # another fault was quicker
                action(worker)
                fired[action.__name__] += 1

        return strike

    def empty_redis(worker):
        server.flushall()

    def kill_redis(worker):
        faults.kill_redis(worker, spared=own)

    chance, fired, calm = random.Random(SEED), Counter(), {}
    spill, own = tmp_path / "spill", redis_children()
    spill.mkdir()
    for name in SYNCHRONOUS:
        trainer, data = build(name, tmp_path, {})
        calm[name] = trainer, trainer.train(**data)
    threads, names, run = threading.active_count(), SYNCHRONOUS + ASYNCHRONOUS, 0
    while fired.total() < FAULTS:
        name, run = names[run % len(names)], run + 1
        actions, options = [psutil.Process.kill] * 6 + [psutil.Process.suspend, faults.kill_executor], {}
        if name in ASYNCHRONOUS:
            options = chance.choice([{}, {"redis_url": redis_url}]) | chance.choice([{}, {"max_staleness": 1}])
            options |= chance.choice([{}, {"overlap": True}]) if name != "Asynchronous" else {}
            actions += [empty_redis if "redis_url" in options else kill_redis] * 4
        cluster = {"timeout": 6, "snapshot_seconds": chance.choice([None, 0, 0.05]), "encrypt": False}
        trainer, data = build(name, tmp_path, cluster, max_failures=9, **options)
        passes = {"start": 1, "step": 20, "validation": 5} | ({"commit": 60} if name == "Asynchronous" else {})
        moments = chance.sample(
            [(p, rank) for p in passes for rank in range(trainer.num_workers)], chance.randint(1, 3)
        )
        with ExitStack() as stack:
            for phase, rank in moments:
                action = chance.choice(actions if phase in ("step", "commit") else actions[:8])
                is_shared = name in ASYNCHRONOUS and phase in ("step", "commit")
                when = {"rank": faults.EITHER if is_shared else rank, "passes": chance.randrange(passes[phase])}
                print(f"{run}. {name} {options.keys() or ''}: {action.__name__} at {phase} {when}", flush=True)
                stack.enter_context(faults.striking(tmp_path, phase, leniently(action), **when))
            trained = trainer.train(**data)

        if name in calm:
            pairs = (
                zip(trained, calm[name][1], strict=True) if isinstance(trained, list) else [(trained, calm[name][1])]
            )
            for found, wanted in pairs:
                faults.assert_identical(trainer, found, calm[name][0], wanted)
        elif name in ("Asynchronous", "DOWNPOUR"):
            faults.assert_counted(trainer, trained)
        else:
            faults.assert_accounted(trainer, 51, faults.EPOCHS)
        eventually(lambda: not [c for c in psutil.net_connections() if c.laddr and c.laddr.port in PORTS and c.pid])
        assert (redis_children(), server.keys(), list(spill.iterdir())) == (own, [], [])

    print(f"{run} runs; faults: {dict(fired)}")
    eventually(lambda: threading.active_count() <= threads)
    eventually(lambda: len(pythons()) <= 4, 90)  # for each executor, a daemon and an idle worker
    assert not [f for process in pythons() for f in process.open_files() if f.path.startswith(str(spill))]
