"""Each pattern gives the weights of `fit`, and stays split unless it expects the warning that it cannot."""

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
ON_SPARK = [name for name in ON_SPARK if name in PATTERNS]  # on this backend
# One worker runs Keras's own step as it is, so one stock layer is much like another there.
STOCK = {"a_deep_application", *(name for name, make in PATTERNS.items() if make.__module__ == stock.__name__)}
QUICK_ALONE = [*PATTERNS.keys() - STOCK, "lora", "spectral_normalization"]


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


def check(name, train, workers, **options):
    """Several workers run AllReduce. One runs the loop of local steps that all the other trainers have."""
    case, expected = made(name), fitted(name)
    before = case.model.get_weights()
    kind = Trainer
    if workers == 1:
        kind = SingleTrainer if case.has_steps else partial(DOWNPOUR, communication_window=3)
    options |= {"num_workers": workers, "batch_size": COMBINED // workers, "num_epoch": EPOCHS, "verbose": 0}
    with warning_only_of(case.warning if workers > 1 else None):
        trained = train(kind(case.model, **options | case.options), case)
    assert all(map(np.array_equal, before, case.model.get_weights())), "the caller's model is left alone"
    if not before:
        case.model(case.x)
    assert distance(case.model, expected) > 10 * case.tolerance, "the pattern must move the weights"
    assert_same_weights(trained, expected, case.tolerance)


def simulate(trainer, case):
    return trainer.simulate((case.x, case.y, case.weights), shuffle=False)


@pytest.mark.parametrize("name", PATTERNS)
def test_two_workers_in_the_simulator(name):
    check(name, simulate, 2)


@pytest.mark.parametrize("name", slow_except(PATTERNS, *QUICK_ALONE))
def test_one_worker_in_the_simulator(name):
    check(name, simulate, 1)


@pytest.mark.parametrize("name", slow_except(ON_SPARK, "gan"))
@pytest.mark.contract
@pytest.mark.beyond_core
def test_on_spark(spark, name):
    case = made(name)
    data = frame(spark, label=case.y, **case.x if isinstance(case.x, dict) else {"features": case.x})
    label_col = None if case.y is None else "label"
    for workers in (2, 1):
        check(name, lambda trainer, _: trainer.train(data, shuffle=False), workers, label_col=label_col)
