"""From DataFrames to trained weights."""

from decimal import Decimal
from functools import cache

import keras
import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import functions as F

from distkeras import Trainer
from distkeras.data.binding import Binding, Feed
from distkeras.data.columns.decode import Format, Reader
from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.loading.store import Space
from distkeras.data.partitioning import RowAssignment
from distkeras.errors import DataError
from distkeras.trainers import DOWNPOUR
from tests.support import assert_same_weights, blobs, classifier, frame, slow_except

X, Y = blobs()
X = np.round(X * 4) / 4 * (np.arange(200).reshape(50, 4) % 7 < 3)  # exact in every type, and mostly zeros
SCALARS = ["a", "b.c", "D e", "f`g"]


def square_model():
    return classifier("sgd", lambda: [keras.layers.Reshape((2, 2)), keras.layers.Conv1D(3, 2), keras.layers.Flatten()])


@cache
def fitted():
    model = square_model()
    model.fit(X, Y, batch_size=12, shuffle=False, verbose=0)
    return model


def mixed_vectors(spark):
    scalars = frame(spark, label=Y, **dict(zip("abcd", X.T, strict=True)))
    vectors = VectorAssembler(inputCols=list("abcd"), outputCol="features").transform(scalars)
    assert {type(row.features).__name__ for row in vectors.collect()} == {"DenseVector", "SparseVector"}
    assert np.array_equal([row[0] for row in vectors.select(vector_to_array("features")).collect()], X)
    return vectors


FORMS = {
    "floats": lambda spark: frame(spark, X, Y).withColumn("features", F.col("features").cast("array<float>")),
    "nested": lambda spark: frame(spark, X.reshape(-1, 2, 2), Y.astype(float)),
    "decimals": lambda spark: frame(spark, [[Decimal(float(v)) for v in row] for row in X], Y),
    "dense vectors": lambda spark: frame(spark, X, Y).withColumn("features", array_to_vector("features")),
    "sparse and dense vectors": mixed_vectors,
    "texts": lambda spark: frame(spark, X.astype(str), Y.astype(str)),
    "struct fields": lambda spark: frame(spark, X, Y).select(
        F.struct(F.col("features").alias("π.x")).alias("行"), "label"
    ),
    "scalars": lambda spark: frame(spark, LABEL=Y, **dict(zip(SCALARS, X.T, strict=True))),
}


@pytest.mark.parametrize("form", slow_except(FORMS, "nested", "sparse and dense vectors", "struct fields", "scalars"))
def test_the_same_numbers_in_any_form_give_the_same_weights(spark, form):
    features = {"scalars": SCALARS, "struct fields": "行.`Π.X`"}.get(form, "features")
    trainer = Trainer(square_model(), num_workers=2, batch_size=6, features_col=features)
    assert_same_weights(trainer.train(FORMS[form](spark), shuffle=False), fitted())


def test_flat_rows_fold_into_the_input_and_validation_may_have_another_form(spark):
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), keras.layers.Conv2D(3, 2, activation="softmax"), keras.layers.Flatten()]
    )
    trainer = Trainer(model, "sgd", "sparse_categorical_crossentropy", num_workers=2)
    trained = trainer.train(FORMS["dense vectors"](spark), validation=FORMS["nested"](spark))
    assert trainer.history.epochs["val_loss"][0] == pytest.approx(
        trained.evaluate(X.reshape(-1, 2, 2, 1), Y, verbose=0)
    )


def test_preprocess_runs_everywhere_and_augment_in_training_only(spark):
    def halve(columns):
        return {**columns, "features": columns["features"][:, :4] / 2}

    def negate(columns):
        return {**columns, "features": -columns["features"]}

    model, data = classifier("sgd"), frame(spark, np.hstack([X, X]), Y)
    trainer = Trainer(model, num_workers=2, batch_size=6, preprocess=halve, augment=negate)
    trained = trainer.train(data, shuffle=False, validation=data)
    logs = model.fit(-X / 2, Y, batch_size=12, shuffle=False, validation_data=(X / 2, Y), verbose=0).history
    assert_same_weights(trained, model)
    assert trainer.history.epochs["val_loss"][0] == pytest.approx(logs["val_loss"][0], rel=1e-5)


