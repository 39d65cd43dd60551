"""Gradients that leave in buckets during the backward pass, and steps that share a compiled call."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, optimizers

from distkeras.backends.common.split import buckets
from distkeras.trainers import AllReduce
from distkeras.workers.collectives import StepCollectives
from tests.proof.oracle import SPLIT, assert_like_fit, regression, squared_error
from tests.support import BACKEND, blobs, classifier, frame, on_tensorflow, slow_except, tf
from tests.zoo import test_zoo as zoo


@pytest.fixture
def in_buckets(monkeypatch):
    """Call it, and a tiny model has several buckets. Returns the numbers of those that worker 0 sends."""

    def cut_finely(smallest=100):
        sent, send = [], StepCollectives.send_gradient

        def noting(peers, bucket, gradient):
            sent.extend([] if peers.rank else [bucket.number])
            send(peers, bucket, gradient)

        monkeypatch.setattr(buckets, "SMALLEST", smallest)
        monkeypatch.setattr(buckets, "SMALLEST_SLICE", 1)
        monkeypatch.setattr(StepCollectives, "send_gradient", noting)
        return sent

    return cut_finely


def deep():
    return [layers.Dense(width, "tanh") for width in (9, 13, 7, 17, 5)]


def trained(optimizer, hidden=deep, compiled=None, **options):
    model = classifier(optimizer(), hidden, **compiled or {})
    options = {"num_workers": 3, "batch_size": 8, "num_epoch": 2, "seed": 0, "verbose": 0} | options
    return AllReduce(model, **options).simulate(blobs())


def assert_same_bits(model, other):
    for ours, theirs in zip(*([*each.weights, *each.optimizer.variables] for each in (model, other)), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), ours.path)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([0, 10, 3000, 2**17, 2**18, 2**21]), min_size=1, max_size=60), st.integers(2, 70))
def test_each_bucket_is_sent_once_when_it_is_complete_and_stepped_once_after_that(sizes, workers):
    places = buckets.cut(sizes, workers)
    assert sorted(place for bucket in places for place in bucket) == list(range(len(sizes)))
    sent, stepped, stages = [], [], buckets.stages(sizes, places)
    for stage in stages:
        assert all(min(places[number]) >= stage.after for number in stage.sends)
        sent += stage.sends
        stepped += stage.steps
        assert set(stepped) <= set(sent)
    assert sent == stepped == list(range(len(places)))
    assert stages[-1].after == 0


def slow(*values, **more):
    return pytest.param(*values, marks=pytest.mark.slow, **more)


def schedule():
    return optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)


def normalized():
    return [layers.Dense(30), layers.SpectralNormalization(layers.Dense(9)), layers.Dense(20)]


def recurrent():
    return [layers.Dense(12), layers.Reshape((3, 4)), layers.LSTM(5), *deep()]


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        pytest.param(lambda: optimizers.Nadam(schedule()), {}, id="state that all weights share"),
        pytest.param(lambda: optimizers.Adam(loss_scale_factor=2.0), {}, id="an optimizer that is not sliced"),
        slow(optimizers.AdamW, {"scale_learning_rate": True}, id="a scaled rate"),
        slow(optimizers.Adam, {"hidden": normalized}, id="a layer that writes its weight"),
        slow(optimizers.Adam, {"hidden": recurrent}, id="a recurrent layer"),
        slow(optimizers.Adagrad, {"compiled": {"jit_compile": True}}, id="jit_compile"),
        slow(optimizers.RMSprop, {"compiled": {"run_eagerly": True}}, id="eagerly"),
        slow(optimizers.Adam, {"num_workers": 7, "batch_size": 3}, id="workers without a slice or without rows"),
    ],
)
def test_buckets_change_no_bit(in_buckets, optimizer, options):
    if BACKEND == "torch" and "jit_compile" in options.get("compiled", ()):
        options = {}  # which would need a C++ compiler
    in_one = trained(optimizer, **options)
    sent = in_buckets()
    assert_same_bits(trained(optimizer, **options), in_one)
    assert max(sent) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"use_ema": True}, {"gradient_accumulation_steps": 2}], ids=str)
def test_an_optimizer_that_writes_all_its_state_at_once_has_one_bucket(in_buckets, option):
    in_one = trained(lambda: optimizers.Adam(**option))
    sent = in_buckets()
    assert_same_bits(trained(lambda: optimizers.Adam(**option)), in_one)
    assert set(sent) == {0}


@pytest.mark.slow
@on_tensorflow
def test_a_schedule_that_keeps_a_variable_is_called_once_a_step(in_buckets):
    class Shrinking(optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.rate = tf.Variable(0.1, trainable=False)

        def __call__(self, step):
            return self.rate.assign(0.9 * self.rate)

    in_one = trained(lambda: optimizers.SGD(Shrinking()))
    sent = in_buckets()
    assert_same_bits(trained(lambda: optimizers.SGD(Shrinking())), in_one)
    assert set(sent) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.PATTERNS)
def test_the_zoo_in_buckets(in_buckets, name):
    in_buckets(1)
    zoo.check(name, zoo.simulate, 2)


@on_tensorflow
def test_the_gradient_of_a_loop_waits_for_no_bucket_that_needs_it(in_buckets):
    sent = in_buckets(1)
    assert_like_fit(lambda: regression(layers.Reshape((2, 2)), layers.SimpleRNN(3)), SPLIT, logs=False, seed=0)
    assert max(sent) >= 2


def in_a_branch(model, gradients):
    tf.cond(model.optimizer.iterations >= 0, lambda: descend(model, gradients), lambda: None)


def in_a_function(model, gradients):
    tf.function(lambda: descend(model, gradients))()


def after_all_gradients(model, gradients):
    with tf.control_dependencies(gradients):
        descend(model, gradients)


def descend(model, gradients):
    model.optimizer.apply(gradients, model.trainable_weights)


@on_tensorflow
@pytest.mark.parametrize("apply", slow_except([in_a_branch, in_a_function, after_all_gradients], in_a_branch))
def test_an_own_step_may_apply_its_optimizer(in_buckets, apply):
    class Stepping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = squared_error(data[1], self(data[0]))
            apply(self, tape.gradient(loss, self.trainable_weights))
            return {"loss": loss}

    def make():
        model = regression(kind=Stepping, optimizer=optimizers.SGD(0.1, momentum=0.5))
        model.optimizer.build(model.trainable_weights)
        return model

    sent = in_buckets(1)
    assert_like_fit(make, SPLIT, logs=False, seed=0)
    assert max(sent) >= 2


@pytest.mark.slow
def test_a_checkpoint_resumes_in_other_buckets(in_buckets, tmp_path):
    whole = trained(optimizers.Adam, num_epoch=3)
    trained(optimizers.Adam, num_epoch=1, checkpoint_dir=tmp_path)
    in_buckets()
    trained(optimizers.Adam, num_epoch=2, checkpoint_dir=tmp_path, resume=True)
    assert_same_bits(trained(optimizers.Adam, num_epoch=3, checkpoint_dir=tmp_path, resume=True), whole)


@pytest.mark.backend("tensorflow")
def test_a_bucket_leaves_before_the_backward_pass_has_ended(in_buckets):
    events = in_buckets()

    @tf.custom_gradient
    def watched(x):
        def note(upstream):
            events.append("first layer")
            return upstream

        return x, lambda upstream: tf.ensure_shape(tf.numpy_function(note, [upstream], x.dtype, False), x.shape)

    class Watched(layers.Layer):
        def call(self, x):
            return WATCH[0](x)

    WATCH[:] = [watched]
    trained(optimizers.Adam, lambda: [layers.Dense(4), Watched(), *deep()], num_workers=2, num_epoch=1, batch_size=25)
    last_step = events[len(events) - events[::-1].index(0) - 1 :]
    assert last_step[:2] == [0, 1]
    assert "first layer" in last_step[2:-1]


WATCH = []


@pytest.mark.contract
@pytest.mark.beyond_core
def test_on_spark_steps_in_one_call_and_buckets_give_the_simulators_bits_and_a_record_of_each_step(spark):
    def wide():
        return [layers.Dense(520, "tanh"), layers.Dense(520, "tanh"), layers.Dense(520, "tanh")]

    x, y = blobs(403)
    real, simulated = (AllReduce(classifier("adam", wide), num_workers=2, batch_size=8, seed=0) for _ in range(2))
    assert len(buckets.cut([weight.numpy().size for weight in real.keras_model.weights], 2)) == 3
    assert_same_bits(real.train(frame(spark, x, y)), simulated.simulate((x, y)))
    for ours, theirs in zip(real._steps.workers, simulated._steps.workers, strict=True):
        np.testing.assert_array_equal(ours.metrics, theirs.metrics)
        assert list(ours.step) == list(range(1, 27))
        assert (np.diff(ours.seconds) > 0).all()
