"""AllReduce gives generated models the weights, the state and the logs of `fit` on the combined batch.

`CASES=40-59,73` runs those cases in place of the sample.
"""

import os
import warnings
from contextlib import contextmanager

import keras
import numpy as np
import pytest

from distkeras.driver import planning
from distkeras.model.step import Split
from distkeras.proof.search import Proof
from distkeras.trainers import AllReduce
from tests.generated.models import EPOCHS, WHOLE, Case
from tests.support import BACKEND

TOLERANCE = 2e-5
SAMPLE, CONTRACT, NEED_THE_PROOF = [4, 7, 14, 23, 26], [6, 19, 25], [6, 19, 23]
# Here a traced `fit` weighs the logged loss of each output by rows, but takes a short batch for one row. An eager
# `fit` counts its rows, as the other backends and distkeras do.
SHORT_BATCH_IS_ONE_ROW = BACKEND == "tensorflow" and tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def chosen():
    if not os.environ.get("CASES"):
        return [*SAMPLE, *(pytest.param(number, marks=pytest.mark.contract) for number in CONTRACT)]
    spans = [list(map(int, span.split("-"))) for span in os.environ["CASES"].split(",")]
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


@contextmanager
def described(case):
    try:
        yield
    except Exception as error:
        error.add_note(str(case))
        raise


def fitted(number):
    """The weights and each epoch's logs."""
    case = Case(number)
    if len(case.model.outputs) > 1 and SHORT_BATCH_IS_ONE_ROW:
        case.model.run_eagerly = True
    before, (x, y, weights) = case.model.get_weights(), case.data
    options = {"sample_weight": weights, "class_weight": case.class_weight, "validation_data": case.validation}
    logs = case.model.fit(x, y, case.combined, EPOCHS, verbose=0, shuffle=False, **options).history
    after = case.model.get_weights()
    changes = zip(case.model.weights, before, after, strict=True)
    moved = max(np.abs(new - old).max() for weight, old, new in changes if weight.trainable)
    assert moved > 100 * TOLERANCE, "a case must move the weights"
    return after, logs


def simulated(case):
    """The trained model, the history, and the warnings that distkeras gave."""
    options = {"num_workers": case.workers, "num_epoch": EPOCHS, "class_weight": case.class_weight, **case.batch_option}
    trainer = AllReduce(case.model, seed=0, verbose=0, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = trainer.simulate(case.data, validation=case.validation, shuffle=False)
    ours = [str(each.message) for each in caught if "/distkeras/" in each.filename and each.category is UserWarning]
    return model, trainer.history, ours


def differences(model, history, weights, logs):
    """The largest error of each weight or logged value that is not that of `fit`."""
    ours = [*zip([weight.path for weight in model.weights], model.get_weights(), strict=True)]
    ours += [(name, history.epochs[name].to_numpy(float)) for name in logs]
    return {
        name: float(np.abs(found - np.asarray(expected)).max())
        for (name, found), expected in zip(ours, [*weights, *logs.values()], strict=True)
        if not np.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
    }


@pytest.fixture(autouse=True)
def forgetting_models():
    yield
    keras.backend.clear_session(free_memory=False)


@pytest.mark.parametrize("number", chosen())
def test_a_generated_model_equals_fit(number):
    case = Case(number)
    with described(case):
        expected = fitted(number)
        model, history, warned = simulated(case)
        way = history.settings["way"]
        assert not differences(model, history, *expected), way
        assert way in case.ways, warned
        assert len(warned) == (way == WHOLE), warned


@pytest.mark.parametrize("number", NEED_THE_PROOF)
def test_without_the_proof_it_does_not(number, monkeypatch):
    monkeypatch.setattr(planning, "prove", lambda *_: Proof(Split()))
    case = Case(number)
    with described(case):
        model, history, _ = simulated(case)
        assert max(differences(model, history, *fitted(number)).values(), default=0) > 100 * TOLERANCE
