"""The README's first example, as it stands there, against Keras's `fit` on the same batches."""

import json
import re
from functools import partial
from unittest.mock import patch

import keras
import numpy as np
import pytest
from pyspark.sql import SparkSession

import distkeras
from distkeras import datasets
from distkeras.data.partitioning import RowAssignment
from tests.support import ROOT, places_of, run_python

pytestmark = pytest.mark.contract


def run_example():
    """Returns its variables. The seeds are fixed, so that a failure can be repeated."""
    code, variables = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {}
    keras.utils.set_random_seed(0)
    with patch.object(distkeras, "Trainer", partial(distkeras.Trainer, seed=0)):
        exec(code, variables)
    return variables


def combined_batches(trainer, rows, epoch):
    """The numbers of the rows in each step of an epoch, over all workers."""
    workers, size, seed = len(trainer.history.workers), trainer.batch_size, trainer.history.seed
    assignment = RowAssignment(rows, 0, workers, size, True, seed, seed)
    shares = [places_of(assignment, worker) for worker in range(workers)]
    shares = [share[np.argsort(assignment.keys(share, epoch, training=True))] for share in shares]
    starts = range(0, max(map(len, shares)), size)
    return [np.concatenate([share[start : start + size] for share in shares]) for start in starts]


def compare_with_fit(example):
    trainer, model, trained = example["trainer"], example["model"], example["trained"]
    (x, y), test = datasets.fashion_mnist_arrays()
    start, logs = flat(model), []
    for epoch in range(trainer.num_epoch):
        batches = combined_batches(trainer, len(y), epoch)
        order = np.concatenate(batches)
        assert np.array_equal(np.sort(order), np.arange(len(y)))
        logs.append(model.fit(x[order], y[order], len(batches[0]), shuffle=False, validation_data=test, verbose=0).history)
    print("WEIGHTS", np.linalg.norm(flat(trained) - flat(model)) / np.linalg.norm(flat(model) - start), np.abs(flat(trained) - flat(model)).max())
    print(trainer.history.epochs, logs)


def flat(model):
    return np.concatenate([weights.ravel() for weights in model.get_weights()])
