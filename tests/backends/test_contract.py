"""What must hold on each backend, beside the tests that are marked `contract` elsewhere.

`python -m tests.backends.test_contract` stores a checkpoint of the backend in use, for the others to go on from.
"""

import json
import shutil

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import Trainer
from distkeras.predictors import ModelPredictor
from distkeras.trainers import SingleTrainer
from tests.support import BACKEND, ROOT, assert_same_weights, classifier, distance, run_python

pytestmark = pytest.mark.contract
BACKENDS = ["tensorflow", "jax", "torch"]
STORED = ROOT / "tests/fixtures/checkpoint-v2"
X = (np.arange(24 * 4).reshape(24, 4) * 37 % 17 / 8 - 1).astype("float32")
Y = X[:, :3].argmax(axis=1)


def stored_run(folder, epochs):
    """Its first weights are the same on every backend, and its Dropout has a state but drops nothing."""
    hidden = [layers.Dense(5, "tanh", use_bias=False), layers.BatchNormalization(), layers.Dropout(1e-12)]
    model = classifier(keras.optimizers.Adam(0.05), lambda: hidden)
    for weight in model.trainable_weights:
        weight.assign(np.cos(np.arange(np.prod(weight.shape)) ** 2).reshape(weight.shape))
    options = {"checkpoint_dir": folder, "resume": True} if folder else {}
    trainer = Trainer(model, num_workers=2, batch_size=4, num_epoch=epochs, seed=3, verbose=0, **options)
    return trainer, trainer.simulate((X, Y))


@pytest.fixture
def uninterrupted(per_worker_statistics):
    return stored_run(None, 2)[1]


@pytest.mark.parametrize("writer", [name for name in BACKENDS if name != BACKEND])
def test_another_backends_checkpoint_is_continued(tmp_path, uninterrupted, writer):
    trainer, trained = stored_run(shutil.copytree(STORED / f"on-{writer}", tmp_path / "run"), 2)
    assert trainer.history.events.set_index("kind")["detail"]["resume"].endswith("after 1 epoch.")
    assert_same_weights(trained, uninterrupted, 1e-4)


@pytest.mark.slow
def test_workers_load_the_drivers_backend_alone_and_keep_to_the_tasks_threads(tmp_path):
    code = """
        import json, pathlib, sys, time, keras, numpy as np
        BACKENDS = "tensorflow", "jax", "torch"
        by_keras = [name for name in BACKENDS if name in sys.modules]  # it loads JAX if it can
        from pyspark import TaskContext
        from pyspark.sql import SparkSession
        from distkeras import Trainer

        settings = {"spark.ui.enabled": "false", "spark.executorEnv.KERAS_BACKEND": "numpy"}
        spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        path = pathlib.Path("seen").absolute()

        def look_around(columns):
            if TaskContext.get():
                square = keras.ops.ones((1500, 1500))
                keras.ops.convert_to_numpy(square @ square)
                processor, clock = time.process_time(), time.perf_counter()
                keras.ops.convert_to_numpy(square @ square @ square)
                cores = (time.process_time() - processor) / (time.perf_counter() - clock)
                loaded = [name for name in BACKENDS if name in sys.modules and name not in by_keras]
                path.write_text(json.dumps([keras.config.backend(), loaded, cores]))
            return columns

        Trainer(model, features_col="id", label_col="id", augment=look_around).train(spark.range(2))
    """
    run_python(code, cwd=tmp_path)
    backend, loaded, cores = json.loads((tmp_path / "seen").read_text())
    assert (backend, loaded) == (BACKEND, [])
    assert cores < 1.3


def test_dropout_follows_the_seed_and_differs_between_steps_and_workers():
    def kept(seed):
        """Row i is the only one to move the weights of group i, by the mask that it got."""
        model = keras.Sequential(
            [keras.Input((4 * 32,)), layers.Dropout(0.5, seed=1), layers.Dense(1, None, False, "zeros")]
        )
        model.compile(keras.optimizers.SGD(1.0), lambda _, found: -found[:, 0])
        rows = np.repeat(np.eye(4, dtype="float32"), 32, axis=1), np.zeros(4)
        trained = Trainer(model, num_workers=2, batch_size=1, seed=seed, verbose=0).simulate(rows, shuffle=False)
        return [tuple(group) for group in trained.get_weights()[0].reshape(4, 32) > 0]

    first = kept(0)
    assert kept(0) == first
    assert len({*first, *kept(1)}) == 8


def test_a_window_longer_than_one_compiled_call_with_a_short_last_batch():
    x = np.random.default_rng(0).normal(size=(1000, 4000)).astype("float32") / 60
    model = keras.Sequential([keras.Input((4000,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    trainer = SingleTrainer(model, batch_size=7, verbose=0)
    trained = trainer.simulate((x, x[:, 0]), shuffle=False)
    logs = model.fit(x, x[:, 0], batch_size=7, shuffle=False, verbose=0).history
    assert distance(trained, model) < 1e-5
    np.testing.assert_allclose(trainer.history.epochs["loss"], logs["loss"], rtol=1e-4)


def test_a_prediction_leaves_no_trace_in_the_weights(spark):
    class Counting(layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1.0)
            return x + self.calls

    model = keras.Sequential([keras.Input((1,)), Counting()])
    scored = ModelPredictor(model, "id", batch_size=3).predict(spark.range(0, 11, 1, 1))
    assert [row.prediction[0] - row.id for row in scored.collect()] == [1] * 11


if __name__ == "__main__":
    stored_run(STORED / f"on-{BACKEND}", 1)
