"""A process's settings hold in the tasks that run its model, and in no others."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module

import keras
import pyarrow as pa
import pytest

from distkeras import Trainer, backends
from distkeras.inference import broadcast
from distkeras.predictors import ModelPredictor
from distkeras.replication.clone import send
from distkeras.replication.modules.adoption import adopting
from distkeras.spark.session.detect import cluster_of
from tests.support import BACKEND, blobs, classifier, frame

pytestmark = pytest.mark.contract
CHANGED = {
    "tensorflow": [0.25, False, True, False],
    "jax": [0.25, False, "bfloat16"],
    "torch": [0.25, False, True, True, True, "tf32", "ieee"],
}[BACKEND]


def seen():
    """Asks the libraries themselves."""
    library, found = import_module(BACKEND), [keras.config.epsilon(), keras.config.is_flash_attention_enabled()]
    if BACKEND == "tensorflow":
        config = import_module("tensorflow.python.framework.config")
        return [*found, config.is_op_determinism_enabled(), config.tensor_float_32_execution_enabled()]
    if BACKEND == "jax":
        return [*found, library.config.jax_default_matmul_precision]
    found += [library.are_deterministic_algorithms_enabled(), library.is_deterministic_algorithms_warn_only_enabled()]
    cuda, cudnn = library.backends.cuda, library.backends.cudnn
    return [*found, cudnn.benchmark, cuda.matmul.fp32_precision, cudnn.conv.fp32_precision]


def changed():
    """Changes the settings as a user would, until the block that is given the result ends."""
    library, stack, settings = import_module(BACKEND), ExitStack(), backends.load().settings
    stack.callback(settings.adopt, settings.current())
    stack.callback(keras.config.set_epsilon, keras.config.epsilon())
    stack.callback(keras.config.enable_flash_attention)
    keras.config.set_epsilon(0.25)
    keras.config.disable_flash_attention()
    if BACKEND == "tensorflow":
        library.config.experimental.enable_op_determinism()
        library.config.experimental.enable_tensor_float_32_execution(False)
    elif BACKEND == "jax":
        library.config.update("jax_default_matmul_precision", "bfloat16")
    else:
        library.use_deterministic_algorithms(True, warn_only=True)
        library.backends.cudnn.benchmark = True
        library.backends.cuda.matmul.fp32_precision = "tf32"  # after these two, the older getters raise
        library.backends.cudnn.conv.fp32_precision = "ieee"
    return stack


def test_each_of_two_chained_models_has_its_own_settings_also_when_it_is_loaded_already(monkeypatch):
    def task(sent, batches):
        broadcast.BroadcastModels(b"", lambda: [sent.archive], (sent.recipe,), ()).load("test", list)
        for batch in batches:
            yield [*batch, seen()]

    monkeypatch.setattr(broadcast, "configure_backend", lambda: None)
    monkeypatch.setattr(broadcast, "_loaded", {})
    model, own = classifier(), seen()
    with changed():
        first = send(model)
    second = send(model)
    for _ in range(2):
        chain = adopting(partial(task, second), adopting(partial(task, first), [[], []]))
        assert [[*batch, seen()] for batch in chain] == [[CHANGED, own, own]] * 2
    assert len(broadcast._loaded) == 2


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "change",
    [
        "set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32 = True",
        "backends.cudnn.allow_tf32 = False",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.fp32_precision = 'ieee'",
        "backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    ],
)
def test_either_interface_of_pytorchs_precision_goes_there_and_back(change):
    torch, settings = import_module("torch"), backends.load().settings
    own = settings.current()
    try:
        exec(f"torch.{change}", {"torch": torch})
        other = settings.current()
        for wanted in (own, other):
            settings.adopt(wanted)
            assert settings.current() == wanted
    finally:
        settings.adopt(own)
    assert other != own
    assert (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32) == ("highest", False)


@pytest.mark.slow
def test_sparks_python_workers_take_them_and_give_them_back(spark):
    def checking(columns):
        assert seen()[2:] == CHANGED[2:]  # Keras keeps its setting of flash attention for each thread
        return columns

    def looking(batches):
        list(batches)
        yield pa.record_batch([[repr(seen())]], ["seen"])

    def of_workers():
        cluster = cluster_of(spark)
        return {row.seen for row in cluster.map_partitions(spark.range(0, 9, 1, 9), looking, "seen string").collect()}

    rows, before = frame(spark, *blobs()), of_workers()
    with changed():
        model = Trainer(classifier(), num_workers=3, preprocess=checking, seed=0, verbose=0).train(rows)
        scored = ModelPredictor(model, preprocess=checking).predict(rows)
    assert len(scored.collect()) == 50
    assert of_workers() == before != {repr(CHANGED)}
