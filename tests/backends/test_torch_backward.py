"""On PyTorch, hooks send buckets during the backward pass wherever that gives the bits of sending them after it."""

import re
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import backends
from distkeras.backends.common.split import buckets
from distkeras.errors import ModelError
from distkeras.trainers import AllReduce
from distkeras.workers.collectives import StepCollectives
from tests.support import blobs, classifier, slow_except

pytestmark = [pytest.mark.contract, pytest.mark.backend("torch")]


class Block(layers.Layer):
    """Two dense layers, used as `way` says. After the trials before a run, `is_odd` depends on a worker's rows."""

    def __init__(self, way):
        super().__init__()
        self.way, self.calls = way, 0
        self.first, self.second = layers.Dense(12, "tanh"), layers.Dense(12, "tanh")

    def build(self, shape):
        self.first.build(shape)
        self.second.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if x.is_meta or not x.requires_grad:
            return self.second(self.first(x))
        self.calls += 1
        return self.way(self, x, self.calls > 4 and bool(x[0, 0] * 1000 % 1 < 0.6))


def plain(block, x, is_odd):
    return block.second(block.first(x))


def used_twice(block, x, is_odd):
    return block.second(block.first(block.second(x)))


def tied(block, x, is_odd):
    return plain(block, x @ block.second.kernel.value.T, is_odd)


def sometimes_idle(block, x, is_odd):
    return block.first(x) if is_odd else plain(block, x, is_odd)


def sometimes_reversed(block, x, is_odd):
    return block.first(block.second(x)) if is_odd else plain(block, x, is_odd)


def hooked(block, x, is_odd):
    block.second.kernel.value.register_hook(lambda gradient: gradient * 0.9)
    return plain(block, x, is_odd)


def rematerialized(block, x, is_odd):
    return keras.remat(block.second)(keras.remat(block.first)(block.second(x)))


def reentrant(block, x, is_odd=True):
    from torch.utils.checkpoint import checkpoint

    return block.second(block.first(checkpoint(block.second, x, use_reentrant=True) if is_odd else block.second(x)))


def always_reentrant(block, x, is_odd):
    return reentrant(block, x)


def compiled(block, x, is_odd):
    import torch

    return block.second(torch.compile(torch.matmul, backend="aot_eager")(block.first(x), block.second.kernel.value))


def halve_later_gradient(block, _):
    block.second.kernel.value.grad.mul_(0.5)


def hooked_across_weights(block, x, is_odd):
    block.first.kernel.value.register_post_accumulate_grad_hook(partial(halve_later_gradient, block))
    return plain(block, x, is_odd)


def changed_from_afar(block, x, is_odd):
    if is_odd:
        x.register_hook(partial(halve_later_gradient, block))
    return plain(block, x, is_odd)


def trained(way, policy="float32", scales=False):
    def hidden():
        return [layers.Dense(12, dtype=policy), layers.Dense(12), Block(way), layers.Dense(20, dtype=policy)]

    adam = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9))
    model = classifier(keras.optimizers.LossScaleOptimizer(adam) if scales else adam, hidden)
    trainer = AllReduce(model, num_workers=3, batch_size=4, num_epoch=3, seed=0, verbose=0)
    model = trainer.simulate(blobs())
    assert trainer.history.settings["way"] == "split"
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


@pytest.fixture
def events(monkeypatch):
    """A letter for each event: a backward pass *b*egins, a bucket is *s*ent, the *l*ast gradient exists.

    A pass that will leave a weight without a gradient is a capital B.
    """
    found, engine, send = [], backends.load().engine, StepCollectives.send_gradient

    def beginning(begin, loss, variables):
        hook = variables[0].value.register_hook(lambda _: found.append("l") or hook.remove())
        backward = begin(loss, variables)
        found.append("B" if backward and not all(backward.reached) else "b")
        return backward

    monkeypatch.setattr(buckets, "SMALLEST", 50)
    monkeypatch.setattr(buckets, "SMALLEST_SLICE", 1)
    monkeypatch.setattr(engine, "backward_pass", partial(beginning, engine.backward_pass))
    monkeypatch.setattr(StepCollectives, "send_gradient", lambda *given: found.append("s") or send(*given))
    return found


CASES = {  # the way, its options, and whether a step's first bucket leaves before its last gradient exists
    "plain": (plain, {}, {True}),
    "used twice": (used_twice, {}, {True}),
    "tied": (tied, {}, {True}),
    "idle on some workers or on all": (sometimes_idle, {}, {True}),
    "in another order on some workers": (sometimes_reversed, {}, {True}),
    "a hook": (hooked, {}, {True}),
    "remat": (rematerialized, {}, {True}),
    "bfloat16": (plain, {"policy": "mixed_bfloat16"}, {True}),
    "sometimes reentrant": (reentrant, {}, {True, False}),
    "reentrant": (always_reentrant, {}, {False}),
    "torch.compile": (compiled, {}, {False}),
    "a hook that changes another gradient": (hooked_across_weights, {}, {False}),
    "loss scaling": (plain, {"policy": "mixed_float16", "scales": True}, set()),
}


@pytest.mark.parametrize("case", slow_except(CASES, "idle on some workers or on all"))
def test_buckets_leave_early_where_that_changes_no_bit(events, monkeypatch, case):
    way, options, is_early = CASES[case]
    found = trained(way, **options)
    steps = re.findall("[bB][bBl]*s[ls]*", "".join(events))
    assert {step.index("s") < step.index("l") for step in steps} == is_early
    assert way is not sometimes_idle or {step.count("B") for step in steps} >= {0, 2, 3}

    monkeypatch.setattr(backends.load().engine, "backward_pass", None)
    for ours, theirs in zip(found, trained(way, **options), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
def test_a_gradient_that_changes_after_it_has_left_is_an_error(events):
    with pytest.raises(ModelError, match=r"shape \(12, 12\) was changed after"):
        trained(changed_from_afar)
