"""Stages that each release stored, with a layer, `preprocess`, a rule and trainers defined in a notebook."""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import pytest

from distkeras.ml import KerasEstimator, KerasModel
from tests.support import ROOT, frame, slow_except

FIXTURES = ROOT / "tests/fixtures"
X, Y = np.array([[101.0, 102.0]]), np.array([62.0])  # the model gives 3 * (1 + 10 * 2)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_model_predicts(spark, version):
    (row,) = KerasModel.load(str(FIXTURES / f"ml-v{version}/notebook-model")).transform(frame(spark, X)).collect()
    assert row.prediction == 63


@pytest.mark.parametrize(("name", "part"), [("rule", 1 / 2), ("dataclass", 1 / 5), ("subclass", 1)])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_estimator_trains(spark, version, name, part):
    """The error is 1, so one step of SGD at 0.01 takes 0.02 off the bias. The rule applies a part of that."""
    trainer = KerasEstimator.load(str(FIXTURES / f"ml-v{version}/notebook-{name}")).trainer
    assert trainer.simulate((X, Y)).get_weights()[1] == pytest.approx(-0.02 * part)
    assert trainer.num_updates() == 1
    if name != "subclass":  # these were stored with `gentle_start=False`, and before this option
        assert trainer.staleness_control is True
    if name == "dataclass":
        assert (trainer.label, trainer.gamma) == ("mine", 0.5)
    if name == "subclass":
        assert trainer.summary() == (True, 60)


@pytest.mark.parametrize("version", slow_except([1, 3], 3))
def test_a_stored_dataclass_takes_the_options_that_have_been_added_since(spark, version):
    stage = KerasEstimator.load(str(FIXTURES / f"ml-v{version}/notebook-dataclass"))
    stage.trainer.staleness_control = False
    copy = replace(stage.trainer, steps_per_epoch=3)  # as `fit` and `compare` make it
    assert (copy.staleness_control, copy.steps_per_epoch, copy.label, copy.gamma) == (False, 3, "mine", 0.5)
    assert type(copy)(copy.keras_model).label == "none"
    assert type(copy)(copy.keras_model, None, None, None, "positional").label == "positional"


@pytest.mark.slow
def test_a_stored_dataclass_keeps_a_new_option_in_a_new_stage_and_in_fit(spark, tmp_path):
    stage = KerasEstimator.load(str(FIXTURES / "ml-v1/notebook-dataclass"))
    stage.trainer.steps_per_epoch = 3
    stage.save(str(tmp_path / "stage"))
    fitted = KerasEstimator.load(str(tmp_path / "stage")).setBatchSize(2).fit(frame(spark, X, Y))
    assert list(fitted.history.epochs["rows"]) == [6]


@pytest.mark.parametrize("version", [2, 3])
def test_stored_code_finds_every_public_name_wherever_it_has_moved(spark, version):
    names = KerasEstimator.load(str(FIXTURES / f"ml-v{version}/notebook-names")).trainer.names()
    assert len(names) > 40
    assert names == {name: resolve_name(name) for name in names}
