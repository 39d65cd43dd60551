"""Which GPU and kernels a task takes. The GPUs are mocked; tests/standalone has Spark assign them."""

import os
import platform
import sys
from importlib import import_module
from itertools import permutations
from types import SimpleNamespace

import pytest
from pyspark import TaskContext
from pyspark.resource import ResourceInformation

from distkeras import DistKerasError, backends
from distkeras.backends import cards
from distkeras.spark.job import gpus
from distkeras.spark.job.gpus import configure_backend
from tests.support import on_tensorflow


@pytest.fixture
def task(monkeypatch, tmp_path):
    """Runs a task's set-up with these addresses, in a process whose backend has taken `cards` GPUs, if any."""

    def run(*addresses, cards=0):
        context = SimpleNamespace(
            resources=lambda: {"gpu": ResourceInformation("gpu", list(addresses))}, cpus=lambda: 1
        )
        monkeypatch.setattr(TaskContext, "_taskContext", context)
        monkeypatch.setattr(backend, "has_started", lambda: bool(cards))
        monkeypatch.setattr(backend, "gpus", lambda: cards)
        configure_backend()
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    backend = backends.load()
    monkeypatch.setattr(backend, "configure", lambda threads: None)
    monkeypatch.setattr(os, "environ", {"KERAS_BACKEND": backends.in_use(), "SPARK_LOCAL_DIRS": str(tmp_path)})
    monkeypatch.setattr(gpus, "_locks", [])
    return run


@pytest.mark.parametrize(
    ("visible", "addresses", "wanted"),
    [(None, "1", "1"), ("4,6", "1", "6"), ("4,6,7", "02", "4,7"), ("GPU-a,GPU-b", "0", "GPU-a"), ("-1", "0", "-1")],
)
def test_an_address_counts_among_the_cards_that_the_executor_sees(task, visible, addresses, wanted):
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert task(*addresses) == wanted
    assert task(*addresses, cards=len(addresses)) == wanted, "also for the next task in that Python worker"


def in_new_process(task, visible, *addresses, **options):
    os.environ.pop("DISTKERAS_EXECUTOR_GPUS", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return task(*addresses, **options)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_address_has_a_card_of_its_own_whether_addresses_are_positions_or_numbers(task, count):
    for visible in permutations("01234", count):
        assert [in_new_process(task, ", ".join(visible), number) for number in visible] == list(visible)
        by_position = [in_new_process(task, ",".join(visible), str(position)) for position in range(count)]
        assert sorted(by_position) == sorted(visible)


def test_where_spark_hands_out_none_python_workers_share_the_cards_out(task):
    assert [in_new_process(task, "4,6,7") for _ in range(5)] == list("46746")
    assert (task(), gpus.cards_of_executor()) == ("6", list("467")), "a Python worker keeps its card"
    gpus._locks.pop(2).release()
    assert in_new_process(task, "4,6,7") == "7", "the card of a process that has ended comes first"
    os.environ["DISTKERAS_POOL"] = "2"
    assert [in_new_process(task, "4,6,7") for _ in range(2)] == list("46")


@pytest.mark.parametrize(("visible", "taken"), [("", 0), ("-1", 0), ("-1,0,1", 0), ("3", 0), ("0,1", 2)])
def test_with_no_choice_the_visible_cards_stay(task, visible, taken):
    assert in_new_process(task, visible, cards=taken) == visible


@pytest.mark.parametrize(("script", "wanted"), [("echo 0; echo 1", ["0", "1"]), ("echo No driver; exit 9", [])])
def test_the_cards_of_a_machine(monkeypatch, tmp_path, script, wanted):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cards.listed(None) == []
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert cards.listed(None) == wanted


@pytest.mark.contract
@pytest.mark.backend("torch")
def test_on_a_mac_the_driver_has_a_gpu_and_a_forked_worker_has_none(monkeypatch):
    torch, backend = import_module("torch"), backends.load()
    monkeypatch.setattr(os, "environ", {"KERAS_TORCH_DEVICE": "mps"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert backend.gpus() == 1
    monkeypatch.setattr(sys, "platform", "darwin")
    backend.configure(torch.get_num_threads())
    assert (os.environ["KERAS_TORCH_DEVICE"], torch.backends.mps.is_available(), backend.gpus()) == ("cpu", False, 0)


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
