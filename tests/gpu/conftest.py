"""Sets a session of tests up for a real GPU. `make test-gpu` also loads it for the contract suite, as a plugin."""

import os
from importlib import import_module
from pathlib import Path

import pytest

from distkeras import backends
from distkeras.spark.session.base import Cluster

# The tests compare to five digits, and some bit for bit. Variables also reach the programs that a test starts.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["TF_CUDNN_DETERMINISTIC"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"


def pytest_sessionstart():
    name = backends.in_use()
    if not backends.load().gpus():
        pytest.exit(f"{name} sees no GPU, so these tests would prove nothing. Check NVIDIA's driver.", returncode=1)
    library = import_module(name)
    if name == "tensorflow":  # XLA's own kernels do not read the variable
        library.config.experimental.enable_tensor_float_32_execution(False)
    elif name == "torch":
        library.use_deterministic_algorithms(True, warn_only=True)


def pytest_collection_modifyitems(config, items):
    marks = ["without_gpu", *(["two_gpus"] if backends.load().gpus() < 2 else [])]
    unfit = {item for item in items if any(map(item.get_closest_marker, marks))}
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


@pytest.fixture(autouse=True)
def a_worker_for_each_slot(request, monkeypatch):
    """The tests outside this folder count on as many workers by default as they have without a GPU."""
    if request.path.parent != Path(__file__).parent:
        monkeypatch.setattr(Cluster, "local_gpus", 0)