def spoilt(value):
    return [value if index == 41 else row for index, row in enumerate(X.tolist())]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"feature": X, "label": Y}, r"no column 'features'. The nearest are \['feature'"),
        ({"features": X, "label": ["cat"] * 50}, "'label' of the training data has a row with the text 'cat'"),
        ({"features": X, "label": np.where(np.arange(50) == 41, 3, Y)}, "the label 3, where .* from 0 to 2"),
        ({"features": X, "label": Y + 0.5}, "the label .*5, where the loss takes class indices"),
        ({"features": X[:, :3], "label": Y}, r"'features' has rows of shape \(3,\), but input .* expects \(4,\)"),
        ({"features": spoilt(None), "label": Y}, "'features' of the training data has a row with null"),
        ({"features": spoilt([1.0, 2, np.nan, 4]), "label": Y}, "has a row with NaN"),
        ({"features": spoilt([1.0, 2, 1e300, 4]), "label": Y}, "'features' holds 1e.300, which does not fit float32"),
        ({"features": spoilt([1.0]), "label": Y}, "1 values where 4 are expected"),
        ({"features": X, "label": pa.array([None] * 50, pa.int32())}, "'label' of the training data is null or empty"),
    ],
)
def test_bad_data_names_the_column_and_the_fault(spark, columns, message):
    with pytest.raises(DataError, match=message):
        Trainer(classifier(), num_workers=2).train(frame(spark, **columns))


def test_an_empty_dataframe(spark):
    data = frame(spark, X, Y)
    with pytest.raises(DataError, match="validation data is empty"):
        Trainer(classifier()).train(data, validation=data.where("label > 9"))


@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], DOWNPOUR))
def test_invalid_rows_can_be_skipped_and_are_counted(spark, kind):
    rows = [None if index % 4 == 0 else row for index, row in enumerate(X.tolist())]  # all of them worker 0's
    data = frame(spark, rows, Y)
    trainer = kind(classifier(), num_workers=2, batch_size=4, num_epoch=2, on_invalid="skip")
    with pytest.warns(UserWarning, match="Skipped 13 of 50 (training|validation) rows"):
        trained = trainer.train(data, shuffle=False, validation=data)
    good = np.arange(50) % 4 > 0
    assert list(trainer.history.epochs["rows"]) == [37, 37]
    assert list(trainer.history.events["kind"]) == ["skipped_rows"] * 2
    assert trainer.history.epochs["val_loss"][1] == pytest.approx(trained.evaluate(X[good], Y[good], verbose=0)[0])


def test_the_users_cache_is_kept_and_ours_is_dropped(spark):
    def cached():
        return len(spark.sparkContext._jsc.getPersistentRDDs())

    data = frame(spark, X, Y).cache()
    data.count()
    before = cached()
    Trainer(classifier(), num_workers=1).train(data, validation=data.limit(9))
    assert cached() == before
    assert data.storageLevel.useMemory
    data.unpersist()


def test_a_cache_that_has_been_cleared_is_not_trusted(spark):
    rows = spark.range(1000, numPartitions=4).orderBy(F.xxhash64("id"))  # partitioned anew by every job
    data = rows.select(F.array_repeat("id", 4).alias("features"), (F.col("id") % 3).alias("label")).cache()
    data.count()
    spark.catalog.clearCache()
    assert data.is_cached
    trainer = Trainer(classifier(), num_workers=2, batch_size=500)
    trainer.train(data)
    assert trainer.history.epochs["rows"][0] == 1000


@pytest.mark.parametrize("arrived", [[0, 2], [0, 2, 2], [0, 2, 3], [0, 2, 4, 6]])
def test_a_share_that_differs_from_the_count_says_so(arrived):
    binding = Binding((Feed("input", ("x",), (), "float32"),), 0)
    builder = ShareBuilder(
        Reader({"x": Format()}, False, "training"),
        binding,
        RowAssignment(5, 0, 2, 1, False, 0, 0),
        [0],
        Space(),
        training=True,
    )
    with pytest.raises(DataError, match="not deterministic"):
        builder.add(np.array(arrived), [pa.array(arrived)])
        builder.finish()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("cast(id as double)", r"gives 1 value a row \(double\), but input .* expects shape \(4,\)"),
        ("encode('a', 'utf-8')", "is binary, but input .* Decode it with `preprocess`"),
        ("current_date()", "has type date"),
        ("struct(id)", r"Name its fields instead: \['features.id'\]"),
    ],
)
def test_what_the_schema_shows_is_refused_before_any_job(spark, features, message):
    unreadable = spark.range(9).where("raise_error('a job ran') is null")
    with pytest.raises(DataError, match=message):
        Trainer(classifier()).train(unreadable.selectExpr(f"{features} as features", "1 as label"))


def test_every_numeric_type_and_booleans(spark):
    kinds = ["tinyint", "smallint", "int", "bigint", "float", "double", "decimal(5,0)", "decimal(30,0)", "boolean"]
    bits = np.random.default_rng(0).integers(0, 2, (50, len(kinds)))
    data = frame(spark, bits, Y).select("label", *(F.col("features")[i].cast(k).alias(k) for i, k in enumerate(kinds)))
    model = keras.Sequential([keras.Input((len(kinds),)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    trained = DOWNPOUR(model, num_workers=1, features_col=kinds).train(data, shuffle=False)
    model.fit(bits, Y, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
