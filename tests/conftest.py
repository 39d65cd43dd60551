import gc
import os
import random
import re
import sys
import zlib

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as in workers, so that the oracle rounds as they do
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")  # the models are tiny, and the cores are shared
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes longer than the steps
# In a short session, Java's optimising compiler takes more time than it saves.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

from contextlib import closing
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import redis
from hypothesis import settings
from pyspark.cloudpickle import cloudpickle
from pyspark.sql import SparkSession

from distkeras import datasets
from distkeras.centre.redis.server import PrivateRedis
from tests.support import BACKEND, WARM_WORKERS, loopback

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
_ABOUT_MODELS = {"generated", "model", "proof", "real_models", "replication", "zoo"}
_proofs = {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out other backends' tests, marks the core, and keeps all that needs Spark in one process."""
    foreign = {item for item in items if any(BACKEND not in mark.args for mark in item.iter_markers("backend"))}
    config.hook.pytest_deselected(items=list(foreign))
    items[:] = [item for item in items if item not in foreign]
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "contract" in marks and not marks & {"slow", "beyond_core"}:
            item.add_marker(pytest.mark.core)
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("spark"))


def pytest_collection_finish():
    """Tracing a model makes many objects, and each collection would go through all of TensorFlow's again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def quicker_pickling():
    """For each of a layer's lambdas, cloudpickle goes through all loaded modules. That is a tenth of a small run."""

    @cache
    def remembered(code, modules, loaded):
        return find(code, modules)

    def find_once(code, dependencies):
        return remembered(code, tuple(each for each in dependencies if isinstance(each, ModuleType)), len(sys.modules))

    find = getattr(cloudpickle, "_find_imported_submodules", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cloudpickle, "_find_imported_submodules", find_once, raising=False)
        yield


@pytest.fixture
def compiled_once(monkeypatch):
    """The test's simulated runs reuse the first one's replicas, so they must all have the same model and optimizer."""
    from distkeras.simulation import launcher

    def compiled(plan, archive):
        key = plan.scheme.adapt_optimizer is None
        if key not in replicas:
            replicas[key] = compile_anew(plan, archive)
        return replicas[key]

    replicas, compile_anew = {}, launcher.compiled
    monkeypatch.setattr(launcher, "compiled", compiled)


@pytest.fixture(autouse=True)
def repeatable(request, monkeypatch):
    """A model or a trainer without a seed draws one. Each test gets the same draws every time."""
    from distkeras.trainers import base

    seed = zlib.crc32(f"{request.path.name} {request.node.name}".encode())
    random.seed(seed)
    np.random.seed(seed)
    monkeypatch.setattr(base, "secrets", SimpleNamespace(randbits=random.Random(seed).getrandbits))


@pytest.fixture(autouse=True)
def proven_once(request, monkeypatch):
    """Many tests train the same few models of Keras's own layers. Those that are not about models share one proof."""
    if request.path.parent.name in _ABOUT_MODELS or "per_worker_statistics" in request.fixturenames:
        return
    from distkeras.driver import planning
    from distkeras.model.optimizers.traits import is_element_wise

    def prove(checked, match, assignment):
        model = checked.layout.model
        if checked.sent.own_code is not None or assignment is None:
            return prove_anew(checked, match, assignment)
        settings = re.sub(r"_\d+|\d{9,}", "", repr((model.get_config(), model.get_compile_config())))
        tables = tuple(table.layer for table in checked.layout.parts.tables)
        sizes = assignment.step_rows, assignment.workers, match.binding.rows, match.binding.by_shape, tables
        key = settings, str(match.binding), sizes, is_element_wise(model.optimizer, model.trainable_weights)
        if key not in _proofs:
            _proofs[key] = prove_anew(checked, match, assignment)
        return _proofs[key]

    prove_anew = planning.prove
    monkeypatch.setattr(planning, "prove", prove)


@pytest.fixture
def per_worker_statistics(monkeypatch):
    """Earlier releases never synchronized a BatchNormalization unasked. Their small stored runs go on as they began."""
    from distkeras.proof import search

    monkeypatch.setattr(search, "_FEW_VALUES", 0)


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    session = (
        SparkSession.builder.master("local[3,2]")
        .config(map=WARM_WORKERS)
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "3")
        .config("spark.python.factory.idleWorkerMaxPoolSize", "3")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture(scope="session")
def fashion(spark):
    return datasets.fashion_mnist(spark)


@pytest.fixture
def redis_url():
    with closing(PrivateRedis(loopback())) as server:
        yield server.url


@pytest.fixture
def server(redis_url):
    """A client of the server at `redis_url`."""
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture(scope="module")
def undisturbed(spark, tmp_path_factory):
    """Gives a kind of trainer's run without faults: (the trainer, the model)."""
    from tests.faults import sensitive, sensitive_data

    @cache
    def run(kind):
        trainer = sensitive(kind, tmp_path_factory.mktemp("calm"))
        return trainer, trainer.train(**sensitive_data(spark))

    return run
