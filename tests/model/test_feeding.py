"""A model gets the tensors that `fit` would give it, in training, evaluation and prediction."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers, ops

from distkeras import Trainer
from distkeras.errors import DataError, ModelError
from distkeras.evaluators import ModelEvaluator
from distkeras.predictors import ModelPredictor
from distkeras.trainers import SingleTrainer
from tests.support import assert_same_weights, blobs, frame, on_tensorflow, slow_except, tf

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like it has unbuilt state")  # not every layer is used

X, Y = blobs(16)
USERS, ITEMS, STARS = np.arange(16) % 5, np.arange(16) % 7, X[:, 3]
FIXED = keras.initializers.RandomNormal(stddev=0.5, seed=1)


class Net(keras.Model):
    """A subclassed model with a few layers, which `wiring` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.users, self.items = layers.Embedding(5, 2, FIXED), layers.Embedding(7, 2, FIXED)
        self.hidden, self.head = layers.Dense(2, kernel_initializer=FIXED), layers.Dense(1, kernel_initializer=FIXED)
        self.wiring = wiring

    def call(self, x):
        return self.wiring(self, x)


def compiled(model, loss="mse", **options):
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


def fitted(model, x, y, weights=None):
    model.fit(x, y, sample_weight=weights, batch_size=8, shuffle=False, verbose=0)
    return model


def simulated(model, *data, **options):
    return Trainer(model, num_workers=2, batch_size=4, **options).simulate(data, shuffle=False)


def joined_ids(net, x):
    return net.head(ops.concatenate([net.users(x["user"]), net.items(x["item"])], axis=1))


def squeezed_ids(net, x):
    return net.head(ops.squeeze(net.users(x["user"]) * net.items(x["item"]), 1))


def ids_and_a_number(net, x):
    return net.head(ops.concatenate([net.users(x["user"]), net.hidden(x["age"])], axis=1))


def added_offset(net, x):
    """With an offset of shape (rows,), the output would have shape (rows, rows), and the loss would take that."""
    return net.head(net.users(x["user"])) + x["age"]


def scaled_by_a_number(net, x):
    """Two rows and two units hide that a factor of shape (rows,) does not fit."""
    return net.head(net.users(x["user"]) * x["age"])


def in_the_order_given(net, x):
    return net.head(ops.stack([ops.cast(each, "float32") for each in x.values()], axis=1) / 9)


def unpacked(net, x):
    return net.head(net.users(x[0]) * net.items(x[1]))


IDS, MIXED = {"user": USERS, "item": ITEMS}, {"user": USERS, "age": X[:, 0]}
WIRINGS = {  # the columns, and what the model needs under `fit`
    joined_ids: (IDS, IDS),
    squeezed_ids: (IDS, {name: ids[:, None] for name, ids in IDS.items()}),
    ids_and_a_number: (MIXED, MIXED | {"age": X[:, :1]}),
    added_offset: (MIXED, MIXED | {"age": X[:, :1]}),
    scaled_by_a_number: (MIXED, MIXED | {"age": X[:, :1]}),
    in_the_order_given: (IDS, IDS),
    unpacked: ([USERS, ITEMS], [USERS, ITEMS]),
}


@pytest.mark.parametrize("wiring", slow_except(list(WIRINGS), joined_ids, added_offset))
def test_an_unbuilt_subclass_gets_scalars_as_they_are_unless_it_needs_another_axis(wiring):
    columns, x = WIRINGS[wiring]
    assert_same_weights(simulated(compiled(Net(wiring)), columns, STARS), fitted(compiled(Net(wiring)), x, STARS))


