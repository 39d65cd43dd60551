"""What makes a step quicker on PyTorch changes no bit."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.support import run_python

pytestmark = [pytest.mark.contract, pytest.mark.backend("torch")]


def convolutional(policy):
    keras.utils.set_random_seed(0)
    shared = layers.Conv2D(128, (2, 3), padding="same", kernel_regularizer="l2", dtype=policy)
    images = keras.Input((3, 3, 128))
    hidden = layers.Conv2D(130, 2, strides=2, dtype=policy)(shared(shared(images)))
    model = keras.Model(images, layers.Dense(3)(layers.Flatten()(hidden)))
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)
    model.compile(keras.optimizers.SGD(schedule), "mse", metrics=["mae"], weighted_metrics=["mse"])
    return model


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_shortened_model_trains_to_keras_bits(policy):
    from distkeras.backends.torch.shortcuts import shorten

    random = np.random.default_rng(0)
    batch = [random.random(shape, "float32") for shape in ((4, 3, 3, 128), (4, 3), (4,))]
    models = plain, short = convolutional(policy), convolutional(policy)
    for model in models:
        model.test_on_batch(*batch)  # which builds the metrics
    shorten(short, [short.optimizer])
    assert sum("convolution_op" in vars(layer) for layer in short.layers) == 2
    for resets in (False, True, False):
        assert short.train_on_batch(*batch) == plain.train_on_batch(*batch)
        if resets:
            plain.reset_metrics()
            short.reset_metrics()
            assert short.get_metrics_result() == plain.get_metrics_result()
    for found, wanted in zip(*([*each.weights, *each.optimizer.variables] for each in models), strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted.numpy())


@pytest.mark.parametrize("epsilon", [0.0, 1e-20, 1e-7, 2.0**-10, 1.0])
def test_adam_avoids_the_root_of_zero_without_changing_a_step(epsilon):
    import torch

    from distkeras.backends.torch.fused_adam import fuse

    gradient = torch.cat([torch.zeros(64), torch.logspace(-30, 3, 4032)])
    weight, adam = keras.Variable(np.zeros(4096, "float32")), keras.optimizers.Adam(1.0, 0.0, 0.0, epsilon)
    assert fuse(adam)
    adam.apply([gradient], [weight])
    np.testing.assert_array_equal(weight.numpy(), -gradient / ((gradient * gradient).sqrt() + epsilon))


def test_adam_reads_nothing_back_from_another_device():
    import torch

    from distkeras.backends.torch.fused_adam import fuse

    with keras.device("meta"):  # whose tensors have no values to read
        weight, adam = keras.Variable("zeros", shape=(3,)), keras.optimizers.Adam()
        assert fuse(adam)
        adam.apply([torch.zeros(3, device="meta")], [weight])


@pytest.mark.slow
def test_a_worker_reuses_the_pages_of_freed_tensors(tmp_path):
    code = """
        import resource, torch
        from distkeras.backends.torch.process import configure

        configure(1)
        for _ in range(4):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            tensors = [torch.ones(2**20) for _ in range(30)]
            del tensors
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(run_python(code, cwd=tmp_path)) < 3000  # of 30,000 pages
