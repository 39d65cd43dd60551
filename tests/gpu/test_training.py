"""Whole runs on a real GPU. Where there is one card, the workers share it and exchange through the host."""

import subprocess

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import Trainer, backends, doctor
from distkeras.predictors import ModelPredictor
from distkeras.trainers import DOWNPOUR
from tests.support import assert_same_weights, blobs, classifier, frame, on_tensorflow

X, Y = blobs(48)


def on_a_gpu(columns):
    """A `preprocess` that fails in a process whose tensors are made elsewhere."""
    device = str(keras.ops.ones(1).device)
    assert "gpu" in device.lower() or "cuda" in device, device
    return columns


def convolutional(**options):
    def hidden():
        image = [layers.Reshape((2, 2, 1)), layers.Conv2D(3, 1), layers.Resizing(4, 4, "nearest")]
        return [*image, layers.Conv2D(2, 3, activation="tanh"), layers.Flatten()]

    return classifier("sgd", hidden, **options)


def assert_is_fit(spark, model, workers):
    trainer = Trainer(model, num_workers=workers, batch_size=12 // workers, preprocess=on_a_gpu, seed=0, verbose=0)
    trained = trainer.train(frame(spark, X, Y), shuffle=False)
    model.fit(X, Y, batch_size=12, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


@pytest.mark.parametrize("workers", [1, 2])
def test_allreduce_is_fit(spark, workers):
    assert_is_fit(spark, classifier(), workers)


@on_tensorflow
def test_a_model_whose_gradient_xla_lacks_trains_without_it(spark):
    assert_is_fit(spark, convolutional(jit_compile=False), 2)


def test_an_asynchronous_run_and_its_predictions(spark):
    rows = frame(spark, X, Y)
    model = DOWNPOUR(classifier(), num_workers=2, batch_size=4, preprocess=on_a_gpu, seed=0, verbose=0).train(rows)
    scored = ModelPredictor(model, preprocess=on_a_gpu).predict(rows).collect()
    np.testing.assert_allclose([row.prediction for row in scored], model.predict(X, verbose=0), atol=1e-5)


def test_by_default_each_card_has_a_worker_and_none_fills_it(spark):
    trainer = Trainer(classifier(), seed=0, verbose=0)
    trainer.train(frame(spark, X, Y))
    assert len(trainer.history.workers) == min(backends.load().gpus(), 3)
    command = ["nvidia-smi", "--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits"]
    for line in subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines():
        used, total = map(float, line.split(","))
        assert used < 0.7 * total, "left to itself, JAX takes 75 % at once, and TensorFlow nearly all"


def test_the_doctor_finds_it(spark):
    (finding,) = (each for each in doctor.check(spark).findings if each.topic == "GPUs")
    assert (finding.level, "each worker takes one" in finding.text) == ("ok", True)
