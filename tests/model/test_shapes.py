"""Shapes and types come from the model and the real rows."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from distkeras import Trainer
from distkeras.errors import DataError, ModelError
from distkeras.evaluators import ModelEvaluator
from distkeras.predictors import ModelPredictor
from distkeras.trainers import SingleTrainer
from tests.support import assert_same_weights, blobs, frame, tf
from tests.zoo.pattern import compiled, stack

RANDOM = np.random.default_rng(0)
X, Y = blobs(40)
# The first 34 are alike, so the first rows do not show that any differ.
IMAGES = [RANDOM.random((3 + (i > 33) * (i % 2), 3 + (i > 33) * (i % 3), 2)).astype("float32") for i in range(40)]
SEQUENCES = [RANDOM.integers(1, 9, 4 + (i > 33) * (i % 4 - 2)).tolist() for i in range(40)]


def padded(rows):
    shape = np.max([np.shape(row) for row in rows], axis=0)
    return np.stack([np.pad(row, [(0, n - own) for n, own in zip(shape, np.shape(row), strict=True)]) for row in rows])


def fit_padded(model, x, y, size):
    for first in range(0, len(x), size):
        model.train_on_batch(padded(x[first : first + size]), padded(y[first : first + size]))
    return model


def lists(arrays):
    return [array.tolist() for array in arrays]


def test_images_and_their_masks_may_differ_in_size(spark):
    model = compiled(keras.Sequential([keras.Input((None, None, 2)), layers.Conv2D(3, 1, activation="softmax")]))
    masks = [image.argmax(axis=-1) for image in IMAGES]
    data = frame(spark, lists(IMAGES), lists(masks))
    trained = SingleTrainer(model, batch_size=10).simulate(data, shuffle=False)
    for first in range(0, len(IMAGES), 10):  # each image counts as it would alone, and padding not at all
        x, y = padded(IMAGES[first : first + 10]), padded(masks[first : first + 10])
        pixels = padded([np.full(mask.shape, y[0].size / mask.size) for mask in masks[first : first + 10]])
        model.train_on_batch(x, y, sample_weight=pixels)
    assert_same_weights(trained, model)
    for row, image in zip(ModelPredictor(trained).predict(data).collect(), IMAGES, strict=True):
        np.testing.assert_allclose(row.prediction, np.ravel(model(image[None])), atol=1e-5)


@pytest.mark.slow
def test_a_layer_that_must_know_its_lengths_predicts_on_any(spark):
    model = keras.Sequential([keras.Input((None, None, 2)), layers.Lambda(lambda x: x[:, 0, 0] / x.shape[2], (2,))])
    rows = ModelPredictor(model).predict(frame(spark, lists(IMAGES))).collect()
    np.testing.assert_allclose(
        [row.prediction for row in rows], [image[0, 0] / image.shape[1] for image in IMAGES], 1e-6
    )


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.head = layers.Embedding(9, 3, mask_zero=True), layers.Dense(3, "softmax")

    def call(self, tokens):
        return self.head(self.table(tokens))


def test_a_subclassed_model_gets_the_lengths_that_it_takes(spark):
    model, tags = compiled(Tagger()), [[token % 3 for token in row] for row in SEQUENCES]
    model(padded(SEQUENCES))
    data = frame(spark, SEQUENCES, tags)
    trained = Trainer(model, num_workers=2, batch_size=5).train(data, shuffle=False)
    assert_same_weights(trained, fit_padded(model, SEQUENCES, tags, 10))
    for row in ModelPredictor(trained).predict(data).collect():
        np.testing.assert_allclose(row.prediction, np.ravel(model(np.array([row.features]))), atol=1e-5)


@pytest.mark.contract
def test_an_axis_that_a_subclassed_model_or_its_loss_needs_is_never_padded(spark):
    class Plain(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    for x, y in (([*X.tolist(), [1.0]], [[0.0]] * 41), ([*X.tolist(), [1.0] * 4], [[0.0]] * 40 + [[0.0, 1.0]])):
        with pytest.raises(DataError, match=r"values where \d are expected"):
            Trainer(compiled(Plain(), "mse"), num_workers=2).simulate(frame(spark, x, y))


@pytest.mark.slow
def test_transcripts_of_unequal_length_for_ctc(spark):
    model = compiled(keras.Sequential([keras.Input((9, 1)), layers.Dense(9)]), "ctc")
    sounds = list(RANDOM.random((40, 9, 1)).astype("float32"))
    trained = SingleTrainer(model, batch_size=10).simulate(frame(spark, lists(sounds), SEQUENCES), shuffle=False)
    assert_same_weights(trained, fit_padded(model, sounds, SEQUENCES, 10), 1e-4)


def test_arrays_of_strings_feed_a_lookup_and_preprocess(spark):
    words = ["rot", "grün", "blau"]
    tags = [words[i % 3 :][: i % 4] for i in range(40)]
    lookup = layers.StringLookup(vocabulary=words, mask_token="")
    model = stack((None,), lookup, layers.Embedding(5, 4, mask_zero=True), layers.GRU(2), dtype="string")
    trained = Trainer(model, num_workers=2, batch_size=4).simulate(frame(spark, tags, Y), shuffle=False)
    x = tf.constant([row + [""] * (3 - len(row)) for row in tags])
    model.fit(x, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(trained, model)

    def letters(columns):
        return {"features": np.array([len("".join(row)) for row in columns["features"]])}

    counting = ModelPredictor(
        keras.Sequential([keras.Input((1,)), layers.Identity()]), output_col="n", preprocess=letters
    )
    rows = counting.predict(ModelPredictor(trained).predict(frame(spark, tags))).collect()
    np.testing.assert_allclose([row.prediction for row in rows], model(x), atol=1e-5)
    assert [row.n for row in rows] == [[len("".join(row))] for row in tags]


def test_outputs_keep_their_types_and_inputs_bind_by_name(spark):
    key, size = keras.Input((), dtype="int64", name="key"), keras.Input((), dtype="float64", name="size")
    names = layers.StringLookup(vocabulary=["gerade", "ungerade ü"], invert=True, num_oov_indices=0)
    outputs = {
        "key": key + 1,
        "large": size > 1,
        "size": size * 2,
        "name": names(key % 2),
        "small": ops.cast(key % 7, "uint8"),
    }
    model, keys = keras.Model([key, size], outputs), [2**62 + 1, 2**62 + 2]
    data = frame(spark, size=[1 + 1e-12, 0.5], key=keys)
    for predictor in (ModelPredictor(model), ModelPredictor([model, model], ["size", "key"])):
        scored = predictor.predict(data).drop("key", "size")
        assert [kind for _, kind in scored.dtypes] == [
            f"array<{t}>" for t in ("bigint", "boolean", "string", "double", "smallint")
        ]
        assert tuple(scored.collect()[0]) == ([keys[0] + 1], [True], ["ungerade ü"], [2 + 2e-12], [keys[0] % 7])


def test_a_subclassed_models_output_keeps_its_type(spark):
    class Best(keras.Model):
        def call(self, x):
            return ops.cast(ops.argmax(x, axis=1), "int64") + 2**40

    model = Best()
    model(X)
    assert [row.prediction for row in ModelPredictor(model).predict(frame(spark, X)).collect()] == [
        [2**40 + int(n)] for n in X.argmax(1)
    ]


@pytest.mark.parametrize("one_hot", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_class_weights_count_at_each_position(one_hot):
    tokens, weights = padded(SEQUENCES), {0: 3.0, 2: 0.25}
    loss = "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    model = stack((None,), layers.Embedding(9, 3), dtype="int32", loss=loss)
    y = np.eye(3)[tokens % 3] if one_hot else tokens % 3
    trained = Trainer(model, num_workers=2, batch_size=4, class_weight=weights).simulate((tokens, y), shuffle=False)
    model.fit(tokens, y, sample_weight=np.array([3, 1, 0.25])[tokens % 3], batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


def test_a_stateful_layer_trains_on_a_lone_worker_and_is_otherwise_refused_by_name(spark):
    memory = layers.SimpleRNN(3, stateful=True, name="memory")
    model = compiled(keras.Sequential([keras.Input(batch_shape=(8, 2, 2)), memory, layers.Dense(3, "softmax")]))
    x, data = X.reshape(-1, 2, 2), frame(spark, X, Y)
    for refused in (
        lambda: Trainer(model, num_workers=2, batch_size=8).simulate((x, Y)),
        lambda: ModelPredictor(model).predict(data),
        lambda: ModelEvaluator(model).evaluate(data),
    ):
        with pytest.raises(ModelError, match="'memory' is stateful"):
            refused()
    trained = SingleTrainer(model, batch_size=8).simulate((x, Y), shuffle=False)
    model.fit(x, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(trained, model)


def test_code_that_needs_the_size_of_its_batch_works_while_all_batches_are_full(spark):
    model = stack((4,), layers.Lambda(lambda x: ops.reshape(x, (x.shape[0], -1)), (4,)))
    with pytest.raises(ModelError, match="not all batches here are full"):
        Trainer(model, num_workers=2, batch_size=3).simulate((X, Y))
    trained = Trainer(model, num_workers=2, batch_size=4).simulate((X, Y), shuffle=False)
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
    rows = ModelPredictor(trained).predict(frame(spark, X)).collect()
    np.testing.assert_allclose([row.prediction for row in rows], model(X), atol=1e-5)


def test_what_a_layer_writes_does_not_reach_the_next_batch_or_action(spark):
    class Counting(layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            return x + self.calls

    scored = ModelPredictor(keras.Sequential([keras.Input((4,)), Counting()]), batch_size=7).predict(frame(spark, X))
    for _ in range(2):
        np.testing.assert_allclose([row.prediction for row in scored.collect()], X + 1)
