"""Stages that the first release stored, with a layer, `preprocess`, a rule and trainers defined in a notebook."""

import numpy as np
import pytest

from distkeras.ml import KerasEstimator, KerasModel
from tests.support import ROOT, frame

FIXTURES = ROOT / "tests/fixtures/ml-v1"
X, Y = np.array([[101.0, 102.0]]), np.array([62.0])  # the model gives 3 * (1 + 10 * 2)


def test_a_model_predicts(spark):
    (row,) = KerasModel.load(str(FIXTURES / "notebook-model")).transform(frame(spark, X)).collect()
    assert row.prediction == 63


@pytest.mark.parametrize(("name", "part"), [("rule", 1 / 2), ("dataclass", 1 / 5), ("subclass", 1)])
def test_an_estimator_trains(spark, name, part):
    """The error is 1, so one step of SGD at 0.01 takes 0.02 off the bias. The rule applies a part of that."""
    trainer = KerasEstimator.load(str(FIXTURES / f"notebook-{name}")).trainer
    assert trainer.simulate((X, Y)).get_weights()[1] == pytest.approx(-0.02 * part)
    assert trainer.num_updates() == 1
    if name == "dataclass":
        assert (trainer.label, trainer.gamma) == ("mine", 0.5)
    if name == "subclass":
        assert trainer.summary() == (True, 60)
