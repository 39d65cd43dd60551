"""Scoring with a `DynamicEmbedding`, whose table is in memory or in a table folder. NumPy is the oracle."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
from keras import ops

from distkeras import Trainer
from distkeras.driver import table_keeper
from distkeras.embeddings.files import TableFileError, TableFiles, write_folder
from distkeras.errors import DataError
from distkeras.evaluators import ModelEvaluator
from distkeras.layers import DynamicEmbedding, dynamic_embedding
from distkeras.ml import KerasEstimator, KerasModel
from distkeras.predictors import ModelPredictor
from distkeras.replication.tables import sent_tables
from tests.checkpoints.test_folder import SECRET, s3  # noqa: F401
from tests.layers.tables import SMALL, TEXTS, WIDE, WIDTH, as_array, contents, model_of, table_in, table_of, vectors
from tests.mlflow_logging.conftest import mlflow, store  # noqa: F401
from tests.support import run_python

USERS, ITEMS = [*WIDE, 2**40, WIDE[0]], [*TEXTS, "new", TEXTS[1]]


def rater(users=None, items=None):
    """A dot product of a user's vector and an item's."""
    inputs = {"user": keras.Input((), dtype="int64", name="user"), "item": keras.Input((), dtype="string", name="item")}
    layers = DynamicEmbedding(WIDTH, name="users"), DynamicEmbedding(WIDTH, name="items")
    model = keras.Model(inputs, keras.layers.Dot(1)([layers[0](inputs["user"]), layers[1](inputs["item"])]))
    layers[0].set_table(users or table_of(WIDE))
    layers[1].set_table(items or table_of(TEXTS, 1))
    model.compile("adam", "mse", metrics=["mae"])
    return model


def ratings():
    rows = pd.DataFrame([(user, item) for user in USERS for item in ITEMS], columns=["user", "item"])
    right = (vectors(table_of(WIDE), rows.user) * vectors(table_of(TEXTS, 1), rows.item)).sum(axis=1)
    return rows.assign(right=right.astype(float), label=np.linspace(-1, 1, len(rows)))


def as_frame(spark, rows):
    return spark.createDataFrame(rows.to_dict("records"), "user long, item string, right double, label double")


def scores(predictor, **columns):
    return predictor.predict({name: as_array(values) for name, values in columns.items()})["prediction"]


def assert_right(scored):
    assert np.count_nonzero(scored.right) > 20
    np.testing.assert_allclose(np.hstack(scored.prediction), scored.right, atol=1e-5)


@pytest.mark.contract
def test_every_id_gets_its_own_row_and_only_those_are_read(tmp_path, monkeypatch):
    model, find, asked = rater(write_folder(table_of(WIDE), tmp_path)), TableFiles.find, set()
    monkeypatch.setattr(TableFiles, "blocks", None)
    monkeypatch.setattr(TableFiles, "find", lambda self, ids, **more: asked.update(ids) or find(self, ids, **more))
    before = [set(vars(layer)) for layer in model.layers]
    assert_right(ModelPredictor(model, batch_size=20).predict(ratings()))
    assert asked == set(USERS)
    assert not any("call" in set(vars(layer)) - own for layer, own in zip(model.layers, before, strict=True))


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize("ids", [WIDE, TEXTS], ids=["integers", "texts"])
def test_padded_lists_are_masked(ids):
    table, blank = table_of(ids), type(ids[0])()
    inner = model_of(table, (None,), mask_zero=True)
    model = keras.Model(inner.input, keras.layers.GlobalAveragePooling1D()(inner.output))
    lists = [[ids[0], ids[1], ids[0]], [ids[3]], [ids[1], ids[4]]]
    found = ModelPredictor(model, "ids", pad_values={"ids": blank}).predict(pd.DataFrame({"ids": lists})).prediction
    np.testing.assert_allclose(np.stack(found), [vectors(table, each).mean(axis=0) for each in lists], atol=1e-6)


@pytest.mark.contract
@pytest.mark.beyond_core
def test_ids_may_follow_from_other_vectors():
    class Chained(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = DynamicEmbedding(WIDTH), DynamicEmbedding(WIDTH)

        def call(self, ids):
            return self.items(ops.argmax(self.users(ids), axis=-1))

    model, users, items = Chained(), table_of(WIDE), table_of([0, 1, 2, 3], 1)
    model(np.array([1]))
    model.users.set_table(users)
    model.items.set_table(items)
    expected = vectors(items, vectors(users, USERS).argmax(axis=1))
    np.testing.assert_allclose(scores(ModelPredictor(model, "ids"), ids=USERS), expected)


@pytest.mark.contract
@pytest.mark.beyond_core
def test_an_ensemble_an_inner_layer_and_a_table_that_is_replaced():
    tables = table_of(WIDE), table_of(WIDE[::-1], 1)
    first, second = (vectors(table, USERS) for table in tables)
    predictor = ModelPredictor(models := list(map(model_of, tables)), "ids")
    np.testing.assert_allclose(scores(predictor, ids=USERS), (first + second) / 2, atol=1e-6)
    models[0].get_layer("table").set_table(tables[1])
    np.testing.assert_allclose(scores(predictor, ids=USERS), second, atol=1e-6)
    np.testing.assert_allclose(scores(ModelPredictor(rater(), layer="users"), user=USERS, item=ITEMS), first)


@pytest.mark.contract
@pytest.mark.beyond_core
def test_what_goes_wrong_in_a_look_up_is_raised_as_it_is(tmp_path):
    predictor = ModelPredictor(model_of(table_of(SMALL), dtype="float32"), "ids")
    with pytest.raises(DataError, match="exact only for whole numbers"):
        scores(predictor, ids=[7, 2**24 + 1])
    np.testing.assert_allclose(scores(predictor, ids=[7, 3]), vectors(table_of(SMALL), [7, 3]))
    with pytest.raises(DataError, match="are texts, but it is given numbers"):
        scores(ModelPredictor(model_of(table_of(TEXTS), dtype="int32"), "ids"), ids=[7])
    table = write_folder(table_of(SMALL), tmp_path / "table")
    (tmp_path / "table").rename(tmp_path / "moved")
    with pytest.raises(TableFileError, match="set_table"):
        scores(ModelPredictor(model_of(table), "ids"), ids=[7])


@pytest.mark.contract
@pytest.mark.beyond_core
def test_the_predictor_and_the_evaluator_on_spark(spark, tmp_path):
    model, rows = rater(write_folder(table_of(WIDE), tmp_path / "users")), ratings()
    frame = as_frame(spark, rows).coalesce(1)
    assert_right(ModelPredictor(model, batch_size=20).predict(frame).toPandas())
    errors = rows.right - rows.label
    expected = {"loss": (errors**2).mean(), "mae": errors.abs().mean()}
    assert ModelEvaluator(model, batch_size=8).evaluate(frame) == pytest.approx(expected, 1e-5)

    (tmp_path / "users").rename(tmp_path / "moved")
    with pytest.raises(TableFileError, match="set_table"):
        ModelPredictor(model).predict(frame)
    model.get_layer("users").set_table(tmp_path / "moved")
    assert_right(ModelPredictor(model).predict(frame).toPandas())


def test_only_vectors_are_broadcast(tmp_path):
    table = table_of(np.arange(3000))
    (sent,), blocks = sent_tables(model_of(table))
    assert sent.format.state == () and sum(map(len, blocks)) < 3000 * (16 + 4 * WIDTH) + 100
    assert sent_tables(model_of(write_folder(table, tmp_path)))[1] == []


@pytest.mark.slow
def test_preprocess_may_hold_a_table(spark):
    tower = model_of(table_of(SMALL))
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Identity()])
    predictor = ModelPredictor(
        model, preprocess=lambda rows: {"features": ops.convert_to_numpy(tower(rows["id"]))}, preprocess_cols=["id"]
    )
    found = predictor.predict(spark.range(6, 9, numPartitions=1)).toPandas().prediction
    np.testing.assert_allclose(np.stack(found), vectors(table_of(SMALL), [6, 7, 8]))


@pytest.mark.slow
def test_preprocess_may_hold_tables_in_training_too(spark, tmp_path):
    def preprocess(rows):
        return {"features": sum(ops.convert_to_numpy(tower(rows["id"])) for tower in towers)}

    towers = model_of(table_of(SMALL, 2)), model_of(write_folder(table_of(SMALL, 3), tmp_path))
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    trainer = Trainer(model, num_workers=1, preprocess=preprocess, preprocess_cols=["id"], verbose=0)
    trained = trainer.train(spark.range(7, 9, numPartitions=1).selectExpr("id", "1.0d as label"))
    expected = sum(vectors(table_in(tower), [7]) for tower in towers)  # the id 8 has no row
    np.testing.assert_allclose(trained.get_weights()[0], expected.T, atol=1e-6)


@pytest.mark.contract
@pytest.mark.beyond_core
def test_a_saved_predictor_has_vectors_or_a_reference(tmp_path):
    model = rater(write_folder(table_of(WIDE), tmp_path / "users"))
    ModelPredictor(model).save(tmp_path / "predictor")
    assert contents(model.get_layer("items").table) == contents(table_of(TEXTS, 1))
    loaded = ModelPredictor.load(tmp_path / "predictor")
    assert loaded.keras_model.get_layer("items").table.format.state == ()
    assert loaded.keras_model.get_layer("users").table.location == str(tmp_path / "users")
    assert_right(loaded.predict(ratings()))


def test_saving_a_predictor_never_changes_the_callers_table(tmp_path, monkeypatch):
    def write_table(*arguments):
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(lambda: (table_in(model), layer.version.to_save()[1])).result())
        write(*arguments)

    model, write, seen = model_of(table := table_of(WIDE)), dynamic_embedding.write_table, []
    layer = model.get_layer("table")
    monkeypatch.setattr(dynamic_embedding, "write_table", write_table)
    ModelPredictor(model, "ids").save(tmp_path / "predictor")
    assert seen == [(table, table)]
    loaded = ModelPredictor.load(tmp_path / "predictor").keras_model.get_layer("table")
    assert loaded.table.format.state == ()
    assert loaded.version.numpy().tolist() != layer.version.numpy().tolist()  # or it could be taken for the whole


@pytest.mark.slow
def test_stages_keep_their_tables(spark, tmp_path):
    frame = as_frame(spark, ratings()).coalesce(1)
    KerasModel(rater(write_folder(table_of(WIDE), tmp_path / "users"))).save(str(tmp_path / "model"))
    loaded = KerasModel.load(str(tmp_path / "model"))
    assert contents(loaded.keras_model.get_layer("items").table) == contents(table_of(TEXTS, 1))
    assert_right(loaded.transform(frame).toPandas())

    trainer = Trainer(rater(), num_workers=1, table_dir=f"s3://someone:{SECRET}@bucket/tables?region=us-east-1")
    KerasEstimator(trainer).save(str(tmp_path / "estimator"))
    estimator = KerasEstimator.load(str(tmp_path / "estimator"))
    assert estimator.trainer.table_dir == "s3://bucket/tables?region=us-east-1"
    estimator.trainer.table_dir = str(tmp_path / "tables")
    fitted = estimator.fit(frame)
    scored = fitted.transform(frame).toPandas()
    users, items = (fitted.keras_model.get_layer(name).table for name in ("users", "items"))
    assert vectors(users, [2**40]).all() and vectors(items, ["new"]).all()
    expected = (vectors(users, scored.user) * vectors(items, scored.item)).sum(axis=1)
    np.testing.assert_allclose(scored.prediction, expected, atol=1e-5)


@pytest.mark.slow
def test_a_served_model_reads_a_store_with_the_credentials_of_its_environment(tmp_path, s3):  # noqa: F811
    from distkeras.serving import save_model

    model = rater(write_folder(table_of(WIDE), s3("own/team/runs/served")))
    save_model(ModelPredictor(model), ratings(), tmp_path / "served")
    for path in filter(lambda each: each.is_file(), (tmp_path / "served").rglob("*")):
        assert SECRET.encode() not in path.read_bytes()
    code = f"""
