"""Which GPU and kernels a task takes. The GPUs are mocked; tests/standalone has Spark assign them."""

import os
import platform
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf
from pyspark import TaskContext
from pyspark.resource import ResourceInformation

from distkeras import DistKerasError
from distkeras.cluster.resources import configure_backend


@pytest.mark.parametrize(
    ("visible", "cards", "works"), [(None, 1, True), ("1", 2, True), ("0", 2, False), (None, 2, False)]
)
def test_a_reused_python_worker_never_runs_on_another_tasks_gpu(monkeypatch, visible, cards, works):
    context = SimpleNamespace(resources=lambda: {"gpu": ResourceInformation("gpu", ["1"])}, cpus=lambda: 1)
    monkeypatch.setattr(TaskContext, "_taskContext", context)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * cards)
    tf.constant(0)  # TensorFlow has started, as in a reused worker
    if works:
        configure_backend()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
    else:
        with pytest.raises(DistKerasError, match=r"GPU 1.*spark.python.worker.reuse=false"):
            configure_backend()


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
