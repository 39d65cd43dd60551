"""AllReduce equals `fit` in weights and history, and takes the fastest way that does."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import distkeras
from distkeras import Trainer
from distkeras.errors import ModelError
from tests.proof.oracle import (
    COLLECTIVES,
    IDS,
    SPLIT,
    WHOLE,
    X,
    Y,
    assert_like_fit,
    clipped_to,
    regression,
    seeded,
    squared_error,
    stepping,
)
from tests.support import BACKEND, distance, on_tensorflow, run_python, slow_except, tf

pytestmark = [pytest.mark.contract, pytest.mark.beyond_core]
SPARSE_COLLECTIVES = COLLECTIVES if BACKEND == "tensorflow" else SPLIT  # only there is a gradient ever sparse


class Applying(layers.Layer):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def call(self, x):
        return self.function(x)


class Adding(Applying):
    def call(self, x):
        self.add_loss(self.function(x))
        return x


def centred(x):
    return x - ops.mean(x, axis=0)


def gathered(x):
    """It depends on the order of the combined batch too."""
    everyone = distkeras.all_gather(x)
    return x * everyone[0] - ops.mean(everyone**2, axis=0)


def in_batch_negatives(y, p):
    return ops.logsumexp(p @ ops.transpose(y), axis=1) - ops.sum(p * y, axis=1)


def overlap(y, p):
    return 2 * ops.sum(ops.abs(y * p)) / (ops.sum(y**2) + ops.sum(p**2))


CASES = {
    "in-batch negatives": (COLLECTIVES, lambda: regression(loss=in_batch_negatives)),
    "a metric of the whole batch": (COLLECTIVES, lambda: regression(metrics=[overlap, "mae"])),
    "a summed loss": (SPLIT, lambda: regression(loss=keras.losses.MeanAbsoluteError("sum"))),
    "an added sum": (SPLIT, lambda: regression(Adding(lambda x: 0.02 * ops.sum(x**2)))),
    "an added value for each row": (SPLIT, lambda: regression(Adding(lambda x: 0.1 * ops.mean(x**2, axis=1)))),
    "all_gather in a layer": (COLLECTIVES, lambda: regression(Applying(gathered))),
    "all_gather in an added loss": (
        COLLECTIVES,
        lambda: regression(Adding(lambda x: ops.sum(ops.mean(distkeras.all_gather(x), axis=0) ** 2))),
    ),
    "all_gather in a loss that is gathered anyway": (
        COLLECTIVES,
        lambda: regression(loss=lambda y, p: 1 - overlap(*distkeras.all_gather([y, p]))),
    ),
    "a small BatchNormalization": (COLLECTIVES, lambda: regression(layers.BatchNormalization(epsilon=0.1))),
    "XLA": (SPLIT, lambda: regression(optimizer=keras.optimizers.Adam(0.01), jit_compile=BACKEND != "torch")),
    "eager code that gathers": (COLLECTIVES, lambda: regression(Applying(gathered), run_eagerly=True)),
}


@pytest.mark.parametrize(
    "name", slow_except(CASES, "a metric of the whole batch", "an added sum", "all_gather in a layer")
)
def test_it_stays_split(name):
    way, make = CASES[name]
    assert_like_fit(make, way)


class Gated(layers.Layer):
    """At first it changes nothing."""

    def build(self, shape):
        self.gate = self.add_weight((), "zeros")

    def call(self, x):
        return x + self.gate * centred(x)


class Spread(layers.Layer):
    def build(self, shape):
        self.spread = self.add_weight(shape[1:], "zeros", trainable=False, name="spread")

    def call(self, x, training=False):
        if training:
            self.spread.assign(ops.std(x, axis=0))
        return x


WHOLE_CASES = {
    "a layer across rows": ("layer 'odd', or an operation", lambda: Applying(centred, name="odd")),
    "behind a gate of zeros": ("layer 'odd', or an operation", lambda: Gated(name="odd")),
    "a small added loss across rows": (
        "the loss that layer 'odd' adds is neither",
        lambda: Adding(lambda x: 1e-6 * ops.sum(ops.mean(x, axis=0) ** 2), name="odd"),
    ),
    "an added loss that is 0 at first": (
        "the loss that layer 'odd' adds is 0 on the first rows",
        lambda: Adding(lambda x: ops.sum(ops.relu(x - 2)), name="odd"),
    ),
    "a write of no known kind": ("writes '.*spread' in a way that is no mean", Spread),
}


@pytest.mark.parametrize("name", slow_except(WHOLE_CASES, "behind a gate of zeros", "a write of no known kind"))
def test_it_is_taken_whole_and_the_warning_names_the_cause(name):
    warning, layer = WHOLE_CASES[name]
    assert_like_fit(lambda: regression(layer(), metrics=[overlap]), WHOLE, warning=warning)


@pytest.mark.slow
@on_tensorflow
def test_a_model_that_fails_on_a_part_of_its_batch_is_taken_whole():
    def in_pairs(x):
        return ops.reshape(ops.flip(ops.reshape(x, (-1, 2, 4)), 1), (-1, 4))

    assert_like_fit(
        lambda: regression(layers.Lambda(in_pairs)), WHOLE, warning="a step on a part of a batch raised .*reshape"
    )


@pytest.mark.slow
def test_a_write_that_is_nearly_a_mean_on_large_batches_is_not_taken_for_one():
    x = np.random.default_rng(0).normal(size=(256, 6)).astype("float32")
    with pytest.warns(UserWarning, match="writes '.*spread' in a way that is no mean"):
        Trainer(regression(Spread()), num_workers=8, batch_size=32).simulate((x, x[:, :2]))


def test_all_gather_changes_nothing_outside_a_run():
    x = ops.ones((2, 3))
    assert distkeras.all_gather(x) is x


def test_batch_normalization_with_sixteen_values_stays_with_its_worker():
    trainer = Trainer(regression(layers.BatchNormalization()), num_workers=2, batch_size=16, verbose=0)
    trainer.simulate((X, Y))
    assert trainer.history.settings["way"] == SPLIT


class WithPositions(layers.Layer):
    def __init__(self, shares_table):
        super().__init__()
        self.tokens = layers.Embedding(9, 4)
        self.positions = self.tokens if shares_table else layers.Embedding(4, 4)

    def call(self, ids):
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))


class RelativeBias(layers.Layer):
    def build(self, shape):
        self.bias = self.add_weight((7, 1), "random_normal")

    def call(self, x):
        return x + ops.take(self.bias, np.arange(4)[:, None] - np.arange(4) + 3, axis=0)[..., 0]


LOOK_UPS = {
    "positions": lambda: [WithPositions(False)],
    "positions in the tokens' table": lambda: [WithPositions(True)],
    "relative positions, by take": lambda: [layers.Embedding(9, 4), RelativeBias()],
}


@pytest.mark.parametrize("name", slow_except(LOOK_UPS, "positions in the tokens' table"))
def test_look_ups_that_belong_to_the_batch_are_added_up_before_adam_squares_them(name):
    def make():
        first = [keras.Input((4,), dtype="int32"), *LOOK_UPS[name](), layers.Flatten()]
        return regression(first=first, optimizer=keras.optimizers.Adam(0.01))

    assert_like_fit(make, SPARSE_COLLECTIVES, IDS)


class Retrieval(keras.Model):
    """One table serves the queries, which are a worker's own, and the candidates, which are the whole batch's."""

    def __init__(self, ids):
        super().__init__()
        self.items = layers.Embedding(ids, 4, keras.initializers.RandomNormal(0, 0.5, seed=1))
        self.items.build()
        self.built = True

    def call(self, history):
        return ops.mean(self.items(history), axis=1)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(in_batch_negatives(self.items(ops.reshape(y, [-1])), y_pred))


@pytest.mark.parametrize("ids", slow_except([9, 20_000], 20_000))
def test_a_compute_loss_with_in_batch_negatives_stays_split_also_with_a_table(ids):
    def make():
        model = Retrieval(ids)
        model.compile(keras.optimizers.Adagrad(0.3))
        return model

    assert_like_fit(make, COLLECTIVES, IDS[:, :3], IDS[:, 3])


def own(loss=squared_error, change=lambda gradients: gradients, **options):
    return lambda: regression(kind=stepping(loss, change), loss=None, **options)


def contrast(y, p):
    return ops.mean(in_batch_negatives(*distkeras.all_gather([y, p])))


@pytest.mark.parametrize(
    ("way", "loss"),
    [
        pytest.param(SPLIT, lambda y, p: ops.sum((y - p) ** 2) / 20, marks=pytest.mark.slow, id="a sum"),
        pytest.param(COLLECTIVES, contrast, id="all_gather"),
    ],
)
def test_a_step_of_ones_own_stays_split(way, loss):
    assert_like_fit(own(loss, optimizer=None), way, logs=False)


@pytest.mark.parametrize("most", slow_except([0.2, 100.0], 100.0))
def test_clipping_inside_a_step_is_found_even_if_the_first_steps_do_not_reach_it(most):
    warning = r"`train_step` of Stepping \(line \d+ of oracle.py\) gives .* Clip in the optimizer"
    assert_like_fit(own(change=clipped_to(most)), WHOLE, warning=warning, logs=False)


@pytest.mark.slow
@on_tensorflow
def test_a_random_step_is_judged_too():
    def noisy_sum(y, p):
        return ops.sum((y - p + 1e-7 * tf.random.normal(tf.shape(p))) ** 2) / 20

    assert_like_fit(own(noisy_sum), SPLIT, logs=False)


def test_a_step_of_ones_own_is_sliced_and_compressed():
    def run(**options):
        keras.utils.set_random_seed(3)
        model = own(first=[keras.Input((6,)), layers.Dense(400, "tanh")], optimizer=keras.optimizers.SGD(0.01, 0.5))()
        trainer = Trainer(model, num_workers=2, batch_size=4, verbose=0, **options)
        return model, trainer.simulate((X, Y), shuffle=False), trainer.history.workers["bytes_out"].sum()

    (first, exact, all_bytes), (_, rounded, fewer) = run(), run(compression="bfloat16")
    assert fewer < 0.55 * all_bytes
    assert 0 < distance(rounded, exact) < 0.01 * distance(first, exact)
    assert np.any(exact.optimizer.variables[-2].numpy())  # the slices of the momentum have come back


@on_tensorflow
def test_a_step_of_ones_own_moves_only_the_rows_of_a_table():
    def make():
        first = [keras.Input((4,), dtype="int32"), layers.Embedding(20_000, 4), layers.Flatten()]
        return own(first=first, optimizer=keras.optimizers.Adagrad(0.1))()

    trainer = assert_like_fit(make, SPLIT, IDS, logs=False)
    assert trainer.history.workers["bytes_out"].sum() < 20_000 * 4 * 4 / 5


@pytest.mark.slow
@on_tensorflow
def test_a_model_that_hard_codes_the_combined_batch_is_taken_whole():
    def make():
        return regression(layers.Lambda(lambda x: ops.stack(ops.unstack(x)), output_shape=(4,)))

    expected = seeded(make)
    expected.fit(X[:24], Y[:24], batch_size=8, shuffle=False, verbose=0)
    with pytest.warns(UserWarning, match="takes only batches of 8 rows"):
        trained = Trainer(seeded(make), num_workers=3, global_batch_size=8).simulate((X[:24], Y[:24]), shuffle=False)
    assert distance(trained, expected) < 1e-5


@on_tensorflow
def test_rows_that_decide_on_an_optimizer_only_later_stop_the_run_with_the_cause():
    class Choosy(keras.Sequential):
        def train_step(self, data):
            skips = self.optimizer.iterations == 2 and data[0][0, 0] > 0
            return self.test_step(data) if skips else super().train_step(data)

    x = np.abs(X) * np.resize([1, -1], len(X))[:, None]
    with pytest.raises(ModelError, match="on some workers and not on others"):
        Trainer(regression(kind=Choosy, run_eagerly=True), num_workers=2, batch_size=4).simulate((x, Y), shuffle=False)


@pytest.mark.slow
def test_a_write_that_eager_code_makes_only_later_is_refused():
    class Late(layers.Layer):
        def build(self, shape):
            self.peak = self.add_weight((), "ones", trainable=False, name="peak")
            self.steps = 0

        def call(self, x, training=False):
            self.steps += bool(training)
            if self.steps > 8:
                self.peak.assign(ops.max(x))
            return x

        def compute_output_shape(self, shape):
            return shape

    model = regression(first=[keras.Input((6,)), Late(), layers.Dense(4, "tanh")], run_eagerly=True)
    with pytest.raises(ModelError, match=r"has written '.*peak' from one worker's rows"):
        Trainer(model, num_workers=2, batch_size=1).simulate((X, Y), shuffle=False)


class Routed(layers.Layer):
    """Only the rows whose first feature is large go through the expert."""

    def __init__(self):
        super().__init__()
        self.expert = layers.Dense(6)

    def build(self, shape):
        self.expert.build(shape)

    def call(self, x):
        chosen = x[:, :1] > 0
        return ops.where(chosen, self.expert(x), x) if ops.any(chosen) else x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.backend("torch")
@pytest.mark.parametrize("clipnorm", [None, 5.0], ids=["sliced", "not sliced"])
def test_a_weight_without_a_gradient_is_left_alone_in_that_step(clipnorm):
    def make():
        optimizer = keras.optimizers.AdamW(0.02, weight_decay=0.1, global_clipnorm=clipnorm)
        return regression(first=[keras.Input((6,)), Routed()], optimizer=optimizer)

    x, y = np.vstack([X, X, X])[:64].copy(), np.vstack([Y, Y, Y])[:64]
    x[:, 0] = np.abs(x[:, 0]) * np.where((np.arange(64) < 40) | (np.arange(64) == 57), 1, -1)
    assert_like_fit(make, SPLIT, x, y)


@pytest.mark.backend("torch")
def test_an_optimizer_that_a_count_in_python_applies_now_and_then_is_shared():
    class Alternating(keras.Sequential):
        count = 0

        def compile(self, *_):
            super().compile()
            self.count, self.often, self.seldom = 0, keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1, 0.5)

        def train_step(self, data):
            self.zero_grad()
            self.count += 1
            (loss := squared_error(data[1], self(data[0]))).backward()
            optimizer, layer = (self.often, self.layers[0]) if self.count % 3 else (self.seldom, self.layers[1])
            optimizer.apply([weight.value.grad for weight in layer.weights], layer.weights)
            return {"loss": loss}

    assert_like_fit(lambda: regression(kind=Alternating), SPLIT, logs=False)


def test_a_limit_on_the_count_of_rows_is_reached():
    def capped(x):
        return x * ops.cast(ops.cumsum(ops.ones_like(x), axis=0) <= 6, x.dtype)

    assert_like_fit(lambda: regression(Applying(capped, name="odd")), WHOLE, warning="layer 'odd'", logs=False)


def test_rare_rows_beyond_the_first_are_tried():
    def over_the_positives(y, p):
        return ops.sum((y - p) ** 2, axis=1) / ops.maximum(ops.sum(ops.cast(y > 5, "float32")), 1)

    x, y = np.vstack([X, X, X]), np.vstack([Y, Y, Y])
    y[[57, 58, 70]] = 6
    assert_like_fit(lambda: regression(loss=over_the_positives), COLLECTIVES, x, y, logs=False)


@pytest.mark.slow
@on_tensorflow
def test_a_term_across_rows_that_begins_after_a_warm_up_is_found():
    def make():
        def loss(y, p):
            return squared_error(y, p) + ops.cast(optimizer.iterations > 5, "float32") * ops.sum(ops.mean(p, 0) ** 2)

        optimizer = keras.optimizers.SGD(0.1)
        return own(loss, optimizer=optimizer)()

    assert_like_fit(make, WHOLE, warning="neither a mean nor a sum", logs=False)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_hides_no_small_mismatch(policy):
    def loss(y, p):
        return squared_error(y, p) + 0.01 * ops.sum(ops.mean(p, 0) ** 2)

    def make():
        return own(loss, first=[keras.Input((6,)), layers.Dense(4, "tanh", dtype=policy)])()

    assert_like_fit(make, WHOLE, warning="neither a mean nor a sum", tolerance=1e-3, logs=False)


@pytest.mark.backend("torch")
def test_pytorchs_own_draws_are_fixed_for_the_proof():
    import torch

    def sampled(x):
        return torch.distributions.Normal(x, 1e-7 * ops.ones_like(x)).rsample() if x.device.type != "meta" else x

    assert_like_fit(lambda: regression(Applying(sampled)), SPLIT)


@pytest.mark.slow
def test_a_summed_step_stays_split_with_gradients_between_workers():
    def make():
        kind = stepping(lambda y, p: ops.sum((y - p) ** 2) / 20)
        return regression(layers.BatchNormalization(epsilon=0.1), kind=kind, loss=None)

    assert_like_fit(make, COLLECTIVES, logs=False)


@pytest.mark.backend("torch")
def test_gradients_that_pytorch_keeps_for_a_later_step_are_found():
    class Accumulating(keras.Sequential):
        def train_step(self, data):
            (loss := squared_error(data[1], self(data[0]))).backward()
            self.count += 1
            if self.count % 3 == 0:
                self.optimizer.apply([weight.value.grad for weight in self.weights], self.weights)
                self.zero_grad()
            return {"loss": loss}

    def make():
        model = regression(kind=Accumulating, loss=None)
        model.count = 0
        return model

    assert_like_fit(make, WHOLE, warning="neither a mean nor a sum", logs=False)


@pytest.mark.slow
@pytest.mark.backend("jax")
def test_the_proof_of_a_wide_model_ends_on_a_single_thread(tmp_path):
    code = """
        import keras, numpy as np
        from distkeras import Trainer

        model = keras.Sequential([keras.Input((784,)), *map(keras.layers.Dense, (256, 128, 1))])
        model.compile("adam", "mse")
        trainer = Trainer(model, num_workers=2, batch_size=64, verbose=0)
        trainer.simulate((np.random.default_rng(0).random((256, 784)), np.zeros(256)))
        print(trainer.history.settings["way"])
    """
    assert run_python(code, cwd=tmp_path, timeout=120, PJRT_NPROC="1").split() == [SPLIT]
