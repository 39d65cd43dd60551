"""Embeddings a row at a time. The oracles are Keras, and the same run with whole tables."""

import math
from unittest.mock import patch

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from distkeras import SimulatedCluster, trainers
from distkeras.driver import tables
from distkeras.errors import DataError
from distkeras.trainers import AllReduce
from tests.support import assert_same_weights, distance, frame, on_tensorflow, slow_except, tf

ROWS, IDS, WIDTH = 50, 9000, 8
FREE = SimulatedCluster(latency=0, bandwidth=math.inf, jitter=0, speeds=[1, 0.83, 1.27])  # fixes the order of commits


def ratings(rows=ROWS, ids=IDS):
    """Users that seldom repeat, and three items each that mostly do. An id below zero counts from the end."""
    chance = np.random.default_rng(0)
    x = {"user": chance.integers(-5, ids, rows), "items": chance.integers(0, 5, (rows, 3))}
    x["user"][::7] = 3
    return x, chance.integers(0, 2, rows).astype("float32")


def recommender(optimizer, ids=IDS, items=IDS, head=True, **options):
    keras.utils.set_random_seed(0)
    inputs = {
        "user": keras.Input((), dtype="int32", name="user"),
        "items": keras.Input((3,), dtype="int32", name="items"),
    }
    user = layers.Embedding(ids, WIDTH, name="users", **options)(inputs["user"])
    item = layers.GlobalAveragePooling1D()(layers.Embedding(items, WIDTH, mask_zero=True)(inputs["items"]) * 9)
    output = layers.Dense(1)(layers.Concatenate()([user * item, user])) if head else layers.Dot(1)([user, item])
    model = keras.Model(inputs, output)
    model.compile(optimizer, "mse")
    return model


def dense_notes(trainer):
    return trainer.history.events.query("kind == 'dense'")["detail"].tolist()


def assert_same_state(model, expected):
    assert_same_weights(model, expected)
    for variable, wanted in zip(model.optimizer.variables, expected.optimizer.variables, strict=True):
        np.testing.assert_allclose(variable.numpy(), wanted.numpy(), atol=1e-5, rtol=1e-4, err_msg=wanted.path)


@pytest.mark.contract
def test_allreduce_with_tables_is_fit():
    """The last step leaves two workers without rows."""
    (x, y), model = ratings(49), recommender(optimizers.Adagrad(0.3))
    trainer = AllReduce(model, num_workers=3, batch_size=4, num_epoch=2, validation_every=24, verbose=0)
    trained = trainer.simulate((x, y), validation=(x, y), shuffle=False)
    logs = model.fit(x, y, 12, 2, shuffle=False, validation_data=(x, y), verbose=0).history
    assert_same_state(trained, model)
    np.testing.assert_allclose(trainer.history.epochs["val_loss"], logs["val_loss"], rtol=1e-5)


def test_on_spark_a_worker_sends_what_it_touches(spark):
    (x, y), model = ratings(), recommender(optimizers.Adagrad(0.3))
    rows, options = frame(spark, label=y, **x), {"num_workers": 2, "batch_size": 5, "verbose": 0}
    options["features_col"] = {"user": "user", "items": "items"}
    together, apart = AllReduce(model, **options), trainers.DOWNPOUR(model, **options)
    trained, committed = together.train(rows, shuffle=False), apart.train(rows)
    before = model.get_layer("users").get_weights()[0]
    moved = (committed.get_layer("users").get_weights()[0] != before).any(axis=1)
    assert set(np.flatnonzero(moved)) == set(x["user"] % IDS)
    model.fit(x, y, 10, shuffle=False, verbose=0)
    assert_same_state(trained, model)
    for trainer in (together, apart):
        assert trainer.history.workers["bytes_out"].sum() < 3 * ROWS * 4 * WIDTH * 4