@pytest.mark.slow
@pytest.mark.parametrize("records_shapes", [True, False])
def test_a_built_subclass_is_scored_with_the_shapes_of_its_training_in_any_order(spark, records_shapes):
    def wiring(net, x):
        return net.head(ops.concatenate([net.users(x["user"]), net.hidden(x["age"]), x["extra"]], axis=1))

    x = {"user": USERS, "extra": X[:, 1:3], "age": X[:, :1]}
    model, data = compiled(Net(wiring)), frame(spark, None, STARS, **x | {"age": X[:, 0]})
    model(x)
    if not records_shapes:
        model._build_shapes_dict = None
    names = {"features_col": {name: name for name in ("extra", "user", "age")}}
    trained = Trainer(model, num_workers=2, batch_size=4, **names).simulate(data, shuffle=False)
    assert_same_weights(trained, fitted(model, x, STARS))
    predicted = [row.prediction for row in ModelPredictor(trained, **names).predict(data).collect()]
    np.testing.assert_allclose(predicted, model.predict(x, verbose=0), atol=1e-5)
    loss = ModelEvaluator(trained, **names).evaluate(data)["loss"]
    assert loss == pytest.approx(model.evaluate(x, STARS, verbose=0), rel=1e-4)


@pytest.mark.slow
def test_an_error_in_a_subclass_is_not_hidden_by_the_shapes_that_were_tried():
    model = compiled(Net(lambda net, x: net.hidden(x["age"]) + x["height"]))
    with pytest.raises(ModelError, match="height"):
        simulated(model, MIXED, STARS)


@pytest.mark.slow
def test_inputs_in_an_ordered_dict_are_not_swapped():
    def make():
        inputs = OrderedDict((name, keras.Input((2,), name=name)) for name in "za")
        return compiled(keras.Model(inputs, layers.Dense(1, kernel_initializer=FIXED)(inputs["z"] - 2 * inputs["a"])))

    x = OrderedDict(z=X[:, :2], a=X[:, 2:])
    assert_same_weights(simulated(make(), dict(x), STARS), fitted(make(), x, STARS))


@pytest.mark.slow
def test_stacked_ids_that_a_float_would_round_stay_integers():
    def wiring(net, x):
        return net.head(net.users(ops.cast(x[:, 0], "int32") % 5) * net.items(ops.cast(x[:, 1], "int32") % 7))

    x = np.stack([USERS, ITEMS], axis=1) + 2**30
    trained = simulated(compiled(Net(wiring)), x, STARS, features_col=["user", "item"])
    assert_same_weights(trained, fitted(compiled(Net(wiring)), x, STARS))


class Retrieval(keras.Model):
    """Has no compiled loss. Its label is a dict, and only its `compute_loss` calls the table of items."""

    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(5, 2, FIXED), layers.Embedding(7, 2, FIXED)

    def call(self, users):
        return {"user": self.users(users)}

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((ops.sum(y_pred["user"] * self.items(y["item"]), axis=1) - y["stars"]) ** 2)


@pytest.mark.slow
def test_a_layer_that_only_the_loss_calls_is_built_and_trained():
    y, expected = {"stars": STARS, "item": ITEMS}, compiled(Retrieval(), None)
    expected.items.build()
    trained = SingleTrainer(compiled(Retrieval(), None), batch_size=8).simulate((USERS, y), shuffle=False)
    assert_same_weights(trained, fitted(expected, USERS, y))


@on_tensorflow
@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_a_step_without_a_call_gets_the_ids_that_it_needs_and_may_call_the_compiled_loss(shape):
    class Towers(Retrieval):
        call = keras.Model.call

        def train_step(self, x):
            with tf.GradientTape() as tape:
                scores = ops.sum(self.users(x["user"]) * self.items(x["item"]), axis=len(shape))
                loss = self.loss(ops.ones_like(scores), scores)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    ours, theirs = (compiled(Towers(), keras.losses.MeanSquaredError()) for _ in range(2))
    x = {name: ids.reshape(shape) for name, ids in IDS.items()}
    assert_same_weights(simulated(ours, IDS, None), fitted(theirs, x, None))


