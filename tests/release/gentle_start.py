"""Stores what names `gentle_start`: `python tests/release/gentle_start.py FOLDER`, with release 63872ac on the path."""

import sys
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
from pyspark.sql import SparkSession

from distkeras import compare
from distkeras.ml import KerasEstimator
from distkeras.trainers import DOWNPOUR

DATA = np.zeros((80, 1), "float32"), np.full(80, -99, "float32")  # 10 steps of each worker


def trainer(**options):
    """Each step takes the learning rate, 0.01, off the bias."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.Adam(0.01, beta_1=0, beta_2=0), "mae")
    return DOWNPOUR(model, num_workers=4, batch_size=2, communication_window=5, seed=0, verbose=0, **options)


def interrupt_after_the_first(epoch, logs):
    if epoch:
        raise KeyboardInterrupt


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    KerasEstimator(trainer(gentle_start=True, max_staleness=3)).save(str(folder / "stage"))
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_after_the_first)
    with suppress(KeyboardInterrupt):  # halfway through the rise of the rate
        trainer(gentle_start=True, num_epoch=10, checkpoint_dir=folder / "checkpoint", callbacks=[stop]).simulate(DATA)
    trainers = {"gentle": trainer(gentle_start=True), "plain": trainer(gentle_start=False)}
    result = compare(trainers, DATA, validation=DATA, simulate=True, results_dir=folder / "results")
    result.save(folder / "comparison.json")
