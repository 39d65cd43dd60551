"""An exported model computes what the trained one does, with Keras's own layers."""

import zipfile

import keras
import numpy as np
import pytest

import distkeras
from distkeras.embeddings.files import write_folder
from distkeras.errors import ModelError
from distkeras.layers import DynamicEmbedding
from tests.layers.tables import SMALL, TEXTS, WIDE, WIDTH, as_array, model_of, predicted, table_in, table_of, vectors


def saved_without_distkeras(model, folder):
    model.save(folder / "model.keras")
    with zipfile.ZipFile(folder / "model.keras") as archive:
        assert b"distkeras" not in archive.read("config.json")
    return keras.saving.load_model(folder / "model.keras")


def towers(ids, mask_zero):
    """One table takes lists and single ids, and another is in a nested model."""
    dtype, layer = "string" if ids is TEXTS else "int64", DynamicEmbedding(WIDTH, mask_zero=mask_zero, name="table")
    one, many = keras.Input((), dtype=dtype, name="one"), keras.Input((None,), dtype=dtype, name="many")
    tower = keras.Sequential([keras.Input((), dtype=dtype), DynamicEmbedding(WIDTH), keras.layers.Dense(WIDTH)])
    pooled = keras.layers.GlobalAveragePooling1D()(layer(many))
    model = keras.Model(
        {"one": one, "many": many}, {"score": keras.ops.sum((tower(one) + layer(one)) * pooled, axis=1)}
    )
    layer.set_table(table_of(ids))
    tower.layers[0].set_table(table_of(ids, seed=1))
    return model


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(("ids", "mask_zero"), [(SMALL, True), (WIDE, False), (TEXTS, True), (TEXTS, False)])
def test_shared_and_nested_tables_become_layers_of_keras(tmp_path, ids, mask_zero):
    model, asked = towers(ids, mask_zero), as_array([*ids, "[UNK1]" if ids is TEXTS else -2])
    random = np.random.default_rng(0)
    x = {"one": random.choice(asked, 30), "many": random.choice(asked, (30, 5))}
    expected, table = predicted(model, x)["score"], table_in(model)
    exported = saved_without_distkeras(distkeras.export(model), tmp_path)
    np.testing.assert_allclose(predicted(exported, x)["score"], expected, atol=1e-6)
    assert len(exported.weights) == 4
    assert table_in(model) is table


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.backend("tensorflow", "torch")  # JAX cannot trace a lookup
def test_the_copy_is_compiled_and_trains_by_itself():
    layer = DynamicEmbedding(WIDTH)
    model = keras.Sequential([keras.Input((), dtype="int32"), layer, keras.layers.Dense(1)])
    layer.set_table(table_of(SMALL))
    model.compile("sgd", "mse", metrics=["mae"])
    x, y = np.array(SMALL), np.ones((len(SMALL), 1))
    before, exported = model.evaluate(x, y, verbose=0), distkeras.export(model)
    assert [type(each).__name__ for each in exported.layers] == ["IntegerLookup", "Embedding", "Dense"]
    assert exported.evaluate(x, y, verbose=0) == pytest.approx(before)
    exported.fit(x, y, verbose=0)
    assert exported.evaluate(x, y, verbose=0)[0] < before[0]
    assert model.evaluate(x, y, verbose=0) == before


@pytest.mark.contract
@pytest.mark.beyond_core
def test_max_rows_keeps_the_commonest_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("distkeras.embeddings.files.segments.BLOCK_BYTES", 5000)
    ids = np.random.default_rng(0).permutation(1000).tolist()
    table = write_folder(table_of(ids), tmp_path)
    found = predicted(distkeras.export(model_of(table), max_rows=20), ids)
    np.testing.assert_array_equal(found[:20], vectors(table, ids[:20]))
    assert not found[20:].any()


def test_a_table_inside_the_users_own_class_is_replaced():
    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables, self.pool = (
                {"a": DynamicEmbedding(WIDTH, mask_zero=True)},
                keras.layers.GlobalAveragePooling1D(),
            )

        def call(self, ids):
            return self.pool(self.tables["a"](ids))

    model, x = Pooled(), [[7, 0, 5], [-1, 7, 0]]
    model.tables["a"].set_table(table_of(SMALL))
    expected, exported = predicted(model, x), distkeras.export(model)
    np.testing.assert_allclose(predicted(exported, x), expected, atol=1e-6)
    assert [tuple(weight.shape) for weight in exported.weights] == [(5, WIDTH)]


def test_tables_without_rows_and_ids_that_are_no_text():
    assert not predicted(distkeras.export(model_of(table_of([5]))), [5, -2]).any()
    with pytest.raises(ModelError, match="not been trained"):
        distkeras.export(keras.Sequential([keras.Input((), dtype="int64"), DynamicEmbedding(2)]))
    with pytest.raises(ModelError, match="StringLookup cannot keep"):
        distkeras.export(model_of(table_of(["a\0", "a", "b"])))
