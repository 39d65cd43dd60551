"""Which models may get padded rows, and which must run rows of one shape together."""

import keras
import numpy as np
import pyarrow as pa
import pytest
from keras import layers, ops

from distkeras.errors import DataError, ModelError
from distkeras.model.inputs.signature import Signature
from distkeras.replication.build import build
from distkeras.spark.frames.collect import LocalTable
from tests.support import slow_except, tf
from tests.zoo.pattern import compiled, graph, stack

RANDOM = np.random.default_rng(0)
TOKENS = [RANDOM.integers(1, 9, 2 + i % 6).tolist() for i in range(40)]
LONG = [RANDOM.integers(1, 9, 200 + i).tolist() for i in range(40)]
LATE = [RANDOM.integers(1, 9, 5 - (i > 35)).tolist() for i in range(40)]  # the first rows have one length
STEPS = [RANDOM.normal(size=(len(row), 2)).tolist() for row in TOKENS]
TAGS = [[token % 3 for token in row] for row in TOKENS]
CLASSES = [i % 3 for i in range(40)]
CASES = {}


def built(model, features=TOKENS, label=CLASSES, more=None, validation=None, batch_rows=None, **options):
    signature = Signature(model, **{"features_col": "features", "label_col": "label", "loss": model.loss, **options})
    columns = {"features": features, "label": label, **(more or {})}
    tables = {"training": columns, "validation": columns | (validation or {})}
    tables = {name: LocalTable(pa.table(each).select(signature.columns)) for name, each in tables.items()}
    methods = ["train_step", "test_step"] if validation else ["train_step"]
    return build(signature, {}, tables, methods, skip_invalid=False, batch_rows=batch_rows).match.binding


def case(by_shape):
    return lambda make: CASES.setdefault(make.__name__, (make, by_shape))


def of_tokens(*middle, masked=True, **options):
    return stack((None,), layers.Embedding(9, 4, mask_zero=masked), *middle, dtype="int32", **options)


def listwise(relevance, scores):
    return -ops.sum(relevance * ops.log_softmax(scores), axis=-1)


def masked_listwise(relevance, scores):
    return listwise(ops.maximum(relevance, 0), ops.where(relevance < 0, -1e9, scores))


def ranker(loss, attends=False, **options):
    items = keras.Input((None, 2))
    hidden = layers.MultiHeadAttention(1, 2)(items, items) if attends else items
    return compiled(keras.Model(items, ops.squeeze(layers.Dense(1)(hidden), -1)), loss, **options)


@case(by_shape=True)
def no_mask():
    return built(of_tokens(layers.GlobalAveragePooling1D(), masked=False))


@case(by_shape=False)
def a_mask_and_dropout():
    return built(of_tokens(layers.Dropout(0.5), layers.LSTM(3, dropout=0.5), layers.BatchNormalization()))


@case(by_shape=True)
def a_mask_that_a_convolution_drops():
    with pytest.warns(UserWarning, match="mask"):
        return built(of_tokens(layers.Conv1D(4, 3), layers.GlobalAveragePooling1D()), LONG)


@case(by_shape=True)
def the_maximum_of_long_rows():
    return built(of_tokens(layers.GlobalMaxPooling1D(), masked=False), LONG)


@case(by_shape=True)
def first_rows_of_one_length():
    return built(of_tokens(layers.GlobalAveragePooling1D(), masked=False), LATE)


@case(by_shape=False)
def all_rows_of_one_length():
    return built(of_tokens(layers.GlobalAveragePooling1D(), masked=False), [row[:2] for row in TOKENS])


@case(by_shape=True)
def a_bias_that_starts_at_zero():
    steps = keras.Input((None, 2))
    return built(graph(steps, ops.sum(layers.Dense(3)(steps), axis=1)), STEPS)


@case(by_shape=False)
def a_sum_that_zeros_do_not_change():
    steps = keras.Input((None, 2))
    return built(graph(steps, ops.sum(layers.Dense(3, use_bias=False)(steps), axis=1)), STEPS)


@case(by_shape=True)
def statistics_that_only_training_takes():
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.BatchNormalization()(layers.Embedding(9, 4)(tokens))
    return built(graph(tokens, layers.GlobalAveragePooling1D()(hidden, mask=ops.not_equal(tokens, 0))))


@case(by_shape=False)
def a_table_of_positions_and_a_column_of_lengths():
    class Mean(layers.Layer):
        def build(self):
            self.positions = self.add_weight((5, 4))

        def call(self, hidden, lengths):
            count = ops.shape(hidden)[1]
            real = ops.cast(ops.arange(count, dtype="int32")[None] < lengths, "float32")[..., None]
            return ops.sum((hidden + self.positions[:count]) * real, 1) / ops.sum(real, 1)

        def compute_output_shape(self, hidden_shape):
            return None, 4

    inputs = [keras.Input((None,), dtype="int32"), keras.Input((1,), dtype="int32")]
    model = graph(inputs, Mean()(layers.Embedding(9, 4)(inputs[0]), inputs[1]))
    return built(model, LATE, more={"length": list(map(len, LATE))}, features_col=["features", "length"])


