"""A DynamicEmbedding in Keras's own hands: called, copied, saved and loaded."""

import copy
import gc
import pickle
import shutil
import weakref
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from msgspec.structs import replace

from distkeras.embeddings.files import TableFileError, TableFiles, write_folder
from distkeras.embeddings.rows import first_values
from distkeras.errors import DataError, ModelError
from distkeras.layers import DynamicEmbedding
from distkeras.model.keyed import STAND_IN_ROWS, standing_in
from distkeras.model.variables import as_array
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.replication.clone import copy_of, send
from tests.layers.tables import SMALL, TEXTS, WIDE, WIDTH, contents, model_of, predicted, table_in, table_of, vectors

FIXTURE = Path(__file__).parents[1] / "fixtures" / "dynamic-embedding-v1.keras"
ON_TENSORFLOW = pytest.mark.backend("tensorflow")


@pytest.mark.contract
@pytest.mark.parametrize(
    ("ids", "unknown"),
    [(SMALL, 8), pytest.param(WIDE, 2**53, marks=ON_TENSORFLOW), pytest.param(TEXTS, "7", marks=ON_TENSORFLOW)],
)
def test_keras_predicts_with_the_rows_that_the_layer_has_now(ids, unknown):
    first, second = table_of(ids), table_of(ids, seed=1)
    model, asked = model_of(first), [*ids, unknown, ids[0]]
    found = predicted(model, asked)
    np.testing.assert_array_equal(found, vectors(first, asked))
    assert found.any(axis=1).tolist() == [True, True, True, True, False, False, True]
    model.get_layer("table").set_table(second)
    np.testing.assert_array_equal(predicted(model, asked), vectors(second, asked))
    model.get_layer("table").set_table(None)
    assert not predicted(model, asked).any()


@pytest.mark.contract
@pytest.mark.parametrize(
    "row",
    [[7, 0, -1], pytest.param([7, 0, 2**32], marks=ON_TENSORFLOW), pytest.param(["ann", "", "é"], marks=ON_TENSORFLOW)],
)
def test_padding_is_masked(row):
    table = table_of([*row, row[0] * 2])
    inner = model_of(table, (None,), mask_zero=True)
    model = keras.Model(inner.input, [inner.output, keras.layers.GlobalAveragePooling1D()(inner.output)])
    each, mean = predicted(pickle.loads(pickle.dumps(model)), [row])
    np.testing.assert_allclose(mean[0], vectors(table, row[::2]).mean(axis=0), atol=1e-6)
    assert not each[0, 1].any()


