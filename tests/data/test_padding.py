"""Rows of unequal length count as they would alone, unless `pad_values` says that padding is meant."""

import keras
import numpy as np
import pyarrow as pa
import pytest
from keras import layers, ops

from distkeras import Trainer
from distkeras.data.binding import Binding, Feed
from distkeras.data.columns.decode import Format, Kind, Reader
from distkeras.data.loading.builder import ShareBuilder
from distkeras.data.loading.store import Space
from distkeras.data.partitioning import RowAssignment
from distkeras.evaluators import ModelEvaluator
from distkeras.ml import KerasEstimator, KerasModel
from distkeras.predictors import ModelPredictor
from distkeras.trainers import SingleTrainer
from tests.support import assert_same_weights, frame, on_tensorflow, slow_except, tf
from tests.zoo.pattern import compiled, graph, stack

RANDOM = np.random.default_rng(0)
TOKENS = [RANDOM.integers(1, 9, length).tolist() for length in [5, 2, 3, 2, 2, 3, 2, 2] * 2]
ITEMS = [RANDOM.normal(size=(len(row), 2)).astype("float32").tolist() for row in TOKENS]
RELEVANCE = [[float(token % 3) for token in row] for row in TOKENS]
CLASSES = np.arange(16) % 3
AS_IN_FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def objects(rows):
    """Lists as one column for `simulate`."""
    return np.fromiter(rows, object)


def padded(rows, value=0, dtype="int32", side="post"):
    return keras.utils.pad_sequences(rows, dtype=dtype, padding=side, value=value)


def pooled(masked=False, **options):
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(10, 4, "he_normal", mask_zero=masked)
    return stack((None,), embedding, layers.GlobalAveragePooling1D(), dtype="int32", **options)


def ranker(loss, **options):
    keras.utils.set_random_seed(0)
    items = keras.Input((None, 2))
    return compiled(keras.Model(items, ops.squeeze(layers.Dense(1)(items), -1)), loss, **options)


def listwise(relevance, scores):
    return -ops.sum(relevance * ops.log_softmax(scores), axis=-1)


def masked_squares(relevance, scores):
    """Like a ranking loss, it ignores the labels of -1, and still divides by the length of the padded list."""
    return ops.mean(ops.where(relevance < 0, 0.0, (scores - relevance) ** 2), axis=-1)