@case(by_shape=True)
def one_of_two_columns_without_a_mask():
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    pooled = [layers.GlobalAveragePooling1D()(layers.Embedding(9, 2, mask_zero=not i)(x)) for i, x in enumerate(inputs)]
    return built(graph(inputs, layers.concatenate(pooled)), more={"other": LATE}, features_col=["features", "other"])


@case(by_shape=False)
def masked_labels_for_each_position():
    return built(of_tokens(weighted_metrics=["accuracy"]), label=TAGS, class_weight={0: 2.0})


@case(by_shape=True)
def labels_for_each_position_without_a_mask():
    return built(of_tokens(masked=False), label=TAGS)


@case(by_shape=True)
def lists_of_which_the_first_have_no_relevant_item():
    return built(ranker(listwise), STEPS, [[0.0] * (len(row) - 1) + [float(i > 35)] for i, row in enumerate(STEPS)])


@case(by_shape=False)
def lists_whose_labels_have_a_pad_value():
    return built(ranker(masked_listwise), STEPS, TAGS, pad_values={"label": -1})


@case(by_shape=True)
def items_that_attend_to_padding_although_the_labels_have_a_pad_value():
    return built(ranker(masked_listwise, attends=True), STEPS, TAGS, pad_values={"label": -1})


@case(by_shape=True)
def only_a_metric_that_sees_padding():
    def lowest(relevance, scores):
        return ops.min(scores, axis=-1)

    def squares(relevance, scores):
        return ops.sum(relevance * scores**2, axis=-1)

    return built(ranker(squares, metrics=[lowest]), STEPS, TAGS)


@case(by_shape=False)
def ctc_labels_that_are_padded_with_the_blank():
    model = compiled(keras.Sequential([keras.Input((16, 2)), layers.Dense(9)]), keras.losses.CTC())
    return built(model, RANDOM.normal(size=(40, 16, 2)).tolist(), TOKENS)


@case(by_shape=False)
def a_function_that_gives_all_rows_one_length():
    model = of_tokens(layers.GlobalAveragePooling1D(), masked=False)
    return built(model, preprocess=lambda rows: rows | {"features": rows["features"].take([0, 1], 1, mode="wrap")})


@case(by_shape=True)
def a_function_that_cuts_the_first_rows_to_one_length():
    model = of_tokens(layers.GlobalAveragePooling1D(), masked=False)
    return built(model, [*LONG[:36], *TOKENS[:4]], preprocess=lambda rows: rows | {"features": rows["features"][:, :9]})


@case(by_shape=False)
def crops_that_fit_into_every_row():
    model = of_tokens(layers.GlobalAveragePooling1D(), masked=False)
    return built(model, LONG, augment=lambda rows: rows | {"features": rows["features"][:, :200]})


@case(by_shape=False)
def a_mask_in_mixed_precision():
    half = {"dtype": "mixed_bfloat16"}
    return built(of_tokens(layers.Dense(4, **half), layers.GlobalAveragePooling1D(**half)))


class Penalized(keras.Sequential):
    """Its step minimizes more than it reports."""

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            total = loss + self.penalty * ops.mean(self.layers[0](data[0]) ** 2)
        self.optimizer.apply(tape.gradient(total, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_step(penalty):
    model = Penalized([layers.Embedding(9, 3, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Softmax()])
    model.penalty = penalty
    return built(compiled(model))


CASES["own_step_with_a_mask"] = lambda: own_step(0.0), False
CASES["own_step_that_penalizes_padding"] = lambda: own_step(1.0), True


@pytest.mark.parametrize(
    "name",
    slow_except(
        list(CASES),
        "a_bias_that_starts_at_zero",
        "first_rows_of_one_length",
        "lists_whose_labels_have_a_pad_value",
        tensorflow=[name for name in CASES if name.startswith("own_step")],
    ),
)
def test_rows_run_by_shape_where_padding_would_change_their_results(name):
    keras.utils.set_random_seed(0)
    make, by_shape = CASES[name]
    assert make().by_shape == by_shape


def test_validation_rows_that_differ_leave_training_as_it_is():
    model = of_tokens(layers.GlobalAveragePooling1D(), masked=False)
    binding = built(model, [row[:2] for row in TOKENS], validation={"features": TOKENS})
    assert (binding.by_shape, binding.evaluates_by_shape) == (False, True)


def test_what_cannot_be_padded_is_refused_with_the_remedy():
    model = of_tokens(layers.GlobalAveragePooling1D())
    with pytest.raises(ValueError, match=r"`pad_values` names 'feature'.*\['features', 'label'\]"):
        built(model, pad_values={"feature": 0})
    for value in ("none", 0.5):
        with pytest.raises(DataError, match=r"`pad_values` has .* int32"):
            built(model, pad_values={"features": value})
    stateful = compiled(keras.Sequential([keras.Input(batch_shape=(4, None, 2)), layers.SimpleRNN(3, stateful=True)]))
    with pytest.raises(ModelError, match=r"exactly 4 rows.*`pad_values`"):
        built(stateful, STEPS, batch_rows=4)