def lazily_fitted(model, x, y, batch):
    """Keras's step, after which every row that was not looked up is put back, with its state."""
    model.optimizer.build(model.trainable_weights)
    tables = [layer.embeddings for layer in model.layers if isinstance(layer, layers.Embedding)]
    for first in range(0, len(y), batch):
        part = {name: ids[first : first + batch] for name, ids in x.items()}
        kept = [
            (variable, variable.numpy(), part["user" if table.shape[0] == 20 else "items"] % table.shape[0])
            for table in tables
            for variable in (table, *model.optimizer.variables)
            if variable.shape == table.shape
        ]
        model.train_on_batch(part, y[first : first + batch])
        for variable, before, ids in kept:
            before[ids] = variable.numpy()[ids]
            variable.assign(before)
    return model


OPTIMIZERS = {
    "AdamW": lambda: optimizers.AdamW(0.01, weight_decay=0.5),
    "Adamax": lambda: optimizers.Adamax(0.01),
    "Lion": lambda: optimizers.Lion(0.01),
    "SGD": lambda: optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "AMSGrad": lambda: optimizers.Adam(0.01, amsgrad=True),
    "Nadam": lambda: optimizers.Nadam(0.01),
    "RMSprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-3),
    "Adadelta": lambda: optimizers.Adadelta(1.0),
    "Ftrl": lambda: optimizers.Ftrl(0.1, l2_shrinkage_regularization_strength=0.1),
}
WHOLE = OPTIMIZERS | {
    "Adagrad": lambda: optimizers.Adagrad(0.3),
    "Lamb": lambda: optimizers.Lamb(0.01),
    "Adafactor": lambda: optimizers.Adafactor(0.01),
    "clipnorm": lambda: optimizers.SGD(0.1, clipnorm=0.01),
    "global_clipnorm": lambda: optimizers.Adam(0.01, global_clipnorm=0.01),
    "clipvalue": lambda: optimizers.Adamax(0.01, clipvalue=0.01),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01)),
    "accumulation": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2),
}


@pytest.mark.parametrize("name", slow_except(OPTIMIZERS, "AdamW"))
def test_sparse_updates_are_keras_on_the_rows_that_were_looked_up(name):
    (x, y), model = ratings(ids=20), recommender(OPTIMIZERS[name](), ids=20, items=6)
    trainer = AllReduce(model, num_workers=2, batch_size=5, sparse_updates=True, verbose=0)
    assert_same_state(trainer.simulate((x, y), shuffle=False), lazily_fitted(model, x, y, 10))


@on_tensorflow
@pytest.mark.parametrize("name", slow_except(WHOLE, "Adagrad"))
def test_a_small_table_travels_as_sums_and_a_long_one_as_rows(name):
    (x, y), model = ratings(64, ids=500), recommender(WHOLE[name](), ids=500, items=5)
    trainer = AllReduce(model, num_workers=4, batch_size=8, verbose=0)
    trained = trainer.simulate((x, y), shuffle=False)
    model.fit(x, y, 32, shuffle=False, verbose=0)
    assert_same_state(trained, model)
    small, listed, head = 2 * 2 * 5 * WIDTH * 4, 3 * 8 * (WIDTH + 1) * 4, 2 * 17 * 4
    is_cheap = trainer.history.workers["bytes_out"].max() / 2 < 2 * small + listed + 2 * head
    assert is_cheap == (name != "clipvalue"), "which clips each look-up, so that no sums will do"


WINDOWED = {
    "SingleTrainer": {"num_workers": 1},
    "AveragingTrainer": {"communication_window": 3},
    "DiLoCo": {},
    "DOWNPOUR": {"adagrad_rate": 0.1, "warmup_steps": 2},
    "AGN": {},
    "ADAG": {},
    "DynSGD": {},
    "AEASGD": {},
}


