"""A seeded simulated run of each trainer gives the weights that it gave in the last release.

`python -m tests.release.test_weights FILE` stores them.
"""

import sys

import keras
import numpy as np
import pytest

from distkeras import SimulatedCluster, trainers
from distkeras.staleness import Rule, Update
from tests.support import ROOT, classifier, on_tensorflow


class Halving(Rule):
    def apply(self, commit):
        return Update(commit.centre + commit.delta / 2, scale=0.5)


WINDOWED = "AveragingTrainer DiLoCo DOWNPOUR AGN ADAG DynSGD AEASGD EAMSGD Forecast".split()  # noqa: SIM905
RUNS = {  # the trainer, and its options
    **{name: (name, {}) for name in ("AllReduce", "EnsembleTrainer")},
    **{name: (name, {"communication_window": 2}) for name in WINDOWED},
    "SingleTrainer": ("SingleTrainer", {"num_workers": 1}),
    "Asynchronous": ("Asynchronous", {"communication_window": 2, "rule": Halving()}),
    "AllReduce-scaled": ("AllReduce", {"scale_learning_rate": True, "compression": "bfloat16"}),
    "DiLoCo-overlapped": ("DiLoCo", {"communication_window": 2, "overlap": True, "compression": "int8"}),
    "Forecast-overlapped": ("Forecast", {"communication_window": 2, "overlap": True}),
    "AllReduce-embedding": ("AllReduce", {}),
    "AllReduce-sparse-embedding": ("AllReduce", {"sparse_updates": True}),
    # Workers that step apart now share the state of a row, and commit in another order. These two depend on neither.
    "AveragingTrainer-sparse-embedding-sgd": ("AveragingTrainer", {"communication_window": 2, "sparse_updates": True}),
    "ADAG-sparse-embedding-alone": ("ADAG", {"num_workers": 1, "communication_window": 2, "sparse_updates": True}),
}


def weights_of(run):
    kind, options = RUNS[run]
    x = (np.arange(90 * 4).reshape(90, 4) * 37 % 17 / 8 - 1).astype("float32")
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(5, "tanh", use_bias=False), keras.layers.BatchNormalization()]
    if "embedding" in run:
        x, hidden = x * 8 + 8, [keras.layers.Embedding(17, 2), keras.layers.Flatten()]
    optimizer = keras.optimizers.SGD(0.1) if "sgd" in run else keras.optimizers.Adam(0.01)
    model = classifier(optimizer, lambda: [*hidden, keras.layers.Dropout(0.2)])
    options = {"num_workers": 3, "batch_size": 4, "num_epoch": 2, "seed": 3, "verbose": 0, **options}
    uneven = SimulatedCluster(speeds=[1, 0.2, 1])  # so that asynchronous workers take over windows
    trained = getattr(trainers, kind)(model, **options).simulate((x, x[:, :3].argmax(axis=1)), cluster=uneven)
    models = trained if isinstance(trained, list) else [trained]
    return np.concatenate([weight.ravel() for each in models for weight in each.get_weights()])


def test_every_trainer_has_a_run():
    assert {kind for kind, _ in RUNS.values()} == set(trainers.__all__)


@on_tensorflow
@pytest.mark.parametrize("run", RUNS)
def test_a_seeded_run_gives_the_released_weights(per_worker_statistics, run):
    with np.load(ROOT / "tests/fixtures/weights-63872ac.npz") as released:
        np.testing.assert_allclose(weights_of(run), released[run], atol=1e-4)  # processors round differently


if __name__ == "__main__":
    np.savez(sys.argv[1], **{run: weights_of(run) for run in RUNS})
