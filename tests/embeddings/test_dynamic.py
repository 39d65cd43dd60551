"""A DynamicEmbedding from end to end. The oracle is `fit` of an Embedding that is given each id's place."""

import keras
import numpy as np
import pytest

from distkeras.embeddings.ids import as_ids
from distkeras.embeddings.rows import first_values
from distkeras.errors import ModelError
from distkeras.layers import DynamicEmbedding
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.trainers import AllReduce, EnsembleTrainer, SingleTrainer
from tests.support import frame, slow_except

WIDTH, BATCH = 3, 12
INTEGERS = np.array([0, 7, -7, 2**32 + 7, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), *range(100, 112)])
TEXTS = np.array(["", "7", "07", "a", "A", "a ", "é", "漢字", *(f"user-{n}" for n in range(12))], object)
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "nesterov": lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "adam": lambda: keras.optimizers.Adam(0.01),
    "amsgrad": lambda: keras.optimizers.Adam(0.01, amsgrad=True),
    "adamw": lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1),
    "adamax": lambda: keras.optimizers.Adamax(0.01),
    "nadam": lambda: keras.optimizers.Nadam(0.01),
    "adadelta": lambda: keras.optimizers.Adadelta(1.0),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: keras.optimizers.Ftrl(0.1),
    "lion": lambda: keras.optimizers.Lion(0.01),
    "clipnorm": lambda: keras.optimizers.SGD(0.1, clipnorm=0.05),
    "global_clipnorm": lambda: keras.optimizers.Adam(0.01, global_clipnorm=0.05),
    "clipvalue": lambda: keras.optimizers.SGD(0.1, clipvalue=0.01),
    "loss_scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)),
}


def single(table, dtype):
    ids = keras.Input((), dtype=dtype)
    return keras.Model(ids, head(table(ids)))


def shared(table, dtype):
    one, other = keras.Input((), dtype=dtype), keras.Input((), dtype=dtype)
    return keras.Model([one, other], head(keras.layers.Concatenate()([table(one), table(other)])))


def pooled(table, dtype):
    ids = keras.Input((None,), dtype=dtype)
    return keras.Model(ids, head(keras.layers.GlobalAveragePooling1D()(table(ids))))


def head(vectors):
    return keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(stddev=1.0, seed=1))(vectors)


def twins(vocabulary, shape=single, optimizer="adagrad", **options):
    """A model with a DynamicEmbedding, and one with an Embedding that has that layer's first rows."""
    layer = DynamicEmbedding(WIDTH, seed=5, name="table", **options)
    spec = TableSpec("table", 0, RowFormat(WIDTH, "float32"), first_values=layer.first_values(0))
    plain = keras.layers.Embedding(len(vocabulary), WIDTH, mask_zero=layer.mask_zero, name="table")
    models = shape(layer, "string" if vocabulary.dtype == object else "int64"), shape(plain, "int32")
    plain.set_weights([first_values(spec, as_ids(vocabulary))[:, 0]])
    for model in models:
        model.compile(OPTIMIZERS[optimizer](), "mse")
    return models


def drawn(*shape, among=20, seed=0):
    """Places in a vocabulary, and a label for each row."""
    rng = np.random.default_rng(seed)
    return rng.integers(among, size=shape), rng.normal(size=(shape[0], 1)).astype("float32")


def simulated(model, x, y, workers=3, **options):
    trainer = AllReduce(model, num_workers=workers, global_batch_size=BATCH, verbose=0, **options)
    return trainer.simulate((x, y), shuffle=False)


def fit(model, x, y, epochs=1):
    model.fit(x, y, batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0)


def rows_of(model, ids):
    return model.get_layer("table").table.find(as_ids(ids))


def assert_equal(trained, oracle, vocabulary, places):
    """Just the ids at those places have rows, and the rows and all other weights are the oracle's."""
    rows, seen = rows_of(trained, vocabulary), np.unique(places)
    assert np.flatnonzero(rows.made).tolist() == seen.tolist()
    np.testing.assert_allclose(rows.vectors[seen], oracle.get_layer("table").get_weights()[0][seen], atol=1e-5)
    for own, wanted in zip(trained.layers[-1].get_weights(), oracle.layers[-1].get_weights(), strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-5)


@pytest.mark.contract
@pytest.mark.parametrize("kind", slow_except(["integers", "texts"], "texts"))
def test_a_layer_that_two_inputs_share_equals_fit(kind):
    vocabulary, (places, y) = INTEGERS if kind == "integers" else TEXTS, drawn(50, 2, among=18)
    model, oracle = twins(vocabulary, shared)
    trained = simulated(model, list(vocabulary[places.T]), y, workers=2, num_epoch=2)
    fit(oracle, list(places.T), y, epochs=2)
    assert_equal(trained, oracle, vocabulary, places)
    assert rows_of(trained, vocabulary).counts.tolist() == (2 * np.bincount(places.ravel(), minlength=20)).tolist()
    assert model.get_layer("table").table is None