@pytest.mark.parametrize("name", slow_except(WINDOWED, "AveragingTrainer", "ADAG"))
def test_rows_alone_give_what_whole_tables_do(name):
    """With several workers only SGD can: each has its own optimizer state for a whole table, and not for rows."""

    def run():
        options = {"num_workers": 3, "batch_size": 2, "num_epoch": 2, "seed": 0, "verbose": 0, **WINDOWED[name]}
        optimizer = optimizers.Adagrad(0.3) if name == "SingleTrainer" else optimizers.SGD(0.1)
        trainer = getattr(trainers, name)(recommender(optimizer, head=name != "AGN"), **options)
        is_in_step = name in ("SingleTrainer", "AveragingTrainer", "DiLoCo")  # others pause to validate on rows
        return trainer, trainer.simulate(ratings(), validation=ratings() if is_in_step else None, cluster=FREE)

    trainer, trained = run()
    with patch.object(tables, "_ROW_WISE_FROM", math.inf):
        whole, expected = run()
    assert_same_weights(trained, expected)
    assert distance(trained, trainer.keras_model) > 0.01
    if name not in ("SingleTrainer", "DiLoCo", "AEASGD"):
        assert trainer.history.workers["bytes_out"].sum() < whole.history.workers["bytes_out"].sum() / 100


@pytest.mark.parametrize(("name", "window"), slow_except([("AveragingTrainer", 130), ("DOWNPOUR", 3)], ("DOWNPOUR", 3)))
def test_one_worker_is_fit_past_a_chunk_and_with_overlap(name, window):
    (x, y), model = ratings(140), recommender(optimizers.SGD(0.05), head=False)
    options = {"num_workers": 1, "batch_size": 1, "communication_window": window, "overlap": name == "DOWNPOUR"}
    trained = getattr(trainers, name)(model, verbose=0, **options).simulate((x, y), shuffle=False)
    model.fit(x, y, 1, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


class Odd(keras.Model):
    """Looks its table up in some way."""

    def __init__(self, way, **options):
        super().__init__()
        self.way, self.table = way, layers.Embedding(2**17, WIDTH, name="odd", **options)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, ids):
        return ops.sum(self.way(self, ops.cast(ids, "int32")), axis=-1)


def plain(model, ids):
    return model.table(ids)


REASONS = {
    "Adam also moves": (plain, {}, {"worker_optimizer": "adam"}),
    "as a whole": (lambda m, ids: m.table(ids) + ops.stop_gradient(ops.mean(m.table.embeddings)), {}, {}),
    "on chance": (lambda m, ids: m.table(ids + keras.random.randint((), 0, 9, seed=m.seeds)), {}, {}),
    "on weights": (lambda m, ids: m.table(ops.argmax(m.table(ids), axis=-1)), {}, {}),
    "branch": (lambda m, ids: tf.cond(ops.sum(ids) > 1, lambda: m.table(ids), lambda: m.table(ids + 1)), {}, {}),
    "regularizer": (plain, {"embeddings_regularizer": "l2"}, {}),
    "constraint": (plain, {"embeddings_constraint": "non_neg"}, {}),
    "`clipnorm`": (plain, {}, {"worker_optimizer": optimizers.SGD(clipnorm=1), "sparse_updates": True}),
    "the rule Forecast": (plain, {}, {"kind": trainers.Forecast}),
    "momentum also": (plain, {}, {"kind": trainers.EAMSGD}),
}


@on_tensorflow
@pytest.mark.parametrize("reason", slow_except(REASONS, "Adam also moves", "as a whole", "on weights"))
def test_a_dense_run_says_why_and_what_it_costs(reason):
    way, of_layer, options = REASONS[reason]
    options = {"worker_optimizer": "sgd", "loss": "mse", "num_workers": 1, "verbose": 0, **options}
    trainer = options.pop("kind", AllReduce)(Odd(way, **of_layer), **options)
    trainer.simulate((np.arange(4)[:, None], np.ones((4, 1))))
    (note,) = dense_notes(trainer)
    assert reason in note
    assert "4.19 MB of embedding 'odd'" in note


def test_an_id_outside_its_table_is_named():
    x, y = ratings()
    x["user"][-1] = IDS + 7
    with pytest.raises(DataError, match=f"'users' is given the id {IDS + 7}, but has {IDS} rows"):
        AllReduce(recommender("sgd"), num_workers=1, verbose=0).simulate((x, y))