def two_outputs(nesting):
    x = keras.Input((4,))
    outputs = {name: layers.Dense(1, kernel_initializer=FIXED, name=name)(x) for name in ("size", "cost")}
    losses = nesting({"size": "mse", "cost": "mae"})
    metrics = nesting({"size": ["mae"], "cost": ["mse"]})
    return compiled(keras.Model(x, nesting(outputs)), losses, weighted_metrics=metrics)


def as_list(by_name):
    return list(by_name.values())


TARGETS, WEIGHTS = {"size": X[:, :1], "cost": X[:, 1:2]}, {"size": np.abs(X[:, 2]), "cost": np.abs(X[:, 3])}


@pytest.mark.parametrize("nesting", slow_except([dict, as_list], dict))
def test_sample_weights_for_each_output(nesting):
    data, trainer = (X, nesting(TARGETS), nesting(WEIGHTS)), Trainer(two_outputs(nesting), num_workers=2, batch_size=4)
    trained, expected = trainer.simulate(data, validation=data[:2], shuffle=False), fitted(two_outputs(nesting), *data)
    assert_same_weights(trained, expected)
    assert trainer.history.epochs["val_loss"].iloc[-1] == pytest.approx(expected.evaluate(*data[:2], verbose=0)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("nesting", "weight_col"), [(dict, ["u", "v"]), (as_list, {"cost": "v", "size": "u"})])
def test_a_weight_column_for_each_output(spark, nesting, weight_col):
    data, model = frame(spark, X, **TARGETS, u=WEIGHTS["size"], v=WEIGHTS["cost"]), two_outputs(nesting)
    trained = Trainer(model, num_workers=2, batch_size=4, weight_col=weight_col).train(data, shuffle=False)
    assert_same_weights(trained, fitted(model, X, nesting(TARGETS), nesting(WEIGHTS)))
    expected = model.evaluate(X, nesting(TARGETS), sample_weight=nesting(WEIGHTS), return_dict=True, verbose=0)
    assert ModelEvaluator(trained, weight_col=weight_col).evaluate(data.coalesce(1)) == pytest.approx(
        expected, rel=1e-4
    )


def test_weights_for_only_some_outputs_are_refused():
    with pytest.raises(ValueError, match="`weight_col` must give a column for each of"):
        simulated(two_outputs(dict), X, TARGETS, {"size": WEIGHTS["size"]})


def first_column(y_true, y_pred):
    return ops.abs(ops.cast(y_true[:, 0], "float32") - y_pred[:, 0])


METRICS = {"f1": lambda: keras.metrics.F1Score("micro", 0.5, name="score"), "own": lambda: first_column}


@pytest.mark.parametrize("metric", slow_except(list(METRICS), "f1"))
def test_a_metric_that_needs_it_gets_a_label_of_its_outputs_shape_also_once_it_is_built(metric):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_initializer=FIXED)])
    model, y = compiled(model, "binary_crossentropy", metrics=[METRICS[metric]()]), (Y > 0).astype(int)
    for _ in range(2):
        trainer = Trainer(model, num_workers=2, batch_size=4)
        trainer.simulate((X, y), shuffle=False)
        for name, (value,) in fitted(model, X, y[:, None]).history.history.items():
            assert trainer.history.epochs[name].iloc[-1] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_one_hot_label_without_its_last_class_is_refused(classes):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(classes, "softmax")])
    with pytest.raises(DataError, match="dropLast=False"):
        simulated(compiled(model, "categorical_crossentropy"), X, np.eye(classes)[Y % classes, :-1])


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["categorical_crossentropy", "sparse_categorical_crossentropy"])
def test_the_vector_of_sparks_encoder_for_two_classes_is_never_taken_for_an_index(spark, loss):
    from pyspark.ml.feature import OneHotEncoder

    data = frame(spark, X, kind=Y % 2)
    data = OneHotEncoder(inputCol="kind", outputCol="label").fit(data).transform(data)
    model = compiled(keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")]), loss)
    with pytest.raises(DataError, match="OneHotEncoder leaves out the last class"):
        Trainer(model, num_workers=2).simulate(data)