@pytest.mark.contract
@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_with_a_form_for_rows_equals_fit(optimizer):
    """Each batch has every id, so no optimizer would have moved a row that was not looked up."""
    places, y = drawn(4 * BATCH, among=6)
    places.reshape(4, BATCH)[:, ::2] = np.arange(6)
    model, oracle = twins(INTEGERS, optimizer=optimizer)
    trained = simulated(model, INTEGERS[places], y)
    fit(oracle, places, y)
    assert_equal(trained, oracle, INTEGERS, places)


@pytest.mark.parametrize("optimizer", slow_except(["Lamb", "Adafactor"], "Lamb"))
def test_an_optimizer_without_a_form_for_rows_is_refused(optimizer):
    places, y = drawn(BATCH)
    with pytest.raises(ModelError, match=optimizer):
        simulated(twins(INTEGERS)[0], INTEGERS[places], y, worker_optimizer=getattr(keras.optimizers, optimizer)())


@pytest.mark.contract
@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [INTEGERS, TEXTS], ids=["integers", "texts"])
def test_padded_lists_on_spark_equal_fit(spark, vocabulary):
    places, y = drawn(48, 4, among=19)
    places = (places + 1) * (np.arange(4) <= np.arange(48)[:, None] % 4)
    lists = [vocabulary[row[row > 0]].tolist() for row in places]
    model, oracle = twins(vocabulary, pooled, mask_zero=True)
    padding = {"features": vocabulary.tolist()[0]}
    trainer = AllReduce(model, num_workers=2, global_batch_size=BATCH, pad_values=padding, verbose=0)
    trained = trainer.train(frame(spark, lists, y), shuffle=False)
    fit(oracle, places, y)
    assert_equal(trained, oracle, vocabulary, places[places > 0])


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize("between", slow_except(["nothing", "file", "new optimizer"], "nothing"))
def test_a_second_run_grows_the_table_and_goes_on_as_a_second_fit_does(between, tmp_path):
    (first, y), (second, z) = drawn(36, among=10), drawn(36, seed=1)
    model, oracle = twins(INTEGERS)
    monday, options = simulated(model, INTEGERS[first], y, workers=1), {}
    fit(oracle, first, y)
    before = rows_of(monday, INTEGERS)
    if between == "file":
        monday.save(tmp_path / "monday.keras")
        monday = keras.saving.load_model(tmp_path / "monday.keras")
    elif between == "new optimizer":
        options["worker_optimizer"] = OPTIMIZERS["adagrad"]()
        oracle.compile(OPTIMIZERS["adagrad"](), "mse")
    tuesday = simulated(monday, INTEGERS[second], z, workers=2, **options)
    fit(oracle, second, z)
    assert_equal(tuesday, oracle, INTEGERS, np.append(first, second))
    np.testing.assert_equal(rows_of(monday, INTEGERS).arrays, before.arrays)


@pytest.mark.slow
def test_counts_towards_min_count_go_on_in_a_second_run():
    ids, y = np.array([1, 1, 1, 2, 2, 3]), np.ones((6, 1), "float32")
    monday = simulated(twins(INTEGERS, min_count=3)[0], ids, y)
    tuesday = simulated(monday, ids, y)
    assert rows_of(monday, np.arange(5)).made.tolist() == [False, True, False, False, False]
    assert rows_of(tuesday, np.arange(5)).made.tolist() == [False, True, True, False, False]
    bias = tuesday.layers[-1].get_weights()[1]
    np.testing.assert_allclose(tuesday.predict(np.array([3, 4]), verbose=0), [bias, bias], atol=1e-7)


@pytest.mark.slow
def test_a_frozen_table_neither_moves_nor_grows():
    (first, y), (second, z) = drawn(36, among=10), drawn(36, seed=1)
    model, oracle = twins(INTEGERS)
    monday = simulated(model, INTEGERS[first], y)
    oracle.get_layer("table").set_weights([rows_of(monday, INTEGERS).vectors])
    oracle.layers[-1].set_weights(monday.layers[-1].get_weights())
    for each in (monday, oracle):
        each.get_layer("table").trainable = False
        each.compile(OPTIMIZERS["adam"](), "mse")
    tuesday = simulated(monday, INTEGERS[second], z)
    fit(oracle, second, z)
    assert_equal(tuesday, oracle, INTEGERS, first)
    np.testing.assert_equal(rows_of(tuesday, INTEGERS).arrays, rows_of(monday, INTEGERS).arrays)


@pytest.mark.slow
def test_each_member_of_an_ensemble_has_a_table_of_its_own():
    places, y = drawn(36)
    members = EnsembleTrainer(twins(INTEGERS)[0], num_workers=2, batch_size=4, seed=1, verbose=0)
    one, other = (rows_of(member, INTEGERS) for member in members.simulate((INTEGERS[places], y)))
    assert one.counts.tolist() == other.counts.tolist() == np.bincount(places, minlength=20).tolist()
    assert np.abs(one.vectors - other.vectors).max() > 1e-3


@pytest.mark.slow
def test_a_table_of_integers_is_not_trained_on_with_strings():
    places, y = drawn(BATCH)
    layer = SingleTrainer(twins(INTEGERS)[0], verbose=0).simulate((INTEGERS[places], y)).get_layer("table")
    model = single(layer, "string")
    model.compile("sgd", "mse")
    with pytest.raises(ModelError, match="integers"):
        simulated(model, TEXTS[places], y)
