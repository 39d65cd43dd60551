"""Which GPU and kernels a task takes. The GPUs are mocked; tests/standalone has Spark assign them."""

import os
import platform
import sys
from types import SimpleNamespace

import pytest
from pyspark import TaskContext
from pyspark.resource import ResourceInformation

from distkeras import DistKerasError, backends
from distkeras.spark.job.gpus import configure_backend
from tests.support import on_tensorflow


@pytest.fixture
def task(monkeypatch):
    """Runs a task's set-up with these addresses, in a process whose backend has taken `cards` GPUs, if any."""

    def run(*addresses, cards=0):
        context = SimpleNamespace(
            resources=lambda: {"gpu": ResourceInformation("gpu", list(addresses))}, cpus=lambda: 1
        )
        monkeypatch.setattr(TaskContext, "_taskContext", context)
        monkeypatch.setattr(backend, "has_started", lambda: bool(cards))
        monkeypatch.setattr(backend, "gpus", lambda: cards)
        configure_backend()
        return os.environ["CUDA_VISIBLE_DEVICES"]

    backend = backends.load()
    monkeypatch.setattr(backend, "configure", lambda threads: None)
    monkeypatch.setattr(os, "environ", {"KERAS_BACKEND": backends.in_use()})
    return run


@pytest.mark.parametrize(
    ("visible", "addresses", "wanted"),
    [(None, "1", "1"), ("4,6", "1", "6"), ("4,6,7", "02", "4,7"), ("GPU-a,GPU-b", "0", "GPU-a"), ("4,6", "6", "6")],
)
def test_an_address_counts_among_the_cards_that_the_executor_sees(task, visible, addresses, wanted):
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert task(*addresses) == wanted
    assert task(*addresses, cards=len(addresses)) == wanted, "also for the next task in that Python worker"


def test_an_address_beyond_them_is_an_error(task):
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,6"
    with pytest.raises(DistKerasError, match=r"GPU 2, but its executor has CUDA_VISIBLE_DEVICES=4,6"):
        task("2")


@pytest.mark.parametrize(("first", "cards", "works"), [(None, 1, True), ("0", 1, False), (None, 2, False)])
def test_a_reused_python_worker_never_runs_on_another_tasks_gpu(task, first, cards, works):
    if first:
        task(first)
    if works:
        assert task("1", cards=cards) == "1"
    else:
        with pytest.raises(DistKerasError, match=r"GPU 1.*spark.python.worker.reuse=false"):
            task("1", cards=cards)


@on_tensorflow
@pytest.mark.parametrize(
    ("machine", "chosen", "wanted"), [("x86_64", None, "1"), ("x86_64", "0", "0"), ("aarch64", None, None)]
)
def test_onednn_is_on_before_tensorflow_loads_unless_the_user_says_otherwise(monkeypatch, machine, chosen, wanted):
    monkeypatch.setattr(os, "environ", {"TF_ENABLE_ONEDNN_OPTS": chosen} if chosen else {})
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError):
        configure_backend()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == wanted
