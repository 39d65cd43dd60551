"""Many kinds of model and column, each against Keras: trained two ways, evaluated, and predicted."""

import io
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

from distkeras import Trainer
from distkeras.evaluators import ModelEvaluator
from distkeras.predictors import ModelPredictor
from distkeras.trainers import DOWNPOUR, Forecast
from tests.support import assert_same_weights, blobs, distance, frame, slow_except, tf

ROWS, BATCH = 24, 8
X, Y = blobs(ROWS)
RANDOM = np.random.default_rng(0)
SEQUENCES = [RANDOM.integers(1, 9, length).tolist() for length in RANDOM.integers(1, 7, ROWS)]
PIXELS = RANDOM.integers(0, 256, (ROWS, 3, 3), np.uint8)
SPARSE = "sparse_categorical_crossentropy"


@dataclass
class Case:
    model: keras.Model
    loss: Any
    columns: dict
    x: Any  # as Keras takes the same rows
    y: Any
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-5


def stack(shape, *middle, dtype=None, **last):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *middle, layers.Dense(3, "softmax", **last)])


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def sequences_with_lstm_and_attention():
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(tokens)
    attended = layers.MultiHeadAttention(2, 2)(hidden, hidden)
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.LSTM(4)(attended)))
    return Case(
        model, SPARSE, {"features": SEQUENCES, "label": Y}, keras.utils.pad_sequences(SEQUENCES, padding="post"), Y
    )


def adapted_preprocessing_layers():
    texts, cities = [f"Größe {'a b c'[y * 2]} {row % 4}" for row, y in enumerate(Y)], ["Zürich", "東京", "New York"] * 8
    words, lookup, scale = (
        layers.TextVectorization(output_mode="multi_hot", encoding="utf-8"),
        layers.StringLookup(output_mode="one_hot"),
        layers.Normalization(),
    )
    for layer, values in ((words, texts), (lookup, cities), (scale, X * 9 + 4)):
        layer.adapt(values)
    inputs = [
        keras.Input((1,), dtype="string", name="text"),
        keras.Input((1,), dtype="string", name="city"),
        keras.Input((4,), name="x"),
    ]
    parts = [keras.ops.cast(layer(each), "float32") for layer, each in zip((words, lookup, scale), inputs, strict=True)]
    model = keras.Model(
        inputs, layers.Dense(3, "softmax")(layers.Concatenate()([layers.Flatten()(part) for part in parts]))
    )
    x = [tf.constant(texts)[:, None], tf.constant(cities)[:, None], X * 9 + 4]
    return Case(
        model,
        SPARSE,
        {"t": texts, "c": cities, "n": x[2], "label": Y},
        x,
        Y,
        {"features_col": {"x": "n", "text": "t", "city": "c"}},
    )


def ids_of_64_bits():
    ids = 2**62 + Y  # a double would make them all one
    model = stack((), layers.IntegerLookup(vocabulary=np.unique(ids)), layers.Embedding(4, 2), dtype="int64")
    return Case(model, SPARSE, {"features": ids, "label": Y}, ids, Y)


def images_decoded_by_preprocess():
    def decode(columns):
        return {
            **columns,
            "features": np.stack([np.asarray(Image.open(io.BytesIO(b))) for b in columns["features"]]) / 255,
        }

    columns = {"features": list(map(png, PIXELS)), "label": Y}
    return Case(
        stack((3, 3, 1), layers.Conv2D(2, 2), layers.Flatten()),
        SPARSE,
        columns,
        PIXELS[..., None] / 255,
        Y,
        {"preprocess": decode},
    )


def images_decoded_in_the_model():
    def decode(files):
        images = tf.map_fn(lambda file: tf.io.decode_png(file, 1), files, fn_output_signature=tf.uint8)
        return tf.reshape(tf.cast(images, tf.float32), [-1, 9]) / 255

    class Decode(layers.Layer):
        def call(self, files):
            return decode(files)

    files = list(map(png, PIXELS))
    return Case(stack((), Decode(), dtype="string"), SPARSE, {"features": files, "label": Y}, tf.constant(files), Y)


def mixed_precision():
    model = stack((4,), layers.Dense(5, dtype="mixed_float16"), layers.Dense(5, dtype="mixed_bfloat16"))
    return Case(model, SPARSE, {"features": X, "label": Y}, X, Y, tolerance=2e-2)


def float64():
    x, loss = X.astype(float) * (1 + 1e-10), keras.losses.SparseCategoricalCrossentropy(dtype="float64")
    model = keras.Sequential([keras.Input((4,), dtype="float64"), layers.Dense(3, "softmax", dtype="float64")])
    return Case(model, loss, {"features": x, "label": Y}, x, Y, tolerance=1e-7)


def class_indices_for_a_one_hot_loss():
    return Case(stack((4,)), "categorical_crossentropy", {"features": X, "label": Y.astype(float)}, X, np.eye(3)[Y])


