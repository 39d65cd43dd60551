"""The proof does not step the largest weights of a large model. Here, every model counts as one."""

import keras
import pytest
from keras import layers, ops

from distkeras.proof import search
from tests.proof.oracle import COLLECTIVES, SPLIT, WHOLE, assert_like_fit, regression, squared_error, stepping
from tests.proof.test_ways import CASES, WHOLE_CASES, centred
from tests.support import slow_except

pytestmark = [pytest.mark.contract, pytest.mark.beyond_core]


@pytest.fixture(autouse=True)
def left_alone(monkeypatch):
    """For each set of trials, the places of the weights that it has not stepped."""
    found, trials = [], search.Trials
    monkeypatch.setattr(search, "_STEPPED_VALUES", 0)
    monkeypatch.setattr(search, "Trials", lambda *given: found.append(sorted(*given[5:] or [()])) or trials(*given))
    return found


@pytest.mark.parametrize("name", slow_except(CASES, "an added sum"))
def test_it_stays_split(name, left_alone):
    way, make = CASES[name]
    assert_like_fit(make, way, seed=0)
    assert [0 in places for places in left_alone] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE_CASES)
def test_it_is_taken_whole(name):
    warning, make = WHOLE_CASES[name]
    assert_like_fit(lambda: regression(make()), WHOLE, warning=warning, seed=0)


class Hiding(layers.Layer):
    """Its outputs are its inputs. Only its own weight's gradient looks at other rows."""

    def build(self, shape):
        self.kernel = self.add_weight((4, 4), "glorot_uniform")

    def call(self, x):
        hidden = ops.stop_gradient(centred(x)) @ self.kernel
        return x + hidden - ops.stop_gradient(hidden)


def test_a_gradient_that_is_wrong_only_for_a_weight_that_is_not_stepped_is_found(left_alone):
    assert_like_fit(lambda: regression(Hiding()), WHOLE, warning="gradient of the loss is no mean over rows", seed=0)
    assert left_alone == [[0, 1, 2, 3]]


class Faint(Hiding):
    def call(self, x):
        hidden = 1e-7 * ops.stop_gradient(centred(x)) @ self.kernel
        return x + (hidden - ops.stop_gradient(hidden))


@pytest.mark.slow
def test_all_weights_are_stepped_if_such_a_gradient_is_lost_beside_the_others_but_not_to_the_optimizer(left_alone):
    def make():
        return regression(Faint(), optimizer=keras.optimizers.Adam(0.01, epsilon=1e-12))

    assert_like_fit(make, WHOLE, warning="the weights after a split step", seed=0)
    assert left_alone == [[0, 1, 2, 3], []]


class Shrinking(layers.Layer):
    """Writes its weight in every step but the first, which is all that the check before the proof sees."""

    def build(self, shape):
        self.kernel = self.add_weight((4, 4), "glorot_uniform")
        self.steps = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            if ops.convert_to_numpy(self.steps):
                self.kernel.assign(self.kernel * 0.9)
            self.steps.assign(1.0)
        return x @ self.kernel


@pytest.mark.slow
@pytest.mark.backend("tensorflow")
def test_all_weights_are_stepped_if_the_trials_find_that_a_layer_writes_a_large_one(left_alone):
    assert_like_fit(lambda: regression(Shrinking(), run_eagerly=True), COLLECTIVES, seed=0)
    assert left_alone == [[0, 1, 2, 3], []]


@pytest.mark.slow
def test_all_weights_are_stepped_in_a_step_of_ones_own(left_alone):
    assert_like_fit(lambda: regression(kind=stepping(squared_error)), SPLIT, logs=False, seed=0)
    assert left_alone == [[]]


@pytest.mark.slow
@pytest.mark.parametrize("scales_loss", [False, True])
def test_an_optimizer_that_cannot_be_sliced_is_tried_without_the_large_weights_too(left_alone, scales_loss):
    def make():
        optimizer = keras.optimizers.AdamW(0.01, global_clipnorm=0.5)
        return regression(optimizer=keras.optimizers.LossScaleOptimizer(optimizer) if scales_loss else optimizer)

    assert_like_fit(make, SPLIT, seed=0)
    assert left_alone == [[0, 1, 2]]


@pytest.mark.slow
def test_it_stays_split_if_none_of_the_small_weights_decays():
    def make():
        optimizer = keras.optimizers.AdamW(0.01)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return regression(optimizer=optimizer)

    assert_like_fit(make, SPLIT, seed=0)