import sys
sys.modules["pyspark"] = None
import json, mlflow.pyfunc, numpy as np, pandas as pd
rows = pd.DataFrame(json.loads({ratings().to_json(orient="records")!r}))
found = mlflow.pyfunc.load_model("served").predict(rows[["user", "item"]])
np.testing.assert_allclose(found[:, 0], rows.right, atol=1e-5)
"""
    run_python(code, cwd=tmp_path, AWS_ACCESS_KEY_ID="someone", AWS_SECRET_ACCESS_KEY=SECRET)


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.items, self.head = DynamicEmbedding(WIDTH), keras.layers.Dense(1)

    def call(self, ids):
        return self.head(ops.reshape(self.items(ids), (-1, WIDTH)))


@pytest.mark.slow
@pytest.mark.parametrize("ids", [USERS, ITEMS], ids=["integers", "texts"])
def test_a_table_that_a_run_has_left_in_table_dir_is_logged_and_served(mlflow, spark, tmp_path, monkeypatch, ids):  # noqa: F811
    monkeypatch.setattr(table_keeper, "SMALL_BYTES", 0)
    frame = spark.createDataFrame([(each, 1.0) for each in ids], ["id", "label"]).coalesce(1)
    (model := Subclassed()).compile("adam", "mse")
    mlflow.keras.autolog()
    trainer = Trainer(model, features_col="id", num_workers=2, batch_size=2, table_dir=tmp_path, verbose=0)
    trained = trainer.simulate(frame)
    kernel, bias = trained.head.get_weights()
    expected = vectors(trained.items.table, ids) @ kernel + bias

    served = mlflow.pyfunc.load_model(mlflow.last_logged_model().model_uri)
    assert served.get_raw_model().keras_model.items.table.location.startswith(str(tmp_path))
    np.testing.assert_allclose(served.predict(pd.DataFrame({"id": ids})), expected, atol=1e-6)
    np.testing.assert_allclose(np.stack(trainer.predictor().predict(frame).toPandas().prediction), expected, atol=1e-6)
    groups = {row.id: row.loss for row in ModelEvaluator(trained, "id").evaluate(frame, by="id").collect()}
    np.testing.assert_allclose([groups[each] for each in ids], (expected[:, 0] - 1) ** 2, 1e-5)
