"""Each pattern gives the weights of `fit`, or says why not."""

import re
import warnings
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module

import keras
import numpy as np
import pytest

from distkeras import Trainer
from distkeras.trainers import DOWNPOUR, SingleTrainer
from tests.support import assert_same_weights, distance, frame, slow_except
from tests.zoo import guides, stock  # noqa: F401
from tests.zoo.pattern import COMBINED, PATTERNS

import_module(f"tests.zoo.on_{keras.config.backend()}")

EPOCHS = 2
ON_SPARK = [
    "gan",
    "own_step",
    "torch_modules_as_layers",
    "a_jax_layer",
    "own_step_with_the_compiled_loss",
    "wasserstein_gan_with_a_penalty_and_a_generator_that_waits",
    "variational_autoencoder",
    "two_steps_with_an_optimizer_and_a_metric_that_are_globals",
    "synchronized_batch_normalization",
    "statistics_that_the_forward_pass_keeps",
    "float8",
    "lora",
    "feature_space",
    "weights_tied_through_a_closure",
    "subclass_without_a_configuration",
    "own_loss_metric_schedule_and_optimizer",
    "a_layer_that_holds_a_lock_and_a_compiled_function",
]
QUICK = ["lora", "changes_after_construction", "in_batch_negatives", "subclass_without_a_configuration"]
QUICK += ["endpoint_layer", "spectral_normalization", "statistics_that_the_forward_pass_keeps", "feature_space"]
ON_SPARK, QUICK = ([name for name in names if name in PATTERNS] for names in (ON_SPARK, QUICK))  # on this backend


def made(name):
    keras.utils.set_random_seed(3)
    return PATTERNS[name]()


@cache
def fitted(name):
    case = made(name)
    options = {"batch_size": COMBINED, "epochs": EPOCHS, "shuffle": False, "verbose": 0, **case.options}
    x = keras.tree.map_structure(keras.ops.convert_to_tensor, case.x)
    case.model.fit(x, case.y, sample_weight=case.weights, **options)
    return case.model


@contextmanager
def warning_only_of(expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if "/distkeras/" in each.filename and each.category is UserWarning]
    assert bool(ours) == bool(expected), ours
    assert all(re.search(expected, text) for text in ours), ours


def check(name, train, **options):
    case, expected = made(name), fitted(name)
    before = case.model.get_weights()
    options |= {"num_epoch": EPOCHS, "verbose": 0, **case.options}
    with warning_only_of(case.warning):
        together = train(Trainer(case.model, num_workers=2, batch_size=COMBINED // 2, **options), case)
    with warning_only_of(None):
        kind = SingleTrainer if case.has_steps else partial(DOWNPOUR, num_workers=1, communication_window=3)
        alone = train(kind(case.model, batch_size=COMBINED, **options), case)
    assert all(map(np.array_equal, before, case.model.get_weights())), "the caller's model is left alone"
    if not before:
        case.model(case.x)
    assert distance(case.model, expected) > 10 * case.tolerance, "the pattern must move the weights"
    assert_same_weights(alone, expected, case.tolerance)
    if case.differs:
        assert distance(together, expected) > case.tolerance, "or the warning is a false alarm"
    else:
        assert_same_weights(together, expected, case.tolerance)


@pytest.mark.parametrize("name", slow_except(PATTERNS, *QUICK))
def test_in_the_simulator(name):
    check(name, lambda trainer, case: trainer.simulate((case.x, case.y, case.weights), shuffle=False))


@pytest.mark.parametrize("name", slow_except(ON_SPARK, "gan"))
@pytest.mark.contract
def test_on_spark(spark, name):
    case = made(name)
    data = frame(spark, label=case.y, **case.x if isinstance(case.x, dict) else {"features": case.x})
    check(name, lambda trainer, _: trainer.train(data, shuffle=False), label_col=None if case.y is None else "label")