def no_labels():
    class Reconstruct(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.narrow, self.wide = layers.Dense(2), layers.Dense(4)

        def call(self, x):
            self.add_loss(keras.ops.mean((self.wide(self.narrow(x)) - x) ** 2))
            return self.narrow(x)

    return Case(
        keras.Sequential([keras.Input((4,)), Reconstruct()]), None, {"features": X}, X, None, {"label_col": None}
    )


def subclassed_with_several_inputs_and_outputs():
    class Both(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.kind, self.size = layers.Dense(3, "softmax"), layers.Dense(1)

        def call(self, inputs):
            return self.kind(inputs[0]), self.size(inputs[1])

    model, x = Both(), [X[:, :3], X[:, 2:]]
    model(x)
    options = {"features_col": ["a", "b"], "label_col": ["k", "s"]}
    return Case(model, [SPARSE, "mae"], {"a": x[0], "b": x[1], "k": Y, "s": X[:, 0]}, x, (Y, X[:, 0]), options)


CASES = [
    sequences_with_lstm_and_attention,
    adapted_preprocessing_layers,
    ids_of_64_bits,
    images_decoded_by_preprocess,
    images_decoded_in_the_model,
    mixed_precision,
    float64,
    class_indices_for_a_one_hot_loss,
    no_labels,
    subclassed_with_several_inputs_and_outputs,
]


@pytest.mark.filterwarnings("ignore:AllReduce takes the `add_loss`")
@pytest.mark.parametrize("make", slow_except(CASES, adapted_preprocessing_layers))
def test_weights_metrics_and_predictions_are_those_of_keras(spark, make):
    keras.utils.set_random_seed(0)
    case = make()
    model, data, close = case.model, frame(spark, **case.columns), {"abs": max(case.tolerance, 1e-6), "rel": 1e-5}
    model.compile(keras.optimizers.SGD(0.1), case.loss)
    before = model.get_weights()
    synchronous = Trainer(model, num_workers=2, batch_size=BATCH // 2, **case.options).train(data, shuffle=False)
    asynchronous = DOWNPOUR(model, num_workers=1, batch_size=BATCH, **case.options).train(data, shuffle=False)
    model.fit(case.x, case.y, batch_size=BATCH, shuffle=False, verbose=0)
    assert max(np.abs(a - b).max() for a, b in zip(before, model.get_weights(), strict=True)) > 2 * case.tolerance
    assert_same_weights(synchronous, model, case.tolerance)
    assert_same_weights(asynchronous, model, case.tolerance)

    expected = model.evaluate(case.x, case.y, verbose=0)
    measured = ModelEvaluator(synchronous, **case.options).evaluate(data)
    assert measured["loss"] == pytest.approx(np.ravel(expected)[0], **close)

    outputs = keras.tree.flatten(model.predict(case.x, verbose=0))
    options = {name: value for name, value in case.options.items() if name != "label_col"}
    names = [f"out {index}" for index in range(len(outputs))]
    rows = ModelPredictor(asynchronous, output_col=names, **options).predict(data).collect()
    for name, output in zip(names, outputs, strict=True):
        assert np.array([row[name] for row in rows]) == pytest.approx(output, **close)


def test_labels_of_unequal_length_are_padded_too(spark):
    model = stack((None,), layers.Embedding(9, 4, mask_zero=True), dtype="int32")
    model.compile(keras.optimizers.SGD(0.5), "categorical_crossentropy")
    tags = [[token % 3 for token in row] for row in SEQUENCES]
    trained = Trainer(model, num_workers=3, batch_size=2).train(frame(spark, SEQUENCES, tags), shuffle=False)
    x, y = (keras.utils.pad_sequences(rows, padding="post") for rows in (SEQUENCES, tags))
    model.fit(x, np.eye(3)[y], batch_size=6, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
    rows = ModelPredictor(trained).predict(frame(spark, SEQUENCES)).collect()
    for row, output in zip(rows, model.predict(x, verbose=0), strict=True):
        assert row.prediction == pytest.approx(output[: len(row.features)].ravel(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Trainer, Forecast])
def test_a_convlstm_learns_to_predict_the_next_frames(spark, kind):
    random, films = np.random.default_rng(0), np.zeros((320, 4, 5, 5, 1))
    row, column = random.integers(0, 5, 320), random.integers(0, 2, 320)
    for step in range(4):
        films[np.arange(320), step, row, column + step] = 1  # a dot that moves to the right
    keras.utils.set_random_seed(0)
    cell = layers.ConvLSTM2D(4, 3, padding="same", return_sequences=True)
    model = keras.Sequential([keras.Input((3, 5, 5, 1)), cell, layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    data = frame(spark, films[:, :3], films[:, 1:].reshape(320, -1))
    trained = kind(model, num_workers=2, batch_size=4, num_epoch=4, seed=0).train(data)
    predicted = trained.predict(films[:, :3], verbose=0)
    assert distance(trained, model) > 0
    assert (predicted.reshape(-1, 25).argmax(axis=1) == films[:, 1:].reshape(-1, 25).argmax(axis=1)).mean() > 0.95
