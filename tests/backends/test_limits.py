"""What one backend has and the others lack."""

import time
from importlib import import_module

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import DistKerasError, Trainer
from distkeras.backends.common.factory import ModelReplicas
from distkeras.predictors import ModelPredictor
from distkeras.trainers import DOWNPOUR
from tests.support import blobs, classifier, frame, on_tensorflow, run_python, slow_except

pytestmark = pytest.mark.contract


@pytest.mark.backend("jax", "torch")
def test_text_is_refused_with_the_remedy():
    model = keras.Sequential([keras.Input((1,), dtype="string"), layers.Lambda(lambda x: x, (1,))])
    model.add_weight((), "zeros")
    with pytest.raises(DistKerasError, match=r"has no text tensors.*`preprocess`"):
        Trainer(model, "sgd", "mse", num_workers=1).simulate((np.array(["a", "b"], object), np.zeros(2)))


@pytest.mark.backend("jax")
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("kind", [Trainer, DOWNPOUR])
def test_an_id_is_never_cut_to_32_bits(kind):
    model = keras.Sequential([keras.Input((), dtype="int64"), layers.Lambda(lambda x: x % 7), layers.Embedding(7, 1)])
    ids = np.append(np.arange(99), 2**32 + 1)
    with pytest.raises(DistKerasError, match=f"holds {2**32 + 1}.*jax_enable_x64"):
        kind(model, "sgd", "mse", num_workers=2, verbose=0).simulate((ids, np.zeros(100)))


@pytest.mark.backend("jax")
def test_with_64_bits_switched_on_the_executors_have_them_too(spark):
    jax = import_module("jax")
    jax.config.update("jax_enable_x64", True)
    try:
        model = keras.Sequential([keras.Input((1,), dtype="int64"), layers.Lambda(lambda x: x + 1)])
        scored = ModelPredictor(model, "id").predict(spark.range(2**40, 2**40 + 1)).collect()
    finally:
        jax.config.update("jax_enable_x64", False)
    assert scored[0].prediction == [2**40 + 1]


class SlowToCompile(layers.Layer):
    def call(self, x):
        if x.shape[0] == 7:
            time.sleep(3)
        return x


@pytest.mark.backend("jax")
@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], DOWNPOUR))
def test_a_worker_that_compiles_for_its_last_batch_is_not_taken_for_a_slow_one(spark, kind):
    model, options = classifier(hidden=lambda: [SlowToCompile()]), {"share_rows": False} if kind is DOWNPOUR else {}
    trainer = kind(model, num_workers=2, batch_size=8, num_epoch=2, seed=0, **options)
    trainer.train(frame(spark, *blobs(87 + 86)))
    worker = trainer.history.workers.set_index("rows").loc[2 * 87]
    assert worker["compute_seconds"] > 3
    assert worker["step_seconds"] * worker["steps"] < 3
    assert "straggler" not in set(trainer.history.events["kind"])


@pytest.mark.backend("torch")
@pytest.mark.parametrize("kind", [Trainer, DOWNPOUR])
def test_the_buffers_of_a_torch_module_are_trained_and_the_callers_model_and_generator_are_left_alone(kind):
    torch = import_module("torch")
    model = classifier(
        hidden=lambda: [layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4, momentum=0.5)), layers.Dropout(0.1)]
    )
    module, (x, y) = model.layers[0].module, blobs(200)
    before, generator = module.running_mean.clone(), torch.get_rng_state()
    trained = kind(model, num_workers=2, batch_size=10, seed=0, verbose=0).simulate((x + 9, y))
    np.testing.assert_allclose(trained.layers[0].module.running_mean, 9, atol=0.8)
    assert torch.equal(module.running_mean, before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(weight.value.grad is None for weight in model.weights)


@pytest.mark.backend("torch")
def test_an_optimizer_of_torchs_own_is_refused():
    class Native(keras.Sequential):
        def train_step(self, data):
            self(data[0]).sum().backward()
            self.native.step()
            return {}

    model = Native([keras.Input((4,)), layers.Dense(1)])
    model.compile()
    model.native = import_module("torch").optim.SGD(model.parameters(), 0.1)
    with pytest.raises(DistKerasError, match=r"'native' .* PyTorch's own.*`keras.optimizers`"):
        Trainer(model, num_workers=2).simulate(blobs())


@on_tensorflow
@pytest.mark.parametrize(
    ("driver", "worker", "given", "wanted"),
    [
        pytest.param(True, False, "auto", False, marks=pytest.mark.beyond_core),
        pytest.param(True, True, "auto", True, marks=pytest.mark.beyond_core),
        (False, True, False, False),
        pytest.param(True, True, False, False, marks=pytest.mark.beyond_core),
    ],
)
def test_a_worker_uses_xla_only_if_the_drivers_model_does(monkeypatch, driver, worker, given, wanted):
    """A GPU is mocked on the sides that are True."""

    def local(replicas):
        with monkeypatch.context() as patch:
            patch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda model: worker)
            replica = real(replicas)
        found.append(replica.model.jit_compile)
        return replica

    real, found = ModelReplicas.local, []
    monkeypatch.setattr(ModelReplicas, "local", local)
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda model: driver)
    model = classifier(jit_compile=given)
    trained = DOWNPOUR(model, num_workers=1, seed=0, verbose=0).simulate(blobs())
    assert found == [wanted]
    assert trained.jit_compile == model.jit_compile


@on_tensorflow
@pytest.mark.slow
def test_the_returned_model_is_on_the_device_that_the_user_works_on(tmp_path):
    """A second logical processor stands for a GPU."""
    code = """
        import tensorflow as tf
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        import keras, numpy as np
        from pyspark.sql import SparkSession
        from distkeras import Trainer

        spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
        with tf.device("cpu:1"):
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse", jit_compile=True)
            trained = Trainer(model, features_col="id", label_col="id", verbose=0).train(spark.range(4))
            print(trained.weights[0].value.device[-5:], trained.predict(np.ones((3, 1)), verbose=0).shape)
    """
    assert run_python(code, cwd=tmp_path).splitlines()[-1] == "CPU:1 (3, 1)"