def simulated(model, x, y, workers=2, **options):
    validation = options.pop("validation", None)
    trainer = Trainer(model, num_workers=workers, batch_size=8 // workers, verbose=0, **options)
    return trainer.simulate((objects(x), y), shuffle=False, validation=validation), trainer.history


def share_of(rows, training=True, **options):
    binding = Binding((Feed("input", ("x",), (None,), "int32"),), 0, **options)
    reader = Reader({"x": Format(kind=Kind.SEQUENCE)}, False, "training")
    assignment = RowAssignment(len(rows), len(rows), 1, 3, False, 0, 0)
    builder = ShareBuilder(reader, binding, assignment, [0], Space(np.inf), training=training)
    builder.add(np.arange(len(rows)), [pa.array(rows)])
    return builder.finish()[0]


def test_a_step_of_unequal_rows_has_a_group_for_each_shape_also_on_another_worker():
    share = share_of([[1], [2, 3], [4], [5], [6], [7]], by_shape=True)
    mixed, alike = share.chunks(share.batches())
    for chunk in (mixed, share.fetched_batch(*share.serialized(0), 0, 0)):
        assert chunk.arrays[0].tolist() == [[1, 0], [2, 3], [4, 0]]
        assert [group[0].tolist() for group in chunk.groups] == [[[1], [4]], [[2, 3]]]
    assert (alike.arrays[0].tolist(), alike.groups) == ([[5], [6], [7]], ())


def test_validation_fills_its_batches_with_rows_of_one_shape():
    share = share_of([[1], [2, 3], [4], [5, 6], [7], [8]], training=False, evaluates_by_shape=True)
    batches = [batch[0].tolist() for chunk in share.chunks(share.batches()) for batch in chunk.batches()]
    assert batches == [[[1], [4], [7]], [[8]], [[2, 3], [5, 6]]]


@pytest.mark.parametrize("function", ["preprocess", "augment"])
@pytest.mark.parametrize(
    ("pad_values", "wanted"), [(None, [[2, 0], [4, 3], [5, 0]]), ({"x": 8}, [[9, 2], [4, 3], [9, 5]])]
)
def test_the_users_functions_see_only_the_padding_that_is_meant(function, pad_values, wanted):
    options = {function: lambda rows: {"x": rows["x"][:, ::-1] + 1}}
    share = share_of([[1], [2, 3], [4]], pad_values=pad_values, **options)
    assert next(share.chunks(share.batches())).arrays[0].tolist() == wanted


def test_validation_and_evaluation_give_the_mean_of_the_rows_alone(spark):
    def best(relevance, scores):
        return ops.take_along_axis(relevance, ops.argmax(scores, -1)[:, None], -1)

    even = [row[:2] for row in ITEMS], np.array([row[:2] for row in RELEVANCE])
    trained, history = simulated(
        ranker(listwise, metrics=[best]), *even, validation=(objects(ITEMS), objects(RELEVANCE))
    )
    evaluated = ModelEvaluator(trained).evaluate(frame(spark, ITEMS, RELEVANCE))
    scores = [trained(np.array([row])) for row in ITEMS]
    for name, function in {"loss": listwise, "best": best}.items():
        alone = [function(ops.array([y], "float32"), each) for y, each in zip(RELEVANCE, scores, strict=True)]
        wanted = pytest.approx(np.mean(list(map(ops.convert_to_numpy, alone))), rel=1e-4)
        assert (evaluated[name], history.epochs[f"val_{name}"][0]) == (wanted, wanted)


@pytest.mark.parametrize("workers", slow_except([1, 2], 2))
def test_rows_without_a_mask_train_as_they_would_with_one(workers):
    twin = pooled(masked=True)
    twin.fit(padded(TOKENS), CLASSES, **AS_IN_FIT)
    assert_same_weights(simulated(pooled(), TOKENS, CLASSES, workers)[0], twin)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_metric_that_ignores_the_mask_sees_no_padding_and_leaves_the_weights_alone(workers):
    class Positions(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.ones_like(y_pred[..., 0]))

    tags = [[token % 3 for token in row] for row in TOKENS]
    twin = stack((None,), layers.Embedding(9, 4, mask_zero=True), dtype="int32", metrics=[Positions(name="positions")])
    trained, history = simulated(twin, TOKENS, objects(tags), workers)
    twin.fit(padded(TOKENS), padded(tags), **AS_IN_FIT)
    assert_same_weights(trained, twin)
    assert history.epochs["positions"][0] == sum(map(len, TOKENS))


def shifted(rows):
    return rows | {"features": rows["features"] + 1}


def split_and_padded_in_front(rows):
    return rows | {"features": padded([list(map(int, text.split("-"))) for text in rows["features"]], 9, side="pre")}


@pytest.mark.parametrize("how", slow_except(["named", "named and changed", "by a function"], "named"))
def test_padding_that_is_meant_reaches_the_longest_row_of_the_combined_batch(how):
    rows, x, options = {
        "named": (TOKENS, padded(TOKENS, 9), {"pad_values": {"features": 9}}),
        "named and changed": (TOKENS, padded(TOKENS, 8) + 1, {"pad_values": {"features": 8}, "preprocess": shifted}),
        "by a function": (
            ["-".join(map(str, row)) for row in TOKENS],
            padded(TOKENS, 9, side="pre"),
            {"preprocess": split_and_padded_in_front},
        ),
    }[how]
    trained, history = simulated(twin := pooled(), rows, CLASSES, validation=(objects(rows), CLASSES), **options)
    wanted = twin.fit(x, CLASSES, validation_data=(x, CLASSES), **AS_IN_FIT).history
    assert_same_weights(trained, twin)
    assert list(history.epochs["val_loss"]) == pytest.approx(wanted["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_pad_value_for_the_labels_lets_the_items_be_padded_with_them():
    trained, _ = simulated(twin := ranker(masked_squares), ITEMS, objects(RELEVANCE), pad_values={"label": -1})
    twin.fit(padded(ITEMS, dtype="float32"), padded(RELEVANCE, -1, "float32"), **AS_IN_FIT)
    assert_same_weights(trained, twin)


@pytest.mark.slow
def test_a_pad_value_need_not_be_a_class():
    tags = [[token % 3 for token in row] for row in TOKENS]
    twin = stack((None,), layers.Embedding(9, 4), dtype="int32", loss="categorical_crossentropy")
    trained, _ = simulated(twin, TOKENS, objects(tags), pad_values={"label": -1})
    twin.fit(padded(TOKENS), np.eye(4)[padded(tags, -1)][..., :3], **AS_IN_FIT)
    assert_same_weights(trained, twin)


@pytest.mark.slow
def test_the_predictor_and_the_evaluator_pad_as_training_does(spark):
    model, data = pooled(), frame(spark, TOKENS, CLASSES).coalesce(1)
    options = {"pad_values": {"features": 9}, "batch_size": 8}
    found = [row.prediction for row in ModelPredictor(model, **options).predict(data).collect()]
    np.testing.assert_allclose(found, model.predict(padded(TOKENS, 9), verbose=0), atol=1e-6)
    wanted = model.evaluate(padded(TOKENS, 9), CLASSES, verbose=0)
    assert ModelEvaluator(model, **options).evaluate(data)["loss"] == pytest.approx(wanted, rel=1e-5)


def test_padding_gets_no_score_of_its_own(spark):
    items = keras.Input((None, 2))
    model = keras.Model(items, [ops.softmax(items[..., 0]), layers.Dense(5)(items[:, 0])])  # 5 is the longest, too
    predictor = ModelPredictor(model, output_col=["scores", "other"], pad_values={"features": 1.0, "label": -1})
    rows = predictor.predict(frame(spark, ITEMS).coalesce(1)).collect()
    for row, scores, other in zip(rows, *model.predict(padded(ITEMS, 1.0, "float32"), verbose=0), strict=True):
        np.testing.assert_allclose([*row.scores, *row.other], [*scores[: len(row.features)], *other], atol=1e-6)


@pytest.mark.slow
def test_a_saved_stage_keeps_its_pad_values(spark, tmp_path):
    data = frame(spark, TOKENS, CLASSES).coalesce(1)
    stage = KerasEstimator(SingleTrainer(pooled(), pad_values={"features": 9}, verbose=0)).fit(data)
    stage.save(path := str(tmp_path / "stage"))
    found = [row.probability for row in KerasModel.load(path).transform(data).collect()]
    np.testing.assert_allclose(found, stage.keras_model.predict(padded(TOKENS, 9), verbose=0), atol=1e-6)


class Bag(layers.Layer):
    """Adds up a vector for each id. It takes nothing but ragged tensors, and counts their lists."""

    def build(self):
        self.vectors = self.add_weight((9, 4))

    def call(self, ids):
        flat = ids.merge_dims(1, -1) if ids.ragged_rank > 1 else ids
        lists = tf.cast(ids.row_lengths(), "float32")[:, None]
        return tf.reduce_sum(tf.ragged.map_flat_values(tf.gather, self.vectors.value, flat), 1) + lists / 4

    def compute_output_shape(self, ids_shape):
        return None, 4


BASKETS = {
    1: [[], *TOKENS[1:]],
    2: [[], [[]], *([row[:1], [], row[1:]][: 1 + i % 3] for i, row in enumerate(TOKENS[2:]))],
}


@on_tensorflow
@pytest.mark.parametrize("depth", slow_except([1, 2], 1))
def test_a_ragged_input_gets_ragged_tensors(spark, depth):
    ids, rows = keras.Input((None,) * depth, dtype="int32", ragged=True), BASKETS[depth]
    twin = graph(ids, Bag()(ids), optimizer=keras.optimizers.Adam(0.01))
    trained, _ = simulated(twin, rows, CLASSES)
    batches = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(rows, "int32"), CLASSES)).batch(8)
    twin.fit(batches, shuffle=False, verbose=0)
    assert_same_weights(trained, twin)
    data = frame(spark, rows, CLASSES).coalesce(1)
    found = [row.prediction for row in ModelPredictor(trained).predict(data).collect()]
    np.testing.assert_allclose(found, twin.predict(batches, verbose=0), atol=1e-5)
    assert ModelEvaluator(trained).evaluate(data)["loss"] == pytest.approx(twin.evaluate(batches, verbose=0), rel=1e-4)


@on_tensorflow
@pytest.mark.slow
def test_a_ragged_input_gets_dense_tensors_if_its_layers_take_no_others():
    items = keras.Input((None, 2), ragged=True)
    model = graph(items, layers.SimpleRNN(3)(items))
    trained, history = simulated(model, [row[:2] for row in ITEMS], CLASSES, validation=(objects(ITEMS), CLASSES))
    alone = [-np.log(trained(np.array([row]))[0, y]) for row, y in zip(ITEMS, CLASSES, strict=True)]
    assert history.epochs["val_loss"][0] == pytest.approx(np.mean(alone), rel=1e-4)
