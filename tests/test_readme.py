"""The README's first example, read from the README, against Keras's `fit` on the same batches.

Its training is chaotic: if only the rows within each batch are reversed, `fit`'s weights after all 1,407 steps change
by a quarter of the distance that they have moved. So weights are compared over a dozen steps at most.
"""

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
TOLERANCE = 0.01  # of `deviation`, which rounding keeps below 0.0001 and other batches take above 0.4


def run_example(**options):
    """Returns the example's variables. The seeds are fixed, so that a failure can be repeated."""
    code, variables = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {}
    keras.utils.set_random_seed(0)
    with patch.object(distkeras, "Trainer", partial(distkeras.Trainer, seed=0, **options)):
        exec(code, variables)
    return variables


def combined_batches(trainer, rows, epoch):
    """For each step of an epoch, the numbers of the rows that the workers take together."""
    workers, size, seed = len(trainer.history.workers), trainer.batch_size, trainer.history.seed
    assignment = RowAssignment(rows, 0, workers, size, True, seed, seed)
    shares = [places_of(assignment, worker) for worker in range(workers)]
    shares = [share[np.argsort(assignment.keys(share, epoch, training=True))] for share in shares]
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(rows))
    starts = range(0, max(map(len, shares)), size)
    return [np.concatenate([share[start : start + size] for share in shares]) for start in starts]


def fit(model, x, y, batches, **options):
    order = np.concatenate(batches)
    return model.fit(x[order], y[order], len(batches[0]), shuffle=False, verbose=0, **options).history


def state_of(model):
    return [np.array(variable.numpy()) for variable in (*model.weights, *model.optimizer.variables)]


def set_state(model, state):
    for variable, value in zip((*model.weights, *model.optimizer.variables), state, strict=True):
        variable.assign(value)


def deviation(found, expected, start):
    """The worst of the variables' median errors, each relative to how far the variable has moved.

    A median, because rounding can switch one ReLU, and Adam then moves that unit's weights by a whole step. The
    optimizer's variables count too, because Adam's steps do not show a wrong scale of the gradient.
    """
    errors = []
    for own, wanted, first in zip(found, expected, start, strict=True):
        if np.any(moved := wanted != first):
            errors.append(np.median(abs(own - wanted)[moved]) / np.median(abs(wanted - first)[moved]))
    return max(errors)


def test_on_the_first_rows_it_gives_the_weights_and_the_logs_of_fit(spark, tmp_path, monkeypatch):
    (x, y), test = cut = [(x[:700], y[:700]) for x, y in datasets.fashion_mnist_arrays()]
    monkeypatch.setattr(datasets, "fashion_mnist_arrays", lambda: cut)
    monkeypatch.setattr(SparkSession.Builder, "getOrCreate", lambda builder: spark)
    monkeypatch.chdir(tmp_path)
    example = run_example()
    trainer, model, trained = example["trainer"], example["model"], state_of(example["trained"])
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")

    model.optimizer.build(model.trainable_weights)
    start, epochs = state_of(model), [combined_batches(trainer, len(y), epoch) for epoch in range(trainer.num_epoch)]
    logs = [fit(model, x, y, batches, validation_data=test) for batches in epochs]
    assert deviation(trained, state_of(model), start) < TOLERANCE
    for name in ("loss", "val_loss"):
        assert list(trainer.history.epochs[name]) == pytest.approx([each[name][0] for each in logs], rel=1e-3)

    set_state(model, start)
    for batches in reversed(epochs):
        fit(model, x, y, batches)
    assert deviation(trained, state_of(model), start) > 5 * TOLERANCE, "the tolerance must tell other batches apart"


def follow_the_whole_example():
    """Every ten steps, `fit` goes on from the run's own state, and must arrive where the run did."""

    def record(batch, logs):
        states.append(state_of(watching.model))

    states, watching = [], keras.callbacks.LambdaCallback(on_train_batch_end=record)
    (x, y), test = datasets.fashion_mnist_arrays()
    example = run_example(callbacks=[watching], callback_steps=10)
    trainer, model, trained = example["trainer"], example["model"], example["trained"]
    assert all(map(np.array_equal, states[-1], state_of(trained)))
    assert trained.evaluate(*test, verbose=0)[1] > 0.85

    model.optimizer.build(model.trainable_weights)
    epochs = [combined_batches(trainer, len(y), epoch) for epoch in range(trainer.num_epoch)]
    stretches = [batches[first : first + 10] for batches in epochs for first in range(0, len(batches), 10)]
    deviations = []
    for batches, start, end in zip(stretches, [state_of(model), *states[:-1]], states, strict=True):
        set_state(model, start)
        fit(model, x, y, batches)
        deviations.append(deviation(end, state_of(model), start))
    assert max(deviations) < TOLERANCE, deviations


@pytest.mark.slow
def test_on_all_rows_and_in_a_session_of_its_own_every_step_is_that_of_fit(tmp_path):
    code = "from tests import test_readme; test_readme.follow_the_whole_example()"
    run_python(code, cwd=tmp_path, timeout=500, PYTHONPATH=str(ROOT))