class Tower(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table = DynamicEmbedding(WIDTH)

    def call(self, ids):
        return self.table(ids)


@pytest.mark.contract
def test_keras_works_out_the_shape_of_a_layer_that_holds_a_table():
    ids, tower, table = keras.Input((None,), dtype="int32"), Tower(), table_of(SMALL)
    model = keras.Model(ids, tower(ids))
    assert model.output_shape == (None, None, WIDTH)
    tower.table.set_table(table)
    np.testing.assert_array_equal(as_array(model(np.array([SMALL], "int32")))[0], vectors(table, SMALL))


@ON_TENSORFLOW
def test_a_sequential_model_without_an_input_keeps_all_64_bits():
    model, table = keras.Sequential([DynamicEmbedding(WIDTH, name="table")]), table_of(WIDE)
    assert not as_array(model(np.array(WIDE))).any()
    model.get_layer("table").set_table(table)
    np.testing.assert_array_equal(predicted(model, WIDE), vectors(table, WIDE))


@pytest.mark.contract
def test_ids_that_may_have_changed_on_their_way_are_refused():
    table = table_of([2**24, 7, 1])
    model = model_of(table, dtype="float32")
    for wrong in 2**24 + 1, 7.5, np.nan:
        with pytest.raises(DataError, match='dtype="int64"'):
            model(np.array([wrong]))
    with pytest.raises(Exception, match="exact only"):  # a backend wraps what is raised in its graph
        predicted(model, [2**24 + 1])
    np.testing.assert_array_equal(predicted(model, [7]), vectors(table, [7]))
    with pytest.raises(DataError, match="trained on strings"):
        model_of(table_of(TEXTS), dtype="int32")(np.array([7]))


@pytest.mark.contract
def test_an_id_that_keras_cuts_to_32_bits_does_not_become_another():
    model = keras.Sequential([keras.Input((), dtype="int64"), DynamicEmbedding(WIDTH)])
    model.layers[0].set_table(table := table_of(WIDE))
    for call in model, lambda ids: predicted(model, ids):
        try:
            found = as_array(call(np.array([2**32 + 7])))
        except Exception as error:
            assert "cut its inputs to 32 bits" in str(error)
            assert keras.config.backend() != "tensorflow"
        else:
            np.testing.assert_array_equal(found, vectors(table, [2**32 + 7]))
    assert model.layers[0].table is table


@pytest.mark.contract
def test_fit_trains_around_a_frozen_table_and_refuses_any_other():
    class Scorer(keras.Model):  # its `call` is not told whether it is training
        def __init__(self):
            super().__init__()
            self.ids, self.head = DynamicEmbedding(WIDTH), keras.layers.Dense(1, use_bias=False)

        def call(self, ids):
            return self.head(self.ids(ids))

    model, x, y = Scorer(), np.array(SMALL, "int32"), np.ones((len(SMALL), 1), "float32")
    model.ids.set_table(table := table_of(SMALL))
    model.ids.trainable = False
    model.compile(keras.optimizers.SGD(0.1), "mse")
    before = model.evaluate(x, y, verbose=0)
    model.fit(x, y, verbose=0)
    assert model.evaluate(x, y, verbose=0) < before
    assert model.ids.table is table
    model.ids.trainable = True
    model.compile("sgd", "mse")
    assert as_array(model(x, training=True)).any()
    trained = model.head.kernel.numpy()
    with pytest.raises(ModelError, match="trainer of distkeras"):
        model.fit(x, y, verbose=0)
    np.testing.assert_array_equal(model.head.kernel.numpy(), trained)


@pytest.mark.contract
def test_the_weights_name_a_table_and_keep_it_alive():
    model = model_of(table_of(SMALL))
    layer, first = model.get_layer("table"), weakref.ref(table_in(model))
    best = copy.deepcopy(model.get_weights())
    layer.set_table(table_of(SMALL, seed=1))
    gc.collect()
    other = keras.models.clone_model(model)
    assert table_in(other) is None
    other.set_weights(best)
    del best
    assert table_in(other) is first() is not None
    model.set_weights([(a + b) / 2 for a, b in zip(model.get_weights(), other.get_weights(), strict=True)])
    with pytest.raises(ModelError, match="cannot be averaged"):
        table_in(model)
    other.get_layer("table").set_table(None)
    assert first() is None


def test_equal_tables_give_equal_weights():
    first, again, other = (model_of(table_of(TEXTS, seed)).get_weights()[1].tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_a_replica_is_sent_no_rows_and_a_copy_here_shares_them():
    model = model_of(table_of(list(range(50_000))))
    sent = send(model)
    assert len(sent.archive) + len(sent.recipe) < 50_000
    assert table_in(copy_of(model, {}).model) is table_in(model)


def through_a_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_the_weights(model, folder):
    model.save_weights(folder / "model.weights.h5")
    other = keras.models.clone_model(model)
    other.get_layer("table").set_table(table_of([1, 2]))
    other.load_weights(folder / "model.weights.h5")
    return other


@pytest.mark.parametrize(
    ("ids", "copied"),
    [
        pytest.param(WIDE, through_a_file, marks=pytest.mark.contract),
        (TEXTS, through_the_weights),
        (TEXTS, lambda model, _: copy.deepcopy(model)),
    ],
)
def test_a_stored_model_has_the_rows_their_counts_and_their_state(tmp_path, monkeypatch, ids, copied):
    monkeypatch.setattr("distkeras.embeddings.store.BLOCK_BYTES", 150)
    model = model_of(table := table_of(ids), min_count=2, mask_zero=True, embeddings_initializer="normal", seed=4)
    assert len(list(table.blocks())) > 1
    loaded = copied(model, tmp_path)
    assert table_in(loaded) is not table
    assert contents(table_in(loaded)) == contents(table)
    assert loaded.get_layer("table").has_texts == (ids is TEXTS)
    assert loaded.get_layer("table").get_config() == model.get_layer("table").get_config()
    model.get_layer("table").set_table(None)
    assert table_in(copied(model, tmp_path)) is None


def test_a_table_folder_is_stored_as_a_reference_without_credentials(tmp_path):
    table = table_of(list(range(50_000)))
    stored = write_folder(table, tmp_path / "rows").stored
    uri = "s3://me:SECRET@bucket/rows?region=eu-west-1"  # which is never opened
    remote = replace(stored, segments=tuple(replace(each, folder=uri) for each in stored.segments))
    loaded = through_a_file(model_of(TableFiles(remote, uri)), tmp_path)
    assert table_in(loaded).location == "s3://bucket/rows?region=eu-west-1"
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        whole = b"".join(map(archive.read, archive.namelist()))
    assert b"SECRET" not in whole
    assert len(whole) < 50_000

    loaded.get_layer("table").set_table(tmp_path / "rows")
    loaded.save(tmp_path / "model.keras")
    unlisted = through_the_weights(model_of(TableFiles(stored)), tmp_path)  # as the files of a run are
    shutil.move(tmp_path / "rows", tmp_path / "moved")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(TableFileError, match="rows"):
        loaded(np.array([5]))
    loaded.get_layer("table").set_table(tmp_path / "moved")
    for model in loaded, unlisted:
        np.testing.assert_array_equal(model(np.array([5, 49_998])), vectors(table, [5, 49_998]))


@pytest.mark.contract
def test_the_first_stored_form_opens():
    model = keras.saving.load_model(FIXTURE)
    assert contents(model.get_layer("numbers").table) == contents(table_of(WIDE))
    assert contents(model.get_layer("texts").table) == contents(table_of(TEXTS))


@pytest.mark.contract
def test_in_a_trial_it_is_a_small_embedding():
    layer, ids = DynamicEmbedding(WIDTH), np.array([[3, STAND_IN_ROWS + 3, -1]])
    with standing_in():
        found = as_array(layer(ids))
    np.testing.assert_array_equal(found[0], layer.embeddings.numpy()[[3, 3, -1]])


@pytest.mark.parametrize(
    "initializer",
    ["uniform", "ones", keras.initializers.RandomUniform(1, 3), keras.initializers.RandomNormal(2, 0.5), "zeros"],
)
def test_new_rows_are_drawn_as_the_initializer_draws(initializer):
    drawn = DynamicEmbedding(50, embeddings_initializer=initializer).first_values(0)
    ours = first_values(TableSpec("any", 0, RowFormat(50, "float32"), first_values=drawn), np.arange(2000))
    theirs = as_array(keras.initializers.get(initializer)((2000, 50)))
    quantiles = [0.05, 0.3, 0.5, 0.95]
    np.testing.assert_allclose(np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=0.06 * theirs.std())


def test_the_layers_seed_comes_before_the_initializers_and_that_before_the_runs():
    seeded = keras.initializers.RandomNormal(seed=2)
    options = [{"seed": 0, "embeddings_initializer": seeded}, {"embeddings_initializer": seeded}, {}]
    assert [DynamicEmbedding(2, **each).first_values(3).seed for each in options] == [0, 2, 3]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"output_dim": 0}, "output_dim"),
        ({"min_count": 1.5}, "min_count"),
        ({"input_dim": 10}, "no size"),
        ({"embeddings_initializer": "glorot_uniform"}, "GlorotUniform"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        DynamicEmbedding(**{"output_dim": 2} | options)


def test_a_dataframe_has_each_row_once(spark, tmp_path):
    many = table_of([*WIDE, *range(100, 3000)])
    texts = table_of(["ann", "", "zoë\n😀", "no row"])
    for table, source in (many, write_folder(many, tmp_path)), (texts, texts), (table_of([1]),) * 2:
        frame = model_of(source).get_layer("table").to_dataframe(spark)
        assert frame.dtypes == [("id", "string" if table is texts else "bigint"), ("vector", "array<float>")]
        ids, _, made, values = contents(table)[1]
        found = [(row.id.encode() if table is texts else row.id, row.vector) for row in frame.collect()]
        assert sorted(found) == sorted((ids[at], values[at][0]) for at in np.flatnonzero(made))
    with pytest.raises(ModelError, match="not been trained"):
        DynamicEmbedding(2).to_dataframe(spark)
