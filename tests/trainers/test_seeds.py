"""A seed fixes a run, whatever else the process does meanwhile."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

from distkeras import Trainer
from tests.faults import jitter
from tests.support import blobs, distance


class Slow(keras.layers.Layer):
    """Gives other threads time to draw, and draws its own weights from the global generators."""

    def build(self, shape):
        time.sleep(0.05)
        self.shift = self.add_weight((), keras.initializers.Constant(np.random.normal()))
        self.scale = self.add_weight((), lambda shape, dtype: keras.random.uniform(shape, 0.5, 1))

    def call(self, x):
        return x * self.scale + self.shift


def train(_=None):
    model = keras.Sequential([keras.layers.Dense(5), Slow(), keras.layers.Dense(3, "softmax")])
    options = {"num_workers": 2, "batch_size": 2, "seed": 3, "augment": jitter, "verbose": 0}
    return Trainer(model, "sgd", "sparse_categorical_crossentropy", **options).simulate(blobs())


def test_threads_that_train_unbuilt_models_with_one_seed_get_the_weights_of_a_run_alone():
    def draw():
        while not over.wait(0.001):
            random.random()

    keras.utils.clear_session()  # which forgets a seed that Keras was given
    alone, over = train(), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(draw)
        try:
            together = list(pool.map(train, range(2)))
        finally:
            over.set()
    assert [distance(model, alone) for model in together] == [0, 0]
